"""Builds a job's tasks, and loads their training, calibration and evaluation rows."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from disrouter.config import Data, TaskSettings
from disrouter.errors import InputError
from disrouter.memo import memoised
from disrouter.progress import log
from disrouter.tasks.catalogue import BENCHMARKS, BenchmarkTask
from disrouter.tasks.hub_task import HubTask
from disrouter.tasks.splits import Splits, carve_calibration, sample, without_topics
from disrouter.tasks.synthetic import TASKS, SyntheticTask
from disrouter.tasks.task import Rows, Task
from disrouter.tasks.user_file import FileTask
from disrouter.types import GROUPS, PromptStyle

_PACKAGED: dict[str, type[Task]] = {
    **dict.fromkeys(BENCHMARKS, BenchmarkTask),
    **dict.fromkeys(TASKS, SyntheticTask),
}
_OVERRIDABLE = {"instruction", "system", "grader", "domain"}
_SPLITS = ("train", "calibration", "evaluation")
Described = Mapping[str, TaskSettings]


def chosen_tasks(
    names: Sequence[str] | None, data: Data, described: Described, *, golds: bool = True
) -> list[Task]:
    """The tasks in `names`. None means the user's own or, if there are none, the ten benchmarks."""
    described, first = dict(described), []
    if data.file:
        name = re.sub(r"\W+", "_", data.file.stem)
        first = [name := f"file_{name}" if name in (*_PACKAGED, *GROUPS) else name]
        if (given := described.get(name, TaskSettings())).file or given.hub:
            raise InputError(f"data.file and task.{name} have one name. Rename either.")
        described[name] = given.model_copy(update={"file": {"any": [data.file]}})
    own = [name for name in described if name not in _PACKAGED]
    for name, given in described.items():
        if name in own and not (given.file or given.hub):
            raise InputError(f"task.{name} has no rows. Give it a `file` or a `hub`.")
        if name not in own and (fixed := given.model_fields_set - _OVERRIDABLE):
            raise InputError(
                f"task.{name} is built in, so its `{min(fixed)}` is fixed. Give yours another name."
            )
    names = (own or list(BENCHMARKS)) if names is None else names
    for name, count in Counter(names).items():
        if name not in (known := [*_PACKAGED, *own]) or count > 1:
            raise InputError(
                f"benchmarks: {name!r} is unknown or repeated. Choose from {', '.join(known)}."
            )
    # Sorted, so that the order of `benchmarks` changes no adapter.
    settings = {name: described.get(name, TaskSettings()) for name in [*first, *sorted(names)]}
    if idle := [name for name in described if name not in settings]:
        log.warning("task.%s has no effect, since `benchmarks` does not name it.", idle[0])
    return [
        _PACKAGED.get(name, HubTask if given.hub else FileTask)(name, given, golds)
        for name, given in settings.items()
    ]


def load_splits(
    names: Sequence[str] | None,
    data: Data,
    described: Described | None = None,
    style: PromptStyle = "cot",
    *,
    golds: bool = True,
) -> Splits:
    """The three splits. Without `golds`, rows need no answers, and every query's golds are ()."""
    return _splits_of(chosen_tasks(names, data, described or {}, golds=golds), data, style)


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
    files = [path.resolve() for task in tasks for path in task.files(data) if path.is_file()]
    versions = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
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
    splits.out_of_domain = set(splits.scored_split) - {
        query.benchmark for query in splits.train + splits.calibration
    }
    if not splits.evaluation:
        raise InputError("There is nothing to evaluate. Set benchmarks or data.file.")
    _make_ids_unique(splits)
    return splits


def _by_benchmark(rows: Rows) -> dict[str, Rows]:
    each: dict[str, Rows] = defaultdict(lambda: Rows(scored_split=rows.scored_split))
    for split in ("test", "train", "calibration"):
        for query in getattr(rows, split):
            getattr(each[query.benchmark], split).append(query)
    return dict(sorted(each.items()))


def _add(splits: Splits, name: str, rows: Rows, task: Task, data: Data, style: PromptStyle) -> None:
    """Adds a sample of one benchmark's rows to `splits`, without leaks between the splits."""
    train, calibration = (rows.train, rows.calibration) if task.fitted_on else ([], [])
    if not (offered := len(train) + len(calibration)) and task.settings.domain == "in":
        raise InputError(
            f"{name} has no rows to train on, so it cannot have domain=in. Remove that."
        )
    calibration = without_topics(calibration, rows.test)
    train = without_topics(train, [*rows.test, *calibration])
    if dropped := offered - len(train) - len(calibration):
        log.info("%s: left out %d rows that repeat a held-out question or passage", name, dropped)
    if data.train_size == 0:
        calibration = [*calibration, *train]
    elif not calibration:
        train, calibration = carve_calibration(train, data.seed)
    splits.train += task.with_wording(sample(train, data.train_size, data.seed), style)
    splits.calibration += task.with_wording(
        sample(calibration, data.calibration_size, data.seed), style
    )
    splits.evaluation += task.with_wording(sample(rows.test, data.eval_size, data.seed), style)
    if rows.test:
        splits.scored_split[name] = rows.scored_split
    else:
        log.warning("%s has no rows to evaluate, so it is only fitted on.", name)


def _make_ids_unique(splits: Splits) -> None:
    """Prefixes ids that clash. Evaluation rows keep theirs unless two benchmarks share one."""
    counts = Counter(query.id for query in splits.evaluation)
    shared = {query.benchmark for query in splits.evaluation if counts[query.id] > 1}
    splits.evaluation = [
        replace(q, id=f"{q.benchmark}/{q.id}") if q.benchmark in shared else q
        for q in splits.evaluation
    ]
    counts = Counter(query.id for split in _SPLITS for query in getattr(splits, split))
    for split in _SPLITS[:2]:
        renamed = [
            replace(q, id=f"{q.benchmark}/{split}/{q.id}") if counts[q.id] > 1 else q
            for q in getattr(splits, split)
        ]
        setattr(splits, split, renamed)
