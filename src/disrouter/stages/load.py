"""The load stage: rows, routers and members. It refuses all it can before any model runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from disrouter.agents import Agent
from disrouter.config import Member
from disrouter.engines.cached import CachedModel
from disrouter.engines.identity import identify
from disrouter.engines.judge import JUDGE, Judge
from disrouter.engines.memory import check_fits, needed_bytes, weight_bytes
from disrouter.engines.stats import RunStats
from disrouter.errors import InputError
from disrouter.grading import GRADER_VERSION
from disrouter.hashing import digest
from disrouter.memo import memoised
from disrouter.outcomes.evidence import Evidence
from disrouter.outcomes.recorded_member import RecordedMember
from disrouter.outcomes.replay import ReplayTable
from disrouter.pool.executor import Executor
from disrouter.pool.member import PoolMember
from disrouter.pool.pricing import check_priced
from disrouter.pool.support import obstacle, supported
from disrouter.progress import log
from disrouter.routers import Router
from disrouter.routers.factory import Needs, build_routers
from disrouter.stages.context import JobContext
from disrouter.stages.recorded import check_measured, covered_by, join_logs
from disrouter.tasks.load import shared_splits
from disrouter.tasks.splits import Splits

# A table up to this size is read once for a sweep.
_MOST_KEPT_BYTES = 16 << 20


@dataclass
class Pool:
    """A run's members and rows, with the routers that they can serve."""

    # Every member's, cheapest first.
    names: list[str]
    # Those that are called, and those whose log is read. The latter may hold the reference too.
    members: list[PoolMember]
    recorded: dict[str, RecordedMember]
    splits: Splits
    routers: dict[str, Router]
    needs: Needs
    # What a reader of the results must know about the rows.
    notes: list[str]

    def needs_of(self, member: PoolMember) -> Needs:
        return self.needs.of_last_member if member.name == self.names[-1] else self.needs

    def use(self, splits: Splits) -> None:
        self.splits = splits
        for member in self.members:
            member.splits = splits


def load_pool(job: JobContext, dry_run: Executor | None = None) -> Pool:
    """The pool of a `run` or, with a `dry_run` as its executor, of a `plan`."""
    settings = job.settings
    if not dry_run:
        check_priced(settings)
        check_pool_fits(job, trains=False)  # Before a router looks for its encoder on the hub.
    routers = build_routers(settings)
    needs = Needs.of(routers, settings)
    if needs.trains and not dry_run:
        check_pool_fits(job, trains=True)
    splits, chosen = _load_splits(job, needs), settings.pool.chosen
    recorded, notes = join_logs(settings, splits, list(chosen)), []
    for name, logged in recorded.items():
        splits, left_out = covered_by(logged, splits, needs, name == settings.reference)
        notes += left_out
        if name in chosen:
            check_measured(logged, splits, settings)
    for note in notes:
        log.info("%s", note)
    names = list(chosen)
    members = [
        _member(job, name, member, splits, needs.trains and name != names[-1], dry_run)
        for name, member in chosen.items()
        if not member.recorded
    ]
    if not members and _is_judged(splits) and any(own.is_graded_here for own in recorded.values()):
        _judge(job, {}, dry_run)
    routers = supported(routers, members, settings)
    pool = Pool(names, members, recorded, splits, routers, Needs.of(routers, settings), notes)
    for member in members:
        _check_can_learn(member, pool.needs_of(member))
    return pool


def describe(job: JobContext, pool: Pool) -> dict[str, Any]:
    """The facts about a run's data and models that are known before any model works."""
    settings, splits = job.settings, pool.splits
    facts: dict[str, Any] = {
        **({"reference": settings.reference} if settings.reference else {}),
        "prompt": settings.prompt,
        "grader.version": GRADER_VERSION,
        "synthetic": splits.synthetic,
        "data.fingerprint": digest(splits.fingerprints)[:12],
        **{f"data.fingerprint.{name}": value for name, value in splits.fingerprints.items()},
        **{f"data.rows.{name}": len(getattr(splits, name)) for name in splits.fingerprints},
        **{f"scored_split.{name}": split for name, split in splits.scored_split.items()},
    }
    for member in pool.members:
        engine = member.model.engine
        precision = job.done_elsewhere.get(member.name, engine).precision
        facts[f"model.{member.name}"] = f"{engine.identity.key} ({precision})"
        if member.given:
            facts[f"adapter.{member.name}"] = member.given.adapter.digest
    for name, logged in pool.recorded.items():
        facts[f"model.{name}"] = logged.identity
    return facts | ({"judge": job.judge.model.identity.key} if job.judge else {})


