"""Judges each adapter on held-out rows, and puts it in MLflow's model registry."""

import math
from dataclasses import dataclass, field, replace

from disrouter.agents import Agent
from disrouter.evaluation.review import Review, review
from disrouter.evaluation.self_assessment import assessment_tables
from disrouter.measure import Measure
from disrouter.metrics.scopes import Scopes
from disrouter.pool.evidence import SelfAssessment
from disrouter.pool.inference import MemberResults
from disrouter.pool.member import PoolMember
from disrouter.report import terminal
from disrouter.report.trainings import TrainingJob
from disrouter.routers.factory import Needs
from disrouter.spreadsheet import write_csv
from disrouter.stages.context import JobContext


@dataclass
class Registration:
    """What became of one member's trainings. Both dicts are by the kind of agent."""

    addresses: dict[str, str] = field(default_factory=dict)
    reviews: dict[str, Review] = field(default_factory=dict)
    # A sentence for each training that was skipped, or that is worse than its control.
    notes: list[str] = field(default_factory=list)
    # The member's self-assessments, with those marked.
    assessments: list[SelfAssessment] = field(default_factory=list)


def register(
    job: JobContext, member: PoolMember, needs: Needs, outcomes: MemberResults
) -> Registration:
    done, marks = Registration(), dict.fromkeys(outcomes.skipped, "not trained")
    if outcomes.skipped and outcomes.label_summary:
        done.notes.append(
            f"{member.name} was not trained ({', '.join(outcomes.skipped)}), so it answers or "
            f"rejects everything. Its labels can teach it nothing: {outcomes.label_summary.problem}"
        )
    for agent in member.lineage(needs.agents):
        if judged := review(agent, outcomes, member.splits.calibration):
            done.reviews[agent.name] = judged
        if judged and judged.outcome == "worse" and agent.name in outcomes.adapters:
            marks[agent.name] = "worse than its control"
            done.notes.append(f"{member.name}'s {agent.name} agent did not work: {judged.reason}.")
        if trained := outcomes.adapters.get(agent.name):
            own = judged if trained.manifest.method == agent.name else None
            with job.store.lock(trained.adapter.digest, f"{member.name}: registering"):
                done.addresses[agent.name] = job.registry.register(*trained, own)
    done.assessments = [
        replace(assessment, note=marks.get(assessment.agent.partition("/")[0], ""))
        for assessment in outcomes.assessments
    ]
    return done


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
    job.write_stats()
    record.verdict, record.reason, record.metrics = judged.outcome, judged.reason, judged.metrics
    terminal.show_assessment(table, measure, f"Self-assessment on {len(rows)} held-out rows")
    terminal.show_review(judged)
    trained, usable = outcomes.adapters.get(agent.name), judged.outcome != "worse"
    if trained:
        record.adapter = done.addresses[agent.name]
        if trained.manifest.method == agent.name:
            job.registry.log_assessment(trained.adapter, judged, measure.columns(table), path)
        if usable:
            terminal.show_how_to_add(member, record.adapter, trained.adapter.path)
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
