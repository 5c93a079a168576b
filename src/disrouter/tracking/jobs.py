"""A job as a parent run, with a child run for each router and α."""

import json
import platform
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from disrouter import __version__
from disrouter.config import Settings
from disrouter.errors import InputError
from disrouter.report.job import Job
from disrouter.tracking.connection import Connection
from disrouter.tracking.registry import assessment_metrics
from disrouter.verbs import reads

_LIBRARIES = ("torch", "transformers", "peft", "datasets", "mlflow", "hydra-core")
_CHILD_FACTS = (
    "pool",
    "costs",
    "utility",
    "prompt",
    "seed",
    "data.seed",
    "data.fingerprint",
    "synthetic",
    "grader.version",
)
_KEYS = ["pool", "router", "alpha", "scope"]
_ARTIFACTS = (".csv", ".parquet", ".json")


class JobRun:
    def __init__(self, connection: Connection, experiment: str, run_id: str, sweep: str) -> None:
        self.connection, self.experiment = connection, experiment
        self.id, self.sweep = run_id, sweep

    def log_results(
        self,
        job: Job,
        tables: Mapping[str, pd.DataFrame],
        describe: Callable[[str, float], dict[str, str]],
    ) -> None:
        assessed = tables.get("self_assessment")
        metrics = {} if assessed is None else assessment_metrics(assessed, "self_assessment")
        for row in job.table("grading").to_dict("records"):
            prefix = f"grading/{row.pop('model')}/{row.pop('source')}"
            metrics |= {f"{prefix}/{name}": value for name, value in row.items()}
        self.connection.log(self.id, job.facts, {0: metrics})
        shared = {name: job.facts[name] for name in _CHILD_FACTS}
        shared["overrides"] = " ".join(o for o in job.overrides if not o.startswith("alpha="))
        tags = {"kind": "router", "sweep": self.sweep, "mlflow.parentRunId": self.id}
        for (router, alpha), child in _child_metrics(tables).items():
            with self.connection.run(self.experiment, f"{router} α={alpha:g}", tags) as run_id:
                params = shared | {"router": router, "alpha": alpha} | describe(router, alpha)
                self.connection.log(run_id, params, {0: child})

    def log_files(self, job: Job, work: Mapping[str, Any]) -> None:
        counts = {name: value for name, value in work.items() if name != "seconds"}
        seconds = {f"seconds/{stage}": value for stage, value in work["seconds"].items()}
        self.connection.log(self.id, metrics={0: counts | seconds})
        with self.connection.client() as client:
            for path in sorted(job.folder.iterdir()):
                if path.suffix in _ARTIFACTS:
                    client.log_artifact(self.id, str(path))


@contextmanager
def job_run(
    connection: Connection, settings: Settings, name: str, verb: str = "run"
) -> Iterator[JobRun]:
    experiment = connection.experiment(settings.tracking.experiment)
    tags = {"kind": "job", "sweep": settings.launch} | _provenance()
    with connection.run(experiment, name, tags) as run_id:
        config = settings.model_dump(mode="json", exclude={"tracking"})
        config["router"] = {router: settings.router_spec(router) for router in settings.routers}
        values = dict(_flatten(config, "config"))
        # A table's replay would otherwise seem to have had the sizes and prompts of a run.
        unread = {
            key for key in values if verb == "replay" and not reads(verb, key.partition(".")[2])
        }
        connection.log(run_id, {key: value for key, value in values.items() if key not in unread})
        yield JobRun(connection, experiment, run_id, settings.launch)


def log_figures(connection: Connection, run_id: str, figures: Sequence[Path]) -> None:
    with connection.client() as client:
        for path in figures:
            client.log_artifact(run_id, str(path), "figures")
        client.set_tag(run_id, "figures", "true")


def finished_jobs(
    connection: Connection, sweep: str | None = None, most: int = 50_000
) -> list[Any]:
    """Parent runs, newest first."""
    if sweep and "'" in sweep:
        raise InputError(f"{sweep!r} is no sweep's name. Copy the `sweep` tag of one of its runs.")
    wanted = "tags.kind = 'job' AND attributes.status = 'FINISHED'"
    wanted += f" AND tags.sweep = '{sweep}'" if sweep else ""
    with connection.client() as client:
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        return list(
            client.search_runs(experiments, wanted, max_results=most, order_by=["start_time DESC"])
        )


