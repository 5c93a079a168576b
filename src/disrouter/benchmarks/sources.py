"""Reads a benchmark's split from the hub or from a local mirror, never one for the other."""

from functools import cache
from pathlib import Path
from typing import Any

from disrouter.benchmarks.catalogue import BENCHMARKS, Benchmark
from disrouter.errors import InputError, first_line
from disrouter.hashing import digest_files
from disrouter.types import Query

HUB_TIMEOUT_SECONDS = 5


def read_split(name: str, split: str, root: Path | None) -> list[Query]:
    benchmark = BENCHMARKS[name]
    queries: list[Query] = []
    for config in benchmark.configs:
        folder = f"{name}/{config}" if len(benchmark.configs) > 1 else name
        if root is None:
            queries += _from_hub(name, config, split, f"{folder}/{split}")
            continue
        path = root / folder / f"{split}.parquet"
        if not path.is_file():
            raise InputError(
                f"{path} is missing. Point data.root at a mirror that has it (layout: "
                f"docs/configuration.md), or leave {name} out of benchmarks."
            )
        queries += _from_file(name, path, digest_files([path]), f"{folder}/{split}")
    return queries


@cache
def _from_file(name: str, path: Path, contents: str, prefix: str) -> list[Query]:
    import datasets

    datasets.disable_progress_bars()
    try:
        return _convert(name, datasets.Dataset.from_parquet(str(path)), prefix)
    except (KeyError, ValueError, TypeError, datasets.exceptions.DatasetsError) as error:
        raise InputError(
            f"{path} is not a labelled split in the columns of {BENCHMARKS[name].hub_id} "
            f"({type(error).__name__}: {first_line(error)}). Export it from the hub again."
        ) from error


@cache
def _from_hub(name: str, config: str, split: str, prefix: str) -> list[Query]:
    benchmark = BENCHMARKS[name]
    try:
        rows = _download(benchmark, config, split)
    except Exception as error:  # The hub's client raises errors from several unrelated families.
        raise InputError(
            f"Cannot load {benchmark.hub_id} from the Hugging Face hub ({first_line(error)}). "
            "Set data.root to a local mirror (layout: docs/configuration.md), or run "
            "experiment=demo, which needs no data."
        ) from error
    return _convert(name, rows, prefix)


def _download(benchmark: Benchmark, config: str, split: str) -> Any:
    import huggingface_hub

    # `datasets` retries for minutes, so ask once, briefly, first.
    if not huggingface_hub.constants.HF_HUB_OFFLINE:
        huggingface_hub.dataset_info(benchmark.hub_id, timeout=HUB_TIMEOUT_SECONDS)
    import datasets

    if benchmark.parquet_revision is None:
        return datasets.load_dataset(benchmark.hub_id, config, split=split)
    return datasets.load_dataset(
        benchmark.hub_id,
        revision=benchmark.parquet_revision,
        data_files={split: f"{config}/{split}/*.parquet"},
        split=split,
    )


def _convert(name: str, rows: Any, prefix: str) -> list[Query]:
    convert = BENCHMARKS[name].convert
    return [
        Query(id=f"{prefix}/{index}", benchmark=name, **convert(row))
        for index, row in enumerate(rows.to_list())
    ]
