"""Lists and prunes a store, sparing whatever a job is writing."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from disrouter.errors import DisrouterError, InputError, StoreError
from disrouter.grading import is_rejection
from disrouter.grading.markers import stated_answers
from disrouter.store.adapters import open_adapter
from disrouter.store.results import UNREAD, VETTED, Values
from disrouter.store.store import Store
from disrouter.support.files import PARTIAL_PREFIX, is_scratch, remove
from disrouter.types import Finish

FOLDERS = ("states", "graded", "fits", "checkpoints")
# A cache's files are written under no lock, so only age shows that a killed job left one.
_ABANDONED_SECONDS = 3600
# Three words or more, and no mark that closes a sentence. A bare answer is seldom that long.
_ENDS_MID_SENTENCE = re.compile(r"\s*(?:\S+\s+){2}.*[^.!?。\"”')\]}*$`]", re.DOTALL)
# A timing names a server by the digest of its address, and this machine in words.
_A_SERVER = re.compile(r"[0-9a-f]{32}")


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
    adapters = [_adapter_holding(folder) for folder in store.adapter_folders()]
    yield from sorted(adapters, key=lambda holding: (holding.model, holding.kind))
    for name in FOLDERS:
        sizes = _sizes(store.root / name)
        if sizes:
            yield Holding(name, "", len(sizes), sum(sizes), store.root / name)


def prune_folder(store: Store, name: str) -> int:
    """Empties one of `FOLDERS`, and clears up after killed jobs. Returns the bytes freed."""
    if name == "checkpoints":
        _refuse_while_busy(store)
    # The folders stay, since a job may be about to write in one.
    folder = store.root / name
    paths = [path for path in folder.rglob("*") if path.is_file() and not is_scratch(path)]
    paths += _abandoned(store)
    return _remove(paths)


def prune_model(store: Store, model: str) -> int:
    """Removes all of one model's replies and adapters. Returns the bytes freed."""
    holdings = _require_holdings(store, model)
    _refuse_while_busy(store)
    before = store.replies.path.stat().st_size
    store.replies.delete(model)
    folders = [holding.path for holding in holdings if holding.path]
    folders.append(store.graded.folder(model))
    folders.append(store.reported_models.folder(model))
    freed = _remove(folders)
    return freed + before - store.replies.path.stat().st_size


def prune_adapter(store: Store, name: str) -> int:
    """Removes one adapter, given by its folder or that folder's name. Returns the bytes freed."""
    folder = store.adapter_dir(Path(name).name)
    if folder not in store.adapter_folders():
        raise InputError(f"The store has no adapter {name!r}. `disrouter store` lists them.")
    _refuse_while_busy(store)
    return _remove([folder])


def prune_failed(store: Store, model: str | None) -> int:
    """Removes the results that may be failures, of one model or of all. Returns their number.

    The tables in `graded/` that were made from them lapse, since their checksums no longer match.
    """
    if model is not None:
        _require_holdings(store, model)
    _refuse_while_busy(store)
    keys = []
    for name, _, _ in store.replies.sizes():
        if model is None or name == model:
            keys += _failed_keys(store, name)
    store.replies.forget(keys)
    return len(keys)


def _failed_keys(store: Store, model: str) -> list[str]:
    """The keys of a model's refused and empty replies, and of the verdicts that it did not give.

    Early releases did not record a server's failures, so theirs are told by their looks.
    """
    devices = [timing.device for timing in store.timings.read() if timing.model == model]
    was_served = any(_A_SERVER.fullmatch(device) for device in devices)
    keys = []
    for key, values in store.replies.each(model):
        is_unvetted = was_served and VETTED not in values
        if _is_unanswered(values) or (is_unvetted and _looks_failed(values)):
            keys.append(key)
    return keys


def _is_unanswered(values: Values) -> bool:
    if "finish" not in values:
        return UNREAD in values
    # A reply that was paused for its hidden state may rightly have no text yet.
    is_empty = not values["text"].strip() and values["finish"] != Finish.PAUSED
    return is_empty or Finish(values["finish"]) == Finish.REFUSED


def _looks_failed(values: Values) -> bool:
    # A 5xx that mentioned the context had the passage shortened.
    if values.get("shortened"):
        return True
    # A query that was turned away got a verdict of 0, for which no tokens were read.
    if "finish" not in values:
        return not (values["probability"] or values["prompt_tokens"])
    # A reply that broke off was stored as one that had ended.
    text = values["text"]
    is_concluded = stated_answers(text) or is_rejection(text)
    has_ended = values["finish"] == Finish.END
    return has_ended and not is_concluded and _ENDS_MID_SENTENCE.fullmatch(text) is not None


def _require_holdings(store: Store, model: str) -> list[Holding]:
    """What the store holds of a model. Raises if that is nothing."""
    holdings = []
    if model:  # An empty name would match the cache folders, which belong to no model.
        holdings = [holding for holding in contents(store) if holding.model == model]
    if not holdings:
        raise InputError(
            f"The store holds nothing of {model!r}. `disrouter store` lists its models."
        )
    return holdings


def _refuse_while_busy(store: Store) -> None:
    if store.is_busy():
        raise StoreError(f"A job is working in {store.root}, and may need that. Let it end first.")


def _abandoned(store: Store) -> Iterator[Path]:
    """The scratch files and folders of writes that will never be finished."""
    if store.is_busy():
        return
    for path in store.root.rglob(f"{PARTIAL_PREFIX}*"):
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


def _adapter_holding(folder: Path) -> Holding:
    try:
        _, manifest = open_adapter(folder)
        kind = f"adapter ({manifest.method})"
        model = manifest.model
    except DisrouterError:
        kind = "adapter (unreadable)"
        model = ""
    size = sum(_sizes(folder))
    return Holding(kind, model, count=1, size=size, path=folder, adapter=folder.name)


def _sizes(path: Path) -> list[int]:
    """The size of a file, or of each file in a folder, except any that a job renames meanwhile."""
    files: Iterable[Path] = [path]
    if path.is_dir():
        files = path.rglob("*")
    sizes = []
    for file in files:
        with suppress(FileNotFoundError):
            if file.is_file():
                sizes.append(file.stat().st_size)
    return sizes
