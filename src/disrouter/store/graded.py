"""Tables worked out from stored replies: a cache, so that a sweep does not grade them again."""

from functools import cache
from pathlib import Path

import pandas as pd
from pyarrow import ArrowException

from disrouter.store.replies import Replies
from disrouter.support.files import atomic
from disrouter.support.hashing import digest, digest_files


class Graded:
    """A folder of graded tables as Parquet files, by model and key.

    Each records a checksum of its model's replies, and is used only while the store has those.
    """

    def __init__(self, root: Path, replies: Replies) -> None:
        self.root = root
        self._replies = replies
        self._checksums: dict[str, list[int]] = {}

    def folder(self, model: str) -> Path:
        return self.root / digest(model)

    def get(self, model: str, key: str) -> pd.DataFrame | None:
        try:
            table = pd.read_parquet(self._path(model, key))
        except (OSError, ArrowException):
            return None
        count, checksum = table.attrs["replies"]
        if len(self._checksums.get(model, ())) <= count:
            self._checksums[model] = self._replies.checksums(model)
        return table if self._checksums[model][count : count + 1] == [checksum] else None

    def put(self, model: str, key: str, table: pd.DataFrame) -> None:
        checksums = self._checksums[model] = self._replies.checksums(model)
        table.attrs["replies"] = [len(checksums) - 1, checksums[-1]]
        with atomic(self._path(model, key)) as scratch:
            table.to_parquet(scratch, compression="zstd")

    def _path(self, model: str, key: str) -> Path:
        return self.folder(model) / f"{digest(_package_digest(), key)}.parquet"


@cache
def _package_digest() -> str:
    """A digest of this package's code, so that any change to grader or prompts is a cache miss."""
    return digest_files(Path(__file__).parents[1].rglob("*.py"))
