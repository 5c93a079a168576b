"""Judges each adapter on held-out rows, and puts it in MLflow's model registry."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from disrouter.agents import Agent
from disrouter.evaluation.review import Review, review
from disrouter.evaluation.self_assessment import assessment_tables
from disrouter.measure import Measure
from disrouter.metrics.scopes import Scopes
from disrouter.outcomes.evidence import SelfAssessment
from disrouter.pool.inference import MemberResults
from disrouter.pool.member import PoolMember, TrainedAdapter
from disrouter.pool.model_card import write_verdict
from disrouter.report import terminal
from disrouter.report.trainings import TrainingJob
from disrouter.routers.factory import Needs
from disrouter.spreadsheet import write_csv
from disrouter.stages.context import JobContext
from disrouter.store.adapters import EXAMPLES, UNFORCED, read_table

_TRAINING_COLUMNS = {
    EXAMPLES: ["query_id", "scenario", "prompt", "target", "p"],
    UNFORCED: ["query_id", "scenario", "response"],
}
# An answer rate may fall by this much from one scenario to the next, as noise.
_TOLERATED_FALL = 0.01


@dataclass
class Registration:
    """What became of one member's trainings. Both dicts are by the kind of agent."""

    addresses: dict[str, str] = field(default_factory=dict)
    reviews: dict[str, Review] = field(default_factory=dict)
    # A sentence for each training that was skipped, or that did not work.
    notes: list[str] = field(default_factory=list)
    # The member's self-assessments, with those marked.
    assessments: list[SelfAssessment] = field(default_factory=list)


def register(
    job: JobContext, member: PoolMember, needs: Needs, outcomes: MemberResults
) -> Registration:
    done = Registration()
    marks = defaultdict(list, {name: ["not trained"] for name in outcomes.skipped})
    if outcomes.skipped and outcomes.label_summary:
        done.notes.append(
            f"{member.name} was not trained ({', '.join(outcomes.skipped)}), so it answers or "
            f"rejects everything. Its labels can teach it nothing: {outcomes.label_summary.problem}"
        )
    for agent in member.lineage(needs.agents):
        judged = review(agent, outcomes, member.splits.calibration)
        if judged:
            done.reviews[agent.name] = judged
        trained = outcomes.adapters.get(agent.name)
        if trained is None:
            continue
        if judged and judged.outcome == "worse":
            marks[agent.name].append(f"worse: {judged.reason}")
            done.notes.append(f"{member.name}'s {agent.name} agent did not work: {judged.reason}.")
        rates = _answer_rates(agent, outcomes.assessments)
        if (np.diff(rates) < -_TOLERATED_FALL).any():
            marks[agent.name].append("its answer rate falls as α rises")
            done.notes.append(
                f"{member.name}'s {agent.name} agent has not learned its scenarios: its answer "
                f"rate falls as α rises ({', '.join(f'{rate:.0%}' for rate in rates)})."
            )
        own = judged if trained.manifest.method == agent.name else None
        tables = _training_tables(member.name, agent.name, trained)
        with job.store.lock(trained.adapter.digest, f"{member.name}: registering"):
            # A folder of the user's is left as it is.
            if own and trained.adapter.path.is_relative_to(job.store.root):
                write_verdict(trained.adapter.path, own.for_card)
            done.addresses[agent.name] = job.registry.register(*trained, own, tables)
    done.assessments = [
        replace(assessment, note="; ".join(marks[assessment.agent.partition("/")[0]]))
        for assessment in outcomes.assessments
    ]
    return done


def write_training_tables(members: Mapping[str, MemberResults], folder: Path) -> None:
    """What every adapter was trained on, and what it then wrote freely."""
    parts = defaultdict(list)
    for member, results in members.items():
        for agent, trained in results.adapters.items():
            for name, table in _training_tables(member, agent, trained).items():
                parts[name].append(table)
    for name, tables in parts.items():
        pd.concat(tables, ignore_index=True).to_parquet(folder / name)


def _training_tables(member: str, agent: str, trained: TrainedAdapter) -> dict[str, pd.DataFrame]:
    """By file name, those that the adapter has. One that another kind trained has none here."""
    tables = {}
    for name, columns in _TRAINING_COLUMNS.items():
        table = read_table(trained.adapter, name)
        if table is not None and trained.manifest.method == agent:
            tables[name] = table.assign(model=member, agent=agent)[["model", "agent", *columns]]
    return tables


def _answer_rates(agent: Agent, assessments: Sequence[SelfAssessment]) -> list[float]:
    """Its share of answers in each scenario that was assessed, in order of α."""
    confidences = {assessment.agent: assessment.confidence for assessment in assessments}
    scenarios = sorted(agent.scenarios, key=lambda scenario: scenario.alpha)
    names = [f"{agent.name}/{scenario.slug}" for scenario in scenarios]
    threshold = agent.threshold or 0.5
    return [float((confidences[name] >= threshold).mean()) for name in names if name in confidences]


def conclude_training(
    job: JobContext,
    record: TrainingJob,
    member: PoolMember,
    agent: Agent,
    outcomes: MemberResults,
    done: Registration,
) -> float:
    """Prints and logs a `train` job's verdict. Returns its AUROC, or 0 if it is of no use."""
    rows, judged = member.splits.calibration, done.reviews[agent.name]
    scopes = Scopes([query.benchmark for query in rows])
    table = assessment_tables(done.assessments, scopes)["self_assessment"]
    measure = Measure.of(job.settings.reference)
    write_csv(measure.columns(table), path := job.folder / "self_assessment.csv")
    write_training_tables({member.name: outcomes}, job.folder)
    job.write_stats()
    record.verdict, record.reason, record.metrics = judged.outcome, judged.reason, judged.metrics
    terminal.show_examples(job.folder / EXAMPLES)
    terminal.show_assessment(table)
    terminal.show_review(judged)
    trained, usable = outcomes.adapters.get(agent.name), judged.outcome != "worse"
    if trained:
        record.adapter = done.addresses[agent.name]
        if trained.manifest.method == agent.name:
            job.registry.log_assessment(trained.adapter, judged, measure.columns(table), path)
            job.registry.log_curves(trained.manifest)
        if usable:
            terminal.show_how_to_add(member, agent, record.adapter, trained.adapter.path)
        else:
            print("It is tagged verdict=worse in MLflow. Do not put it in a pool.")
    elif not outcomes.linear_probes:
        print(f"\n{agent.name} has no `objective`, so there is no adapter to register.")
    elif usable:
        print(
            f"\nIts linear probe is in the store, and needs no adapter. A run with the same "
            f"rows and routers=[disrouter_{agent.name}] uses it."
        )
    return judged.auroc.value if usable and not math.isnan(judged.auroc.value) else 0.0
