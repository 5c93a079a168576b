"""The load stage: rows, routers and members. It refuses all it can before any model runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from disrouter.agents import Agent
from disrouter.config import CONF_DIR, Member, Settings
from disrouter.engines.cached import CachedModel
from disrouter.engines.identity import identify
from disrouter.engines.judge import JUDGE, Judge
from disrouter.engines.memory import check_fits, needed_bytes, weight_bytes
from disrouter.engines.stats import RunStats
from disrouter.errors import InputError
from disrouter.grading import GRADER_VERSION
from disrouter.outcomes.evidence import Evidence
from disrouter.outcomes.recorded_member import RecordedMember
from disrouter.outcomes.replay import ReplayTable
from disrouter.routers import Router
from disrouter.routers.factory import Needs, build_routers
from disrouter.stages.job import Job
from disrouter.stages.member import PoolMember
from disrouter.stages.recorded import check_has_amounts, covered_by, join_logs
from disrouter.support.hashing import digest
from disrouter.support.memo import memoised
from disrouter.support.progress import log
from disrouter.tasks.load import shared_splits
from disrouter.tasks.splits import Splits
from disrouter.types import Request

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


def load_pool(job: Job) -> Pool:
    """The pool of a `run` or a `plan`, with no weights loaded."""
    settings = job.settings
    chosen = settings.pool.chosen
    names = list(chosen)
    if not job.executor.dry_run:  # A plan needs no prices.
        _check_priced(settings)
    check_pool_fits(job, trains=False)  # Before a router looks for its encoder on the hub.
    routers = build_routers(settings)
    needs = Needs.of(routers, settings)
    if needs.trains:
        check_pool_fits(job, trains=True)

    splits = _load_splits(job, needs)
    recorded = join_logs(settings, splits, names)
    notes = []
    for name, logged in recorded.items():
        splits, left_out = covered_by(logged, splits, needs, name == settings.reference)
        notes += left_out
        if name in chosen:
            check_has_amounts(logged, splits, settings)
    for note in notes:
        log.info("%s", note)

    members = []
    for name, config in chosen.items():
        if not config.recorded:
            is_trained = needs.trains and name != names[-1]
            members.append(_open_member(job, name, config, splits, is_trained))
    grades_a_log = any(logged.is_graded_here for logged in recorded.values())
    if not members and grades_a_log and _is_judged(splits):
        _open_judge(job, beside={})

    routers = _supported_routers(routers, members, settings)
    pool = Pool(names, members, recorded, splits, routers, Needs.of(routers, settings), notes)
    for member in members:
        _check_can_learn(member, pool.needs_of(member))
    return pool


def describe(job: Job, pool: Pool) -> dict[str, Any]:
    """The facts about a run's data and models that are known before any model works."""
    settings = job.settings
    splits = pool.splits
    facts: dict[str, Any] = {}
    if settings.reference:
        facts["reference"] = settings.reference
    facts["prompt"] = settings.prompt
    facts["grader.version"] = GRADER_VERSION
    facts["synthetic"] = splits.synthetic
    facts["data.fingerprint"] = digest(splits.fingerprints)[:12]
    for split, fingerprint in splits.fingerprints.items():
        facts[f"data.fingerprint.{split}"] = fingerprint
    for split in splits.fingerprints:
        facts[f"data.rows.{split}"] = len(getattr(splits, split))
    for benchmark, split in splits.scored_split.items():
        facts[f"scored_split.{benchmark}"] = split
    for member in pool.members:
        engine = member.model.engine
        precision = job.done_elsewhere.get(member.name, engine).precision
        facts[f"model.{member.name}"] = f"{engine.identity.key} ({precision})"
        if member.given:
            facts[f"adapter.{member.name}"] = member.given.adapter.digest
    for name, logged in pool.recorded.items():
        facts[f"model.{name}"] = logged.identity
    if job.judge:
        facts["judge"] = job.judge.model.identity.key
    return facts


def load_reference(job: Job, name: str, splits: Splits) -> PoolMember:
    """The `reference` member, which need not be one that the run routes to."""
    config = job.settings.pool.members[name].model_copy(update={"adapter": None})
    _check_memory(job, {name: config}, trained=[])
    return _open_member(job, name, config, splits, is_trained=False)


