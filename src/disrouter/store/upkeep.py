"""Lists and prunes a store, sparing whatever a job is writing."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from disrouter.errors import DisrouterError, InputError, StoreError
from disrouter.files import PARTIAL_PREFIX, is_scratch, remove
from disrouter.store.adapters import open_adapter
from disrouter.store.failed import failed_keys
from disrouter.store.store import Store

FOLDERS = ("states", "graded", "fits", "checkpoints")
# A cache's files are written under no lock, so only age shows that a killed job left one.
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Holding:
    """One line of a store's listing: a model's replies, an adapter, or a cache folder."""

    kind: str
    model: str
    count: int
    size: int  # In bytes.
    path: Path | None = None
    adapter: str = ""  # The name of an adapter's folder.


def contents(store: Store) -> Iterator[Holding]:
    for model, count, size in store.replies.sizes():
        yield Holding("replies", model, count, size)
    adapters = map(_adapter, store.adapter_folders())
    yield from sorted(adapters, key=lambda holding: (holding.model, holding.kind))
    for name in FOLDERS:
        if sizes := _sizes(store.root / name):
            yield Holding(name, "", len(sizes), sum(sizes), store.root / name)


def prune_folder(store: Store, name: str) -> int:
    """Empties one of `FOLDERS`, and clears up after killed jobs. Returns the bytes freed."""
    if name == "checkpoints":
        _refuse_while_busy(store)
    # The folders stay, since a job may be about to write in one.
    files = (path for path in (store.root / name).rglob("*") if path.is_file())
    return _remove([*(p for p in files if not is_scratch(p)), *_abandoned(store)])


def prune_model(store: Store, model: str) -> int:
    """Removes all of one model's replies and adapters. Returns the bytes freed."""
    held = _held_of(store, model)
    _refuse_while_busy(store)
    before = store.replies.path.stat().st_size
    store.replies.delete(model)
    folders = [store.graded.folder(model), store.reported_models.folder(model)]
    freed = _remove([*(holding.path for holding in held if holding.path), *folders])
    return freed + before - store.replies.path.stat().st_size


def prune_adapter(store: Store, name: str) -> int:
    """Removes one adapter, given by its folder or that folder's name. Returns the bytes freed."""
    if (folder := store.adapter_dir(Path(name).name)) not in store.adapter_folders():
        raise InputError(f"The store has no adapter {name!r}. `disrouter store` lists them.")
    _refuse_while_busy(store)
    return _remove([folder])


def prune_failed(store: Store, model: str | None) -> int:
    """Removes the results that may be failures, of one model or of all. Returns their number.

    The tables in `graded/` that were made from them lapse, since their checksums no longer match.
    """
    if model is not None:
        _held_of(store, model)
    _refuse_while_busy(store)
    models = [name for name, _, _ in store.replies.sizes() if model in (None, name)]
    keys = [key for name in models for key in failed_keys(store, name)]
    store.replies.forget(keys)
    return len(keys)


def _held_of(store: Store, model: str) -> list[Holding]:
    if not (model and (held := [own for own in contents(store) if own.model == model])):
        raise InputError(
            f"The store holds nothing of {model!r}. `disrouter store` lists its models."
        )
    return held


def _refuse_while_busy(store: Store) -> None:
    if store.is_busy():
        raise StoreError(f"A job is working in {store.root}, and may need that. Let it end first.")


def _abandoned(store: Store) -> Iterator[Path]:
    """The scratch files and folders of writes that will never be finished."""
    for path in [] if store.is_busy() else store.root.rglob(f"{PARTIAL_PREFIX}*"):
        with suppress(FileNotFoundError):
            age = time.time() - path.stat().st_mtime
            if is_scratch(path) and age > _ABANDONED_SECONDS:
                yield path


def _remove(paths: Iterable[Path]) -> int:
    freed = 0
    for path in paths:
        freed += sum(_sizes(path))
        remove(path)
    return freed


def _adapter(folder: Path) -> Holding:
    try:
        manifest = open_adapter(folder)[1]
        kind, model = f"adapter ({manifest.method})", manifest.model
    except DisrouterError:
        kind, model = "adapter (unreadable)", ""
    return Holding(kind, model, 1, sum(_sizes(folder)), folder, folder.name)


def _sizes(path: Path) -> list[int]:
    """The size of a file, or of each file in a folder, but for any that a job renames meanwhile."""
    sizes = []
    for file in path.rglob("*") if path.is_dir() else [path]:
        with suppress(FileNotFoundError):
            if file.is_file():
                sizes.append(file.stat().st_size)
    return sizes
