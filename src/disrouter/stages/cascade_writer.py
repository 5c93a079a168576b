"""Writes a finished run's cascade.json, a group of its fields at a time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from disrouter.artifacts.cascade_file import FILE, CascadeConfig, StoredSignal, TaskWording, packed
from disrouter.config import Member, Settings
from disrouter.engines.cached import CachedModel
from disrouter.evaluation.fitted_routers import FittedRouters
from disrouter.outcomes.evidence import Evidence
from disrouter.routers import Outcomes
from disrouter.routers.agent_router import AgentRouter
from disrouter.stages.infer import MemberResults
from disrouter.support.hashing import digest_code
from disrouter.support.progress import log
from disrouter.tasks.splits import Splits
from disrouter.types import Query

# Some of a `CascadeConfig`'s fields, by name.
Fields = dict[str, Any]


def write_cascade_config(
    folder: Path,
    run_id: str,
    settings: Settings,
    splits: Splits,
    models: Sequence[CachedModel],
    results: Mapping[str, MemberResults],
    addresses: Mapping[str, Mapping[str, str]],
    fitted: FittedRouters,
) -> None:
    """`models` are the members that are not recorded. `addresses` has their adapters' addresses."""
    routers = _live_routers(fitted)
    if not (routers or len(fitted.evidence.calibration)):
        return
    fields: Fields = {"run_id": run_id}
    fields |= _settings_fields(settings, models)
    if settings.reference:  # Agreement with a reference misleads α, so it serves its first target.
        fields |= dict(settings.targets[:1])
    fields |= _member_fields(settings, models, addresses)
    fields |= _learned_fields(results)
    fields |= _router_fields(settings, routers)
    fields |= _task_fields(settings, splits)
    fields |= _cost_fields(fitted.evidence, routers)
    fields |= _calibration_fields(fitted.evidence, routers)
    (folder / FILE).write_text(CascadeConfig(**fields).model_dump_json(), encoding="utf-8")


def _live_routers(fitted: FittedRouters) -> dict[str, AgentRouter]:
    routers = {}
    for name, router in fitted.routers.items():
        if not isinstance(router, AgentRouter):
            continue
        if router.runs_live:
            routers[name] = router
        else:
            log.warning(
                "%s has its own `route`, so it cannot be served. Override `chain` instead.", name
            )
    return routers


