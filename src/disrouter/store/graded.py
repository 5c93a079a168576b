"""Tables worked out from stored replies: a cache, so that a sweep does not grade them again."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import pandas as pd
from pyarrow import ArrowException

from disrouter.files import atomic
from disrouter.hashing import digest, digest_files


class Graded:
    """A folder of graded tables as Parquet files, by model and key."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def folder(self, model: str) -> Path:
        return self.root / digest(model)

    def get(self, model: str, key: str) -> pd.DataFrame | None:
        with suppress(OSError, ArrowException):
            return pd.read_parquet(self._path(model, key))
        return None

    def put(self, model: str, key: str, table: pd.DataFrame) -> None:
        with atomic(self._path(model, key)) as scratch:
            table.to_parquet(scratch, compression="zstd")

    def _path(self, model: str, key: str) -> Path:
        return self.folder(model) / f"{digest(_package_digest(), key)}.parquet"


@cache
def _package_digest() -> str:
    """A digest of this package's code, so that any change to grader or prompts is a cache miss."""
    return digest_files(Path(__file__).parents[1].rglob("*.py"))
