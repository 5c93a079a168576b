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
from disrouter.tracking.connection import Connection, without_secrets
from disrouter.tracking.registry import assessment_metrics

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
# By table: the numbers that name a row, and the start of its metrics' names.
_PARENT_METRICS = {
    "grading": ((), "grading/{model}/{source}"),
    "targets": (("value",), "{target}/{value:g}/{router}"),
    "members": (("alpha",), "members/{alpha:g}/{model}"),
    "subsets": (("alpha",), "best_subset/{alpha:g}"),
}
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
        tables: Mapping[str, pd.DataFrame],
        describe: Callable[[str, float], dict[str, str]],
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
        asked, measure = self.invocation, job.measure
        given = {**asked.swept, "overrides": shlex.join(job.overrides)}
        self.connection.log(self.id, given | job.facts, {0: measure.keys(metrics)})
        with self.connection.client() as client:
            client.log_table(self.id, measure.columns(tables["results"]), "results.json")
        shared = {**given, **self.sources}
        shared |= {name: job.facts[name] for name in _CHILD_FACTS if name in job.facts}
        shared |= {"notes": " ".join(job.facts["notes"])} if "notes" in job.facts else {}
        tags = {"kind": "router", "sweep": self.settings.launch, "mlflow.parentRunId": self.id}
        every_scope = self.settings.tracking.child_metrics == "all"
        for (router, alpha), child in _child_metrics(tables, every_scope, measure).items():
            with self.connection.run(self.experiment, self._name(router, alpha), tags) as run_id:
                params = shared | {"router": router, "alpha": alpha} | describe(router, alpha)
                self.connection.log(run_id, params, {0: child})

    def _name(self, router: str, alpha: float) -> str:
        """A child's name, which starts with what the sweep varies."""
        swept, own = self.invocation.swept, [router, f"α={alpha:g}"]
        words = self.invocation.differences(without=("alpha", "routers"))
        words += own[::-1] if "alpha" in swept else own
        return without_secrets(" ".join(words if swept else [*words, self.label]))

    def log_files(self, job: Job, work: Mapping[str, Any]) -> None:
        counts = {name: value for name, value in work.items() if name != "seconds"}
        seconds = {f"seconds/{stage}": value for stage, value in work["seconds"].items()}
        self.connection.log(self.id, metrics={0: counts | seconds})
        with self.connection.client() as client:
            for path in (job.folder / name for name in OUTPUTS):
                if path.exists():
                    client.log_artifact(self.id, str(path))


def log_figures(connection: Connection, run_id: str, figures: Sequence[Path]) -> None:
    with connection.client() as client:
        for path in figures:
            client.log_artifact(run_id, str(path), "figures")
        client.set_tag(run_id, "figures", "true")
        if (run := client.get_run(run_id)).data.tags["in_sweep"] == "True":
            client.update_run(run_id, name=f"{run.info.run_name} [figures]")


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
