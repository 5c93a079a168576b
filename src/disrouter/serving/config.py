"""cascade.json: what a run leaves behind so that its cascade can be rebuilt at any α."""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from disrouter.config import PACKAGED_AGENTS, EngineSettings, Member, Section, Settings
from disrouter.engines.cached import CachedModel
from disrouter.errors import InputError
from disrouter.evaluation.fitted_routers import FittedRouters
from disrouter.hashing import digest, digest_source
from disrouter.pool.inference import MemberResults
from disrouter.progress import log
from disrouter.routers import Outcomes, Signal
from disrouter.routers.agent_router import AgentRouter
from disrouter.store.store import Arrays
from disrouter.tasks.splits import Splits
from disrouter.types import CostBy, Formula, Kind, PromptStyle, Query

FILE = "cascade.json"
FORMAT_VERSION = 5
_SELF_ROUTER = "disrouter.routers.self_routing.SelfRouter"
# Every cascade with calibration rows can also be its best single model.
SINGLE, _SINGLE_SPEC = "best_single", {"_target_": "disrouter.serving.single.SingleModel"}
# Stored cascades may name these subclasses of it, which each stood for a `method`.
_FORMER_ROUTERS = {f"disrouter.routers.self_routing.{name}" for name in ("Calibrated", "Sft", "Rl")}


class TaskWording(Section):
    """A task's own instruction and system prompt. Empty means the usual."""

    instruction: str = ""
    system: str = ""


class StoredSignal(Section):
    """A `Signal` on the calibration rows, as JSON."""

    values: list[list[float]]
    # These two are for all members, or for each.
    charge: float | list[float] = 0.0
    prepays: bool | list[bool] | list[float] = False
    includes_answer: bool = True
    # Of the agents' own answers, where they write them.
    correct: list[list[bool | float]] | None = None


