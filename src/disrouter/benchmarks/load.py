"""The rows of one job."""

import re
from collections import Counter
from collections.abc import Sequence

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


def load_splits(names: Sequence[str] | None, data: Data) -> Splits:
    """`names=None` means the ten benchmarks or, if there is one, the user's file alone."""
    if names is None:
        names = [] if data.file else list(BENCHMARKS)
    check_names(names)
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
