"""Opens a job's run in MLflow, with its config, data and code."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from disrouter.config import Settings
from disrouter.invocation import Invocation
from disrouter.progress import log
from disrouter.report.trainings import TrainingJob
from disrouter.tracking.connection import (
    REASON,
    Connection,
    created_once,
    reason_of,
    safe_name,
    without_secrets,
)
from disrouter.tracking.jobs import JobRun, as_params
from disrouter.tracking.provenance import environment, own_code
from disrouter.tracking.registry import TRAINING_SUFFIX
from disrouter.tracking.repeat import differences, log_config
from disrouter.tracking.search import SWEPT, TRAINING_JOB, USER, user
from disrouter.tracking.views import add_view
from disrouter.verbs import reads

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
        self.connection, self.experiment = connection, experiment
        self.settings, self.invocation = settings, invocation
        self.has_run = False
        self.training_id: str | None = None  # The run of a `train` job, once that is open.

    @contextmanager
    def job_run(self, pool: str, facts: Mapping[str, Any]) -> Iterator[JobRun]:
        """The run of a `run` or `replay` job. `facts` describe its data and models."""
        asked, settings = self.invocation, self.settings
        label = pool if len(pool) <= _LONGEST_LABEL else pool.partition(":")[0]
        name = asked.run_name() or label
        experiment = self.connection.experiment(self.experiment)
        add_view(self.connection, experiment, "job", _JOB_METRICS, "recommended")
        with self._run(experiment, name, {"kind": "job"}) as (run_id, tags):
            log_config(self.connection, run_id, asked)
            config = settings.model_dump(mode="json", exclude={"tracking"})
            config["router"] = {router: settings.router_spec(router) for router in settings.routers}
            (flat,) = pd.json_normalize(config).to_dict("records")
            # A replay would otherwise seem to have had the sizes and prompts of a run.
            read = [str(key) for key in flat if asked.verb != "replay" or reads("replay", str(key))]
            params = {f"config.{key}": flat[key] for key in read if flat[key] is not None}
            self.connection.log(run_id, params | dict(facts))
            self._log_datasets(run_id, facts)
            if asked.from_run:
                self._say_what_differs(run_id, asked.from_run, {**facts, **tags})
            sources = {key: own for key, own in tags.items() if key.startswith("source.")}
            yield JobRun(self.connection, experiment, run_id, settings, asked, label, sources)

    @contextmanager
    def training_run(self, job: TrainingJob, folder: Path) -> Iterator[None]:
        """The run of a `train` job, which ends by logging `job`. An adapter's run is its child."""
        asked, connection = self.invocation, self.connection
        experiment = connection.experiment(self.experiment + TRAINING_SUFFIX)
        tags = {"kind": TRAINING_JOB, "swept": str(bool(asked.swept))}
        name = asked.run_name() or f"train {Path(job.model).name} {job.method}"
        add_view(connection, experiment, TRAINING_JOB, _TRAINING_METRICS, "verdict")
        with self._run(experiment, name, tags) as (run_id, _):
            self.training_id = run_id
            connection.log(run_id, as_params(asked.swept))
            try:
                yield
            except Exception as error:
                job.reason = reason_of(error)
                raise
            finally:
                path = job.save(folder)
                connection.log(run_id, metrics={0: job.metrics})
                with connection.client() as client:
                    client.set_tag(run_id, "verdict", job.verdict)
                    client.log_artifact(run_id, str(path))

    def log_failure(self, error: Exception) -> None:
        """Leaves a failed run for a job that stopped before it had one."""
        experiment = self.connection.experiment(self.experiment)
        tags = self._tags() | {"kind": "job", REASON: reason_of(error)}
        name = without_secrets(self.invocation.run_name()) or self.invocation.verb
        run_id = self.connection.create_run(experiment, name, tags)
        with self.connection.client() as client:
            client.set_terminated(run_id, "FAILED")

    def _tags(self) -> dict[str, str]:
        asked = self.invocation
        tags = {"verb": asked.verb, "sweep": self.settings.launch, USER: user()}
        tags |= {"in_sweep": str(asked.in_sweep), "sweep.started": str(asked.started)}
        if asked.in_sweep:
            tags["sweep.job"] = str(asked.number)
            tags[SWEPT] = without_secrets(" ".join(asked.differences()))
        return tags

    @contextmanager
    def _run(
        self, experiment: str, name: str, tags: Mapping[str, str]
    ) -> Iterator[tuple[str, dict[str, str]]]:
        """A run with the digests of the code that made it. Yields its id and all its tags."""
        code = own_code(self.settings, self.invocation.verb)
        for own in code.values():
            own.keep_in(self.settings.store.dir)
        every = {**tags, **self._tags(), **environment()}
        every |= {safe_name(f"source.{key}"): own.digest for key, own in code.items()}
        with self.connection.run(experiment, without_secrets(name), every) as run_id:
            self.has_run = True
            with self.connection.system_metrics(run_id):
                yield run_id, every

    def _log_datasets(self, run_id: str, facts: Mapping[str, Any]) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        settings, prefix = self.settings, "scored_split."
        benchmarks = [name.removeprefix(prefix) for name in facts if name.startswith(prefix)]
        name = settings.table.name if settings.table else "+".join(benchmarks)[:400]
        place = settings.table or settings.data.file or settings.data.root
        # Rows with no file or mirror are the hub's or synthetic, and the task's code finds them.
        kind = "local" if place else "code"
        source = json.dumps({"uri": str(place.resolve())} if place else {"tags": {}})
        inputs = [
            DatasetInput(
                Dataset(
                    f"{name} ({split})",
                    facts["data.fingerprint" if settings.table else f"data.fingerprint.{split}"],
                    kind,
                    source,
                    profile=json.dumps({"num_rows": facts[f"data.rows.{split}"]}),
                ),
                [InputTag("mlflow.data.context", split)],
            )
            for split in ("train", "calibration", "evaluation")
            if facts.get(f"data.rows.{split}")
        ]
        with self.connection.client() as client:
            created_once(
                lambda: client.log_inputs(run_id, inputs),
                lambda: (held := client.get_run(run_id).inputs) and held.dataset_inputs,
            )

    def _say_what_differs(self, run_id: str, earlier: str, now: Mapping[str, Any]) -> None:
        named = {safe_name(name): value for name, value in now.items()}
        if lines := differences(self.connection, earlier, named):
            log.warning("What differs from run %s:\n  %s", earlier, "\n  ".join(lines))
        else:
            log.info("The data, models, code and library versions are those of run %s.", earlier)
        with self.connection.client() as client:
            client.set_tag(run_id, "from_run", earlier)
            client.set_tag(run_id, "from_run.differences", "; ".join(lines)[:5000] or "none")