class CascadeConfig(Section):
    """The contents of cascade.json: members, adapters, routers, and the rows to refit them on."""

    format: int = FORMAT_VERSION
    run_id: str = ""
    pool: str = ""  # Its name.
    members: dict[str, Member]
    revisions: dict[str, str]
    # By member, then by agent.
    adapters: dict[str, dict[str, str]]
    adapter_digests: dict[str, dict[str, str]] = {}
    # As in the config, by `_target_`. `sources` has digests of a user's code for them.
    routers: dict[str, dict[str, Any]]
    agents: dict[str, dict[str, Any]]
    sources: dict[str, str] = {}
    tasks: dict[str, TaskWording] = {}
    kinds: dict[str, Kind] = {}
    # By task, the kinds of its questions that have no options, and the share with a passage.
    open_kinds: dict[str, list[Kind]] = {}
    passage_shares: dict[str, float] = {}
    utility: Formula
    # What serves a question that gives none of these: a budget or keep if there is one, else α.
    alpha: float
    budget: float | None = None
    keep: float | None = None
    prompt: PromptStyle
    max_new_tokens: int
    seed: int = 0
    follow_up: int = 0
    engine: EngineSettings
    # Unless costs are fixed: each member's mean, and the compute or dollars that make a cost of 1.
    cost_by: CostBy = "fixed"
    costs: list[float] | None = None
    cost_unit: float = 1.0
    # By agent, the members whose answer reuses their confidence's prefill.
    shares_its_pass: dict[str, list[str]] = {}
    # What routers learned from questions, and members' assessors: zips of arrays, in base64.
    kept: dict[str, str] = {}
    assessors: dict[str, str] = {}
    # Linear probes in the same form, by member and then by signal.
    probes: dict[str, dict[str, str]] = {}
    unscored: list[str] = []
    # Whether its run had format 1, 2 or 3. It then keeps their rule for targets, and no shortlist.
    is_former: bool = False
    safeguard: bool = False
    target_confidence: float = 0.5
    evaluation_rows: int = 0
    # The calibration rows: each one's benchmark and group, and members' outcomes and confidences.
    benchmarks: list[str]
    groups: list[int] | None = None
    correct: list[list[bool | float]]
    real_costs: list[list[float]] | None = None
    signals: dict[str, StoredSignal]

    @classmethod
    def parse(cls, text: bytes) -> "CascadeConfig":
        try:
            if (version := (fields := json.loads(text))["format"]) <= FORMAT_VERSION:
                # An export of a format 1 run may have that number, and the later layout.
                fields = _from_format_1(fields) if "confidence" in fields else fields
                routers = {name: _current(spec) for name, spec in fields["routers"].items()}
                routers |= {SINGLE: _SINGLE_SPEC} if fields["benchmarks"] else {}
                former = {"is_former": True} if version <= 3 else {}
                return cls(**fields | former | {"format": FORMAT_VERSION, "routers": routers})
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{FILE} is truncated or damaged. Copy it again, or run again."
            ) from error
        raise InputError(f"This run's cascade has format {version}. Upgrade disrouter.")

    def calibration(self, first: int) -> Outcomes:
        """The calibration rows for the members from `first` on: all that their gates need."""

        def columns(rows: Sequence[Sequence[float]]) -> np.ndarray:
            return np.reshape(rows, (-1, len(self.members)))[:, first:]

        def each(value: Any) -> Any:
            return np.array(value)[first:] if isinstance(value, list) else value

        return Outcomes(
            models=tuple(self.members)[first:],
            costs=np.array(self.costs or [member.cost for member in self.members.values()])[first:],
            benchmarks=pd.Series(self.benchmarks),
            signals={
                name: Signal(
                    columns(s.values),
                    each(s.charge),
                    includes_answer=s.includes_answer,
                    prepays=each(s.prepays),
                )
                for name, s in self.signals.items()
            },
            correct=columns(self.correct),
            own_correct={name: columns(s.correct) for name, s in self.signals.items() if s.correct},
            real_costs=columns(self.real_costs) if self.real_costs else None,
            group_ids=np.array(self.groups) if self.groups else None,
        )

    @property
    def label(self) -> str:
        return f"{self.pool}:{'+'.join(self.members)}".removeprefix(":")

    def usual_cost(self, name: str) -> float:
        """What one of a member's answers costs: its fixed cost, or its mean in the run."""
        if self.costs:
            return self.costs[list(self.members).index(name)]
        return self.members[name].cost

    def only(self, names: Sequence[str]) -> "CascadeConfig":
        """As a smaller pool: its last member has no agent."""
        if unknown := [name for name in names if name not in self.members]:
            raise InputError(
                f"The run has no member {unknown[0]!r}. Choose from {', '.join(self.members)}."
            )
        kept = [index for index, name in enumerate(self.members) if name in names]
        *agents, last = (name for name in self.members if name in names)

        def each(value: Any) -> Any:
            return (
                np.array(value)[..., kept].tolist() if isinstance(value, list) and value else value
            )

        correct, signals = each(self.correct), {}
        for name, signal in self.signals.items():
            cut = {field: each(value) for field, value in signal}
            cut["values"] = [[*row[:-1], 0.0] for row in cut["values"]]
            if signal.correct:
                pairs = zip(cut["correct"], correct, strict=True)
                cut["correct"] = [[*own[:-1], base[-1]] for own, base in pairs]
            signals[name] = StoredSignal(**cut)
        changes: dict[str, Any] = {"correct": correct, "signals": signals}
        changes |= {name: each(vars(self)[name]) for name in ("costs", "real_costs")}
        for name in ("members", "revisions"):
            changes[name] = {member: vars(self)[name][member] for member in (*agents, last)}
        for name in ("adapters", "adapter_digests", "assessors", "probes"):
            changes[name] = {n: own for n, own in vars(self)[name].items() if n in agents}
        changes["adapters"][last] = {}
        return self.model_copy(update=changes)

    def check_can_answer(self) -> None:
        """Refuses a cascade with a member that is only a log."""
        for name, member in self.members.items():
            if member.recorded:
                raise InputError(
                    f"{name} is recorded, and a log cannot answer new questions. Give it a server, "
                    f"and use the run that this makes, which calls no model: disrouter run "
                    f"from_run={self.run_id} ++pool.members.{name}.server=URL"
                )

    def fingerprint(self, router: str) -> str:
        """A digest by which processes check that they serve one cascade, wherever its files are."""
        left_out = {"members", "adapters", "adapter_digests", "alpha", "engine", "routers"}
        left_out |= {"kept", "assessors", "probes", "run_id", "budget", "keep"}
        costs = {name: member.cost for name, member in self.members.items()}
        return digest(self.model_dump(exclude=left_out), costs, self.routers[router])[:12]


def unpacked(text: str | None) -> Arrays:
    return dict(np.load(BytesIO(b64decode(text)), allow_pickle=False)) if text else {}


def _packed(arrays: Mapping[str, Any]) -> str:
    np.savez_compressed(buffer := BytesIO(), **arrays)
    return b64encode(buffer.getvalue()).decode()


