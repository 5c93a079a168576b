"""The model that each server reported when its first reply was stored."""

from pathlib import Path

from filelock import FileLock

from disrouter.files import atomic
from disrouter.hashing import digest


class ReportedModels:
    """A folder with one small text file for each served model and address."""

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
