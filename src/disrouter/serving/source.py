"""Where a cascade comes from, a run or an exported folder, and how the one becomes the other."""

import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from disrouter.config import Member
from disrouter.engines.identity import identify, model_files
from disrouter.errors import InputError
from disrouter.files import atomic
from disrouter.serving.config import FILE, CascadeConfig
from disrouter.store import Store
from disrouter.store.adapters import FILES, open_adapter
from disrouter.tracking.connection import Connection
from disrouter.tracking.mlflow_export import register, write_mlflow_model
from disrouter.tracking.registry import Registry
from disrouter.tracking.search import job_run_of, read_artifact
from disrouter.types import Adapter

_MODELS = "models"
_CLOCK_SKEW_MS = 60_000


@dataclass(frozen=True)
class Source:
    """A cascade's config, and where its adapters are. Its first router and its α are defaults."""

    config: CascadeConfig
    # Gives the folder of one of the config's adapters, from its address, kind and any digest.
    adapter: Callable[[str, str, str | None, Store], Path]
    run: tuple[Connection, str] | None = None
    # That of a child run, which may be one that cannot run live.
    named: str | None = None
    remarks: Sequence[str] = ()

    @classmethod
    def of_run(cls, run_id: str | None, uri: str | None, experiment: str | None) -> "Source":
        connection = Connection(uri, create=False)
        text, parent, params, remarks = read_artifact(connection, run_id, FILE, experiment)
        config = _relocated(CascadeConfig.parse(text), connection.located)
        alpha = float(params.get("alpha", config.alpha))
        config = config.model_copy(update={"alpha": alpha, "run_id": parent})
        registry = Registry(connection, "")

        def fetch(address: str, kind: str, digest: str | None, store: Store) -> Path:
            if digest:
                return registry.fetch_by_digest(digest, kind, store) or registry.fetch(
                    address, store
                )
            # Formats 1 and 2 recorded no digests, but their adapters were registered as they ran.
            ended = job_run_of(connection, parent).info.end_time
            return registry.fetch(address, store, ended and ended + _CLOCK_SKEW_MS)

        return cls(config, fetch, (connection, parent), params.get("router"), remarks)

    @classmethod
    def of_folder(cls, folder: Path) -> "Source":
        if not (folder / FILE).is_file():
            raise InputError(
                f"{folder} has no {FILE}. Name a folder that `disrouter export` wrote."
            )
        config = CascadeConfig.parse((folder / FILE).read_bytes())
        if any(
            uri.startswith("models:/") for own in config.adapters.values() for uri in own.values()
        ):
            raise InputError(
                f"{folder} is a job's folder, with no adapters. Use `disrouter export`."
            )

        def located(model: str) -> str:
            inside = model.startswith(f"./{_MODELS}/")
            return str((folder / model).resolve()) if inside else model

        return cls(_relocated(config, located), lambda path, *_: folder / path)

    def router(self, wanted: str | None) -> str:
        routers = self.config.routers
        if (name := wanted or self.named or next(iter(routers))) not in routers:
            raise InputError(f"{name} cannot run live here. Choose from {', '.join(routers)}.")
        return name

    def describe(self, router: str) -> str:
        """What was taken, for the user."""
        run = f"run {self.config.run_id}" if self.config.run_id else "an export"
        return "\n".join(
            [f"Using {run}: pool {self.config.label}, router {router}.", *self.remarks]
        )

    def narrowed(self, members: Sequence[str] | None, aims: Mapping[str, float]) -> "Source":
        """With only some `members`, and with one of alpha, budget and keep as its default."""
        config = self.config.only(members) if members else self.config
        changes = {"budget": None, "keep": None, **aims} if aims else {}
        return replace(self, config=config.model_copy(update=changes))

    def open_adapter(self, member: str, kind: str, store: Store) -> Adapter | None:
        """Checked against the run's digest: a file may be swapped, or an address used again."""
        if (uri := self.config.adapters[member].get(kind)) is None:
            return None
        expected = self.config.adapter_digests.get(member, {}).get(kind)
        adapter = open_adapter(self.adapter(uri, kind, expected, store))[0]
        if expected not in (None, adapter.digest):
            raise InputError(
                f"{uri} is not the adapter that {member} had in this run. Restore it, or run again."
            )
        return adapter

    def export(
        self,
        folder: Path,
        router: str | None = None,
        copy_models: bool = True,
        store_dir: Path | None = None,
    ) -> str | None:
        """Returns its address in the registry. Of a local model, only what loads is copied."""
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} is not empty. Remove it, or choose another with to=FOLDER.")
        config, first = self.config, self.router(router)
        config.check_can_answer()
        revisions = {name: _current_revision(config, name) for name in config.members}
        with atomic(folder.resolve()) as scratch, TemporaryDirectory() as downloads:
            write_mlflow_model(scratch, math.nan if config.budget or config.keep else config.alpha)
            store = Store(store_dir if store_dir and store_dir.is_dir() else Path(downloads))
            copied: dict[str, str] = {}
            digests: dict[str, dict[str, str]] = {}

            def copy(files: list[Path], to: str) -> str:
                (scratch / to).mkdir(parents=True)
                for file in files:
                    shutil.copyfile(file, scratch / to / file.name)
                return f"./{to}"

            def adapter(member: str, kind: str) -> str:
                held = cast(Adapter, self.open_adapter(member, kind, store))
                digests.setdefault(member, {})[kind] = held.digest
                files = [held.path / name for name in FILES if (held.path / name).exists()]
                return copy(files, f"adapters/{member}/{kind}")

            def model(name: str) -> str:
                if not (copy_models and Path(name).is_absolute() and Path(name).is_dir()):
                    return name
                if name not in copied:
                    to = f"{_MODELS}/{len(copied)}/{Path(name).name}"
                    copied[name] = copy(model_files(Path(name)), to)
                return copied[name]

            adapters = {
                name: {kind: adapter(name, kind) for kind in own if kind in config.agents}
                for name, own in config.adapters.items()
            }
            changes: dict[str, Any] = {
                "adapters": adapters,
                "adapter_digests": digests,
                "revisions": revisions,
            }
            changes["routers"] = {first: config.routers[first]} | config.routers
            portable = _relocated(config, model).model_copy(update=changes)
            (scratch / FILE).write_text(portable.model_dump_json(), encoding="utf-8")
        return register(*self.run, folder, "-".join(config.members)) if self.run else None


def _current_revision(config: CascadeConfig, name: str) -> str:
    """That of a local model as it will be copied, which must be the one that the run had."""
    weights, then = config.members[name].weights_here, config.revisions[name]
    if not (weights and Path(weights).is_dir()):
        return then
    if not (identity := identify(weights)).has_revision(then):
        raise InputError(f"{weights} has changed since the run. Restore it, or run again.")
    return identity.revision


def _relocated(config: CascadeConfig, locate: Callable[[str], str]) -> CascadeConfig:
    def moved(member: Member) -> Member:
        if member.recorded:
            return member
        if not member.server:
            return member.model_copy(update={"model": locate(member.model)})
        if isinstance(member.weights, str):
            return member.model_copy(update={"weights": locate(member.weights)})
        return member

    members = {name: moved(member) for name, member in config.members.items()}
    return config.model_copy(update={"members": members})
