"""The stages that need no pool model: route, score and log."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from disrouter.evaluation.analysis import Analysis, analysed
from disrouter.evaluation.decisions import write_confidences, write_decisions
from disrouter.measure import Measure
from disrouter.outcomes.assemble import assemble
from disrouter.outcomes.evidence import Evidence
from disrouter.outcomes.readers.recording import Recording
from disrouter.outcomes.table import OutcomeTable
from disrouter.pool.audit import audit_tables
from disrouter.pool.inference import MemberResults
from disrouter.pool.outcome_rows import outcome_rows
from disrouter.pool.pricing import priced
from disrouter.progress import log
from disrouter.report import terminal
from disrouter.report.job import Job, group_jobs
from disrouter.report.summary import Summary
from disrouter.routers import Context, Router
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.costs import MEASURES
from disrouter.spreadsheet import write_csv
from disrouter.stages.context import JobContext
from disrouter.stages.load import Pool
from disrouter.stages.register import Registration
from disrouter.tracking.jobs import JobRun, log_figures


@dataclass(frozen=True)
class Results:
    """A job's tables, by the name of each one's file."""

    tables: dict[str, pd.DataFrame]
    analysis: Analysis

    def objective(self, router: str | None) -> float:
        """A router's held-out utility, as a mean over α; by default the first's. It may be NaN."""
        if (table := self.tables.get("candidates")) is None:
            return math.nan
        name = router or self.analysis.fitted.names[0]
        own = table[(table["router"] == name) & (table["target"] == "alpha")]
        # A smaller pool's row comes after the whole pool's.
        return float(own.drop_duplicates("value")["held_out"].mean())


def gather_evidence(
    job: JobContext,
    pool: Pool,
    results: Mapping[str, MemberResults],
    registered: Mapping[str, Registration],
    facts: Mapping[str, Any],
    folder: Path,
) -> Evidence:
    """Writes the table of outcomes, which `replay` can read, and makes the evidence from it."""
    settings = job.settings
    if job.judge:
        job.judge.model.engine.unload()
    results = {name: results[name] for name in pool.names}
    for name, own in results.items():
        shortened = own.answers["evaluation", "base"]["shortened"].sum()
        if shortened:
            log.info("%s: %d evaluation passages were shortened to fit", name, shortened)
    rows, division = outcome_rows(results, pool.splits, pool.needs, settings)
    path = folder / "outcomes.parquet"
    rows.to_parquet(path)
    costs = {name: member.cost for name, member in settings.pool.chosen.items()}
    table = OutcomeTable(path, Recording(rows, [path]), costs)
    needs = ["responses", *(agent.signal for agent in pool.needs.agents)]
    measure = MEASURES.get(settings.cost_by)
    evidence = assemble(table, division, needs, measure, settings.pool.label, facts)
    # The table has no fitting rows where no router needs them.
    evidence.out_of_domain = pool.splits.out_of_domain
    evidence.tables = audit_tables(results, pool.splits.evaluation)
    evidence.assessments = [each for own in registered.values() for each in own.assessments]
    notes = pool.notes + [note for own in registered.values() for note in own.notes]
    if notes:
        evidence.facts["notes"] = notes
    adapters = [address for done in registered.values() for address in done.addresses.values()]
    if adapters:
        evidence.facts["adapters"] = list(dict.fromkeys(adapters))
    return evidence


def route(job: JobContext, routers: dict[str, Router], evidence: Evidence) -> Analysis:
    """Fits the routers. Each then routes the evaluation rows at whatever α it is asked for."""
    settings, engine = job.settings, job.settings.engine
    with job.stats.stage("route"):
        # A baseline's encoder is small, so only a request lowers its precision, and only to bf16.
        dtype = "bfloat16" if engine.dtype == "bfloat16" else "float32"
        context = Context(job.store, settings.seed, engine.device, dtype)
        return analysed(list(routers), priced(evidence, settings.cost_by), settings, context)


def score(job: JobContext, analysis: Analysis, folder: Path) -> Results:
    """Scores each router at each α, and writes the tables to the folder."""
    with job.stats.stage("route"):
        scores = analysis.scores(job.settings.alpha)
    with job.stats.stage("score"):
        tables = analysis.tables(scores, job.settings)
        measure = Measure.of(analysis.evidence.facts.get("reference"))
        for name, table in tables.items():
            write_csv(measure.columns(table), folder / f"{name}.csv")
        write_decisions(scores.decided, analysis.fitted, folder)
        write_confidences(analysis.evidence, folder)
    return Results(tables, analysis)


def log_results(job: JobContext, results: Results, run: JobRun) -> None:
    """Marks the job's folder as finished, prints its tables, and logs them to MLflow."""
    settings, evidence, tables = job.settings, results.analysis.evidence, results.tables
    routers, asked = results.analysis.fitted.routers.values(), job.invocation
    facts = {
        "pool": evidence.pool,
        "costs": ", ".join(f"{cost:g}" for cost in evidence.evaluation.costs),
        "cost_by": settings.cost_by,
        "utility": settings.utility,
        "seed": settings.seed,
        "data.seed": settings.data.seed,
        "sweep": settings.launch,
        "sweep.started": asked.started,
        "agents": sum(isinstance(r, AgentRouter) and r.runs_live for r in routers),
        "out_of_domain": sorted(evidence.out_of_domain),
    }
    if asked.in_sweep:
        facts |= {"sweep.job": asked.number, "sweep.jobs": asked.jobs}
    finished = Job(job.folder, run.id, facts | evidence.facts, list(asked.overrides))
    finished.save()
    summary = Summary(group_jobs([finished]))
    if not asked.in_sweep:  # A sweep ends with one table for all its jobs.
        terminal.show_summary(summary)
        terminal.show_assessment(finished.table("self_assessment"))
    with job.stats.stage("log"):
        run.log_results(finished, summary, tables, results.analysis.fitted.describe)
        if not asked.in_sweep:
            from disrouter.report.figures import draw_figures

            figures = draw_figures(summary.groups, job.folder / "figures")
            log_figures(job.connection, run.id, [figure.path for figure in figures])
    job.write_stats()
    run.log_files(finished, job.stats.as_dict())
    if not asked.in_sweep:
        print(
            "\n`disrouter report` has the rest, with export commands; `disrouter ui` opens MLflow."
        )
    print(f"MLflow run {run.id}; files in\n  {job.folder}")
