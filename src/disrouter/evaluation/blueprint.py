"""cascade.json: what a run leaves behind so that its cascade can be rebuilt at any α."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from disrouter.agents.trainer import Trainer
from disrouter.config import PACKAGED_AGENTS, EngineSettings, Member, Section
from disrouter.errors import InputError
from disrouter.progress import log
from disrouter.routers import Outcomes, Router, Signal
from disrouter.routers.self_routing import SelfRouter
from disrouter.types import Formula, Kind, PromptStyle

FILE = "cascade.json"
FORMAT_VERSION = 2


class Wording(Section):
    """A task's own instruction and system prompt. Empty means the usual."""

    instruction: str = ""
    system: str = ""


class StoredSignal(Section):
    values: list[list[float]]
    charge: float = 0.0
    includes_answer: bool = True
    # Of the agents' own answers, where they write them.
    correct: list[list[bool]] | None = None


class Blueprint(Section):
    format: int = FORMAT_VERSION
    members: dict[str, Member]
    revisions: dict[str, str]
    # By member, then by agent.
    adapters: dict[str, dict[str, str]]
    # As in the config, by `_target_`. `sources` has a digest of the code of each user's agent.
    routers: dict[str, dict[str, Any]]
    agents: dict[str, dict[str, Any]]
    sources: dict[str, str] = {}
    tasks: dict[str, Wording] = {}
    kinds: dict[str, Kind] = {}
    utility: Formula
    alpha: float
    prompt: PromptStyle
    max_new_tokens: int
    seed: int = 0
    follow_up: int = 0
    engine: EngineSettings
    # The calibration rows: each one's benchmark, and each member's outcome and confidences.
    benchmarks: list[str]
    correct: list[list[bool]]
    signals: dict[str, StoredSignal]

    @classmethod
    def parse(cls, text: bytes) -> "Blueprint":
        fields = json.loads(text)
        if fields["format"] > FORMAT_VERSION:
            raise InputError(
                f"This run's cascade has format {fields['format']}. Upgrade disrouter."
            )
        return cls(**_from_format_1(fields) if fields["format"] == 1 else fields)

    def calibration(self, first: int) -> Outcomes:
        """The rows as the members from `first` on saw them. No rule depends on earlier members."""

        def columns(rows: Sequence[Sequence[float]]) -> np.ndarray:
            return np.reshape(rows, (-1, len(self.members)))[:, first:]

        return Outcomes(
            models=tuple(self.members)[first:],
            costs=np.array([member.cost for member in self.members.values()])[first:],
            benchmarks=pd.Series(self.benchmarks),
            signals={
                name: Signal(columns(s.values), s.charge, includes_answer=s.includes_answer)
                for name, s in self.signals.items()
            },
            correct=columns(self.correct),
            own_correct={name: columns(s.correct) for name, s in self.signals.items() if s.correct},
        )


def write_blueprint(
    folder: Path,
    trainers: Sequence[Trainer],
    adapters: Sequence[Mapping[str, str]],
    rows: Outcomes,
    routers: Mapping[str, Router],
) -> None:
    """`adapters` holds each member's registered ones, and `rows` are the calibration rows."""
    cascades = {name: r for name, r in routers.items() if isinstance(r, SelfRouter)}
    for name in [name for name, router in cascades.items() if not router.runs_live]:
        log.warning(
            "%s has its own `route`, so it cannot be served. Override `chain` instead.", name
        )
        del cascades[name]
    if not cascades:
        return
    settings, splits, models = trainers[0].settings, trainers[0].splits, [t.model for t in trainers]
    agents = {router.method: router.agent for router in cascades.values()}
    read = {name for agent in agents.values() for name in agent.signals}
    examples = {query.benchmark: query for query in splits.train + splits.evaluation}
    dtype = next((m.engine.dtype for m in models if m.engine.in_process), "auto")
    blueprint = Blueprint(
        members={
            m.name: m.member.model_copy(update={"model": m.identity.name, "adapter": None})
            for m in models
        },
        revisions={model.name: model.identity.revision for model in models},
        adapters={model.name: dict(own) for model, own in zip(models, adapters, strict=True)},
        routers={name: settings.router_spec(name) for name in cascades},
        agents={name: settings.agent[name] for name in agents},
        sources={name: agent.source for name, agent in agents.items()},
        tasks={n: Wording(instruction=q.instruction, system=q.system) for n, q in examples.items()},
        kinds={name: query.kind for name, query in examples.items()},
        utility=settings.utility,
        alpha=sorted(settings.alpha)[len(settings.alpha) // 2],
        prompt=settings.prompt,
        max_new_tokens=settings.generation.limit(settings.prompt),
        seed=settings.seed,
        follow_up=trainers[0].seat.follow_up,
        engine=settings.engine.model_copy(update={"device": "auto", "dtype": dtype}),
        benchmarks=rows.benchmarks.tolist(),
        correct=rows.correct.tolist(),
        signals={
            name: StoredSignal(
                values=np.nan_to_num(signal.values).tolist(),
                charge=signal.charge,
                includes_answer=signal.includes_answer,
                correct=rows.own_correct[name].tolist() if name in rows.own_correct else None,
            )
            for name, signal in rows.signals.items()
            if name in read
        },
    )
    (folder / FILE).write_text(blueprint.model_dump_json(), encoding="utf-8")


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """It knew three kinds of agent, and left thinking to each model's template."""
    cascade = {"_target_": "disrouter.routers.self_routing.SelfRouter"}
    unset = {"chat_template_kwargs": {"enable_thinking": None}}
    signals = {"confidence": {"values": fields.pop("confidence")}}
    return fields | {
        "members": {name: member | unset for name, member in fields["members"].items()},
        "routers": {name: cascade | rule for name, rule in fields["routers"].items()},
        "agents": PACKAGED_AGENTS,
        "signals": signals,
    }
