"""Opens the tracking store safely beside other jobs, and turns its failures into short errors."""

import logging
import math
import os
import re
import sqlite3
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

from filelock import FileLock
from sqlalchemy import make_url

from disrouter.errors import DisrouterError, InputError, ServerError, first_line
from disrouter.support.files import atomic
from disrouter.support.hashing import digest
from disrouter.tracking.relocate import artifacts_beside, follow_move, moved_along

if TYPE_CHECKING:
    from mlflow import MlflowClient

_OPENS_ON_ITS_RUNS = {"mlflow.experimentKind": "custom_model_development"}
_SQLITE = "sqlite:///"
_LONGEST_PARAM = 6000
_LONGEST_NAME = 250
_LONGEST_PART = 160
USUAL_EXPERIMENT = "disrouter"
REASON = "reason"  # The tag that says why a run did not finish.
# A wrong address is reported in seconds. A server that has answered gets a minute to come back.
_RETRIES = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"
_AT_FIRST = "3"
_ONCE_REACHED = "6"
_USERS_RETRIES = os.environ.get(_RETRIES)
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def resolve_uri(uri: str | None) -> str:
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlruns/mlflow.db"
    if uri.startswith(_SQLITE):
        return _address(Path(make_url(uri).database or "").expanduser().resolve(), uri)
    if uri.startswith("file:") or not ("://" in uri or uri == "databricks"):
        raise InputError(
            f"The tracking address {uri} is a folder. Write sqlite:///FOLDER/mlflow.db."
        )
    return uri


def _address(database: Path, like: str = _SQLITE) -> str:
    """SQLAlchemy escapes whatever in a path would end it."""
    return str(make_url(like).set(database=str(database)))


def without_secrets(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "***@", text)


def reason_of(error: BaseException) -> str:
    """Why a job stopped, in a line or two that can be logged."""
    if not isinstance(error, Exception):
        return "it was interrupted."
    crash = f"{type(error).__name__}: {first_line(error)}. Its log has the traceback."
    return without_secrets(str(error)[:2000] if isinstance(error, DisrouterError) else crash)


def safe_name(name: str) -> str:
    """A name that MLflow takes. A part that had to change gets a digest, so that no two meet."""

    def safe(part: str) -> str:
        kept = re.sub(r"[^\w. -]|\.\.+|^\.", "_", part)[:_LONGEST_PART]
        return part if kept == part != "" else f"{kept}-{digest(part)[:4]}"

    whole = "/".join(map(safe, name.split("/")))
    if len(whole) <= _LONGEST_NAME:
        return whole
    return f"{whole[: _LONGEST_NAME - 9]}-{digest(name)[:8]}"


def created_once(create: Callable[[], Any], find: Callable[[], Any]) -> Any:
    """What `create` makes, unless a failed attempt or another job turns out to have made it.

    MLflow retries a read, so `find` also waits for a server to come back. It never retries a
    creation.
    """
    from mlflow.exceptions import MlflowException

    try:
        return create()
    except MlflowException:
        return find() or create()


