"""One split of a data set, from the hub or from a local mirror. Neither falls back to the other.

A download is saved inside the `datasets` cache in a mirror's layout and read from there, so that
both give the same queries, and a push to the hub cannot change a sweep midway.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from disrouter.errors import InputError, first_line
from disrouter.support.files import atomic
from disrouter.support.hub import hub_errors
from disrouter.support.progress import log
from disrouter.support.tables import Wanted, column_name, read_parquet, too_large

HUB_TIMEOUT_SECONDS = 5
# The most that one file or split of questions may hold, on disk and once it is read.
MOST_BYTES = 1 << 30
FETCH_AGAIN = "Delete it and fetch it again with `disrouter mirror`."
_READER_OPTIONS: dict[str, dict[str, Any]] = {
    "csv": {"keep_default_na": False},  # Otherwise an option that reads "None" would be lost.
    "parquet": {"batch_size": 1000},  # Otherwise a row group of any size is unpacked at once.
}


@dataclass(frozen=True)
class HubSplit:
    """One split of a data set on the hub, kept locally as a Parquet file."""

    task: str
    hub_id: str
    config: str | None
    split: str
    revision: str | None
    place: str  # The file's path within a mirror.
    check: Callable[[pa.Table], object] = len  # Converts the rows, or raises ValueError.
    is_read: Wanted = bool  # Which columns count towards the size limit; by default, all.

    def locate(self, root: Path | None) -> Path:
        if root is None:
            return self._from_hub()
        path = root / self.place
        if not path.is_file():
            raise InputError(
                f"{path} is missing. Fetch it with `disrouter mirror dir={root}`, point data.root "
                f"at a mirror that has it, or leave {self.task} out of benchmarks."
            )
        return path

    def read(self, path: Path) -> Any:
        """Reads the file, and returns the result of `check` on its rows."""
        try:
            table = read_parquet(path, self._is_read, MOST_BYTES)
        except (pa.ArrowException, OSError) as error:
            problem = f"{path} cannot be read as Parquet ({first_line(error)})"
            raise InputError(f"{problem}. {FETCH_AGAIN}") from None
        try:
            return self.check(table)
        except ValueError as error:
            problem = f"{path} is not a labelled split in the columns of {self.hub_id} ({error})"
            raise InputError(f"{problem}. {FETCH_AGAIN}") from error

    def save(self, folder: Path, root: Path | None) -> None:
        """Adds the split to the mirror in `folder`, or checks the copy that is there."""
        copy = folder / self.place
        if copy.is_file():
            self.read(copy)
            return
        # A mirror cannot be filled from itself.
        original = self.locate(None if root == folder else root)
        self.read(original)
        if original != copy:
            with atomic(copy) as scratch:
                scratch.write_bytes(original.read_bytes())

    def _from_hub(self) -> Path:
        import datasets

        path = Path(datasets.config.HF_DATASETS_CACHE).expanduser() / "disrouter" / self.place
        if path.is_file():
            return path
        datasets.disable_progress_bars()
        fix = "Set data.root to a local mirror (docs/data.md)"
        with (
            hub_errors(
                f"Cannot load {self.hub_id} from the Hugging Face hub",
                f"{fix}, or run experiment=demo, which needs no data.",
            ),
            atomic(path) as scratch,
            TemporaryDirectory(
                prefix="partial-", dir=path.parent, ignore_cleanup_errors=True
            ) as downloads,
        ):
            try:
                table = self._download(downloads)
                self._check_size(table)
                self.check(table)  # So that bad rows are never kept.
            except InputError:
                raise
            except (_Unusable, ValueError, datasets.exceptions.DatasetsError) as error:
                cause: BaseException = error
                if isinstance(error.__cause__, OSError | pa.ArrowException):
                    cause = error.__cause__
                if isinstance(cause, OSError):  # A network or disk error that `datasets` wrapped.
                    raise cause from None
                raise InputError(
                    f"{self.hub_id} ({self.config or 'default'}, {self.split}) is not as disrouter "
                    f"expects it ({first_line(cause)}). Check the `subset` and `splits` of a task "
                    f"of your own, or leave {self.task} out of benchmarks."
                ) from error
            pq.write_table(table, scratch)
            del table  # It maps files in `downloads`, which can then be deleted.
        return path

    def _is_read(self, column: str) -> bool:
        return self.is_read(column_name(column))

    def _check_size(self, table: pa.Table) -> None:
        columns = [name for name in table.column_names if self._is_read(name)]
        if table.select(columns).nbytes > MOST_BYTES:
            raise too_large(f"{self.hub_id} ({self.split})", MOST_BYTES)

    def _download(self, scratch: str) -> pa.Table:
        import datasets

        builder = _builder(self.hub_id, self.config, self.revision)
        split = self.split
        files = builder.config.data_files
        offered = files or builder.info.splits
        if split not in offered:
            raise _Unusable(f"it has no such split, only {', '.join(map(str, offered))}")
        if not files:  # Offline, `datasets` offers what an earlier `load_dataset` cached.
            return builder.as_dataset(split).data.table
        log.info("Downloading %s (%s, %s)", self.hub_id, self.config or "default", split)
        # Asked for by the repository's name, `datasets` would download every split.
        return datasets.load_dataset(
            builder.name,
            data_files={split: list(files[split])},
            split=split,
            cache_dir=scratch,
            keep_in_memory=False,
            **_READER_OPTIONS.get(builder.name, {}),
        ).data.table


class _Unusable(Exception):
    """The hub answered, but the repository does not hold the split in a form that loads."""


@cache
def _builder(hub_id: str, config: str | None, revision: str | None) -> Any:
    import datasets
    from huggingface_hub import dataset_info

    offline = datasets.config.HF_HUB_OFFLINE
    if not offline:
        # `datasets` retries for minutes, so first try the hub with a short timeout. Pinning the
        # commit also stops `datasets` from contacting the data viewer, which is another host.
        revision = dataset_info(hub_id, revision=revision, timeout=HUB_TIMEOUT_SECONDS).sha
    try:
        return datasets.load_dataset_builder(hub_id, config, revision=revision)
    except (ValueError, RuntimeError) as error:  # No such config; a loading script.
        if offline:
            raise FileNotFoundError(first_line(error)) from error
        raise _Unusable(first_line(error)) from error
