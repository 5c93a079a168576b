"""Where a cascade is loaded from: a run in MLflow, or a folder that `export` wrote."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from disrouter.artifacts.cascade_file import FILE, CascadeConfig
from disrouter.config import DEFAULT_KEEP, Member
from disrouter.errors import InputError
from disrouter.serving.live_router import Aim
from disrouter.store import Store
from disrouter.store.adapters import open_adapter
from disrouter.tracking.connection import Connection
from disrouter.tracking.registry import Registry
from disrouter.tracking.search import job_run_of, read_artifact
from disrouter.types import Adapter

# The folder in an export that holds copies of local models.
MODELS = "models"
_CLOCK_SKEW_MS = 60_000


@dataclass(frozen=True)
class Source:
    """A cascade's config, and where its adapters are. Its first router and its α are defaults."""

    config: CascadeConfig
    # Gives the folder of one of the config's adapters, from its address, kind and any digest.
    find_adapter: Callable[[str, str, str | None, Store], Path]
    # For a run: the tracking store that has it.
    connection: Connection | None = None
    # For a child run: its router, which may be one that cannot run live.
    childs_router: str | None = None
    remarks: Sequence[str] = ()
    # The member whose answers stood in for its run's golds.
    reference: str | None = None

    @classmethod
    def of_run(cls, run_id: str | None, uri: str | None, experiment: str | None) -> "Source":
        connection = Connection(uri, create=False)
        text, parent, params, remarks = read_artifact(connection, run_id, FILE, experiment)
        config = relocated(CascadeConfig.parse(text), connection.located)
        alpha = float(params.get("alpha", config.alpha))
        config = config.model_copy(update={"alpha": alpha, "run_id": parent})
        reference = params.get("reference")
        if reference and not (config.budget or config.keep):
            config = config.model_copy(update=dict([DEFAULT_KEEP]))
        registry = Registry(connection, "")

        def fetch(address: str, kind: str, digest: str | None, store: Store) -> Path:
            if digest:
                found = registry.fetch_by_digest(digest, kind, store)
                return found or registry.fetch(address, store)
            # Formats 1 and 2 recorded no digests, but their adapters were registered as they ran.
            ended = job_run_of(connection, parent).info.end_time
            return registry.fetch(address, store, ended and ended + _CLOCK_SKEW_MS)

        return cls(config, fetch, connection, params.get("router"), remarks, reference)

    @classmethod
    def of_folder(cls, folder: Path) -> "Source":
        if not (folder / FILE).is_file():
            raise InputError(
                f"{folder} has no {FILE}. Name a folder that `disrouter export` wrote."
            )
        config = CascadeConfig.parse((folder / FILE).read_bytes())
        for addresses in config.adapters.values():
            if any(address.startswith("models:/") for address in addresses.values()):
                raise InputError(
                    f"{folder} is a job's folder, with no adapters. Use `disrouter export`."
                )

        def located(model: str) -> str:
            if model.startswith(f"./{MODELS}/"):
                return str((folder / model).resolve())
            return model

        return cls(relocated(config, located), lambda path, *_: folder / path)

    def router(self, wanted: str | None) -> str:
        """The name of the router to serve. `best_single` is added when the file is parsed."""
        routers = self.config.routers
        name = wanted or self.childs_router or next(iter(routers))
        if name not in routers:
            raise InputError(f"{name} cannot run live here. Choose from {', '.join(routers)}.")
        return name

    def describe(self, router: str) -> str:
        """What was taken, for the user."""
        run = f"run {self.config.run_id}" if self.config.run_id else "an export"
        taken = f"Using {run}: pool {self.config.label}, router {router}."
        return "\n".join([taken, *self.remarks])

    def narrowed(self, members: Sequence[str] | None, aim: Aim | None) -> "Source":
        """With only some `members`, and with `aim` as its default."""
        config = self.config
        if members:
            config = config.only(members)
        if aim:
            config = config.model_copy(update={"budget": None, "keep": None, aim.name: aim.value})
        return replace(self, config=config)

    def open_adapter(self, member: str, kind: str, store: Store) -> Adapter | None:
        """Checked against the run's digest: a file may be swapped, or an address used again."""
        address = self.config.adapters[member].get(kind)
        if address is None:
            return None
        expected = self.config.adapter_digests.get(member, {}).get(kind)
        adapter, _ = open_adapter(self.find_adapter(address, kind, expected, store))
        if expected not in (None, adapter.digest):
            raise InputError(
                f"{address} is not the adapter that {member} had in this run. Restore it, or run "
                "again."
            )
        return adapter


def relocated(config: CascadeConfig, locate: Callable[[str], str]) -> CascadeConfig:
    """The config with each model's weights where `locate` says that they are."""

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
