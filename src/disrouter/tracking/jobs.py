"""A job as a parent run, with a child run for each router and α."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from disrouter.artifacts.job import OUTPUTS, FinishedJob
from disrouter.artifacts.score_name import as_written
from disrouter.config import Settings
from disrouter.invocation import Invocation
from disrouter.tracking.connection import Connection, without_secrets
from disrouter.tracking.registry import assessment_metrics

DESCRIPTION = "mlflow.note.content"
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
    "reference",
)
_KEYS = ["pool", "router", "alpha", "scope"]

Tables = Mapping[str, pd.DataFrame]


class Overview(NamedTuple):
    """What MLflow shows first of a job. It comes from the ranked table."""

    description: str
    # Its main recommendation, as in "α=0.5 disrouter_mesh", if it has one.
    choice: str | None
    metrics: dict[str, float]


@dataclass(frozen=True)
class ParentRun:
    """A job's run in MLflow, to which its results and files are logged."""

    connection: Connection
    experiment: str
    id: str
    settings: Settings
    invocation: Invocation
    label: str  # Of its pool, in brief.
    code_digests: Mapping[str, str]  # Of the user's routers, agents and graders.

    def log_results(
        self,
        job: FinishedJob,
        overview: Overview,
        tables: Tables,
        describe: Callable[[str, float], dict[str, str]],
    ) -> None:
        """`describe` gives the parameters of a router at one α."""
        tables = {name: as_written(table, job.score_name) for name, table in tables.items()}
        given = dict(self.invocation.swept, overrides=shlex.join(job.overrides))
        metrics = overview.metrics | _job_metrics(tables, job.score_name)
        self.connection.log(self.id, as_params(given | job.facts), {0: metrics})
        with self.connection.client() as client:
            client.set_tag(self.id, DESCRIPTION, without_secrets(overview.description))
            if overview.choice:
                client.set_tag(self.id, "recommended", overview.choice)
            client.log_table(self.id, tables["results"], "results.json")

        shared: dict[str, Any] = {**given, **self.code_digests}
        shared |= {name: job.facts[name] for name in _CHILD_FACTS if name in job.facts}
        if "notes" in job.facts:
            shared["notes"] = " ".join(job.facts["notes"])
        tags = {
            "kind": "router",
            "sweep": self.settings.launch,
            "mlflow.parentRunId": self.id,
            "sweep.started": str(self.invocation.started),
        }
        every_scope = self.settings.tracking.child_metrics == "all"
        for (router, alpha), child_metrics in _child_metrics(tables, every_scope).items():
            params = shared | {"router": router, "alpha": alpha} | describe(router, alpha)
            name = self._child_name(router, alpha)
            with self.connection.run(self.experiment, name, tags) as run_id:
                self.connection.log(run_id, as_params(params), {0: child_metrics})

    def _child_name(self, router: str, alpha: float) -> str:
        """MLflow's list would show nothing of a router's whole name but `disrouter_`."""
        words = [f"α={alpha:g}", router.removeprefix("disrouter_")]
        words += self.invocation.differences(without=("alpha", "routers")) or [self.label]
        return without_secrets(" ".join(words))

    def log_files(self, job: FinishedJob, work: Mapping[str, Any]) -> None:
        """`work` is the contents of work.json."""
        counts = {name: value for name, value in work.items() if name != "seconds"}
        seconds = {f"seconds/{stage}": value for stage, value in work["seconds"].items()}
        self.connection.log(self.id, metrics={0: counts | seconds})
        with self.connection.client() as client:
            for name in OUTPUTS:
                path = job.folder / name
                if path.exists():
                    client.log_artifact(self.id, str(path))


def as_params(values: Mapping[str, Any]) -> dict[str, Any]:
    """`utility` is a metric, and MLflow's charts would offer a parameter under the same name."""
    params = dict(values)
    if "utility" in params:
        params["utility_formula"] = params.pop("utility")
    return params


def log_figures(connection: Connection, run_id: str, figures: Sequence[Path]) -> None:
    with connection.client() as client:
        for path in figures:
            client.log_artifact(run_id, str(path), "figures")
        client.set_tag(run_id, "figures", "true")
        run = client.get_run(run_id)
        if run.data.tags["in_sweep"] == "True":
            client.update_run(run_id, name=f"{run.info.run_name} [figures]")


def log_seeds(connection: Connection, run_id: str, path: Path) -> None:
    with connection.client() as client:
        client.log_artifact(run_id, str(path))


def _job_metrics(tables: Tables, score: str) -> dict[str, float]:
    """Each router's figures for a target, and the agents'."""
    metrics = {}
    for row in tables.get("targets", pd.DataFrame()).to_dict("records"):
        prefix = f"{row['target']}/{row['value']:g}/{row['router']}"
        for name in (score, "cost", "met"):
            metrics[f"{prefix}/{name}"] = row[name]
    if "self_assessment" in tables:
        shown = ["model", "agent", "scope", "n", "auroc", "auroc_within", "answer_rate"]
        metrics |= assessment_metrics(tables["self_assessment"][shown], "self_assessment")
    return metrics


def _child_metrics(tables: Tables, every_scope: bool) -> dict[tuple[str, float], dict[str, float]]:
    """By router and α."""
    children: dict[tuple[str, float], dict[str, float]] = {}
    for row in tables["results"].to_dict("records"):
        metrics = children.setdefault((row["router"], row["alpha"]), {"alpha": row["alpha"]})
        figures = _figures_of(row)
        del figures["n"]
        if every_scope:
            metrics |= {f"{row['scope']}/{name}": value for name, value in figures.items()}
        if row["scope"] == "all":
            metrics |= figures
    details = tables["details"].merge(tables["frontiers"], on=["pool", "router", "scope"])
    for row in details[details["scope"] == "all"].to_dict("records"):
        children[row["router"], row["alpha"]] |= _figures_of(row)
    leads = tables["comparisons"].query("scope == 'all' and against == 'best_single'")
    for row in leads.to_dict("records"):
        for name in ("difference", "low", "high"):
            children[row["router"], row["alpha"]][f"vs_best_single/{name}"] = row[name]
    return children


def _figures_of(row: Mapping[Any, Any]) -> dict[str, float]:
    return {name: value for name, value in row.items() if name not in _KEYS}
