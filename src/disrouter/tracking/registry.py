"""Trainings as runs with their curves, and adapters as registered models."""

import re
import shutil
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from disrouter.artifacts.model_card import card_with_verdict
from disrouter.artifacts.score_name import written_settings
from disrouter.errors import InputError, NotFiniteError, ServerError
from disrouter.evaluation.review import Review
from disrouter.store import Store
from disrouter.store.adapters import Manifest
from disrouter.support.files import atomic
from disrouter.support.hashing import digest
from disrouter.support.progress import log
from disrouter.tracking.connection import Connection, created_once, without_secrets
from disrouter.types import Adapter

TRAINING_SUFFIX = "-training"
_WORSE = "-worse"
_FLUSH_SECONDS = 10
_PAUSE_SECONDS = 600
# A batch's loss is noisy, and the last batch may have only a row or two.
_LOSS_STEPS = 10


class Registry:
    """The training experiment and the model registry of one tracking store.

    A training's run is named after its `job`, and is a child of the run `parent` if there is one.
    """

    def __init__(
        self, connection: Connection, experiment: str, job: str = "", parent: str | None = None
    ) -> None:
        self.connection = connection
        self.experiment = f"{experiment}{TRAINING_SUFFIX}"
        self._job = without_secrets(job)
        self._parent = parent

    @contextmanager
    def training(self, facts: dict[str, Any]) -> Iterator["_TrainingRun"]:
        name = f"{self._job} {facts['method']} {Path(facts['model']).name}".strip()
        tags = {"kind": "training"}
        if self._parent:
            tags["mlflow.parentRunId"] = self._parent
        experiment = self.connection.experiment(self.experiment)
        with self.connection.run(experiment, name, tags) as run_id:
            self.connection.log(run_id, written_settings(facts))
            run = _TrainingRun(self.connection, run_id)
            try:
                yield run
            except NotFiniteError:
                run.flush()  # Its last steps show how it diverged.
                raise

    def register(
        self,
        adapter: Adapter,
        manifest: Manifest,
        review: Review | None,
        tables: Mapping[str, pd.DataFrame],
    ) -> str:
        """Makes the adapter a version of MODEL-METHOD, unless it is one, and returns its address.

        One that is worse than its control goes under another name, so it is never the latest.
        `tables` go to its training's run, under their file names.
        """
        worse = review is not None and review.judgement == "worse"
        version = self._version(adapter)
        cleared = review is not None and not worse
        if version and not (cleared and version.name.endswith(_WORSE)):
            return f"models:/{version.name}/{version.version}"
        run_id = version.run_id if version else self._training_run(adapter, manifest)
        tags = {"digest": adapter.digest}
        if review:
            tags["verdict"] = review.judgement
            self._log_review(run_id, review)
        with self.connection.client() as client, TemporaryDirectory() as folder:
            for file, table in tables.items():
                table.to_parquet(Path(folder, file))
                client.log_artifact(run_id, str(Path(folder, file)))
        name = f"{Path(manifest.model).name}-{manifest.method}{_WORSE if worse else ''}"
        notes = {"tags": tags, "description": _description(_card(adapter, review))}
        address = add_version(self.connection, name, run_id, adapter.path, "adapter", **notes)
        self._log_card(run_id, adapter, review)
        return address

    def log_assessment(
        self, adapter: Adapter, review: Review, table: pd.DataFrame, path: Path
    ) -> None:
        """Puts the latest verdict on a registered adapter, and its figures on its training run."""
        version = self._version(adapter)
        self._log_review(version.run_id, review)
        self._log_card(version.run_id, adapter, review)
        self.connection.log(version.run_id, metrics={0: assessment_metrics(table, "held_out")})
        description = _description(_card(adapter, review))
        with self.connection.client() as client:
            client.set_model_version_tag(version.name, version.version, "verdict", review.judgement)
            client.update_model_version(version.name, version.version, description)
            client.log_artifact(version.run_id, str(path))

    def log_curves(self, manifest: Manifest) -> None:
        """Gives a `train` job's run its adapter's curves, even if that came from the store."""
        if self._parent:
            run = _TrainingRun(self.connection, self._parent)
            for step, metrics in enumerate(manifest.history):
                run.step(step, metrics)
            run.flush()

    def _log_card(self, run_id: str, adapter: Adapter, review: Review | None) -> None:
        with self.connection.client() as client:
            client.log_text(run_id, _card(adapter, review), "adapter/README.md")

    def _log_review(self, run_id: str, review: Review) -> None:
        metrics = {f"verdict/{name}": value for name, value in review.metrics.items()}
        self.connection.log(run_id, metrics={0: metrics})
        with self.connection.client() as client:
            client.set_tag(run_id, "verdict", review.judgement)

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

    def fetch(self, uri: str, store: Store, registered_by: int | None = None) -> Path:
        """The folder of a registered adapter in the store, to which it is copied if need be.

        A version that is younger than `registered_by`, in milliseconds, has a reused number.
        """
        from mlflow.exceptions import MlflowException
        from mlflow.store.artifact.utils.models import get_model_name_and_version

        with self.connection.client() as client:
            try:
                version = client.get_model_version(*get_model_name_and_version(client, uri))
            except (MlflowException, TypeError) as error:
                client.search_registered_models(max_results=1)  # Raises if the store is at fault.
                raise InputError(
                    f"The registry has no {uri}. Write models:/NAME/VERSION, models:/NAME/latest "
                    "or models:/NAME@ALIAS, and check tracking.uri."
                ) from error
        if registered_by and version.creation_timestamp > registered_by:
            raise InputError(f"{uri} was deleted, and now names another adapter. Run again.")
        return self._folder(version, store)

    def fetch_by_digest(self, wanted: str, method: str, store: Store) -> Path | None:
        """The folder of the adapter with this digest, whatever its address has become."""
        # Two methods can give equal weights.
        folder = store.find_adapter(digest=wanted, method=method)
        if folder:
            return folder
        with self.connection.client() as client:
            versions = client.search_model_versions(f"tags.digest = '{wanted}'")
        newest = max(versions, key=lambda version: version.creation_timestamp, default=None)
        return self._folder(newest, store) if newest else None

    def _folder(self, version: Any, store: Store) -> Path:
        name = f"models:/{version.name}/{version.version}"
        with self.connection.client() as client:
            source = client.get_model_version_download_uri(version.name, version.version)
        # By its place in its run, since the run's files may have moved.
        within_run = re.search(rf"/{version.run_id}(?:/artifacts)?/(.+)", source)
        if within_run is None:
            raise InputError(
                f"{name} is not a folder of an MLflow run. Log the adapter to a run and register "
                "that, or give its folder as `adapter`."
            )
        key = digest("registered", version.run_id, within_run[1])
        folder = store.adapter_dir(key)
        with store.lock(key, f"fetching {name}"):
            if folder.exists():
                return folder
            if not self._run_state(version.run_id):
                stored = store.find_adapter(digest=version.tags.get("digest"))
                if stored:
                    return stored
                raise InputError(
                    f"The files of {name} went with its deleted run. Train it again, or set "
                    "store.dir to a store that has it."
                )
            with (
                atomic(folder) as scratch,
                TemporaryDirectory() as download,
                self.connection.client() as client,
            ):
                shutil.copytree(
                    client.download_artifacts(version.run_id, within_run[1], download), scratch
                )
        return folder

    def _version(self, adapter: Adapter) -> Any:
        """Its version, unless the run that holds that one's files has been deleted."""
        with self.connection.client() as client:
            versions = client.search_model_versions(f"tags.digest = '{adapter.digest}'")
        whole = [one for one in versions if self._run_state(str(one.run_id)) == "active"]
        return min(whole, key=lambda version: version.name.endswith(_WORSE), default=None)

    def _run_state(self, run_id: str) -> str | None:
        """`active` or `deleted`; None once `mlflow gc` has removed it with its files."""
        from mlflow.exceptions import MlflowException

        with self.connection.client() as client:
            try:
                return str(client.get_run(run_id).info.lifecycle_stage)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        return None


