"""Trainings as runs with their curves, and adapters as registered models."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from disrouter.errors import InputError, NotFiniteError, ServerError
from disrouter.evaluation.review import Review
from disrouter.files import atomic
from disrouter.hashing import digest
from disrouter.progress import log
from disrouter.store import Store
from disrouter.store.adapters import Manifest
from disrouter.tracking.connection import Connection
from disrouter.types import Adapter

TRAINING_SUFFIX, _WORSE = "-training", "-worse"
_FLUSH_SECONDS, _PAUSE_SECONDS = 10, 600
_MODEL_URI = re.compile(r"models:/([^/@]+)(?:/(\d+)|@(\w+))")


class Registry:
    """The training experiment and the model registry of one tracking store."""

    def __init__(self, connection: Connection, experiment: str) -> None:
        self.connection, self.experiment = connection, f"{experiment}{TRAINING_SUFFIX}"

    @contextmanager
    def training(self, facts: dict[str, Any]) -> Iterator["_TrainingRun"]:
        name = f"{Path(facts['model']).name} {facts['method']}"
        experiment = self.connection.experiment(self.experiment)
        with self.connection.run(experiment, name, {"kind": "training"}) as run_id:
            self.connection.log(run_id, facts)
            run = _TrainingRun(self.connection, run_id)
            try:
                yield run
            except NotFiniteError:
                run.flush()  # Its last steps show how it diverged.
                raise

    def register(self, adapter: Adapter, manifest: Manifest, review: Review | None) -> str:
        """Makes the adapter a version of MODEL-METHOD, unless it is one, and returns its address.

        One that is worse than its control goes under a name of its own, so it is never the latest.
        """
        worse = review is not None and review.outcome == "worse"
        version = self._version(adapter)
        cleared = review is not None and not worse
        if version and not (cleared and version.name.endswith(_WORSE)):
            return f"models:/{version.name}/{version.version}"
        run_id = version.run_id if version else self._training_run(adapter, manifest)
        tags = {"digest": adapter.digest}
        if review:
            tags["verdict"] = review.outcome
            self._log_review(run_id, review)
        name = f"{Path(manifest.model).name}-{manifest.method}{_WORSE if worse else ''}"
        card = (adapter.path / "README.md").read_text(encoding="utf-8").rpartition("---\n\n")[2]
        notes = {"tags": tags, "description": card}
        return add_version(self.connection, name, run_id, adapter.path, "adapter", **notes)

    def log_assessment(
        self, adapter: Adapter, review: Review, table: pd.DataFrame, path: Path
    ) -> None:
        """Puts the latest verdict on a registered adapter, and its figures on its training run."""
        version = self._version(adapter)
        self._log_review(version.run_id, review)
        self.connection.log(version.run_id, metrics={0: assessment_metrics(table, "held_out")})
        with self.connection.client() as client:
            client.set_model_version_tag(version.name, version.version, "verdict", review.outcome)
            client.log_artifact(version.run_id, str(path))

    def _log_review(self, run_id: str, review: Review) -> None:
        metrics = {f"verdict/{name}": value for name, value in review.metrics.items()}
        self.connection.log(run_id, metrics={0: metrics})
        with self.connection.client() as client:
            client.set_tag(run_id, "verdict", review.outcome)

    def _training_run(self, adapter: Adapter, manifest: Manifest) -> str:
        """The run that trained it or, if this store has none, one made from its manifest."""
        experiment = self.connection.experiment(self.experiment)
        with self.connection.client() as client:
            runs = client.search_runs([experiment], f"tags.digest = '{adapter.digest}'")
        if runs:
            return str(runs[0].info.run_id)
        with self.training(manifest.settings) as run:
            for step, metrics in enumerate(manifest.history):
                run.step(step, metrics)
            run.finish(adapter, manifest)
        return run.run_id

    def fetch(self, uri: str, store: Store) -> Path:
        """The folder of a registered adapter, copied into the store."""
        from mlflow.exceptions import MlflowException

        parts = _MODEL_URI.fullmatch(uri)
        missing = InputError(
            f"The registry has no {uri}. Write models:/NAME/VERSION, and check tracking.uri."
        )
        if parts is None:
            raise missing
        name, number, alias = parts.groups()
        with self.connection.client() as client:
            try:
                version = (
                    client.get_model_version(name, number)
                    if number
                    else client.get_model_version_by_alias(name, alias)
                )
            except MlflowException as error:
                if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                    raise missing from None
                raise
        key = digest("registered", version.run_id)
        folder = store.adapter_dir(key)
        with store.lock(key, f"fetching {uri}"):
            if not folder.exists():
                with (
                    atomic(folder) as scratch,
                    TemporaryDirectory() as download,
                    self.connection.client() as client,
                ):
                    shutil.copytree(
                        client.download_artifacts(str(version.run_id), "adapter", download), scratch
                    )
        return folder

    def _version(self, adapter: Adapter) -> Any:
        with self.connection.client() as client:
            versions = client.search_model_versions(f"tags.digest = '{adapter.digest}'")
        return min(versions, key=lambda version: version.name.endswith(_WORSE), default=None)


def add_version(
    connection: Connection, name: str, run_id: str, folder: Path, place: str, **notes: Any
) -> str:
    """Logs a folder to a run, and registers it. Returns its address."""
    from mlflow.exceptions import MlflowException

    name = re.sub(r"[^\w.-]", "_", name)[:250]
    with connection.client() as client:
        client.log_artifacts(run_id, str(folder), place)
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        source = f"{client.get_run(run_id).info.artifact_uri}/{place}"
        return (
            f"models:/{name}/{client.create_model_version(name, source, run_id, **notes).version}"
        )


def assessment_metrics(table: pd.DataFrame, prefix: str) -> dict[str, float]:
    rows = table[table["scope"] == "all"].drop(columns=["scope", "n"]).to_dict("records")
    return {
        f"{prefix}/{row['model']}/{row['agent']}/{name}": value
        for row in rows
        for name, value in row.items()
        if not isinstance(value, str)
    }


class _TrainingRun:
    """A training's MLflow run, to which its curves are sent every few seconds."""

    def __init__(self, connection: Connection, run_id: str) -> None:
        self.connection, self.run_id = connection, run_id
        self._waiting: dict[int, dict[str, float]] = {}
        self._flushed = time.monotonic()

    def step(self, step: int, metrics: dict[str, float]) -> None:
        self._waiting[step] = metrics
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            try:
                self.flush()
            except ServerError:
                log.warning(
                    "MLflow does not answer. Training goes on, and keeps its curves for later."
                )
                self._flushed = time.monotonic() + _PAUSE_SECONDS

    def finish(self, adapter: Adapter, manifest: Manifest) -> None:
        self.flush()
        totals = {"total_tokens": manifest.tokens, "total_seconds": manifest.seconds}
        self.connection.log(self.run_id, metrics={0: totals})
        with self.connection.client() as client:
            client.set_tag(self.run_id, "digest", adapter.digest)

    def flush(self) -> None:
        self.connection.log(self.run_id, metrics=self._waiting)
        self._waiting, self._flushed = {}, time.monotonic()
