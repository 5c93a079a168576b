"""Where a cascade comes from, a run or an exported folder, and how the one becomes the other."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from disrouter.config import Member
from disrouter.engines.identity import model_files
from disrouter.errors import InputError
from disrouter.files import atomic
from disrouter.serving.config import FILE, CascadeConfig
from disrouter.store import Store
from disrouter.store.adapters import FILES
from disrouter.tracking.connection import Connection
from disrouter.tracking.mlflow_export import register, write_mlflow_model
from disrouter.tracking.registry import Registry
from disrouter.tracking.search import read_artifact

_MODELS = "models"


@dataclass(frozen=True)
class Source:
    """A cascade's config, and where its adapters are. Its first router and its α are defaults."""

    config: CascadeConfig
    # Gives the folder of one of the config's adapters.
    adapter: Callable[[str, Store], Path]
    run: tuple[Connection, str] | None = None
    # That of a child run, which may be one that cannot run live.
    named: str | None = None

    @classmethod
    def of_run(cls, run_id: str | None, uri: str | None, experiment: str | None) -> "Source":
        connection = Connection(uri, create=False)
        text, parent, params = read_artifact(connection, run_id, FILE, experiment)
        config = _relocated(CascadeConfig.parse(text), connection.located)
        config = config.model_copy(update={"alpha": float(params.get("alpha", config.alpha))})
        return cls(
            config, Registry(connection, "").fetch, (connection, parent), params.get("router")
        )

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

        return cls(_relocated(config, located), lambda path, _: folder / path)

    def router(self, wanted: str | None) -> str:
        routers = self.config.routers
        if (name := wanted or self.named or next(iter(routers))) not in routers:
            raise InputError(f"{name} cannot run live here. Choose from {', '.join(routers)}.")
        return name

    def export(
        self, folder: Path, router: str | None = None, copy_models: bool = True
    ) -> str | None:
        """Returns its address in the registry. Of a local model, only what loads is copied."""
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} is not empty. Remove it, or choose another with to=FOLDER.")
        config, first = self.config, self.router(router)
        with atomic(folder.resolve()) as scratch, TemporaryDirectory() as downloads:
            write_mlflow_model(scratch, config.alpha)
            store = Store(Path(downloads))
            copied: dict[str, str] = {}

            def copy(files: list[Path], to: str) -> str:
                (scratch / to).mkdir(parents=True)
                for file in files:
                    shutil.copyfile(file, scratch / to / file.name)
                return f"./{to}"

            def adapter(uri: str, to: str) -> str:
                held = self.adapter(uri, store)
                return copy([held / name for name in FILES if (held / name).exists()], to)

            def model(name: str) -> str:
                if not (copy_models and Path(name).is_absolute() and Path(name).is_dir()):
                    return name
                if name not in copied:
                    to = f"{_MODELS}/{len(copied)}/{Path(name).name}"
                    copied[name] = copy(model_files(Path(name)), to)
                return copied[name]

            adapters = {
                name: {
                    kind: adapter(uri, f"adapters/{name}/{kind}")
                    for kind, uri in own.items()
                    if kind in config.agents
                }
                for name, own in config.adapters.items()
            }
            routers = {first: config.routers[first]} | config.routers
            portable = _relocated(config, model).model_copy(
                update={"adapters": adapters, "routers": routers}
            )
            (scratch / FILE).write_text(portable.model_dump_json(), encoding="utf-8")
        return register(*self.run, folder, "-".join(config.members)) if self.run else None


def _relocated(config: CascadeConfig, locate: Callable[[str], str]) -> CascadeConfig:
    def moved(member: Member) -> Member:
        if not member.server:
            return member.model_copy(update={"model": locate(member.model)})
        if isinstance(member.weights, str):
            return member.model_copy(update={"weights": locate(member.weights)})
        return member

    members = {name: moved(member) for name, member in config.members.items()}
    return config.model_copy(update={"members": members})
