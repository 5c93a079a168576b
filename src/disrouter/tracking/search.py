"""Finds finished jobs. A store may be shared, so with no id it looks for the user's own."""

import getpass
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from disrouter.errors import InputError
from disrouter.progress import log
from disrouter.report.job import OUTPUTS, Job, of_latest_launch
from disrouter.report.trainings import TRAINING_FILE, TrainingJob
from disrouter.tracking.connection import Connection
from disrouter.tracking.registry import TRAINING_SUFFIX

USER = "mlflow.user"
_USUAL_EXPERIMENT = "disrouter"
TRAINING_JOB = "training_job"
_FINISHED = "tags.kind = 'job' AND attributes.status = 'FINISHED'"


def user() -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    return "unknown"


def _own_jobs(
    connection: Connection, experiment: str | None, sweep: str | None = None, training: bool = False
) -> Iterator[list[Any]]:
    """Lists of parent runs, newest first, each list less surely the user's than the last."""
    if sweep and "'" in sweep:
        raise InputError(f"{sweep!r} is no sweep's name. Copy the `sweep` tag of one of its runs.")
    # A sweep of trainings lists those that failed too.
    wanted = f"tags.kind = '{TRAINING_JOB}'" if training else _FINISHED
    wanted += f" AND tags.sweep = '{sweep}'" if sweep else ""
    name = (experiment or _USUAL_EXPERIMENT) + (TRAINING_SUFFIX if training else "")
    with connection.client() as client:
        every = {own.name: own.experiment_id for own in client.search_experiments()}
    named = [every[name]] if name in every else []
    places = [named] if experiment else [named, list(every.values())]
    found = []
    for ids in filter(None, places):
        with connection.client() as client:
            found.append(
                client.search_runs(ids, wanted, max_results=5000, order_by=["start_time DESC"])
            )
        # Format 1 recorded no user. Such a run is taken unless it could be anyone's.
        mine = [user(), None] if ids is named or connection.database else [user()]
        yield [run for run in found[-1] if run.data.tags.get(USER) in mine]
    # A folder that was handed over, or a sweep that was asked for by name.
    yield from found if connection.database or sweep else []


def download_trainings(
    connection: Connection, sweep: str | None, folder: Path, experiment: str | None = None
) -> list[TrainingJob]:
    """The `train` jobs of a sweep. By default, the user's latest sweep, if it is one of those.

    A lone training is taken by default only where there is no routing job to report.
    """
    if not (runs := next(filter(None, _own_jobs(connection, experiment, sweep, True)), [])):
        return []
    if sweep is None:
        if routed := next(filter(None, _own_jobs(connection, experiment)), None):
            since = routed[0].info.start_time
            runs = [r for r in runs if r.data.tags["swept"] == "True" and r.info.start_time > since]
        runs = [run for run in runs if run.data.tags["sweep"] == runs[0].data.tags["sweep"]]
    jobs = []
    with connection.client() as client:
        for run in (run for run in reversed(runs) if "verdict" in run.data.tags):
            path = client.download_artifacts(run.info.run_id, TRAINING_FILE, str(folder))
            jobs.append(TrainingJob.open(Path(path)))
    return of_latest_launch(jobs)


def download_sweep(
    connection: Connection, sweep: str | None, folder: Path, experiment: str | None = None
) -> list[Job]:
    """The finished jobs of a sweep; by default, of the user's latest."""
    if sweep is None and (latest := next(filter(None, _own_jobs(connection, experiment)), None)):
        sweep = latest[0].data.tags["sweep"]
    runs = next(filter(None, _own_jobs(connection, experiment, sweep)), None) if sweep else None
    if not runs:
        raise InputError(
            f"No finished job is in {sweep or 'any sweep of yours'}. Check sweep=, "
            "tracking.experiment= and tracking.uri=."
        )
    jobs = []
    with connection.client() as client:
        for run_id in (run.info.run_id for run in reversed(runs)):
            (target := folder / run_id).mkdir()
            if not (names := {held.path for held in client.list_artifacts(run_id)} & set(OUTPUTS)):
                raise InputError(
                    f"Run {run_id} has lost its files. Keep artifacts/ beside the database."
                )
            for name in names:
                client.download_artifacts(run_id, name, str(target))
            jobs.append(Job.open(target))
    return of_latest_launch(jobs)


def read_artifact(
    connection: Connection, run_id: str | None, name: str, experiment: str | None = None
) -> tuple[bytes, str, dict[str, str]]:
    """A job's file, given its run, a child's, or None for the user's latest job that has the file.

    Also returns the job's run, and the parameters of the run that was named.
    """
    candidates = [[_run(connection, run_id)]] if run_id else _own_jobs(connection, experiment)
    for run in (run for runs in candidates for run in runs[:200]):
        parent = run.data.tags.get("mlflow.parentRunId", run.info.run_id)
        with connection.client() as client, TemporaryDirectory() as folder:
            if name in [artifact.path for artifact in client.list_artifacts(parent)]:
                if not run_id:
                    log.info("Using run %s, %s", parent, run.info.run_name)
                path = Path(client.download_artifacts(parent, name, folder))
                return path.read_bytes(), parent, run.data.params
    raise InputError(
        f"{f'Run {run_id} has no' if run_id else 'No run has'} agents to load. Use a finished "
        "`disrouter run` whose routers include a disrouter_ one. Someone else's needs run=ID."
    )


def _run(connection: Connection, run_id: str) -> Any:
    from mlflow.exceptions import MlflowException

    with connection.client() as client:
        try:
            return client.get_run(run_id)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
    raise InputError(f"There is no run {run_id!r}. Check the id and tracking.uri.")
