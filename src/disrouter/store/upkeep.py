"""Lists and prunes a store."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from disrouter.errors import DisrouterError, InputError
from disrouter.files import PARTIAL_PREFIX, remove
from disrouter.store.adapters import open_adapter
from disrouter.store.store import Store

FOLDERS = ("states", "graded", "fits", "checkpoints")


@dataclass(frozen=True)
class Holding:
    """One line of a store's listing: a model's replies, an adapter, or a cache folder."""

    kind: str
    model: str
    count: int
    size: int  # In bytes.
    path: Path | None = None


def contents(store: Store) -> Iterator[Holding]:
    for model, count, size in store.replies.sizes():
        yield Holding("replies", model, count, size)
    adapters = map(_adapter, sorted(store.root.glob("adapters/*")))
    yield from sorted(adapters, key=lambda holding: (holding.model, holding.kind))
    for name in FOLDERS:
        if sizes := _sizes(store.root / name):
            yield Holding(name, "", len(sizes), sum(sizes), store.root / name)


def prune(store: Store, what: str, model: str | None) -> int:
    """Removes one of `FOLDERS`, or one model's replies and adapters. Returns the bytes freed."""
    before = sum(_sizes(store.root))
    if model is None:
        doomed = [store.root / what, *store.root.glob(f"**/{PARTIAL_PREFIX}*")]
    else:
        held = [holding for holding in contents(store) if holding.model == model]
        if not held:
            raise InputError(
                f"The store holds nothing of {model!r}. `disrouter store` lists its models."
            )
        doomed = [holding.path for holding in held if holding.path]
        doomed.append(store.graded.folder(model))
        store.replies.delete(model)
    for path in doomed:
        remove(path)
    return before - sum(_sizes(store.root))


def _adapter(folder: Path) -> Holding:
    try:
        manifest = open_adapter(folder)[1]
        kind, model = f"adapter ({manifest.method})", manifest.model
    except DisrouterError:
        kind, model = "adapter (unreadable)", ""
    return Holding(kind, model, 1, sum(_sizes(folder)), folder)


def _sizes(folder: Path) -> list[int]:
    return [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
