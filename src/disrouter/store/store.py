"""The store's folder layout."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from itertools import cycle
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.numpy import load, save

from disrouter.store.adapters import MANIFEST
from disrouter.store.graded import Graded
from disrouter.store.replies import Replies
from disrouter.store.timings import Timings
from disrouter.support.files import atomic, is_scratch
from disrouter.support.hashing import digest
from disrouter.support.progress import log

REPLIES = "replies.sqlite"
FITS_VERSION = 1
_WAIT_SECONDS = 0.5
Arrays = dict[str, np.ndarray]


class Store:
    """The folder that keeps every reply, adapter and fitted router, so that each is made once."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        self.replies = Replies(self.root / REPLIES)
        self.graded = Graded(self.root / "graded" / "v1", self.replies)
        self.timings = Timings(self.root / "timings" / "v1.jsonl")
        self.reported_models = ReportedModels(self.root / "reported")
        self._keeps_arrays = True

    def without_arrays(self) -> "Store":
        """A view in which `arrays` always computes, and keeps nothing."""
        view = copy(self)
        view._keeps_arrays = False
        return view

    def adapter_dir(self, key: str) -> Path:
        return self.root / "adapters" / key

    def adapter_folders(self) -> list[Path]:
        return sorted(path for path in self.root.glob("adapters/*") if not is_scratch(path))

    def find_adapter(self, **wanted: str | None) -> Path | None:
        """The first adapter whose manifest has these values, such as a `model` or a `digest`."""
        for folder in self.adapter_folders():
            with suppress(OSError, ValueError, KeyError):
                manifest = json.loads((folder / MANIFEST).read_bytes())
                if all(manifest[name] == value for name, value in wanted.items()):
                    return folder
        return None

    def former_revisions(self, revision: str, found_now: tuple[str, ...]) -> tuple[str, ...]:
        """The digests that earlier releases gave a model's folder.

        They depend on files that do not matter, so the first that are seen are kept.
        """
        path = self.root / "revisions" / f"{digest(revision)}.txt"
        if found_now and not path.exists():
            with atomic(path) as scratch:
                scratch.write_text(" ".join(found_now))
        revisions = []
        if path.exists():
            revisions += path.read_text().split()
        revisions += found_now
        return tuple(dict.fromkeys(revisions))

    def checkpoint(self, key: str) -> Path:
        return self.root / "checkpoints" / f"{key}.safetensors"

    def states_dir(self, key: str) -> Path:
        return self.root / "states" / key

    def arrays(self, key: str, work: str, compute: Callable[[], Arrays]) -> Arrays:
        """The arrays under `key`, such as a router's fit; computed if missing or unreadable."""
        if not self._keeps_arrays:
            return compute()
        path = self.root / "fits" / f"v{FITS_VERSION}" / f"{key}.safetensors"
        with self.lock(key, work):
            with suppress(FileNotFoundError, SafetensorError):
                return load(path.read_bytes())
            arrays = {name: np.ascontiguousarray(array) for name, array in compute().items()}
            with atomic(path) as scratch:
                scratch.write_bytes(save(arrays))
            return arrays

    def is_busy(self) -> bool:
        """Whether a job holds a lock, as it does while it calls a model, trains or fits."""
        try:
            for path in self.root.glob("locks/*.lock"):
                with FileLock(path, timeout=0):
                    pass
        except Timeout:
            return True
        return False

    @contextmanager
    def lock_any(self, keys: Sequence[str]) -> Iterator[int]:
        """Holds whichever of these keys' locks is free first, and yields that key's position."""
        locks = [FileLock(self.root / "locks" / f"{digest(key)}.lock") for key in keys]
        for lock in cycle(locks):
            with suppress(Timeout):
                lock.acquire(timeout=_WAIT_SECONDS)
                break
        try:
            yield locks.index(lock)
        finally:
            lock.release()

    @contextmanager
    def lock(self, key: str, work: str) -> Iterator[None]:
        """Holds the lock for `key` across jobs. `work` names the work in the log while waiting."""
        lock = FileLock(self.root / "locks" / f"{key}.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            log.info("%s: waiting for another job that is doing the same", work)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()


class ReportedModels:
    """The model that each server reported when its first reply was stored.

    It is a folder with one small text file for each served model and address.
    """

    def __init__(self, root: Path) -> None:
        self.root = root

    def folder(self, model: str) -> Path:
        return self.root / digest(model)

    def first(self, model: str, key: str, reported: str) -> str:
        """The name that is on record under `key`. If there is none, `reported` goes on record."""
        path = self.folder(model) / f"{key}.txt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    with atomic(path) as scratch:
                        scratch.write_bytes(reported.encode())
        return path.read_bytes().decode()