def write_cascade_config(
    folder: Path,
    run_id: str,
    settings: Settings,
    splits: Splits,
    models: Sequence[CachedModel],
    found: Mapping[str, MemberResults],
    addresses: Mapping[str, Mapping[str, str]],
    fitted: FittedRouters,
) -> None:
    """`models` are the members that are not recorded. `addresses` has their adapters' addresses."""
    rows = fitted.evidence.calibration
    cascades = {n: r for n, r in fitted.routers.items() if isinstance(r, AgentRouter)}
    for name in [name for name, router in cascades.items() if not router.runs_live]:
        log.warning(
            "%s has its own `route`, so it cannot be served. Override `chain` instead.", name
        )
        del cascades[name]
    if not (cascades or len(rows)):
        return
    agents = {router.method: router.agent for router in cascades.values()}
    read = {name for agent in agents.values() for name in agent.signals}
    by_task: dict[str, list[Query]] = {}
    for query in splits.train + splits.calibration + splits.evaluation:
        by_task.setdefault(query.benchmark, []).append(query)
    examples = {name: queries[-1] for name, queries in by_task.items()}
    for name, queries in by_task.items():
        if len({query.system for query in queries}) > 1:  # A row's own is not for live questions.
            system = settings.task[name].system if name in settings.task else ""
            examples[name] = replace(examples[name], system=system)
    scored = fitted.evidence.evaluation.signals
    dtype = next((m.engine.dtype for m in models if m.engine.can_train), "auto")
    members = {name: _served_if_able(member) for name, member in settings.pool.chosen.items()}
    members |= {model.name: _located(model) for model in models}
    config = CascadeConfig(
        run_id=run_id,
        pool=settings.pool.name,
        members=members,
        revisions=dict.fromkeys(members, "") | {m.name: m.identity.revision for m in models},
        adapters={name: dict(addresses.get(name, {})) for name in members},
        adapter_digests={
            name: {kind: trained.adapter.digest for kind, trained in own.adapters.items()}
            for name, own in found.items()
        },
        probes={
            n: {s: _packed(x) for s, x in own.linear_probes.items()} for n, own in found.items()
        },
        routers={name: settings.router_spec(name) for name in cascades},
        # With its options, since it may have taken its scenarios from another kind.
        agents={name: settings.agent[name] | dict(own.options) for name, own in agents.items()},
        sources={name: agent.code_digest for name, agent in agents.items()}
        | {f"router.{name}": digest_source(type(own)) for name, own in cascades.items()},
        tasks={
            n: TaskWording(instruction=q.instruction, system=q.system) for n, q in examples.items()
        },
        kinds={name: query.kind for name, query in examples.items()},
        open_kinds={
            n: sorted({q.kind for q in own if not q.choices}) for n, own in by_task.items()
        },
        passage_shares={n: fmean(bool(q.context) for q in own) for n, own in by_task.items()},
        utility=settings.utility,
        alpha=sorted(settings.alpha)[len(settings.alpha) // 2],
        prompt=settings.prompt,
        max_new_tokens=settings.generation.limit(settings.prompt),
        seed=settings.seed,
        follow_up=settings.generation.follow_up_limit(settings.prompt),
        # A live cascade holds all its members at once, which vLLM in process is not made for.
        engine=settings.engine.model_copy(
            update={"device": "auto", "dtype": dtype, "backend": "transformers", "vllm": {}}
        ),
        cost_by=settings.cost_by,
        costs=rows.costs.tolist() if fitted.evidence.measure else None,
        cost_unit=fitted.evidence.calibration_unit,
        kept={
            name: _packed(router.fitted_state())
            for name, router in cascades.items()
            if router.fitted_state()
        },
        assessors={n: _packed(x) for n, own in found.items() for x in own.assessors.values()},
        shares_its_pass={
            name: np.array(rows.models)[np.asarray(scored[agent.signal_at(0)].shared)].tolist()
            for name, agent in agents.items()
            if len(members) > 1
        },
        real_costs=None if rows.real_costs is None else rows.real_costs.tolist(),
        unscored=fitted.evidence.unscored,
        safeguard=settings.safeguard,
        target_confidence=settings.target_confidence,
        evaluation_rows=len(fitted.evidence.evaluation),
        benchmarks=rows.benchmarks.tolist(),
        groups=rows.groups.tolist(),
        correct=rows.correct.tolist(),
        signals={
            name: StoredSignal(
                values=np.nan_to_num(signal.values).tolist(),
                charge=np.asarray(signal.charge).tolist(),
                includes_answer=signal.includes_answer,
                prepays=np.asarray(signal.prepays).tolist(),
                correct=rows.own_correct[name].tolist() if name in rows.own_correct else None,
            )
            for name, signal in rows.signals.items()
            if name in read
        },
    )
    (folder / FILE).write_text(config.model_dump_json(), encoding="utf-8")


def _served_if_able(member: Member) -> Member:
    """A recorded member as a live cascade has it: its log cannot answer, but its server can."""
    if member.recorded and member.server:
        return member.model_copy(update={"recorded": None, "weights": False})
    return member


def _located(model: CachedModel) -> Member:
    found: dict[str, Any] = {"model": model.engine.stored_as.name, "adapter": None}
    if model.member.server:
        found["weights"] = model.engine.can_train and model.identity.name
    return model.member.model_copy(update=found)


def _current(router: dict[str, Any]) -> dict[str, Any]:
    """A stored router's spec, under the class that it is today."""
    if (target := router["_target_"]) not in _FORMER_ROUTERS:
        return router
    return {"method": target.rpartition(".")[2].lower()} | router | {"_target_": _SELF_ROUTER}


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """It knew three kinds of agent, had one-sided gates, and left thinking to each template."""
    cascade = {"_target_": _SELF_ROUTER, "two_sided": False}
    unset = {"chat_template_kwargs": {"enable_thinking": None}, "weights": False}
    signals = {"confidence": {"values": fields.pop("confidence")}}
    return fields | {
        "members": {name: member | unset for name, member in fields["members"].items()},
        "routers": {name: cascade | rule for name, rule in fields["routers"].items()},
        "agents": PACKAGED_AGENTS,
        "signals": signals,
    }
