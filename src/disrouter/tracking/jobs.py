"""A job as a parent run, with a child run for each router and α."""

import json
import platform
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path
from typing import Any

import pandas as pd

from disrouter import __version__
from disrouter.config import Settings
from disrouter.errors import DisrouterError
from disrouter.report.job import OUTPUTS, Job
from disrouter.report.trainings import TrainingJob
from disrouter.tracking.connection import Connection, without_secrets
from disrouter.tracking.registry import TRAINING_SUFFIX, assessment_metrics
from disrouter.tracking.search import TRAINING_JOB, USER, user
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
    "cost_by",
)
# By table: the numbers that name a row, and the start of its metrics' names.
_PARENT_METRICS = {
    "grading": ((), "grading/{model}/{source}"),
    "targets": (("value",), "{target}/{value:g}/{router}"),
    "members": (("alpha",), "members/{alpha:g}/{model}"),
    "subsets": (("alpha",), "best_subset/{alpha:g}"),
}
_KEYS = ["pool", "router", "alpha", "scope"]


class JobRun:
    """A job's parent run in MLflow, to which its results and files are logged."""

    def __init__(
        self, connection: Connection, experiment: str, run_id: str, settings: Settings
    ) -> None:
        self.connection, self.experiment = connection, experiment
        self.id, self.sweep = run_id, settings.launch
        self.every_scope = settings.tracking.child_metrics == "all"

    def log_results(
        self,
        job: Job,
        tables: Mapping[str, pd.DataFrame],
        describe: Callable[[str, float], dict[str, str]],
        swept: Sequence[str] = (),
    ) -> None:
        assessed = tables.get("self_assessment")
        metrics = {} if assessed is None else assessment_metrics(assessed, "self_assessment")
        for name, (keys, prefix) in _PARENT_METRICS.items():
            for row in tables[name].to_dict("records") if name in tables else []:
                start = prefix.format_map({str(key): value for key, value in row.items()})
                metrics |= {
                    f"{start}/{column}": value
                    for column, value in row.items()
                    if column not in keys and not isinstance(value, str)
                }
        self.connection.log(self.id, job.facts, {0: metrics})
        shared = {name: job.facts[name] for name in _CHILD_FACTS}
        shared |= {"notes": " ".join(job.facts["notes"])} if "notes" in job.facts else {}
        shared["overrides"] = " ".join(o for o in job.overrides if not o.startswith("alpha="))
        tags = {"kind": "router", "sweep": self.sweep, "mlflow.parentRunId": self.id}
        own = [o for o in swept if o.partition("=")[0] not in ("alpha", "routers", "pool.use")]
        for (router, alpha), child in _child_metrics(tables, self.every_scope).items():
            name = without_secrets(" ".join([f"{router} α={alpha:g}", job.facts["pool"], *own]))
            with self.connection.run(self.experiment, name, tags) as run_id:
                params = shared | {"router": router, "alpha": alpha} | describe(router, alpha)
                self.connection.log(run_id, params, {0: child})

    def log_files(self, job: Job, work: Mapping[str, Any]) -> None:
        counts = {name: value for name, value in work.items() if name != "seconds"}
        seconds = {f"seconds/{stage}": value for stage, value in work["seconds"].items()}
        self.connection.log(self.id, metrics={0: counts | seconds})
        with self.connection.client() as client:
            for path in (job.folder / name for name in OUTPUTS):
                if path.exists():
                    client.log_artifact(self.id, str(path))


@contextmanager
def job_run(
    connection: Connection, settings: Settings, name: str, in_sweep: bool, verb: str = "run"
) -> Iterator[JobRun]:
    experiment = connection.experiment(settings.tracking.experiment)
    tags = {"kind": "job", "sweep": settings.launch, USER: user(), "in_sweep": str(in_sweep)}
    with connection.run(experiment, name, tags | _provenance()) as run_id:
        config = settings.model_dump(mode="json", exclude={"tracking"})
        config["router"] = {router: settings.router_spec(router) for router in settings.routers}
        (flat,) = pd.json_normalize(config).to_dict("records")
        # A replay would otherwise seem to have had the sizes and prompts of a run.
        read = [str(key) for key in flat if verb != "replay" or reads(verb, str(key))]
        connection.log(run_id, {f"config.{k}": flat[k] for k in read if flat[k] is not None})
        yield JobRun(connection, experiment, run_id, settings)


@contextmanager
def training_job_run(
    connection: Connection, settings: Settings, job: TrainingJob, folder: Path, swept: Sequence[str]
) -> Iterator[None]:
    """The run of a `train` job, which ends by logging `job`. Its adapter has a run of its own."""
    experiment = connection.experiment(settings.tracking.experiment + TRAINING_SUFFIX)
    tags = {"kind": TRAINING_JOB, "sweep": settings.launch, USER: user(), "swept": str(bool(swept))}
    name = without_secrets(" ".join(swept) or f"train {Path(job.model).name} {job.method}")
    with connection.run(experiment, name, tags | _provenance()) as run_id:
        connection.log(run_id, dict(override.split("=", 1) for override in swept))
        try:
            yield
        except Exception as error:
            job.reason = (
                without_secrets(str(error)) if isinstance(error, DisrouterError) else "a crash"
            )
            raise
        finally:
            path = job.save(folder)
            connection.log(run_id, metrics={0: job.metrics})
            with connection.client() as client:
                client.set_tag(run_id, "verdict", job.verdict)
                client.log_artifact(run_id, str(path))


def log_figures(connection: Connection, run_id: str, figures: Sequence[Path]) -> None:
    with connection.client() as client:
        for path in figures:
            client.log_artifact(run_id, str(path), "figures")
        client.set_tag(run_id, "figures", "true")


def log_seeds(connection: Connection, run_id: str, table: pd.DataFrame, path: Path) -> None:
    metrics = {
        f"seeds/{row['pool']}/{row['router']}/{row['alpha']:g}/{name}": row[name]
        for row in table.to_dict("records")
        for name in ("utility_mean", "utility_sd")
    }
    connection.log(run_id, metrics={0: metrics})
    with connection.client() as client:
        client.log_artifact(run_id, str(path))


def _child_metrics(
    tables: Mapping[str, pd.DataFrame], every_scope: bool
) -> dict[tuple[str, float], dict[str, float]]:
    children: dict[tuple[str, float], dict[str, float]] = {}
    for row in tables["results"].to_dict("records"):
        metrics = children.setdefault((row["router"], row["alpha"]), {"alpha": row["alpha"]})
        values = {str(name): value for name, value in row.items() if name not in (*_KEYS, "n")}
        if every_scope:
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
