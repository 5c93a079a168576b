"""Builds a job's tasks, and loads their training, calibration and evaluation rows."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from disrouter.config import Data, TaskSettings
from disrouter.errors import InputError
from disrouter.support.memo import memoised
from disrouter.support.progress import log
from disrouter.tasks.catalogue import BENCHMARKS, BenchmarkTask
from disrouter.tasks.splits import Splits, carve_calibration, sample, without_topics
from disrouter.tasks.synthetic import TASKS, SyntheticTask
from disrouter.tasks.task import Rows, Task
from disrouter.tasks.user_file import FileTask, HubTask
from disrouter.types import GROUPS, PromptStyle, Query

_PACKAGED = list(BENCHMARKS) + list(TASKS)
# The settings that a packaged task takes.
_OVERRIDABLE = {"instruction", "system", "grader", "domain"}
# The config's `task` section.
Described = Mapping[str, TaskSettings]


def chosen_tasks(
    names: Sequence[str] | None, data: Data, described: Described, *, golds: bool = True
) -> list[Task]:
    """The tasks in `names`. None means the user's tasks or, with none, the ten benchmarks."""
    described = dict(described)
    chosen = []
    if data.file:
        name = _name_for(data.file)
        settings = described.get(name, TaskSettings())
        if settings.file or settings.hub:
            raise InputError(f"data.file and task.{name} have one name. Rename either.")
        described[name] = settings.model_copy(update={"file": {"any": [data.file]}})
        chosen.append(name)
    for name, settings in described.items():
        _check_settings(name, settings)

    user_tasks = [name for name in described if name not in _PACKAGED]
    if names is None:
        names = user_tasks or list(BENCHMARKS)
    known = _PACKAGED + user_tasks
    for name, count in Counter(names).items():
        if name not in known or count > 1:
            raise InputError(
                f"benchmarks: {name!r} is unknown or repeated. Choose from {', '.join(known)}."
            )
    # Sorted, so that the order of `benchmarks` changes no adapter.
    chosen += [name for name in sorted(names) if name not in chosen]
    idle = [name for name in described if name not in chosen]
    if idle:
        log.warning("task.%s has no effect, since `benchmarks` does not name it.", idle[0])
    return [_task(name, described.get(name, TaskSettings()), golds) for name in chosen]


def _name_for(file: Path) -> str:
    """The name of the task that `data.file` makes."""
    name = re.sub(r"\W+", "_", file.stem)
    if name in _PACKAGED or name in GROUPS:
        return f"file_{name}"
    return name


def _check_settings(name: str, settings: TaskSettings) -> None:
    if name in _PACKAGED:
        fixed = settings.model_fields_set - _OVERRIDABLE
        if fixed:
            raise InputError(
                f"task.{name} is built in, so its `{min(fixed)}` is fixed. Give yours another name."
            )
    elif not (settings.file or settings.hub):
        raise InputError(f"task.{name} has no rows. Give it a `file` or a `hub`.")


def _task(name: str, settings: TaskSettings, golds: bool) -> Task:
    if name in BENCHMARKS:
        return BenchmarkTask(name, settings, golds)
    if name in TASKS:
        return SyntheticTask(name, settings, golds)
    if settings.hub:
        return HubTask(name, settings, golds)
    return FileTask(name, settings, golds)


def load_splits(
    names: Sequence[str] | None,
    data: Data,
    described: Described | None = None,
    style: PromptStyle = "cot",
    *,
    golds: bool = True,
) -> Splits:
    """The three splits. Without `golds`, rows need no answers, and every query's golds are ()."""
    tasks = chosen_tasks(names, data, described or {}, golds=golds)
    return _splits_of(tasks, data, style)


def shared_splits(
    names: Sequence[str] | None,
    data: Data,
    described: Described | None = None,
    style: PromptStyle = "cot",
    *,
    golds: bool = True,
) -> Splits:
    """`load_splits`, cached across a sweep's jobs until a file changes. Treat it as read-only."""
    tasks = chosen_tasks(names, data, described or {}, golds=golds)
    versions = []
    for task in tasks:
        for path in task.files(data):
            if path.is_file():
                status = path.stat()
                versions.append((path.resolve(), status.st_size, status.st_mtime_ns))
    inputs = repr((tasks, data, style, versions))
    return memoised(["splits", inputs], lambda: _splits_of(tasks, data, style))


