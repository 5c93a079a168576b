"""cascade.json: what a run leaves behind so that its cascade can be rebuilt at any α."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from disrouter.agents.model import StoredModel
from disrouter.config import EngineSettings, Member, Section, Settings
from disrouter.errors import InputError
from disrouter.evaluation.evidence import Evidence
from disrouter.evaluation.recording import Record
from disrouter.routers import Labelled, Router, Signal
from disrouter.routers.self_routing import Calibrated, Rl, SelfRouter, Sft
from disrouter.tracking.registry import Registry
from disrouter.types import Formula, Method, PromptStyle

FILE = "cascade.json"
FORMAT_VERSION = 1


class Rule(Section):
    method: Method
    rule: Literal["fitted", "local"] = "fitted"
    gamma: float = 0.5

    def router(self) -> SelfRouter:
        if self.method == "calibrated":
            return Calibrated(self.rule, self.gamma)
        return Sft() if self.method == "sft" else Rl()


class Blueprint(Section):
    format: int = FORMAT_VERSION
    members: dict[str, Member]
    revisions: dict[str, str]
    adapters: dict[str, dict[Method, str]]
    routers: dict[str, Rule]
    utility: Formula
    alpha: float
    prompt: PromptStyle
    max_new_tokens: int
    engine: EngineSettings
    # The calibration rows: each one's benchmark, and each member's outcome and confidence.
    benchmarks: list[str]
    correct: list[list[bool]]
    confidence: list[list[float]]

    @classmethod
    def parse(cls, text: bytes) -> "Blueprint":
        fields = json.loads(text)
        if fields["format"] > FORMAT_VERSION:
            raise InputError(
                f"This run's cascade has format {fields['format']}. Upgrade disrouter."
            )
        return cls(**fields)

    def calibration(self, first: int) -> Labelled:
        """The rows as the members from `first` on saw them. No rule depends on earlier members."""
        shape = (-1, len(self.members))
        return Labelled(
            models=tuple(self.members)[first:],
            costs=np.array([member.cost for member in self.members.values()])[first:],
            benchmarks=pd.Series(self.benchmarks),
            signals={"confidence": Signal(np.reshape(self.confidence, shape)[:, first:])},
            correct=np.reshape(self.correct, shape)[:, first:],
        )


def write_blueprint(
    folder: Path,
    models: Sequence[StoredModel],
    records: Sequence[Record],
    evidence: Evidence,
    routers: Mapping[str, Router],
    settings: Settings,
    registry: Registry,
) -> None:
    rules = {
        name: Rule(method=r.method, rule=r.rule, gamma=r.gamma)
        if isinstance(r, Calibrated)
        else Rule(method=r.method)
        for name, r in routers.items()
        if type(r) in (Calibrated, Sft, Rl) and isinstance(r, SelfRouter)
    }
    if not rules:
        return
    rows = evidence.calibration
    signal = rows.signals.get("confidence")
    blueprint = Blueprint(
        members={
            m.name: m.member.model_copy(update={"model": m.identity.name, "adapter": None})
            for m in models
        },
        revisions={model.name: model.identity.revision for model in models},
        adapters={
            model.name: {
                method: registry.uri(adapter) for method, adapter in record.adapters.items()
            }
            for model, record in zip(models, records, strict=True)
        },
        routers=rules,
        utility=settings.utility,
        alpha=sorted(settings.alpha)[len(settings.alpha) // 2],
        prompt=settings.prompt,
        max_new_tokens=settings.generation.limit(settings.prompt),
        engine=settings.engine.model_copy(update={"device": "auto", "dtype": models[0].dtype}),
        benchmarks=rows.benchmarks.tolist(),
        correct=rows.correct.tolist(),
        confidence=np.nan_to_num(signal.values).tolist() if signal else [],
    )
    (folder / FILE).write_text(blueprint.model_dump_json(), encoding="utf-8")
