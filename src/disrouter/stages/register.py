"""Reviews each adapter on held-out rows, and puts it in MLflow's model registry."""

import math
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from disrouter.agents import Agent
from disrouter.artifacts.model_card import write_verdict
from disrouter.artifacts.score_name import as_written, score_name
from disrouter.artifacts.training import TrainingRecord
from disrouter.evaluation.review import Review, review
from disrouter.evaluation.self_assessment import assessment_tables
from disrouter.metrics.scopes import Scopes
from disrouter.outcomes.evidence import SelfAssessment
from disrouter.report import terminal
from disrouter.routers.factory import Needs
from disrouter.stages.infer import MemberResults
from disrouter.stages.job import Job
from disrouter.stages.member import PoolMember, TrainedAdapter, for_hydra, scenarios_override
from disrouter.store.adapters import EXAMPLES, UNFORCED, read_table
from disrouter.support.spreadsheet import write_csv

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


def register(job: Job, member: PoolMember, needs: Needs, results: MemberResults) -> Registration:
    done = Registration()
    # By kind of agent: short marks for its rows of self_assessment.csv.
    marks = defaultdict(list, {name: ["not trained"] for name in results.skipped})
    if results.skipped and results.label_summary:
        done.notes.append(
            f"{member.name} was not trained ({', '.join(results.skipped)}), so it answers or "
            f"rejects everything. Its labels can teach it nothing: {results.label_summary.problem}"
        )
    for agent in member.lineage(needs.agents):
        trained = results.adapters.get(agent.name)
        history = trained.manifest.history if trained else None
        reviewed = review(agent, results.held_out, member.splits.calibration, history)
        if reviewed:
            done.reviews[agent.name] = reviewed
        if trained is None:
            continue
        if reviewed and reviewed.judgement == "worse":
            marks[agent.name].append(f"worse: {reviewed.reason}")
            done.notes.append(
                f"{member.name}'s {agent.name} agent did not work: {reviewed.reason}."
            )
        rates = _answer_rates(agent, results.assessments)
        if (np.diff(rates) < -_TOLERATED_FALL).any():
            marks[agent.name].append("its answer rate falls as α rises")
            done.notes.append(
                f"{member.name}'s {agent.name} agent has not learned its scenarios: its answer "
                f"rate falls as α rises ({', '.join(f'{rate:.0%}' for rate in rates)})."
            )
        done.addresses[agent.name] = _register_adapter(job, member, agent, trained, reviewed)
    for assessment in results.assessments:
        kind = assessment.agent.partition("/")[0]
        done.assessments.append(replace(assessment, note="; ".join(marks[kind])))
    return done


def _register_adapter(
    job: Job, member: PoolMember, agent: Agent, trained: TrainedAdapter, reviewed: Review | None
) -> str:
    """Puts the review on the adapter's card, and the adapter in the registry."""
    adapter, manifest = trained
    if manifest.method != agent.name:  # This agent only borrows another kind's adapter.
        reviewed = None
    tables = _training_tables(member.name, agent.name, trained)
    with job.store.lock(adapter.digest, f"{member.name}: registering"):
        # A folder of the user's is left as it is.
        if reviewed and adapter.path.is_relative_to(job.store.root):
            write_verdict(adapter.path, reviewed.for_card)
        return job.registry.register(adapter, manifest, reviewed, tables)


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
    job: Job,
    record: TrainingRecord,
    member: PoolMember,
    agent: Agent,
    results: MemberResults,
    done: Registration,
) -> float:
    """Prints and logs a `train` job's review. Returns its AUROC, or 0 if it is of no use."""
    reviewed = done.reviews[agent.name]
    scopes = Scopes([query.benchmark for query in member.splits.calibration])
    table = assessment_tables(done.assessments, scopes)["self_assessment"]
    written = as_written(table, score_name(job.settings.reference))
    path = job.folder / "self_assessment.csv"
    write_csv(written, path)
    write_training_tables({member.name: results}, job.folder)
    job.write_stats()
    record.verdict = reviewed.judgement
    record.reason = reviewed.reason
    record.metrics = reviewed.metrics

    terminal.show_examples(job.folder / EXAMPLES)
    terminal.show_assessment(table)
    terminal.show_review(reviewed)
    trained = results.adapters.get(agent.name)
    is_usable = reviewed.judgement != "worse"
    if trained:
        record.adapter = done.addresses[agent.name]
        if trained.manifest.method == agent.name:
            job.registry.log_assessment(trained.adapter, reviewed, written, path)
            job.registry.log_curves(trained.manifest)
        if is_usable:
            _show_how_to_add(member, agent, record.adapter, trained.adapter.path)
        else:
            print("It is tagged verdict=worse in MLflow. Do not put it in a pool.")
    elif not results.linear_probes:
        print(f"\n{agent.name} has no `objective`, so there is no adapter to register.")
    elif is_usable:
        print(
            f"\nIts linear probe is in the store, and needs no adapter. A run with the same "
            f"rows and routers=[disrouter_{agent.name}] uses it."
        )
    if not is_usable or math.isnan(reviewed.auroc.value):
        return 0.0
    return reviewed.auroc.value


def _show_how_to_add(member: PoolMember, agent: Agent, uri: str, folder: Path) -> None:
    model = member.model
    pool = member.settings.pool
    sized = [(other.parameters, other.cost) for other in pool.members.values() if other.parameters]
    sizes, costs = np.transpose(sorted(sized) or [(1.0, 0.1)])
    cost = np.interp(np.log(model.engine.parameters), np.log(sizes), costs)
    fields = model.member.model_dump(exclude_defaults=True)
    fields |= {"model": model.identity.name, "cost": round(float(cost), 2), "adapter": uri}
    overrides = [f"+pool.members.mine={for_hydra(fields)}"]
    if "scenarios" in agent.options:
        overrides.append(scenarios_override(agent.name, agent.options["scenarios"]))
    print(
        f"\nRegistered as {uri}; the adapter is also in {folder}\n"
        f"Add it to a pool with this override (its cost is placed by size among {pool.name}'s):\n"
        f"  {shlex.join(overrides)}"
    )