def _splits_of(tasks: Sequence[Task], data: Data, style: PromptStyle) -> Splits:
    splits = Splits(synthetic=any(task.synthetic for task in tasks))
    for task in tasks:
        read = task.read(data)
        splits.shuffled |= read.shuffled
        for name, rows in _by_benchmark(read).items():
            if name in splits.scored_split:
                raise InputError(f"Two tasks have a benchmark {name!r}. Rename task.{task.name}'s.")
            _add(splits, name, rows, task, data, style)

    # Some benchmarks contain each other's questions, so check for leaks across them too.
    splits.calibration = without_topics(splits.calibration, splits.evaluation)
    splits.train = without_topics(splits.train, splits.evaluation + splits.calibration)
    fitted_on = {query.benchmark for query in splits.train + splits.calibration}
    splits.out_of_domain = set(splits.scored_split) - fitted_on
    if not splits.evaluation:
        raise InputError("There is nothing to evaluate. Set benchmarks or data.file.")
    _make_ids_unique(splits)
    return splits


def _by_benchmark(rows: Rows) -> dict[str, Rows]:
    by_benchmark: dict[str, Rows] = defaultdict(lambda: Rows(scored_split=rows.scored_split))
    for query in rows.test:
        by_benchmark[query.benchmark].test.append(query)
    for query in rows.train:
        by_benchmark[query.benchmark].train.append(query)
    for query in rows.calibration:
        by_benchmark[query.benchmark].calibration.append(query)
    return dict(sorted(by_benchmark.items()))


def _add(splits: Splits, name: str, rows: Rows, task: Task, data: Data, style: PromptStyle) -> None:
    """Adds a sample of one benchmark's rows to `splits`, without leaks between the splits."""
    train: list[Query] = []
    calibration: list[Query] = []
    if task.fitted_on:
        train = rows.train
        calibration = rows.calibration
    offered = len(train) + len(calibration)
    if not offered and task.settings.domain == "in":
        raise InputError(
            f"{name} has no rows to train on, so it cannot have domain=in. Remove that."
        )

    calibration = without_topics(calibration, rows.test)
    train = without_topics(train, rows.test + calibration)
    dropped = offered - len(train) - len(calibration)
    if dropped:
        log.info("%s: left out %d rows that repeat a held-out question or passage", name, dropped)
    if data.train_size == 0:
        calibration = calibration + train
    elif not calibration:
        train, calibration = carve_calibration(train, data.seed)

    train = sample(train, data.train_size, data.seed)
    calibration = sample(calibration, data.calibration_size, data.seed)
    evaluation = sample(rows.test, data.eval_size, data.seed)
    splits.train += task.with_wording(train, style)
    splits.calibration += task.with_wording(calibration, style)
    splits.evaluation += task.with_wording(evaluation, style)
    if rows.test:
        splits.scored_split[name] = rows.scored_split
    else:
        log.warning("%s has no rows to evaluate, so it is only fitted on.", name)


def _make_ids_unique(splits: Splits) -> None:
    """Prefixes ids that clash. Evaluation rows keep theirs unless two benchmarks share one."""
    counts = Counter(query.id for query in splits.evaluation)
    clashing = {query.benchmark for query in splits.evaluation if counts[query.id] > 1}
    for position, query in enumerate(splits.evaluation):
        if query.benchmark in clashing:
            splits.evaluation[position] = replace(query, id=f"{query.benchmark}/{query.id}")

    counts = Counter(query.id for query in splits.train + splits.calibration + splits.evaluation)
    for split, queries in (("train", splits.train), ("calibration", splits.calibration)):
        for position, query in enumerate(queries):
            if counts[query.id] > 1:
                queries[position] = replace(query, id=f"{query.benchmark}/{split}/{query.id}")