def load_reference(
    job: JobContext, name: str, splits: Splits, dry_run: Executor | None
) -> PoolMember:
    """The `reference` member, which need not be one that the run routes to."""
    config = job.settings.pool.members[name].model_copy(update={"adapter": None})
    if not dry_run:
        _check_memory(job, {name: config}, [])
    return _member(job, name, config, splits, False, dry_run)


def load_trainee(job: JobContext, model: str, agent: Agent) -> Pool:
    """The one member of a `train` job, with what judging its agent takes."""
    settings = job.settings
    name, template = Path(model).name, settings.chat_template_kwargs or {}
    config = Member(model=model, revision=settings.revision, cost=0, chat_template_kwargs=template)
    needs = Needs.for_assessing([agent], settings)
    _check_memory(job, {name: config}, [name] if needs.trains else [])
    splits = _load_splits(job, needs)
    recorded = join_logs(settings, splits, [])
    for logged in recorded.values():
        splits, _ = covered_by(logged, splits, needs, is_reference=True)
    member = _member(job, name, config, splits, needs.trains)
    if settings.server:
        served = config.model_copy(update={"server": settings.server, "weights": False})
        member.labeller = _member(job, name, served, splits, False).model
    _check_can_learn(member, needs)
    if reason := obstacle(agent, [member]):
        raise InputError(f"method={settings.method} cannot run, since {reason}.")
    needs = Needs.for_assessing(member.lineage([agent]), settings)
    return Pool([name], [member], recorded, splits, {}, needs, [])


def load_table(job: JobContext) -> tuple[dict[str, Router], Evidence]:
    """The routers and recorded outcomes of a `replay`."""
    settings = job.settings
    wants_costs = settings.cost_by != "dollars" or "cost_by=fixed" in job.invocation.overrides
    if settings.table is None or (wants_costs and not settings.costs):
        raise InputError("replay needs a table and its pool: table=FILE 'costs={a:0.1,b:0.9}'.")
    if settings.reference:
        raise InputError(
            "A replay takes its scores from the table, so it can have no reference. Replay the "
            "outcomes.parquet of a `disrouter run` that had one."
        )
    routers, path = build_routers(settings), settings.table
    strict = any(override.startswith("routers=") for override in job.invocation.overrides)
    held_out = {name for name, task in settings.task.items() if task.domain == "out"}
    held_out |= set(settings.out_of_domain or [])

    def read() -> tuple[list[str], Evidence]:
        table = ReplayTable(path, settings.costs, settings.pool.use, settings.lm_eval_filter or [])
        served = table.supported(routers, strict)
        if settings.objective not in (None, *served):
            raise InputError(
                f"This table cannot serve {settings.objective}, which is the objective."
            )
        wanted = {need for router in served.values() for need in router.needs}
        wanted |= {"calibration"} if settings.objective else set()
        return list(served), table.evidence(settings.data.seed, wanted, settings.cost_by, held_out)

    with job.stats.stage("load"):
        if path.is_file() and (file := path.stat()).st_size <= _MOST_KEPT_BYTES:
            given = settings.model_dump(mode="json", exclude={"alpha", "budget", "keep", "seed"})
            names, evidence = memoised(["table", given, file.st_mtime_ns], read)
        else:
            names, evidence = read()
    return {name: routers[name] for name in names}, evidence


def check_pool_fits(job: JobContext, trains: bool) -> None:
    """Refuses a pool with a member that this machine cannot load, or cannot train."""
    members = job.settings.pool.chosen
    *agents, last = members
    if members[last].server:  # It is never trained, so it never loads.
        del members[last]
    members = {name: member for name, member in members.items() if not member.recorded}
    agents = [name for name in agents if name in members]
    _check_memory(job, members, [n for n in agents if trains and not members[n].adapter])


