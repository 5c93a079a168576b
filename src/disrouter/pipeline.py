"""The kinds of job, each as its stages in order: load, label, train, infer, route, score, log.

What a job returns is the metric for a Hydra sweeper.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from disrouter.agents.factory import build_agent
from disrouter.errors import InputError
from disrouter.grading import grade_all
from disrouter.pool.dry_run import DryRun
from disrouter.pool.executor import Executor
from disrouter.pool.inference import MemberResults, infer_for_routing, infer_held_out
from disrouter.pool.labelling import label
from disrouter.pool.member import PoolMember
from disrouter.pool.plan import summarise
from disrouter.pool.training import train_agents
from disrouter.progress import log
from disrouter.report.plan import show_plan
from disrouter.report.trainings import TrainingJob
from disrouter.routers.factory import Needs
from disrouter.serving.cascade_writer import write_cascade_config
from disrouter.stages.context import JobContext, MemberWork
from disrouter.stages.load import (
    Pool,
    check_pool_fits,
    describe,
    load_pool,
    load_table,
    load_trainee,
)
from disrouter.stages.order import by_measured_cost
from disrouter.stages.recorded import recorded_results
from disrouter.stages.reference import take_golds_from_reference
from disrouter.stages.register import conclude_training, register, write_training_tables
from disrouter.stages.results import gather_evidence, log_results, route, score
from disrouter.stages.sweep import once_per_sweep
from disrouter.tracking.connection import without_secrets


def run(job: JobContext) -> float:
    """Trains what is missing, routes the evaluation rows, and logs the scores."""
    pool = prepare(job)
    facts = describe(job, pool)
    with job.tracker.job_run(job.settings.pool.label, facts) as mlflow_run:
        found, registered = read_logs(job, pool), {}
        for member in pool.members:
            needs = pool.needs_of(member)
            collect = partial(label_train_infer, job, member, needs, job.executor)
            found[member.name] = once_per_sweep(member, needs, collect)
            registered[member.name] = register(job, member, needs, found[member.name])
        with job.new_outputs() as folder:
            write_training_tables(found, folder)
            evidence = gather_evidence(job, pool, found, registered, facts, folder)
            analysis = route(job, pool.routers, evidence)
            addresses = {name: own.addresses for name, own in registered.items()}
            models = [member.model for member in pool.members]
            write_cascade_config(
                folder,
                mlflow_run.id,
                job.settings,
                pool.splits,
                models,
                found,
                addresses,
                analysis.fitted,
            )
            results = score(job, analysis, folder)
        log_results(job, results, mlflow_run)
    return results.objective(job.settings.objective)


def members_with_weights(job: JobContext) -> list[str]:
    """The members whose work needs a device. It refuses bad input as `run` does, with no model."""
    trial = JobContext(job.settings, job.folder, job.invocation)
    pool = load_pool(trial, DryRun())
    return [member.name for member in pool.members if member.model.engine.can_train]


def run_member(job: JobContext, name: str) -> MemberWork:
    """One member's part of `run`, for a cluster's worker. Its results go to the store."""
    pool = prepare(job)
    member = next(member for member in pool.members if member.name == name)
    label_train_infer(job, member, pool.needs_of(member), job.executor)
    job.count_judge_calls()
    engine = member.model.engine
    return MemberWork(replace(job.stats, used_calls=[]), engine.dtype, engine.precision)


def prepare(job: JobContext, dry_run: DryRun | None = None) -> Pool:
    """The pool, with golds on its rows and its members in order of what they really cost."""
    pool = load_pool(job, dry_run)
    if not dry_run:
        job.connection.experiment(job.tracker.experiment)  # Fails before any model works.
    if cheapest_first := by_measured_cost(job, pool):
        job.settings = cheapest_first
        pool = load_pool(job, dry_run)
    take_golds_from_reference(job, pool, dry_run)
    return pool


def read_logs(job: JobContext, pool: Pool) -> dict[str, MemberResults]:
    """The results of the recorded members that the run routes to."""
    grade = job.judge or grade_all
    return {
        name: recorded_results(member, pool.splits, pool.needs.splits, grade)
        for name, member in pool.recorded.items()
        if name in pool.names
    }


def label_train_infer(
    job: JobContext,
    member: PoolMember,
    needs: Needs,
    executor: Executor,
    infer: Callable[[PoolMember, Needs], MemberResults] = infer_for_routing,
) -> MemberResults:
    """All of one member's model work, so that only one model is in memory at a time."""
    with job.using(member):
        with job.stats.stage("label"):
            label(member, needs)
        with job.stats.stage("train"):
            train_agents(member, needs.agents, executor)
        with job.stats.stage("replies"):
            return infer(member, needs)


def replay(job: JobContext) -> float:
    """Routes, scores and logs on recorded outcomes, with no pool model."""
    routers, evidence = load_table(job)
    with job.tracker.job_run(evidence.pool, evidence.facts) as mlflow_run:
        with job.new_outputs() as folder:
            results = score(job, route(job, routers, evidence), folder)
        log_results(job, results, mlflow_run)
    return results.objective(job.settings.objective)


def plan(job: JobContext) -> None:
    """Says what `run` still has to do, by running its stages with an executor that only counts."""
    pool = prepare(job, dry_run := DryRun())
    read_logs(job, pool)  # A judge may have to grade them.
    for member in pool.members:
        label_train_infer(job, member, pool.needs_of(member), dry_run)
    device = pool.members[0].model.engine.place if pool.members else "no device"
    planned = summarise(dry_run, job.store, device, job.settings)
    (path := job.folder / "plan.json").write_text(json.dumps(planned, indent=2))
    show_plan(planned, job.settings.pool.label, job.invocation.overrides)
    try:
        if planned["model_calls"] and job.settings.engine.device != "cuda":
            check_pool_fits(job, pool.needs.trains)
    except InputError as error:
        log.warning("`run` would be refused: %s To plan for a GPU, add engine.device=cuda.", error)
    print(f"\nWrote {path}")


def train(job: JobContext) -> float:
    """Makes one agent, judges it on the calibration rows, and registers it."""
    settings = job.settings
    if settings.model is None:
        raise InputError("Name the model to train: disrouter train model=ID_OR_FOLDER.")
    agent, asked = build_agent(settings.method, settings.agent), job.invocation
    overrides = list(map(without_secrets, asked.overrides))
    record = TrainingJob(settings.launch, asked.started, settings.model, agent.name, overrides)
    with job.tracker.training_run(record, job.folder):
        pool = load_trainee(job, settings.model, agent)
        take_golds_from_reference(job, pool)
        member, needs = pool.members[0], pool.needs
        outcomes = label_train_infer(job, member, needs, job.executor, infer_held_out)
        registered = register(job, member, needs, outcomes)
        return conclude_training(job, record, member, agent, outcomes, registered)