def download_sweep(connection: Connection, sweep: str | None, folder: Path) -> list[Job]:
    """The finished jobs of a sweep; by default, of the latest one."""
    sweep = sweep or next(
        (run.data.tags["sweep"] for run in finished_jobs(connection, most=1)), None
    )
    runs = finished_jobs(connection, sweep)
    if not runs:
        raise InputError(
            f"No finished job is in {sweep or 'any sweep'}. Check the name and tracking.uri."
        )
    jobs = []
    with connection.client() as client:
        for run in reversed(runs):
            (target := folder / run.info.run_id).mkdir()
            jobs.append(Job.open(Path(client.download_artifacts(run.info.run_id, "", str(target)))))
    return jobs


def read_artifact(
    connection: Connection, run_id: str | None, name: str
) -> tuple[bytes, dict[str, str]]:
    """A job's file, given its run, a child's, or None for the latest job that has the file.

    Also returns the parameters of the run that was named.
    """
    from mlflow.exceptions import MlflowException

    with connection.client() as client, TemporaryDirectory() as folder:
        try:
            runs = [client.get_run(run_id)] if run_id else finished_jobs(connection, most=200)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            raise InputError(
                f"There is no run {run_id!r}. Check the id and tracking.uri."
            ) from None
        for run in runs:
            parent = run.data.tags.get("mlflow.parentRunId", run.info.run_id)
            if name in [artifact.path for artifact in client.list_artifacts(parent)]:
                path = Path(client.download_artifacts(parent, name, folder))
                return path.read_bytes(), run.data.params
    raise InputError(
        f"{f'Run {run_id} has no' if run_id else 'No run has'} agents to load. Use a finished "
        "`disrouter run` whose routers include a disrouter_ one."
    )


def _child_metrics(tables: Mapping[str, pd.DataFrame]) -> dict[tuple[str, float], dict[str, float]]:
    children: dict[tuple[str, float], dict[str, float]] = {}
    for row in tables["results"].to_dict("records"):
        metrics = children.setdefault((row["router"], row["alpha"]), {"alpha": row["alpha"]})
        values = {str(name): value for name, value in row.items() if name not in (*_KEYS, "n")}
        metrics |= {f"{row['scope']}/{name}": value for name, value in values.items()}
        if row["scope"] == "all":
            metrics |= values
    details, paired, frontiers = (
        table[table["scope"] == "all"]
        for table in (tables["details"], tables["comparisons"], tables["frontiers"])
    )
    for row in details.merge(frontiers, on=["pool", "router", "scope"]).to_dict("records"):
        children[row["router"], row["alpha"]] |= {
            str(n): value for n, value in row.items() if n not in _KEYS
        }
    for row in paired[paired["against"] == "best_single"].to_dict("records"):
        children[row["router"], row["alpha"]] |= {
            f"vs_best_single/{n}": row[n] for n in ("difference", "low", "high")
        }
    return children


def _flatten(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}.{name}")
        elif value is not None:
            yield f"{prefix}.{name}", value


@cache
def _provenance() -> dict[str, str]:
    tags = {"version.disrouter": __version__, "version.python": platform.python_version()}
    tags |= {f"version.{name}": version(name) for name in _LIBRARIES}
    # Only a source checkout: an installed copy may lie inside someone else's repository.
    root = Path(__file__).parents[3]
    if (root / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            described = subprocess.run(
                command, cwd=root, capture_output=True, text=True, check=True
            )
            tags["mlflow.source.git.commit"] = described.stdout.strip()
    else:
        with suppress(PackageNotFoundError, KeyError):  # pip records the commit of a git URL.
            origin = json.loads(distribution("disrouter").read_text("direct_url.json") or "{}")
            tags["mlflow.source.git.commit"] = origin["vcs_info"]["commit_id"]
    return tags
