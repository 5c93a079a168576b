"""A job as a parent run, with a child run for each router and α."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from disrouter.config import Settings
from disrouter.invocation import Invocation
from disrouter.measure import Measure
from disrouter.report.job import OUTPUTS, Job
from disrouter.report.ranking import Ranking
from disrouter.report.summary import Summary
from disrouter.tracking.connection import Connection, without_secrets
from disrouter.tracking.registry import assessment_metrics
from disrouter.tracking.views import DESCRIPTION, job_description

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
_FIGURES = ("accuracy", "cost", "utility")
_KEYS = ["pool", "router", "alpha", "scope"]


@dataclass(frozen=True)
class JobRun:
    """A job's parent run in MLflow, to which its results and files are logged."""

    connection: Connection
    experiment: str
    id: str
    settings: Settings
    invocation: Invocation
    label: str  # Of its pool, in brief.
    sources: Mapping[str, str]  # The digests of the user's own code.

    def log_results(
        self,
        job: Job,
        summary: Summary,
        tables: Mapping[str, pd.DataFrame],
        describe: Callable[[str, float], dict[str, str]],
    ) -> None:
        asked = self.invocation
        measure = job.measure
        given = {**asked.swept, "overrides": shlex.join(job.overrides)}
        metrics = measure.keys(_job_metrics(summary, tables))
        self.connection.log(self.id, as_params(given | job.facts), {0: metrics})
        description = job_description(summary, job.facts.get("adapters", []))
        with self.connection.client() as client:
            client.set_tag(self.id, DESCRIPTION, without_secrets(description))
            main = _main_ranking(summary)
            if main and main.recommended:
                client.set_tag(self.id, "recommended", f"{main.goal} {main.recommended.name}")
            client.log_table(self.id, measure.columns(tables["results"]), "results.json")
        shared = {**given, **self.sources}
        shared |= {name: job.facts[name] for name in _CHILD_FACTS if name in job.facts}
        shared |= {"notes": " ".join(job.facts["notes"])} if "notes" in job.facts else {}
        tags = {"kind": "router", "sweep": self.settings.launch, "mlflow.parentRunId": self.id}
        tags["sweep.started"] = str(asked.started)
        every_scope = self.settings.tracking.child_metrics == "all"
        for (router, alpha), child in _child_metrics(tables, every_scope, measure).items():
            with self.connection.run(self.experiment, self._name(router, alpha), tags) as run_id:
                params = shared | {"router": router, "alpha": alpha} | describe(router, alpha)
                self.connection.log(run_id, as_params(params), {0: child})

    def _name(self, router: str, alpha: float) -> str:
        """A child's name. MLflow's list would show nothing of a router but `disrouter_`."""
        rest = self.invocation.differences(without=("alpha", "routers")) or [self.label]
        words = [f"α={alpha:g}", router.removeprefix("disrouter_"), *rest]
        return without_secrets(" ".join(words))

    def log_files(self, job: Job, work: Mapping[str, Any]) -> None:
        counts = {name: value for name, value in work.items() if name != "seconds"}
        seconds = {f"seconds/{stage}": value for stage, value in work["seconds"].items()}
        self.connection.log(self.id, metrics={0: counts | seconds})
        with self.connection.client() as client:
            for path in (job.folder / name for name in OUTPUTS):
                if path.exists():
                    client.log_artifact(self.id, str(path))


def as_params(values: Mapping[str, Any]) -> dict[str, Any]:
    """`utility` is a metric, and MLflow's charts would offer a parameter under the same name."""
    return {"utility_formula" if key == "utility" else key: value for key, value in values.items()}


def _main_ranking(summary: Summary) -> Ranking | None:
    """The one whose figures stand for the job: at its middle α, or else for its first target."""
    chosen = [ranking for ranking in summary.rankings if ranking.recommendation]
    at_alphas = [ranking for ranking in chosen if ranking.goal.target == "alpha"]
    return at_alphas[len(at_alphas) // 2] if at_alphas else next(iter(chosen), None)


def _job_metrics(summary: Summary, tables: Mapping[str, pd.DataFrame]) -> dict[str, float]:
    """The recommended router's figures, then each router's for a target, and the agents'."""
    metrics: dict[str, float] = {}
    main = _main_ranking(summary)
    if main and main.recommended:
        metrics = {name: main.recommended.figure(name) for name in _FIGURES}
    for ranking in summary.rankings:
        if ranking.recommended:
            start = f"{ranking.goal.target}/{ranking.goal.value:g}"
            metrics |= {f"{start}/{name}": ranking.recommended.figure(name) for name in _FIGURES}
    for row in tables["targets"].to_dict("records") if "targets" in tables else []:
        start = f"{row['target']}/{row['value']:g}/{row['router']}"
        metrics |= {f"{start}/{name}": row[name] for name in ("accuracy", "cost", "met")}
    if "self_assessment" in tables:
        shown = ["model", "agent", "scope", "n", "auroc", "auroc_within", "answer_rate"]
        metrics |= assessment_metrics(tables["self_assessment"][shown], "self_assessment")
    return metrics


def log_figures(connection: Connection, run_id: str, figures: Sequence[Path]) -> None:
    with connection.client() as client:
        for path in figures:
            client.log_artifact(run_id, str(path), "figures")
        client.set_tag(run_id, "figures", "true")
        if (run := client.get_run(run_id)).data.tags["in_sweep"] == "True":
            client.update_run(run_id, name=f"{run.info.run_name} [figures]")


def log_seeds(connection: Connection, run_id: str, path: Path) -> None:
    with connection.client() as client:
        client.log_artifact(run_id, str(path))


def _child_metrics(
    tables: Mapping[str, pd.DataFrame], every_scope: bool, measure: Measure
) -> dict[tuple[str, float], dict[str, float]]:
    children: dict[tuple[str, float], dict[str, float]] = {}
    for row in tables["results"].to_dict("records"):
        metrics = children.setdefault((row["router"], row["alpha"]), {"alpha": row["alpha"]})
        values = {str(name): value for name, value in row.items() if name not in (*_KEYS, "n")}
        values = measure.keys(values)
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
            measure.word(str(n)): value for n, value in row.items() if n not in _KEYS
        }
    for row in paired[paired["against"] == "best_single"].to_dict("records"):
        children[row["router"], row["alpha"]] |= {
            f"vs_best_single/{n}": row[n] for n in ("difference", "low", "high")
        }
    return children
