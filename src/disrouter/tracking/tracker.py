"""Opens a job's run in MLflow, with its config, data and code."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from disrouter.artifacts.training import TrainingRecord
from disrouter.config import Settings
from disrouter.invocation import Invocation, reads
from disrouter.support.progress import log
from disrouter.tracking.connection import (
    REASON,
    Connection,
    created_once,
    reason_of,
    safe_name,
    without_secrets,
)
from disrouter.tracking.jobs import ParentRun, as_params
from disrouter.tracking.provenance import environment, users_code
from disrouter.tracking.registry import TRAINING_SUFFIX
from disrouter.tracking.repeat import differences, log_config
from disrouter.tracking.search import SWEPT, TRAINING_JOB, USER, user
from disrouter.tracking.views import add_view

# A pool's label is left out of a run's name if it is longer than this.
_LONGEST_LABEL = 30
# A run with a reference has agreement in place of accuracy. MLflow shows only those that exist.
_JOB_METRICS = ("accuracy", "agreement", "cost", "utility")
_TRAINING_METRICS = ("auroc", "control", "loss")


class Tracker:
    """Opens one job's runs in MLflow."""

    def __init__(
        self, connection: Connection, experiment: str, settings: Settings, invocation: Invocation
    ) -> None:
        self.connection = connection
        self.experiment = experiment
        self.settings = settings
        self.invocation = invocation
        self.has_run = False
        self.training_id: str | None = None  # The run of a `train` job, once that is open.

    @contextmanager
    def job_run(self, pool: str, facts: Mapping[str, Any]) -> Iterator[ParentRun]:
        """The run of a `run` or `replay` job. `facts` describe its data and models."""
        invocation = self.invocation
        label = pool if len(pool) <= _LONGEST_LABEL else pool.partition(":")[0]
        name = invocation.run_name() or label
        experiment = self.connection.experiment(self.experiment)
        add_view(self.connection, experiment, "job", _JOB_METRICS, "recommended")
        with self._run(experiment, name, {"kind": "job"}) as (run_id, tags):
            log_config(self.connection, run_id, invocation)
            self.connection.log(run_id, self._config_params() | dict(facts))
            self._log_datasets(run_id, facts)
            if invocation.from_run:
                self._say_what_differs(run_id, invocation.from_run, {**facts, **tags})
            digests = {key: value for key, value in tags.items() if key.startswith("source.")}
            yield ParentRun(
                self.connection, experiment, run_id, self.settings, invocation, label, digests
            )

    @contextmanager
    def training_run(self, record: TrainingRecord, folder: Path) -> Iterator[None]:
        """A `train` job's run, which ends by logging `record`. An adapter's run is its child."""
        invocation = self.invocation
        connection = self.connection
        experiment = connection.experiment(self.experiment + TRAINING_SUFFIX)
        tags = {"kind": TRAINING_JOB, "swept": str(bool(invocation.swept))}
        name = invocation.run_name() or f"train {Path(record.model).name} {record.method}"
        add_view(connection, experiment, TRAINING_JOB, _TRAINING_METRICS, "verdict")
        with self._run(experiment, name, tags) as (run_id, _):
            self.training_id = run_id
            connection.log(run_id, as_params(invocation.swept))
            try:
                yield
            except Exception as error:
                record.reason = reason_of(error)
                raise
            finally:
                path = record.save(folder)
                connection.log(run_id, metrics={0: record.metrics})
                with connection.client() as client:
                    client.set_tag(run_id, "verdict", record.verdict)
                    client.log_artifact(run_id, str(path))

    def log_failure(self, error: Exception) -> None:
        """Leaves a failed run for a job that stopped before it had one."""
        experiment = self.connection.experiment(self.experiment)
        tags = self._tags() | {"kind": "job", REASON: reason_of(error)}
        name = without_secrets(self.invocation.run_name()) or self.invocation.verb
        run_id = self.connection.create_run(experiment, name, tags)
        with self.connection.client() as client:
            client.set_terminated(run_id, "FAILED")

    def _config_params(self) -> dict[str, Any]:
        settings = self.settings
        config = settings.model_dump(mode="json", exclude={"tracking"})
        config["router"] = {router: settings.router_spec(router) for router in settings.routers}
        flat = pd.json_normalize(config).to_dict("records")[0]
        params = {}
        for key, value in flat.items():
            # A replay would otherwise seem to have had the sizes and prompts of a run.
            is_read = self.invocation.verb != "replay" or reads("replay", str(key))
            if is_read and value is not None:
                params[f"config.{key}"] = value
        return params

    def _tags(self) -> dict[str, str]:
        invocation = self.invocation
        tags = {
            "verb": invocation.verb,
            "sweep": self.settings.launch,
            USER: user(),
            "in_sweep": str(invocation.in_sweep),
            "sweep.started": str(invocation.started),
        }
        if invocation.in_sweep:
            tags["sweep.job"] = str(invocation.number)
            tags[SWEPT] = without_secrets(" ".join(invocation.differences()))
        return tags

    @contextmanager
    def _run(
        self, experiment: str, name: str, tags: Mapping[str, str]
    ) -> Iterator[tuple[str, dict[str, str]]]:
        """A run with the digests of the code that made it. Yields its id and all its tags."""
        all_tags = {**tags, **self._tags(), **environment()}
        for key, code in users_code(self.settings, self.invocation.verb).items():
            code.keep_in(self.settings.store.dir)
            all_tags[safe_name(f"source.{key}")] = code.digest
        with self.connection.run(experiment, without_secrets(name), all_tags) as run_id:
            self.has_run = True
            with self.connection.system_metrics(run_id):
                yield run_id, all_tags

    def _log_datasets(self, run_id: str, facts: Mapping[str, Any]) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        settings = self.settings
        prefix = "scored_split."
        benchmarks = [name.removeprefix(prefix) for name in facts if name.startswith(prefix)]
        name = settings.table.name if settings.table else "+".join(benchmarks)[:400]
        path = settings.table or settings.data.file or settings.data.root
        if path:
            origin_type = "local"
            origin = json.dumps({"uri": str(path.resolve())})
        else:  # The rows are the hub's or synthetic, and the task's code finds them.
            origin_type = "code"
            origin = json.dumps({"tags": {}})
        inputs = []
        for split in ("train", "calibration", "evaluation"):
            rows = facts.get(f"data.rows.{split}")
            if not rows:
                continue
            fingerprint = facts.get(f"data.fingerprint.{split}")
            if settings.table:
                fingerprint = facts["data.fingerprint"]
            profile = json.dumps({"num_rows": rows})
            dataset = Dataset(
                f"{name} ({split})", str(fingerprint), origin_type, origin, profile=profile
            )
            inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", split)]))
        with self.connection.client() as client:
            created_once(
                lambda: client.log_inputs(run_id, inputs),
                lambda: getattr(client.get_run(run_id).inputs, "dataset_inputs", None),
            )

    def _say_what_differs(self, run_id: str, earlier: str, now: Mapping[str, Any]) -> None:
        named = {safe_name(name): value for name, value in now.items()}
        lines = differences(self.connection, earlier, named)
        if lines:
            log.warning("What differs from run %s:\n  %s", earlier, "\n  ".join(lines))
        else:
            log.info("The data, models, code and library versions are those of run %s.", earlier)
        with self.connection.client() as client:
            client.set_tag(run_id, "from_run", earlier)
            client.set_tag(run_id, "from_run.differences", "; ".join(lines)[:5000] or "none")
