"""Finds finished jobs. A store may be shared, so with no id it looks for the user's."""

import getpass
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from disrouter.artifacts.job import OUTPUTS, Failure, FinishedJob, of_latest_launch
from disrouter.artifacts.training import TRAINING_FILE, TrainingRecord
from disrouter.errors import InputError
from disrouter.tracking.connection import REASON, USUAL_EXPERIMENT, Connection
from disrouter.tracking.registry import TRAINING_SUFFIX

USER = "mlflow.user"
TRAINING_JOB = "training_job"
SWEPT = "sweep.values"  # The tag that has a job's swept values.
_PAGE = 20


def user() -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    return "unknown"


def _users_jobs(
    connection: Connection,
    experiment: str | None,
    sweep: str | None = None,
    training: bool = False,
    finished: bool = True,
) -> Iterator[Iterator[Any]]:
    """Series of parent runs, newest first, each less surely the user's than the last."""
    if sweep and "'" in sweep:
        raise InputError(f"{sweep!r} is no sweep's name. Copy the `sweep` tag of one of its runs.")
    wanted = f"tags.kind = '{TRAINING_JOB if training else 'job'}'"
    if finished and not training:  # A sweep of trainings lists those that failed too.
        wanted += " AND attributes.status = 'FINISHED'"
    if sweep:
        wanted += f" AND tags.sweep = '{sweep}'"

    # First the experiment by its name, and then all of them unless the user chose one.
    experiment = connection.chosen_experiment(experiment)
    name = experiment or USUAL_EXPERIMENT
    if training:
        name += TRAINING_SUFFIX
    ids_by_name = _experiment_ids(connection)
    named = [ids_by_name[name]] if name in ids_by_name else []
    searches = [named]
    if not experiment:
        searches.append(list(ids_by_name.values()))
    searches = [ids for ids in searches if ids]

    for ids in searches:
        users: list[str | None] = [user()]
        # Format 1 recorded no user. Such a run is taken unless it could be anyone's.
        if ids is named or connection.database:
            users.append(None)
        yield (run for run in _newest(connection, ids, wanted) if run.data.tags.get(USER) in users)
    # A folder that was handed over, or a sweep that was asked for by name.
    if connection.database or sweep:
        for ids in searches:
            yield _newest(connection, ids, wanted)


def _experiment_ids(connection: Connection) -> dict[str, str]:
    """By name."""
    ids: dict[str, str] = {}
    token = None
    while True:
        with connection.client() as client:
            page = client.search_experiments(page_token=token)
        ids |= {experiment.name: experiment.experiment_id for experiment in page}
        token = page.token
        if not token:
            return ids


def latest_experiment(connection: Connection) -> Any:
    """That of the newest job of any kind, or None if there are no runs."""
    ids = list(_experiment_ids(connection).values())
    if not ids:
        return None
    run = next(_newest(connection, ids, "tags.sweep LIKE '%'"), None)
    with connection.client() as client:
        return run and client.get_experiment(run.info.experiment_id)


def _newest(connection: Connection, experiments: list[str], wanted: str) -> Iterator[Any]:
    """A page at a time, since each run comes with all its parameters and metrics."""
    token = None
    while True:
        with connection.client() as client:
            page = client.search_runs(
                experiments,
                wanted,
                max_results=_PAGE,
                order_by=["start_time DESC"],
                page_token=token,
            )
        yield from page
        token = page.token
        if not token:
            return


def _latest(series: Iterator[Iterator[Any]]) -> Any:
    return next(chain.from_iterable(series), None)


def _all_of_first(series: Iterator[Iterator[Any]]) -> list[Any]:
    """The runs of the first series that has any."""
    for runs in map(list, series):
        if runs:
            return runs
    return []


def download_trainings(
    connection: Connection, sweep: str | None, folder: Path, experiment: str | None = None
) -> list[TrainingRecord]:
    """The `train` jobs of a sweep. By default, the user's latest sweep, if it is one of those.

    A lone training is taken by default only where there is no routing job to report.
    """
    if sweep is None:
        trainings = chain.from_iterable(_users_jobs(connection, experiment, training=True))
        routed = _latest(_users_jobs(connection, experiment))
        if routed:
            newer = takewhile(lambda run: run.info.start_time > routed.info.start_time, trainings)
            trainings = chain(run for run in newer if run.data.tags["swept"] == "True")
        latest = next(trainings, None)
        if latest is None:
            return []
        sweep = latest.data.tags["sweep"]
    runs = _all_of_first(_users_jobs(connection, experiment, sweep, training=True))
    records = []
    with connection.client() as client:
        for run in reversed(runs):
            if "verdict" in run.data.tags:
                path = client.download_artifacts(run.info.run_id, TRAINING_FILE, str(folder))
                records.append(TrainingRecord.open(Path(path)))
    return of_latest_launch(records)