def load_trainee(job: Job, model: str, agent: Agent) -> Pool:
    """The one member of a `train` job, with what judging its agent takes."""
    settings = job.settings
    name = Path(model).name
    template = settings.chat_template_kwargs or {}
    config = Member(model=model, revision=settings.revision, cost=0, chat_template_kwargs=template)
    needs = Needs.for_assessing([agent], settings)
    _check_memory(job, {name: config}, trained=[name] if needs.trains else [])
    splits = _load_splits(job, needs)
    recorded = join_logs(settings, splits, [])
    for logged in recorded.values():
        splits, _ = covered_by(logged, splits, needs, is_reference=True)
    member = _open_member(job, name, config, splits, needs.trains)
    if settings.server:
        served = config.model_copy(update={"server": settings.server, "weights": False})
        member.labeller = _open_member(job, name, served, splits, is_trained=False).model
    _check_can_learn(member, needs)
    reason = _obstacle(agent, [member])
    if reason:
        raise InputError(f"method={settings.method} cannot run, since {reason}.")
    needs = Needs.for_assessing(member.lineage([agent]), settings)
    return Pool([name], [member], recorded, splits, routers={}, needs=needs, notes=[])


def load_table(job: Job) -> tuple[list[str], Evidence]:
    """The names of a `replay`'s routers, and its recorded outcomes."""
    settings = job.settings
    wants_costs = settings.cost_by != "dollars" or "cost_by=fixed" in job.invocation.overrides
    if settings.table is None or (wants_costs and not settings.costs):
        raise InputError("replay needs a table and its pool: table=FILE 'costs={a:0.1,b:0.9}'.")
    if settings.reference:
        raise InputError(
            "A replay takes its scores from the table, so it can have no reference. Replay the "
            "outcomes.parquet of a `disrouter run` that had one."
        )
    path = settings.table
    routers = build_routers(settings)
    with job.stats.stage("load"):
        if path.is_file() and path.stat().st_size <= _MOST_KEPT_BYTES:
            given = settings.model_dump(mode="json", exclude={"alpha", "budget", "keep", "seed"})
            inputs = ["table", given, path.stat().st_mtime_ns]
            return memoised(inputs, lambda: _read_table(job, path, routers))
        return _read_table(job, path, routers)


def _read_table(job: Job, path: Path, routers: dict[str, Router]) -> tuple[list[str], Evidence]:
    """The names of the routers that the table can serve, and its evidence for them."""
    settings = job.settings
    table = ReplayTable(path, settings.costs, settings.pool.use, settings.lm_eval_filter or [])
    were_named = any(override.startswith("routers=") for override in job.invocation.overrides)
    served = table.supported(routers, were_named)
    wanted = {need for router in served.values() for need in router.needs}
    if settings.objective:
        if settings.objective not in served:
            raise InputError(
                f"This table cannot serve {settings.objective}, which is the objective."
            )
        wanted.add("calibration")
    out_of_domain = {name for name, task in settings.task.items() if task.domain == "out"}
    out_of_domain.update(settings.out_of_domain or [])
    return list(served), table.evidence(settings.data.seed, wanted, settings.cost_by, out_of_domain)


def check_pool_fits(job: Job, trains: bool) -> None:
    """Refuses a pool with a member that this machine cannot load, or cannot train."""
    chosen = job.settings.pool.chosen
    last = list(chosen)[-1]
    members = {}
    trained = []
    for name, member in chosen.items():
        # The last member is never trained, so a served one never loads.
        if member.recorded or (name == last and member.server):
            continue
        members[name] = member
        if trains and name != last and not member.adapter:
            trained.append(name)
    _check_memory(job, members, trained)


def _check_memory(job: Job, members: Mapping[str, Member], trained: list[str]) -> None:
    """Checks the members' sizes, except those with stored work, which may never need to load."""
    if job.executor.dry_run:  # A plan may be for another machine.
        return
    to_load = {}
    to_train = []
    for name, member in members.items():
        has_run = job.store.replies.has(_stored_as(member))
        must_train = name in trained and not (has_run and _has_adapter(job, member))
        if must_train:
            to_train.append(name)
        if must_train or not has_run:
            to_load[name] = member
    check_fits(to_load, job.settings.engine, trained=to_train)


def _has_adapter(job: Job, member: Member) -> bool:
    """Whether the store has an adapter for it. One with no weights here needs none."""
    if not member.weights_here:
        return True
    model = identify(member.weights_here, member.revision).name
    return job.store.find_adapter(model=model) is not None


def _check_priced(settings: Settings) -> None:
    for name, member in settings.pool.chosen.items():
        if member.recorded:  # Its log may have the amounts, and is checked once it is read.
            continue
        key = f"+pool.members.{name}"
        if settings.cost_by == "dollars" and member.price is None:
            raise InputError(
                f"{name} has no price. Give it in dollars for a million tokens: "
                f"'{key}.price={{input:0.1,output:0.4}}'."
            )
        if settings.cost_by == "compute" and member.server and not member.parameters:
            raise InputError(f"{name} is served, so its size is unknown. Give {key}.parameters.")


