"""Reads a benchmark's split from the hub or from a local mirror, never one for the other.

A split from the hub is saved in a mirror's layout inside the `datasets` cache and read from there,
so that both give the same queries, and a push to the hub cannot change a sweep midway.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from disrouter.benchmarks.catalogue import BENCHMARKS, Benchmark
from disrouter.errors import InputError, first_line
from disrouter.hashing import digest_files
from disrouter.hub import hub_errors
from disrouter.progress import log
from disrouter.types import Query

HUB_TIMEOUT_SECONDS = 5
# What a converter raises for a missing column, or a value of the wrong type or out of range.
_BAD_ROW = (LookupError, ValueError, TypeError, AttributeError)


def read_split(name: str, split: str, root: Path | None) -> list[Query]:
    queries: list[Query] = []
    for config in BENCHMARKS[name].configs:
        path = _locate(name, config, split, root)
        queries += _from_file(name, path, digest_files([path]), _stem(name, config, split))
    return queries


def save_benchmark(name: str, folder: Path, root: Path | None) -> None:
    """Adds to the mirror in `folder` the splits that it lacks, and checks those that it has."""
    benchmark = BENCHMARKS[name]
    for split in (benchmark.eval_split, *benchmark.train_splits):
        for config in benchmark.configs:
            target = folder / f"{_stem(name, config, split)}.parquet"
            if not target.is_file():
                source = _locate(name, config, split, None if root == folder else root)
                _from_file(name, source, digest_files([source]), _stem(name, config, split))
                with _writing(target) as scratch:
                    scratch.write_bytes(source.read_bytes())
        read_split(name, split, folder)


def _stem(name: str, config: str, split: str) -> str:
    """A split's place in a mirror, and the start of its queries' ids."""
    return f"{name}/{config}/{split}" if len(BENCHMARKS[name].configs) > 1 else f"{name}/{split}"


def _locate(name: str, config: str, split: str, root: Path | None) -> Path:
    if root is None:
        return _from_hub(name, config, split)
    path = root / f"{_stem(name, config, split)}.parquet"
    if not path.is_file():
        raise InputError(
            f"{path} is missing. Fetch it with `disrouter mirror dir={root}`, point data.root at "
            f"a mirror that has it, or leave {name} out of benchmarks."
        )
    return path


@cache
def _from_file(name: str, path: Path, contents: str, prefix: str) -> list[Query]:
    problem = f"{path} is not a labelled split in the columns of {BENCHMARKS[name].hub_id}"
    fix = "Delete it and fetch it again with `disrouter mirror`."
    try:
        table = pq.ParquetFile(path).read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({first_line(error)}). {fix}") from None
    return _convert(name, table, prefix, problem, fix)


def _from_hub(name: str, config: str, split: str) -> Path:
    import datasets

    benchmark, stem = BENCHMARKS[name], _stem(name, config, split)
    path = Path(datasets.config.HF_DATASETS_CACHE).expanduser() / "disrouter" / f"{stem}.parquet"
    if path.is_file():
        return path
    datasets.disable_progress_bars()
    fix = "Set data.root to a local mirror (docs/offline.md)"
    with (
        hub_errors(
            f"Cannot load {benchmark.hub_id} from the Hugging Face hub",
            f"{fix}, or run experiment=demo, which needs no data.",
        ),
        _writing(path) as scratch,
    ):
        problem = f"{benchmark.hub_id} ({config}, {split}) is not as disrouter expects it"
        fix += f", or leave {name} out of benchmarks."
        try:
            table = _download(benchmark, config, split, scratch.parent)
        except (_Unusable, pa.ArrowInvalid, datasets.exceptions.DatasetsError) as error:
            cause = error.__cause__ or error
            if isinstance(cause, OSError):  # The network's or the disk's, which `datasets` wraps.
                raise cause from None
            raise InputError(f"{problem} ({first_line(cause)}). {fix}") from error
        _convert(name, table, stem, problem, fix)  # So that bad rows are never kept.
        pq.write_table(table, scratch)
    return path


class _Unusable(Exception):
    """The hub answered, but the repository does not hold the split in a form that loads."""


def _download(benchmark: Benchmark, config: str, split: str, scratch: Path) -> pa.Table:
    import datasets

    builder = _builder(benchmark, config)
    files = builder.config.data_files
    if split not in (files or builder.info.splits):
        raise _Unusable("it has no such split")
    if not files:  # Offline, `datasets` offers what an earlier `load_dataset` left in its cache.
        return builder.as_dataset(split).data.table
    log.info("Downloading %s (%s, %s)", benchmark.hub_id, config, split)
    # Asked for by the repository's name, `datasets` would download every split.
    return datasets.load_dataset(
        builder.name,
        data_files={split: list(files[split])},
        split=split,
        cache_dir=str(scratch),
        keep_in_memory=True,
    ).data.table


@cache
def _builder(benchmark: Benchmark, config: str) -> Any:
    import datasets
    from huggingface_hub import dataset_info

    revision, offline = benchmark.parquet_revision, datasets.config.HF_HUB_OFFLINE
    if not offline:
        # `datasets` retries for minutes, so ask once, briefly, first. Given a commit, it also
        # leaves alone the data viewer, which is another host.
        info = dataset_info(benchmark.hub_id, revision=revision, timeout=HUB_TIMEOUT_SECONDS)
        revision = info.sha
    try:
        return datasets.load_dataset_builder(benchmark.hub_id, config, revision=revision)
    except (ValueError, RuntimeError) as error:  # No such config; a loading script.
        raise (FileNotFoundError if offline else _Unusable)(first_line(error)) from error


def _convert(name: str, table: pa.Table, prefix: str, problem: str, fix: str) -> list[Query]:
    convert, queries = BENCHMARKS[name].convert, []
    for index, row in enumerate(table.to_pylist()):
        try:
            fields = convert(row)
        except _BAD_ROW as error:
            raise InputError(
                f"{problem} (row {index}, {type(error).__name__}: {first_line(error)}). {fix}"
            ) from error
        queries.append(Query(id=f"{prefix}/{index}", benchmark=name, **fields))
    return queries


@contextmanager
def _writing(target: Path) -> Iterator[Path]:
    """Yields a path in a scratch folder, and moves that file to `target` on success."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="partial-", dir=target.parent) as scratch:
        yield Path(scratch, target.name)
        Path(scratch, target.name).replace(target)
