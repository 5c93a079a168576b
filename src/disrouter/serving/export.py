"""Writes a run's cascade as one folder that needs no store or database, and registers it."""

import filecmp
import math
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from disrouter.artifacts.cascade_file import FILE, CascadeConfig
from disrouter.artifacts.model_card import CARD
from disrouter.engines.identity import identify, model_files
from disrouter.errors import InputError
from disrouter.serving.source import MODELS, Source, relocated
from disrouter.store import Store
from disrouter.store.adapters import FILES
from disrouter.support.files import atomic
from disrouter.support.hashing import digest
from disrouter.tracking.connection import Connection
from disrouter.tracking.mlflow_export import register, registered_address, write_mlflow_model
from disrouter.types import Adapter


class _Contents:
    """What an export holds: its config, and the files to copy, by their paths in the folder."""

    def __init__(self, source: Source, router: str, store: Store, copy_models: bool) -> None:
        self.files: dict[str, Path] = {}
        self._model_places: dict[str, str] = {}
        config = source.config
        revisions = {name: _current_revision(config, name) for name in config.members}
        adapters: dict[str, dict[str, str]] = {member: {} for member in config.adapters}
        digests: dict[str, dict[str, str]] = {}
        for member, addresses in config.adapters.items():
            live_kinds = [kind for kind in addresses if kind in config.agents]
            for kind in live_kinds:
                adapter = cast(Adapter, source.open_adapter(member, kind, store))
                adapters[member][kind] = self._add_adapter(adapter, f"adapters/{member}/{kind}")
                digests.setdefault(member, {})[kind] = adapter.digest
        if copy_models:
            config = relocated(config, self._add_model)
        changes = {
            "adapters": adapters,
            "adapter_digests": digests,
            "revisions": revisions,
            # The first is the folder's default.
            "routers": {router: config.routers[router]} | config.routers,
        }
        self.config = config.model_copy(update=changes)
        self.text = self.config.model_dump_json()

    def write(self, folder: Path) -> None:
        has_a_target = self.config.budget or self.config.keep
        write_mlflow_model(folder, math.nan if has_a_target else self.config.alpha)
        for place, file in self.files.items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / place)
        (folder / FILE).write_text(self.text, encoding="utf-8")

    def are_in(self, folder: Path) -> bool:
        if (folder / FILE).read_bytes() != self.text.encode():
            return False
        for place, file in self.files.items():
            if not (folder / place).is_file():
                return False
            # A later job may have put another verdict on an adapter's card.
            if file.name != CARD and not filecmp.cmp(file, folder / place, shallow=False):
                return False
        return True

    def _add_adapter(self, adapter: Adapter, place: str) -> str:
        for name in FILES:
            if (adapter.path / name).exists():
                self.files[f"{place}/{name}"] = adapter.path / name
        return f"./{place}"

    def _add_model(self, model: str) -> str:
        """The model's address in the export. Of a local one, only what loads is copied."""
        path = Path(model)
        if not (path.is_absolute() and path.is_dir()):
            return model
        new_place = f"{MODELS}/{len(self._model_places)}/{path.name}"
        place = self._model_places.setdefault(model, new_place)
        for file in model_files(path):
            self.files[f"{place}/{file.name}"] = file
        return f"./{place}"


def export_cascade(
    source: Source, folder: Path, router: str, copy_models: bool, store_dir: Path
) -> str:
    """Returns the export's address in the registry.

    A folder that holds this very export is left as it is, so an interrupted export can be repeated.
    """
    not_empty = InputError(f"{folder} is not empty. Remove it, or choose another with to=FOLDER.")
    is_taken = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    if is_taken and not (folder / FILE).is_file():
        raise not_empty
    if source.reference and not (source.config.budget or source.config.keep):
        raise InputError(
            f"This run's scores are agreement with {source.reference}, which flatters that "
            "member and misleads α. Export by keep= or budget=."
        )
    source.config.check_can_answer()
    with TemporaryDirectory() as downloads:
        store = Store(store_dir if store_dir.is_dir() else Path(downloads))
        contents = _Contents(source, router, store, copy_models)
        if not is_taken:
            with atomic(folder.resolve()) as scratch:
                contents.write(scratch)
        elif not contents.are_in(folder):
            raise not_empty

    connection = cast(Connection, source.connection)
    run_id = source.config.run_id
    contents_digest = digest(contents.text)
    if is_taken:
        address = registered_address(connection, run_id, contents_digest)
        if address:
            return address
    name = "-".join(source.config.members)
    return register(connection, run_id, folder, name, contents_digest)


def _current_revision(config: CascadeConfig, name: str) -> str:
    """That of a local model as it will be copied, which must be the one that the run had."""
    weights = config.members[name].weights_here
    if not (weights and Path(weights).is_dir()):
        return config.revisions[name]
    identity = identify(weights)
    if not identity.has_revision(config.revisions[name]):
        raise InputError(f"{weights} has changed since the run. Restore it, or run again.")
    return identity.revision
