"""The rows of one job."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache

from disrouter.benchmarks import synthetic
from disrouter.benchmarks.catalogue import BENCHMARKS
from disrouter.benchmarks.sources import read_split
from disrouter.benchmarks.splits import Splits, carve_calibration, sample, without_topics
from disrouter.benchmarks.user_file import read_questions
from disrouter.config import Data
from disrouter.errors import InputError
from disrouter.progress import log
from disrouter.types import GROUPS, Query


def check_names(names: Sequence[str]) -> None:
    known = [*BENCHMARKS, *synthetic.TASKS]
    for name, count in Counter(names).items():
        if name not in known or count > 1:
            raise InputError(
                f"benchmarks: {name!r} is unknown or repeated. Choose from {', '.join(known)}."
            )


def chosen_names(names: Sequence[str] | None, data: Data) -> Sequence[str]:
    """`names=None` means the ten benchmarks or, if there is one, the user's file alone."""
    if names is None:
        return [] if data.file else list(BENCHMARKS)
    check_names(names)
    return names


def load_splits(names: Sequence[str] | None, data: Data) -> Splits:
    names = chosen_names(names, data)
    splits = Splits(synthetic=any(name in synthetic.TASKS for name in names))
    if data.file:
        name = re.sub(r"\W+", "_", data.file.stem)
        if name in (*BENCHMARKS, *synthetic.TASKS, *GROUPS):
            name = f"file_{name}"
        rows = read_questions(data.file, name, data.seed)
        _add(splits, data, name, "test", rows["test"], rows["train"], rows["calibration"])
    # Sorted, so that the order of `benchmarks` changes no adapter.
    for name in sorted(names):
        if name in synthetic.TASKS:
            train, evaluation = synthetic.generate(name)
            _add(splits, data, name, "synthetic", evaluation, train)
            continue
        benchmark = BENCHMARKS[name]
        evaluation = read_split(name, benchmark.eval_split, data.root)
        train = [q for split in benchmark.train_splits for q in read_split(name, split, data.root)]
        _add(splits, data, name, benchmark.eval_split, evaluation, train)

    # Benchmarks borrow from each other.
    splits.calibration = without_topics(splits.calibration, splits.evaluation)
    splits.train = without_topics(splits.train, splits.evaluation + splits.calibration)
    splits.out_of_domain = set(splits.scored_split) - {
        query.benchmark for query in splits.train + splits.calibration
    }
    if not splits.evaluation:
        raise InputError("There is nothing to evaluate. Set benchmarks or data.file.")
    return splits


def shared_splits(names: Sequence[str] | None, data: Data) -> Splits:
    """`load_splits`, read once for the jobs of a sweep unless a file changes. Do not alter it."""
    files = [data.file] if data.file else []
    if data.root:
        files += sorted(path for name in BENCHMARKS for path in (data.root / name).rglob("*"))
    stats = [(path.resolve(), path.stat()) for path in files if path.is_file()]
    versions = tuple((path, stat.st_size, stat.st_mtime_ns) for path, stat in stats)
    return _load_version(None if names is None else tuple(names), data, versions)


@lru_cache(maxsize=2)
def _load_version(names: tuple[str, ...] | None, data: Data, versions: Hashable) -> Splits:
    return load_splits(names, data)


def _add(
    splits: Splits,
    data: Data,
    name: str,
    scored_split: str,
    evaluation: list[Query],
    train: list[Query],
    calibration: Sequence[Query] = (),
) -> None:
    offered = len(train) + len(calibration)
    calibration = without_topics(calibration, evaluation)
    train = without_topics(train, [*evaluation, *calibration])
    if dropped := offered - len(train) - len(calibration):
        log.info("%s: left out %d rows that repeat a held-out question or passage", name, dropped)
    if not calibration:
        train, calibration = carve_calibration(train, data.seed)
    splits.train += sample(train, data.train_size, data.seed)
    splits.calibration += sample(calibration, data.calibration_size, data.seed)
    splits.evaluation += sample(evaluation, data.eval_size, data.seed)
    splits.scored_split[name] = scored_split