def _stored_as(member: Member) -> str:
    folder = Path(member.model).expanduser()
    if folder.is_dir() and not member.server:
        return str(folder.resolve())
    return member.model


def _load_splits(job: Job, needs: Needs) -> Splits:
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
    agents = member.lineage(needs.agents)
    shape = member.settings.lora
    if shape.target_modules and any(map(member.trains, agents)):
        from disrouter.engines.hf.loading import without_weights
        from disrouter.engines.hf.lora import new_config

        new_config(without_weights(member.model.identity), shape)
    if member.splits.train:
        return
    for agent in agents:
        fits_linear_probe = agent.fits_linear_probe and agent.probe_split == "train"
        if member.trains(agent) or member.learns_from_words(agent) or fits_linear_probe:
            raise InputError(
                f"There are 0 training rows, and {member.name} needs some for its {agent.name} "
                "agent. Add an in-domain benchmark or more rows, or give it a trained one with "
                f"+pool.members.{member.name}.adapter=ADDRESS and keep only that agent's routers."
            )


def _is_judged(splits: Splits) -> bool:
    return any(query.is_judged for query in splits.train + splits.calibration + splits.evaluation)


def _open_member(
    job: Job, name: str, config: Member, splits: Splits, is_trained: bool
) -> PoolMember:
    settings = job.settings
    if config.adapter and config.adapter.startswith("models:/"):
        folder = job.registry.fetch(config.adapter, job.store)
        config = config.model_copy(update={"adapter": str(folder)})
    keep_states = settings.store.encoder_states and settings.lora.layers == "decoder" and is_trained
    model = CachedModel(
        name, config, settings.engine, job.store, job.stats, keep_states, job.executor
    )
    if _is_judged(splits):
        judge = _open_judge(job, beside={name: config})
        model.grade = judge
        engine = judge.model.engine
        if engine.in_process and settings.engine.backend == "vllm":
            weights = weight_bytes(engine.parameters, engine.dtype, engine.identity)
            model.engine.leave_room(needed_bytes(weights))
    return PoolMember(model, splits, settings)


def _open_judge(job: Job, beside: Mapping[str, Member]) -> Judge:
    """The job's judge, which must fit in memory `beside` each member."""
    config = job.settings.judge.member
    if config is None:
        raise InputError("A task of the kind `judge` needs one. Name it with judge.model=ID.")
    if not job.executor.dry_run and not job.store.replies.has(_stored_as(config)):
        check_fits({**beside, JUDGE: config}, job.settings.engine, together=True)
    if job.judge is None:
        # Two vLLM engines would each want the whole card.
        engine = job.settings.engine.model_copy(update={"backend": "transformers"})
        config = config.model_copy(update={"weights": False})
        model = CachedModel(JUDGE, config, engine, job.store, RunStats(), executor=job.executor)
        job.judge = Judge(model)
    return job.judge


def _supported_routers(
    routers: Mapping[str, Router], members: Sequence[PoolMember], settings: Settings
) -> dict[str, Router]:
    """A router that the pool cannot serve is refused or, among the default routers, left out."""
    kept = dict(routers)
    chosen = settings.pool.chosen
    asked = list(chosen)[:-1]  # The last member gives no confidence.
    recorded = [name for name in asked if chosen[name].recorded]
    for agent in Needs.of(routers, settings).agents:
        reason = _obstacle(agent, [member for member in members if member.name in asked])
        fix = "run that member in this process with engine.backend=transformers"
        if recorded:
            reason = f"{recorded[0]} is recorded, and so gives no confidence"
            fix = "make that member the pool's most expensive"
        if not reason:
            continue
        readers = [name for name, router in kept.items() if agent.signal in router.needs]
        for name in readers:
            problem = f"{name} cannot run, since {reason}."
            if settings.routers != OmegaConf.load(CONF_DIR / "config.yaml").routers:
                raise InputError(f"{problem} Leave it out of routers, or {fix}.")
            log.warning("%s It is left out.", problem)
            del kept[name]
    return kept


def _obstacle(agent: Agent, members: Sequence[PoolMember]) -> str | None:
    """Why one of the members cannot give what this agent asks for, where one cannot."""
    first_scenario = next(iter(agent.signals.values()))
    response = "Answer: A" if agent.reads_answer else None
    for member in members:
        query = member.splits.evaluation[0]
        seat = replace(member.seat, scenario=first_scenario)
        calls = agent.validated_calls(seat, query, response)
        answer, _ = agent.answer(seat, query)
        for call in [*calls, answer]:
            reason = member.model.obstacle(call) if isinstance(call, Request) else None
            if reason:
                return reason
    return None
