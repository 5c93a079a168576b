"""The format of cascade.json: what a run leaves so that its cascade can be rebuilt at any α."""

# ruff: noqa: RUF012 (pydantic copies a field's default)

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd

from disrouter.config import PACKAGED_AGENTS, EngineSettings, Member, Section
from disrouter.errors import InputError
from disrouter.routers import Outcomes, Signal
from disrouter.store.store import Arrays
from disrouter.support.hashing import digest
from disrouter.types import CostBy, Formula, Kind, PromptStyle

FILE = "cascade.json"
FORMAT_VERSION = 5
_SELF_ROUTER = "disrouter.routers.self_routing.SelfRouter"
# Every cascade with calibration rows can also be its best single model.
SINGLE = "best_single"
_SINGLE_SPEC = {"_target_": "disrouter.serving.single.SingleModel"}
# Stored cascades may name these subclasses of it, which each stood for a `method`.
_FORMER_ROUTERS = {f"disrouter.routers.self_routing.{name}" for name in ("Calibrated", "Sft", "Rl")}
# These may differ between the processes of one cascade, or between a run and its export.
_NOT_IN_A_FINGERPRINT = {
    "run_id",
    "members",
    "adapters",
    "adapter_digests",
    "assessors",
    "probes",
    "routers",
    "kept",
    "engine",
    "alpha",
    "budget",
    "keep",
}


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

    def only(self, columns: list[int], base_correct: list[list[bool | float]]) -> "StoredSignal":
        """For these members. The last has no confidence, and gives its base model's answers."""
        values = _in_columns(self.values, columns)
        for row in values:
            row[-1] = 0.0
        correct = _in_columns(self.correct, columns)
        if correct:
            for row, base_row in zip(correct, base_correct, strict=True):
                row[-1] = base_row[-1]
        return StoredSignal(
            values=values,
            charge=_in_columns(self.charge, columns),
            prepays=_in_columns(self.prepays, columns),
            includes_answer=self.includes_answer,
            correct=correct,
        )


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
    # Whether a target may be met by members alone, as it could not when earlier runs chose theirs.
    mixes_members: bool = False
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
        """Reads a file of any format up to today's."""
        try:
            fields = json.loads(text)
            if fields["format"] <= FORMAT_VERSION:
                return cls(**_upgraded(fields))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{FILE} is truncated or damaged. Copy it again, or run again."
            ) from error
        raise InputError(f"This run's cascade has format {fields['format']}. Upgrade disrouter.")

    def calibration(self, first: int) -> Outcomes:
        """The calibration rows for the members from `first` on: all that their gates need."""

        def columns(rows: Sequence[Sequence[float]]) -> np.ndarray:
            return np.reshape(rows, (-1, len(self.members)))[:, first:]

        def by_member(value: Any) -> Any:
            if isinstance(value, list):
                return np.array(value)[first:]
            return value

        signals = {}
        agents_correct = {}
        for name, stored in self.signals.items():
            signals[name] = Signal(
                columns(stored.values),
                by_member(stored.charge),
                includes_answer=stored.includes_answer,
                prepays=by_member(stored.prepays),
            )
            if stored.correct:
                agents_correct[name] = columns(stored.correct)
        models = tuple(self.members)[first:]
        real_costs = columns(self.real_costs) if self.real_costs else None
        group_ids = np.array(self.groups) if self.groups else None
        return Outcomes(
            models=models,
            costs=np.array([self.usual_cost(name) for name in models]),
            benchmarks=pd.Series(self.benchmarks),
            signals=signals,
            correct=columns(self.correct),
            own_correct=agents_correct,
            real_costs=real_costs,
            group_ids=group_ids,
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
        for name in names:
            if name not in self.members:
                raise InputError(
                    f"The run has no member {name!r}. Choose from {', '.join(self.members)}."
                )
        kept = [name for name in self.members if name in names]
        columns = [index for index, name in enumerate(self.members) if name in names]

        def of_agents(by_member: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in by_member.items() if name in kept[:-1]}

        correct = _in_columns(self.correct, columns)
        signals = {name: signal.only(columns, correct) for name, signal in self.signals.items()}
        changes = {
            "members": {name: self.members[name] for name in kept},
            "revisions": {name: self.revisions[name] for name in kept},
            "adapters": of_agents(self.adapters) | {kept[-1]: {}},
            "adapter_digests": of_agents(self.adapter_digests),
            "assessors": of_agents(self.assessors),
            "probes": of_agents(self.probes),
            "costs": _in_columns(self.costs, columns),
            "real_costs": _in_columns(self.real_costs, columns),
            "correct": correct,
            "signals": signals,
        }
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
        shared = self.model_dump(exclude=_NOT_IN_A_FINGERPRINT)
        costs = {name: member.cost for name, member in self.members.items()}
        return digest(shared, costs, self.routers[router])[:12]


def packed(arrays: Mapping[str, Any]) -> str:
    """Arrays as text: a zip of them, in base64."""
    buffer = BytesIO()
    np.savez_compressed(buffer, **arrays)
    return b64encode(buffer.getvalue()).decode()


def unpacked(text: str | None) -> Arrays:
    if not text:
        return {}
    return dict(np.load(BytesIO(b64decode(text)), allow_pickle=False))


def _in_columns(value: Any, columns: list[int]) -> Any:
    """These members' columns of a list or table. A value that is for all members stays as it is."""
    if isinstance(value, list) and value:
        return np.array(value)[..., columns].tolist()
    return value


def _upgraded(fields: dict[str, Any]) -> dict[str, Any]:
    """A stored file's fields, in today's format."""
    # An export of a format 1 run may have that number, and the later layout.
    if "confidence" in fields:
        fields = _from_format_1(fields)
    routers = {name: _upgraded_router(spec) for name, spec in fields["routers"].items()}
    if fields["benchmarks"]:
        routers[SINGLE] = _SINGLE_SPEC
    changes = {"format": FORMAT_VERSION, "routers": routers}
    if fields["format"] <= 3:
        changes["is_former"] = True
    return fields | changes


def _upgraded_router(spec: dict[str, Any]) -> dict[str, Any]:
    """A stored router's spec, under the class that it is today."""
    if spec["_target_"] not in _FORMER_ROUTERS:
        return spec
    method = spec["_target_"].rpartition(".")[2].lower()
    return {"method": method} | spec | {"_target_": _SELF_ROUTER}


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
