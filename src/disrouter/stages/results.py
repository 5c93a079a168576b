"""The stages that need no pool model: fit, score and log."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from disrouter.artifacts.job import FinishedJob
from disrouter.artifacts.score_name import as_written, score_name
from disrouter.evaluation.analysis import Analysis, fit_or_recall
from disrouter.evaluation.decisions import write_confidences, write_decisions
from disrouter.evaluation.pricing import priced
from disrouter.outcomes.evidence import Evidence
from disrouter.report import terminal
from disrouter.report.groups import group_jobs
from disrouter.report.markdown import job_description
from disrouter.report.summary import Summary
from disrouter.routers import Context
from disrouter.routers.agent_router import AgentRouter
from disrouter.stages.job import Job
from disrouter.support.spreadsheet import write_csv
from disrouter.tracking.jobs import Overview, ParentRun, log_figures


@dataclass(frozen=True)
class Scores:
    """A job's tables, by the name of each one's file, and the fitted routers behind them."""

    tables: dict[str, pd.DataFrame]
    analysis: Analysis

    def objective(self, router: str | None) -> float:
        """A router's held-out utility, as a mean over α; by default the first's. It may be NaN."""
        table = self.tables.get("candidates")
        if table is None:
            return math.nan
        name = router or self.analysis.fitted.names[0]
        rows = table[(table["router"] == name) & (table["target"] == "alpha")]
        # A smaller pool's row comes after the whole pool's.
        return float(rows.drop_duplicates("value")["held_out"].mean())


def fit_routers(job: Job, names: list[str], evidence: Evidence) -> Analysis:
    """Fits each router to the training and calibration rows. work.json times it as `route`."""
    settings = job.settings
    with job.stats.stage("route"):
        # A baseline's encoder is small, so only a request lowers its precision, and only to bf16.
        dtype = "bfloat16" if settings.engine.dtype == "bfloat16" else "float32"
        context = Context(job.store, settings.seed, settings.engine.device, dtype)
        return fit_or_recall(names, priced(evidence, settings.cost_by), settings, context)


def route_and_score(job: Job, analysis: Analysis, folder: Path) -> Scores:
    """Routes the evaluation rows with each router at each α, and writes the tables."""
    with job.stats.stage("route"):
        routed = analysis.route(job.settings.alpha)
    with job.stats.stage("score"):
        tables = analysis.tables(routed, job.settings)
        score = score_name(analysis.evidence.facts.get("reference"))
        for name, table in tables.items():
            write_csv(as_written(table, score), folder / f"{name}.csv")
        write_decisions(routed.decisions, analysis.fitted, folder)
        write_confidences(analysis.evidence, folder)
    return Scores(tables, analysis)


def log_results(job: Job, scores: Scores, run: ParentRun) -> None:
    """Marks the job's folder as finished, prints its tables, and logs them to MLflow."""
    finished = FinishedJob(
        job.folder, run.id, _facts(job, scores.analysis), list(job.invocation.overrides)
    )
    finished.save()
    summary = Summary(group_jobs([finished]))
    is_alone = not job.invocation.in_sweep  # A sweep ends with one table for all its jobs.
    if is_alone:
        terminal.show_summary(summary)
        terminal.show_assessment(finished.table("self_assessment"))
    with job.stats.stage("log"):
        description = job_description(summary, finished.facts.get("adapters", []))
        overview = Overview(description, summary.main_choice, summary.metrics)
        run.log_results(finished, overview, scores.tables, scores.analysis.fitted.describe)
        if is_alone:
            from disrouter.report.figures import draw_figures

            figures = draw_figures(summary.groups, job.folder / "figures")
            log_figures(job.connection, run.id, [figure.path for figure in figures])
    job.write_stats()
    run.log_files(finished, job.stats.as_dict())
    if is_alone:
        print(
            "\n`disrouter report` has the rest, with export commands; `disrouter ui` opens MLflow."
        )
    print(f"MLflow run {run.id}; files in\n  {job.folder}")


def _facts(job: Job, analysis: Analysis) -> dict[str, Any]:
    """What job.json says of the job."""
    settings = job.settings
    evidence = analysis.evidence
    routers = analysis.fitted.routers.values()
    facts = {
        "pool": evidence.pool,
        "costs": ", ".join(f"{cost:g}" for cost in evidence.evaluation.costs),
        "cost_by": settings.cost_by,
        "utility": settings.utility,
        "seed": settings.seed,
        "data.seed": settings.data.seed,
        "sweep": settings.launch,
        "sweep.started": job.invocation.started,
        # The routers that `ask` and `serve` can run.
        "agents": sum(isinstance(router, AgentRouter) and router.runs_live for router in routers),
        "out_of_domain": sorted(evidence.out_of_domain),
    }
    if job.invocation.in_sweep:
        facts["sweep.job"] = job.invocation.number
        facts["sweep.jobs"] = job.invocation.jobs
    return facts | evidence.facts
