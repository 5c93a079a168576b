"""The training of one adapter, from the replies that it needs to its folder in the store."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from disrouter.agents import Agent
from disrouter.agents.calibrated import asked_if_able
from disrouter.config import Settings
from disrouter.engines.adapter_check import write_check
from disrouter.engines.base import in_order
from disrouter.engines.memory import check_fits
from disrouter.files import atomic
from disrouter.grading import GRADER_VERSION
from disrouter.pool.held_out import HeldOutCurves, unforced_replies
from disrouter.pool.member import PoolMember, TrainedAdapter, topic_digest
from disrouter.pool.model_card import model_card
from disrouter.store.adapters import UNFORCED, Manifest, open_adapter, write_manifest
from disrouter.tasks.splits import topics
from disrouter.types import Adapter, Probe, Query

_CANARY_QUERIES = (
    Query("", "", "What is 3 plus 4?", "number", ()),
    Query("", "", "Which moon has the longest day?", "choice", (), ("Io", "Titan")),
)


class AdapterTraining:
    """The training of one kind of agent on one member, which `run` carries out."""

    def __init__(
        self, member: PoolMember, agent: Agent, key: str, start: TrainedAdapter | None
    ) -> None:
        self.member, self.model, self.settings = member, member.model, member.settings
        self.agent, self.key, self.start = agent, key, start
        self.folder = self.model.store.adapter_dir(key)
        self.stage = f"{member.name}: training ({agent.name})"
        self._start_adapter = start.adapter if start else None

    def run(self, report: Callable[[int, dict[str, float]], None]) -> TrainedAdapter:
        """Trains, and puts the adapter in the store. `report` is given each step's metrics."""
        from disrouter.training.fit import fit_adapter

        model, member, agent, settings = self.model, self.member, self.agent, self.settings
        check_fits({member.name: model.member}, settings.engine, trained=[member.name])
        # All replies come before the weights load, as vLLM and transformers take turns on the card.
        held_out = HeldOutCurves(member, agent, Adapter(self.folder, self.key))
        started = time.monotonic()
        requests = agent.rollouts(member.seat, member.labels, settings)
        with model.stats.not_counting():
            rollouts = model.generate(f"{agent.name} rollouts", requests, self._start_adapter)
        seat, writing = replace(member.seat, rollouts=rollouts), time.monotonic() - started
        loaded, checkpoint = model.engine.loaded(), model.store.checkpoint(self.key)
        with atomic(self.folder) as scratch:
            history = fit_adapter(
                loaded,
                lambda: agent.objective(loaded, seat, member.labels, settings),
                settings,
                scratch,
                checkpoint,
                self._start_adapter,
                report,
                self.stage,
                partial(held_out.measure, loaded),
            )
            trained = Adapter(scratch, self.key)
            self._write_canary(trained)
            unforced = unforced_replies(member, agent, loaded, trained)
            if len(unforced):
                unforced.to_parquet(scratch / UNFORCED)
            manifest = self._manifest(history, writing)
            card = model_card(manifest, agent.purpose)
            (scratch / "README.md").write_text(card, encoding="utf-8")
            write_manifest(scratch, manifest)
        checkpoint.unlink(missing_ok=True)
        model.stats.adapters_trained += 1
        timing = model.timing(agent.name, read=manifest.tokens, seconds=manifest.seconds)
        model.store.timings.add(timing)
        return TrainedAdapter(*open_adapter(self.folder))

    @property
    def facts(self) -> dict[str, Any]:
        """What it is trained with, for its manifest and its MLflow run."""
        engine, splits, summary = self.model.engine, self.member.splits, self.member.label_summary
        labels = dict(self.settings.labels) | (asdict(summary) if summary else {})
        return recipe(self.agent, self.settings) | {
            "model": engine.identity.name,
            "revision": engine.identity.revision,
            "dtype": engine.dtype,
            **({"chat_template_kwargs": engine.template} if engine.template else {}),
            "benchmarks": ", ".join(sorted({query.benchmark for query in splits.train})),
            "synthetic": splits.synthetic,
            "training_rows": labels.pop("rows", len(splits.train)),
            "grader.version": GRADER_VERSION,
            **({"reference": self.settings.reference} if self.settings.reference else {}),
            **{f"labels.{name}": round(value, 4) for name, value in labels.items()},
        }

    def _manifest(self, history: list[dict[str, float]], writing_seconds: float) -> Manifest:
        inherited = self.start.manifest.topics if self.start else []
        return Manifest(
            method=self.agent.name,
            model=self.model.identity.name,
            revision=self.model.identity.revision,
            prompt=self.settings.prompt,
            layers=self.settings.lora.layers,
            settings=self.facts,
            topics=sorted({*map(topic_digest, topics(self.member.splits.train)), *inherited}),
            history=history,
            tokens=int(sum(metrics.get("tokens", 0) for metrics in history)),
            seconds=writing_seconds + sum(metrics["seconds"] for metrics in history),
        )

    def _write_canary(self, adapter: Adapter) -> None:
        """Stores one verdict, to detect an engine that drops LoRA layers.

        It is the least certain of a few, since that one moves most.
        """
        agent, loaded = self.agent, self.model.engine.loaded()
        seats = [
            replace(self.member.seat, adapter=adapter, scenario=s) for s in agent.signals.values()
        ]
        calls = [
            call for q in _CANARY_QUERIES for s in seats for call in agent.calls(s, q, "Answer: 7")
        ]
        probes = [call for call in calls if isinstance(call, Probe)]
        probes = probes or list(map(asked_if_able, _CANARY_QUERIES))  # An agent may ask for none.
        read = zip(probes, in_order(loaded.verdicts(probes, adapter)), strict=True)
        write_check(adapter.path, *min(read, key=lambda pair: abs(pair[1].probability - 0.5)))


def recipe(agent: Agent, settings: Settings) -> dict[str, Any]:
    """The settings that an adapter depends on, beyond its model and its labels."""
    return (
        {"method": agent.name, "prompt": settings.prompt, "seed": settings.seed}
        | {f"lora.{name}": value for name, value in settings.lora.recipe.items()}
        | {f"agent.{agent.name}.{name}": value for name, value in agent.options.items()}
        | agent.recipe(settings)
    )
