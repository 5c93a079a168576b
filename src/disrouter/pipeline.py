"""The kinds of job, each as its stages in order: load, label, train, infer, fit, score, log.

What a job returns is the metric for a Hydra sweeper.
"""

from dataclasses import replace

from disrouter.agents.factory import build_agent
from disrouter.artifacts.training import TrainingRecord
from disrouter.errors import InputError
from disrouter.stages.cascade_writer import write_cascade_config
from disrouter.stages.evidence import gather_evidence
from disrouter.stages.infer import infer, infer_held_out
from disrouter.stages.job import Job, MemberWork
from disrouter.stages.load import Pool, describe, load_pool, load_table, load_trainee
from disrouter.stages.member import PoolMember
from disrouter.stages.plan import DryRun, write_plan
from disrouter.stages.prepare import prepare_pool, read_logs, take_golds_from_reference
from disrouter.stages.register import conclude_training, register, write_training_tables
from disrouter.stages.results import fit_routers, log_results, route_and_score
from disrouter.stages.sweep import SharedResults
from disrouter.stages.train import label, train_agents
from disrouter.tracking.connection import without_secrets


def run(job: Job) -> float:
    """Trains what is missing, routes the evaluation rows, and logs the scores."""
    pool = prepare_pool(job)
    facts = describe(job, pool)
    with job.tracker.job_run(job.settings.pool.label, facts) as mlflow_run:
        results = read_logs(job, pool)
        registered = {}
        for member in pool.members:
            needs = pool.needs_of(member)
            shared = SharedResults(member, needs)  # In a sweep, the work may have been done.
            found = shared.from_earlier_job()
            if found is None:
                with job.loaded(member):
                    labels = label(member, needs)
                    learned = train_agents(member, labels, needs, job.executor)
                    found = infer(member, learned, needs)
                shared.keep(found)
            results[member.name] = found
            registered[member.name] = register(job, member, needs, found)

        with job.new_outputs() as folder:
            write_training_tables(results, folder)
            evidence = gather_evidence(job, pool, results, registered, facts, folder)
            analysis = fit_routers(job, list(pool.routers), evidence)
            write_cascade_config(
                folder,
                run_id=mlflow_run.id,
                settings=job.settings,
                splits=pool.splits,
                models=[member.model for member in pool.members],
                results=results,
                addresses={name: done.addresses for name, done in registered.items()},
                fitted=analysis.fitted,
            )
            scores = route_and_score(job, analysis, folder)
        log_results(job, scores, mlflow_run)
    return scores.objective(job.settings.objective)


def replay(job: Job) -> float:
    """Fits, scores and logs on recorded outcomes, with no pool model."""
    router_names, evidence = load_table(job)
    with job.tracker.job_run(evidence.pool, evidence.facts) as mlflow_run:
        with job.new_outputs() as folder:
            analysis = fit_routers(job, router_names, evidence)
            scores = route_and_score(job, analysis, folder)
        log_results(job, scores, mlflow_run)
    return scores.objective(job.settings.objective)


def train(job: Job) -> float:
    """Makes one agent, judges it on the calibration rows, and registers it."""
    settings = job.settings
    if settings.model is None:
        raise InputError("Name the model to train: disrouter train model=ID_OR_FOLDER.")
    agent = build_agent(settings.method, settings.agent)
    record = TrainingRecord(
        sweep=settings.launch,
        started=job.invocation.started,
        model=settings.model,
        method=agent.name,
        overrides=[without_secrets(override) for override in job.invocation.overrides],
    )
    with job.tracker.training_run(record, job.folder):
        pool = load_trainee(job, settings.model, agent)
        take_golds_from_reference(job, pool)
        member = pool.members[0]
        with job.loaded(member):
            labels = label(member, pool.needs)
            learned = train_agents(member, labels, pool.needs, job.executor)
            results = infer_held_out(member, learned, pool.needs)
        registered = register(job, member, pool.needs, results)
        return conclude_training(job, record, member, agent, results, registered)


def plan(job: Job) -> None:
    """Says what `run` still has to do, by running its stages with an executor that only counts."""
    counter = DryRun()
    job.executor = counter
    pool = prepare_pool(job)
    read_logs(job, pool)  # A judge may have to grade them.
    for member in pool.members:
        _do_model_work(job, pool, member)
    write_plan(job, pool, counter)


def members_with_weights(job: Job) -> list[str]:
    """The members whose work needs a device. It refuses bad input as `run` does, with no model."""
    trial = Job(job.settings, job.folder, job.invocation)
    trial.executor = DryRun()
    pool = load_pool(trial)
    return [member.name for member in pool.members if member.model.engine.can_train]


def run_member(job: Job, name: str) -> MemberWork:
    """One member's part of `run`, for a cluster's worker. Its results go to the store."""
    pool = prepare_pool(job)
    member = next(member for member in pool.members if member.name == name)
    _do_model_work(job, pool, member)
    job.count_judge_calls()
    engine = member.model.engine
    return MemberWork(replace(job.stats, used_calls=[]), engine.dtype, engine.precision)


def _do_model_work(job: Job, pool: Pool, member: PoolMember) -> None:
    """Hands the executor all that `run` would for this member, and keeps no result."""
    needs = pool.needs_of(member)
    with job.loaded(member):
        labels = label(member, needs)
        learned = train_agents(member, labels, needs, job.executor)
        infer(member, learned, needs)