def download_sweep(
    connection: Connection, sweep: str | None, folder: Path, experiment: str | None = None
) -> list[FinishedJob]:
    """The finished jobs of a sweep; by default, of the user's latest."""
    if sweep is None:
        latest = _latest(_users_jobs(connection, experiment))
        sweep = latest and latest.data.tags["sweep"]
    runs = _all_of_first(_users_jobs(connection, experiment, sweep)) if sweep else []
    if not runs:
        raise InputError(
            f"No finished job is in {sweep or 'any sweep of yours'}. Check sweep=, "
            "tracking.experiment= and tracking.uri=."
        )
    jobs = []
    with connection.client() as client:
        for run in reversed(runs):
            run_id = run.info.run_id
            job_folder = folder / run_id
            job_folder.mkdir()
            names = {file.path for file in client.list_artifacts(run_id)} & set(OUTPUTS)
            if not names:
                raise InputError(
                    f"Run {run_id} has lost its files. Keep artifacts/ beside the database."
                )
            for name in names:
                client.download_artifacts(run_id, name, str(job_folder))
            jobs.append(FinishedJob.open(job_folder))
    return of_latest_launch(jobs)


def find_failed_runs(
    connection: Connection, jobs: Sequence[FinishedJob], latest: bool
) -> list[Failure]:
    """The unfinished jobs of this sweep and, if it was taken as the `latest`, of newer ones."""
    first = _run(connection, jobs[0].run_id)
    wanted = "tags.kind = 'job' AND attributes.status != 'FINISHED' AND "
    wanted += f"attributes.start_time >= {jobs[0].launch[1] // 1_000_000}"
    failures = []
    for run in _newest(connection, [first.info.experiment_id], wanted):
        tags = run.data.tags
        is_newer = latest and tags.get(USER) == user() and run.info.status == "FAILED"
        if (tags["sweep"] == jobs[0].launch[0] or is_newer) and "sweep.started" in tags:
            reason = tags.get(REASON, "it is still running, or was killed.")
            started = int(tags["sweep.started"])
            number = int(tags.get("sweep.job", 0))
            name = tags.get(SWEPT, run.info.run_name)
            failures.append(Failure(tags["sweep"], started, number, name, reason))
    return failures[::-1]


class FoundFile(NamedTuple):
    """A job's file, with the job's run and the parameters of the run that was named."""

    text: bytes
    run_id: str
    params: dict[str, str]
    # What the user should know of a job that was found for them.
    remarks: list[str]


def read_artifact(
    connection: Connection, run_id: str | None, name: str, experiment: str | None = None
) -> FoundFile:
    """A file of a run's job; with no run, of the user's latest finished job that has agents."""
    runs: Iterable[Any] = chain.from_iterable(_users_jobs(connection, experiment, finished=False))
    if run_id:
        runs = [_run(connection, run_id)]
    passed_over: dict[str, Any] = {}
    for run in runs:
        parent = run.data.tags.get("mlflow.parentRunId", run.info.run_id)
        usable = run.info.status == "FINISHED" and run.data.params.get("agents") != "0"
        with connection.client() as client, TemporaryDirectory() as folder:
            if (run_id or usable) and name in [file.path for file in client.list_artifacts(parent)]:
                text = Path(client.download_artifacts(parent, name, folder)).read_bytes()
                remarks = [] if run_id else _remarks(run, list(passed_over.values()))
                return FoundFile(text, parent, run.data.params, remarks)
        passed_over[parent] = run
    problem = f"Run {run_id} has no agents" if run_id else "No run has agents"
    raise InputError(
        f"{problem} to load. Use a finished `disrouter run` whose routers include a disrouter_ "
        "one. Someone else's needs run=ID."
    )


def _remarks(taken: Any, passed_over: list[Any]) -> list[str]:
    remarks = []
    newer = [run for run in passed_over if run.info.start_time > taken.info.start_time]
    if newer:
        info = newer[0].info
        why = "has no agents" if info.status == "FINISHED" else f"is {info.status.lower()}"
        others = f", and {len(newer) - 1} more" if len(newer) > 1 else ""
        remarks.append(
            f"Passed over the newer job {info.run_id} ({info.run_name}), which {why}{others}."
        )
    if taken.data.tags.get("in_sweep") == "True":
        remarks.append(
            "It is only the last job of its sweep. `disrouter report` names the best, with the "
            "command that exports it."
        )
    return remarks


def job_run_of(connection: Connection, run_id: str) -> Any:
    """The run or, for a child run, its parent."""
    run = _run(connection, run_id)
    parent = run.data.tags.get("mlflow.parentRunId")
    return _run(connection, parent) if parent else run


def _run(connection: Connection, run_id: str) -> Any:
    from mlflow.exceptions import MlflowException

    with connection.client() as client:
        try:
            return client.get_run(run_id)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
    raise InputError(f"There is no run {run_id!r}. Check the id and tracking.uri.")