def _settings_fields(settings: Settings, models: Sequence[CachedModel]) -> Fields:
    dtypes = [model.engine.dtype for model in models if model.engine.can_train]
    # A live cascade holds all its members at once, which vLLM in process is not made for.
    live_engine = {
        "backend": "transformers",
        "vllm": {},
        "device": "auto",
        "dtype": dtypes[0] if dtypes else "auto",
    }
    alphas = sorted(settings.alpha)
    return {
        "pool": settings.pool.name,
        "utility": settings.utility,
        "alpha": alphas[len(alphas) // 2],
        "prompt": settings.prompt,
        "max_new_tokens": settings.generation.limit(settings.prompt),
        "follow_up": settings.generation.follow_up_limit(settings.prompt),
        "seed": settings.seed,
        "engine": settings.engine.model_copy(update=live_engine),
        "cost_by": settings.cost_by,
        "safeguard": settings.safeguard,
        "mixes_members": True,
        "target_confidence": settings.target_confidence,
    }


def _member_fields(
    settings: Settings, models: Sequence[CachedModel], addresses: Mapping[str, Mapping[str, str]]
) -> Fields:
    members = {name: _served_if_able(member) for name, member in settings.pool.chosen.items()}
    revisions = dict.fromkeys(members, "")
    for model in models:
        members[model.name] = _located(model)
        revisions[model.name] = model.identity.revision
    adapters = {name: dict(addresses.get(name, {})) for name in members}
    return {"members": members, "revisions": revisions, "adapters": adapters}


def _served_if_able(member: Member) -> Member:
    """A recorded member as a live cascade has it: its log cannot answer, but its server can."""
    if member.recorded and member.server:
        return member.model_copy(update={"recorded": None, "weights": False})
    return member


def _located(model: CachedModel) -> Member:
    """The member with its model named as it was found. Its adapters are listed apart."""
    changes: Fields = {"model": model.engine.stored_as.name, "adapter": None}
    if model.member.server:
        changes["weights"] = model.identity.name if model.engine.can_train else False
    return model.member.model_copy(update=changes)


def _learned_fields(results: Mapping[str, MemberResults]) -> Fields:
    """What each member's agents learned."""
    digests = {}
    probes = {}
    assessors = {}
    for name, member in results.items():
        digests[name] = {kind: trained.adapter.digest for kind, trained in member.adapters.items()}
        probes[name] = {signal: packed(probe) for signal, probe in member.linear_probes.items()}
        for assessor in member.assessors.values():
            assessors[name] = packed(assessor)
    return {"adapter_digests": digests, "probes": probes, "assessors": assessors}


def _router_fields(settings: Settings, routers: Mapping[str, AgentRouter]) -> Fields:
    specs = {}
    agents = {}
    code_digests = {}
    kept = {}
    for name, router in routers.items():
        specs[name] = settings.router_spec(name)
        # With its options, since it may have taken its scenarios from another kind.
        agents[router.method] = settings.agent[router.method] | dict(router.agent.options)
        code_digests[router.method] = router.agent.code_digest
        code_digests[f"router.{name}"] = digest_code(type(router))
        if router.fitted_state():
            kept[name] = packed(router.fitted_state())
    return {"routers": specs, "agents": agents, "sources": code_digests, "kept": kept}


def _task_fields(settings: Settings, splits: Splits) -> Fields:
    """How each task's questions were worded, so that a live one can be worded alike."""
    by_task: dict[str, list[Query]] = defaultdict(list)
    for query in splits.train + splits.calibration + splits.evaluation:
        by_task[query.benchmark].append(query)
    wordings = {}
    kinds = {}
    open_kinds = {}
    passage_shares = {}
    for name, queries in by_task.items():
        example = queries[-1]
        system = example.system
        if any(query.system != system for query in queries):  # A row's own is for that row alone.
            system = settings.task[name].system if name in settings.task else ""
        wordings[name] = TaskWording(instruction=example.instruction, system=system)
        kinds[name] = example.kind
        open_kinds[name] = sorted({query.kind for query in queries if not query.choices})
        passage_shares[name] = fmean(bool(query.context) for query in queries)
    return {
        "tasks": wordings,
        "kinds": kinds,
        "open_kinds": open_kinds,
        "passage_shares": passage_shares,
    }


def _cost_fields(evidence: Evidence, routers: Mapping[str, AgentRouter]) -> Fields:
    rows = evidence.calibration
    fields: Fields = {"cost_unit": evidence.calibration_unit, "shares_its_pass": {}}
    if evidence.measure:
        fields["costs"] = rows.costs.tolist()
    if rows.real_costs is not None:
        fields["real_costs"] = rows.real_costs.tolist()
    if len(rows.models) > 1:
        for router in routers.values():
            signal = evidence.evaluation.signals[router.agent.signal_at(0)]
            sharing = np.array(rows.models)[np.asarray(signal.shared)]
            fields["shares_its_pass"][router.method] = sharing.tolist()
    return fields


def _calibration_fields(evidence: Evidence, routers: Mapping[str, AgentRouter]) -> Fields:
    rows = evidence.calibration
    read = {name for router in routers.values() for name in router.agent.signals}
    return {
        "benchmarks": rows.benchmarks.tolist(),
        "groups": rows.groups.tolist(),
        "correct": rows.correct.tolist(),
        "signals": {name: _stored_signal(rows, name) for name in rows.signals if name in read},
        "unscored": evidence.unscored,
        "evaluation_rows": len(evidence.evaluation),
    }


def _stored_signal(rows: Outcomes, name: str) -> StoredSignal:
    signal = rows.signals[name]
    correct = None
    if name in rows.own_correct:
        correct = rows.own_correct[name].tolist()
    return StoredSignal(
        values=np.nan_to_num(signal.values).tolist(),
        charge=np.asarray(signal.charge).tolist(),
        includes_answer=signal.includes_answer,
        prepays=np.asarray(signal.prepays).tolist(),
        correct=correct,
    )