def _check_memory(job: JobContext, members: Mapping[str, Member], trained: list[str]) -> None:
    """Checks the members' sizes, but for those with stored work, which may never need to load."""

    def has_adapter(member: Member) -> bool:
        weights = member.weights_here
        if not weights:
            return True
        return job.store.find_adapter(model=identify(weights, member.revision).name) is not None

    ran = {name for name, member in members.items() if job.store.replies.has(_stored_as(member))}
    trained = [name for name in trained if not (name in ran and has_adapter(members[name]))]
    new = {name: own for name, own in members.items() if name not in ran or name in trained}
    check_fits(new, job.settings.engine, trained=trained)


def _stored_as(member: Member) -> str:
    folder = Path(member.model).expanduser()
    return str(folder.resolve()) if folder.is_dir() and not member.server else member.model


def _load_splits(job: JobContext, needs: Needs) -> Splits:
    settings = job.settings
    with job.stats.stage("load"):
        splits = shared_splits(
            settings.benchmarks,
            settings.data,
            settings.task,
            settings.prompt,
            golds=not settings.reference,
        )
    sizes = len(splits.train), len(splits.calibration), len(splits.evaluation)
    if not all(getattr(splits, split) for split in needs.splits):
        raise InputError(
            f"There are {sizes[0]} training and {sizes[1]} calibration rows, and the routers "
            "need some to fit on. Add an in-domain benchmark or more rows, or use "
            "'routers=[oracle,smallest,largest,random]'."
        )
    log.info("%d training, %d calibration and %d evaluation rows", *sizes)
    return splits


def _check_can_learn(member: PoolMember, needs: Needs) -> None:
    """Refuses an agent that the member does not have, and has no rows or layers to learn with."""
    agents, shape = member.lineage(needs.agents), member.settings.lora
    if shape.target_modules and any(map(member.trains, agents)):
        from disrouter.engines.hf.loading import without_weights
        from disrouter.engines.hf.lora import new_config

        new_config(without_weights(member.model.identity), shape)
    if member.splits.train:
        return
    for agent in agents:
        fits_a_probe = agent.fits_a_probe and agent.probe_split == "train"
        if member.trains(agent) or member.learns_from_words(agent) or fits_a_probe:
            raise InputError(
                f"There are 0 training rows, and {member.name} needs some for its {agent.name} "
                "agent. Add an in-domain benchmark or more rows, or give it a trained one with "
                f"+pool.members.{member.name}.adapter=ADDRESS and keep only that agent's routers."
            )


def _member(
    job: JobContext,
    name: str,
    config: Member,
    splits: Splits,
    trained: bool,
    dry_run: Executor | None = None,
) -> PoolMember:
    settings = job.settings
    if config.adapter and config.adapter.startswith("models:/"):
        folder = job.registry.fetch(config.adapter, job.store)
        config = config.model_copy(update={"adapter": str(folder)})
    keep_states = settings.store.encoder_states and settings.lora.layers == "decoder" and trained
    model = CachedModel(name, config, settings.engine, job.store, job.stats, keep_states, dry_run)
    if _is_judged(splits):
        model.grade = judge = _judge(job, {name: config}, dry_run)
        if (engine := judge.model.engine).in_process and settings.engine.backend == "vllm":
            weights = weight_bytes(engine.parameters, engine.dtype, engine.identity)
            model.engine.leave_room(needed_bytes(weights))
    return PoolMember(model, splits, settings)


def _is_judged(splits: Splits) -> bool:
    return any(query.is_judged for query in splits.train + splits.calibration + splits.evaluation)


def _judge(job: JobContext, beside: Mapping[str, Member], dry_run: Executor | None) -> Judge:
    """The job's judge, which must fit in memory `beside` each member."""
    if (config := job.settings.judge.member) is None:
        raise InputError("A task of the kind `judge` needs one. Name it with judge.model=ID.")
    if not dry_run and not job.store.replies.has(_stored_as(config)):
        check_fits({**beside, JUDGE: config}, job.settings.engine, together=True)
    if job.judge is None:
        # Two vLLM engines would each want the whole card.
        engine = job.settings.engine.model_copy(update={"backend": "transformers"})
        config = config.model_copy(update={"weights": False})
        job.judge = Judge(CachedModel(JUDGE, config, engine, job.store, RunStats(), False, dry_run))
    return job.judge