class Connection:
    """An MLflow client, with a file lock around a SQLite store.

    `reached` says that the server has answered before, though perhaps to another process.
    """

    def __init__(self, uri: str | None, create: bool = True, reached: bool = False) -> None:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        os.environ[_RETRIES] = _USERS_RETRIES or (_ONCE_REACHED if reached else _AT_FIRST)
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        # It prints a traceback for each database error that it also raises.
        logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
        self.uri = resolve_uri(uri)
        self.database: Path | None = None
        if self.uri.startswith(_SQLITE):
            self.database = Path(make_url(self.uri).database or "")
        self._lock: AbstractContextManager[Any] = nullcontext()
        if self.database:
            if not create and not self.database.exists():
                raise InputError(
                    f"There are no runs in {self.database}. Run `disrouter run` first, "
                    "or set tracking.uri."
                )
            self.database.parent.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(f"{self.database}.lock")
        with self._guarded():
            if self.database and not self.database.exists():
                # Built aside, since a kill during MLflow's migrations leaves a database it refuses.
                with atomic(self.database) as scratch:
                    MlflowClient(_address(scratch))
            self._client = MlflowClient(self.uri, self.uri)
            self._former = follow_move(self.database) if self.database else []

    def located(self, model: str) -> str:
        """Where a run's model is now, if its folder has moved with the runs."""
        return moved_along(model, self._former, self.database.parent) if self.database else model

    @contextmanager
    def client(self) -> Iterator["MlflowClient"]:
        with self._guarded():
            yield self._client
        os.environ[_RETRIES] = _USERS_RETRIES or _ONCE_REACHED

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import SQLAlchemyError

        try:
            with self._lock:
                yield
        except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
            remedy = self._remedy(str(error))
            why = first_line(Exception(without_secrets(str(error))))
            message = (
                f"Cannot use MLflow at {self.uri} ({why}). {remedy}, or change "
                "tracking.uri, then run the same command; finished work is kept."
            )
            raise ServerError(without_secrets(message)) from None

    def _remedy(self, said: str) -> str:
        if self.database:
            return "Check its disk space and that the file is whole"
        if "Host header" in said:
            host = urlsplit(self.uri).netloc.rpartition("@")[2]
            return f"The server does not know this name for itself: give it --allowed-hosts {host}"
        if re.search(r"code 40[13]|UNAUTHENTICATED|PERMISSION_DENIED", said):
            return "Check $MLFLOW_TRACKING_USERNAME and _PASSWORD, or _TOKEN, and your permissions"
        return "Start the server"

    def chosen_experiment(self, given: str | None) -> str | None:
        """The name that is `given`, or else the one that MLflow's variables choose, if any."""
        name = given or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if name:
            return name
        number = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if number:
            with self.client() as client:
                return str(client.get_experiment(number).name)
        return None

    def experiment(self, name: str) -> str:
        # Without a location, artifacts would follow the working directory.
        location = artifacts_beside(self.database).as_uri() if self.database else None
        with self.client() as client:
            find = partial(client.get_experiment_by_name, name)
            found = find()
            if found is None:
                created_once(
                    lambda: client.create_experiment(name, location, _OPENS_ON_ITS_RUNS), find
                )
                found = cast(Any, find())
        if found.lifecycle_stage == "deleted":
            raise InputError(
                f"The MLflow experiment {name!r} is deleted. Restore it, "
                "or set tracking.experiment."
            )
        return str(found.experiment_id)

    def create_run(self, experiment: str, name: str, tags: Mapping[str, str]) -> str:
        request = uuid.uuid4().hex
        with self.client() as client:

            def find_run() -> Any:
                runs = client.search_runs([experiment], f"tags.request = '{request}'")
                return runs[0] if runs else None

            marked = {**tags, "request": request}
            run = created_once(lambda: client.create_run(experiment, None, marked, name), find_run)
        return str(run.info.run_id)

    @contextmanager
    def run(self, experiment: str, name: str, tags: Mapping[str, str]) -> Iterator[str]:
        run_id = self.create_run(experiment, name, tags)
        try:
            yield run_id
        except BaseException as error:
            # A signal, or a scheduler that queues the job again, ends it without an Exception.
            status = "FAILED" if isinstance(error, Exception) else "KILLED"
            with suppress(DisrouterError, OSError), self.client() as client:
                client.set_tag(run_id, REASON, reason_of(error))
                client.set_terminated(run_id, status)
            raise
        with self.client() as client:
            client.set_terminated(run_id)

    @contextmanager
    def system_metrics(self, run_id: str) -> Iterator[None]:
        """Logs the machine's load to the run, if $MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING asks."""
        from mlflow.environment_variables import MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING

        with ExitStack() as running:
            if MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING.get():
                from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

                monitor = SystemMetricsMonitor(run_id, tracking_uri=self.uri)
                monitor.start()
                running.callback(monitor.finish)
            yield

    def log(
        self,
        run_id: str,
        params: Mapping[str, Any] | None = None,
        metrics: Mapping[int, Mapping[str, float]] | None = None,
    ) -> None:
        """`metrics` are by step. NaN is left out."""
        from mlflow.entities import Metric, Param
        from mlflow.utils.time import get_current_time_millis

        now = get_current_time_millis()
        parameters = [
            Param(safe_name(name), without_secrets(str(value))[:_LONGEST_PARAM])
            for name, value in (params or {}).items()
        ]
        points = []
        for step, values in (metrics or {}).items():
            for name, value in values.items():
                if not math.isnan(value):
                    points.append(Metric(safe_name(name), float(value), now, step))
        with self.client() as client:
            client.log_batch(run_id, points, parameters)