def _card(adapter: Adapter, review: Review | None) -> str:
    return card_with_verdict(adapter.path, review.for_card if review else None)


def _description(card: str) -> str:
    return card.rpartition("---\n\n")[2]


def add_version(
    connection: Connection, name: str, run_id: str, folder: Path, place: str, **notes: Any
) -> str:
    """Logs a folder to a run, and registers it. Returns its address."""
    name = re.sub(r"[^\w.-]", "_", name)[:250]
    with connection.client() as client:
        client.log_artifacts(run_id, str(folder), place)
        source = f"{client.get_run(run_id).info.artifact_uri}/{place}"
        named = f"name = '{name}'"
        created_once(
            lambda: client.create_registered_model(name),
            lambda: client.search_registered_models(named),
        )

        def find_version() -> Any:
            versions = client.search_model_versions(named)
            return next((version for version in versions if version.source == source), None)

        version = created_once(
            lambda: client.create_model_version(name, source, run_id, **notes), find_version
        )
    return f"models:/{name}/{version.version}"


def assessment_metrics(table: pd.DataFrame, prefix: str) -> dict[str, float]:
    rows = table[table["scope"] == "all"].drop(columns=["scope", "n"]).to_dict("records")
    metrics = {}
    for row in rows:
        for name, value in row.items():
            if not isinstance(value, str):
                metrics[f"{prefix}/{row['model']}/{row['agent']}/{name}"] = value
    return metrics


class _TrainingRun:
    """A training's MLflow run, to which its curves are sent every few seconds."""

    def __init__(self, connection: Connection, run_id: str) -> None:
        self.connection = connection
        self.run_id = run_id
        self._waiting: dict[int, dict[str, float]] = {}
        self._flushed = time.monotonic()
        self._losses: deque[float] = deque(maxlen=_LOSS_STEPS)

    def step(self, step: int, metrics: dict[str, float]) -> None:
        if "loss" in metrics:
            self._losses.append(metrics["loss"])
            metrics = metrics | {"loss": fmean(self._losses), "batch_loss": metrics["loss"]}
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
        self._waiting = {}
        self._flushed = time.monotonic()
