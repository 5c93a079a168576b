"""A member's adapters: taken from its config, found in the store, or trained."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from disrouter.agents.assessor import fit_assessor
from disrouter.agents.base import Agent, Seat
from disrouter.agents.build import build_agent
from disrouter.agents.card import model_card
from disrouter.config import Settings
from disrouter.engines.adapter_check import write_check
from disrouter.engines.base import in_order
from disrouter.engines.stored import StoredModel
from disrouter.errors import InputError
from disrouter.files import atomic
from disrouter.grading import GRADER_VERSION
from disrouter.hashing import digest
from disrouter.progress import log
from disrouter.store.adapters import Manifest, open_adapter, seal
from disrouter.store.store import Arrays
from disrouter.tasks.splits import Splits, stem, topics
from disrouter.training.labels import Label, label, warn_if_lopsided
from disrouter.types import Adapter, Probe, Query

_ANY_QUERIES = (
    Query("", "", "What is 3 plus 4?", "number", ()),
    Query("", "", "Which moon has the longest day?", "choice", (), ("Io", "Titan")),
)


class TrainingLog(Protocol):
    def step(self, step: int, metrics: dict[str, float]) -> None: ...

    def register(self, adapter: Adapter, manifest: Manifest) -> None: ...


class Observer(Protocol):
    """Where curves and finished adapters are reported."""

    def knows(self, adapter: Adapter) -> bool: ...

    def training(self, facts: dict[str, Any]) -> AbstractContextManager[TrainingLog]: ...


class Trainer:
    def __init__(
        self, model: StoredModel, splits: Splits, settings: Settings, observer: Observer
    ) -> None:
        self.labeller = model
        self.model, self.splits, self.settings, self.observer = model, splits, settings, observer
        self.seat = Seat.of(settings, model.identity.encoder_decoder, model.grade)
        self._adapters: dict[str, tuple[Adapter, Manifest] | None] = {}
        self.given = self._open_given() if model.member.adapter else None

    @cached_property
    def labels(self) -> list[Label]:
        with self.model.work.stage("label"):
            labels = label(self.labeller, self.splits.train, self.settings)
        warn_if_lopsided(self.model.name, labels)
        return labels

    @cached_property
    def _labels_digest(self) -> str:
        return digest(self.labels)

    def has_assessor(self, agent: Agent) -> bool:
        server = self.model.member.server
        wanted = agent.learns_from_words and server is not None and server.assess == "learned"
        return wanted and self.adapter(agent) is None

    @cached_property
    def assessor(self) -> Arrays:
        log.info(
            "%s has no weights here, so its confidence is learned from the questions' words. "
            "Give it `weights` to train an adapter.",
            self.model.name,
        )
        key = digest("assessor", self._labels_digest)
        return self.model.store.arrays(key, "assessor", lambda: fit_assessor(self.labels))

    def adapter(self, agent: Agent) -> tuple[Adapter, Manifest] | None:
        """None for a kind that does not train, or on an engine that cannot."""
        if agent.name not in self._adapters:
            self._adapters[agent.name] = self._find(agent)
        return self._adapters[agent.name]

    def _find(self, agent: Agent) -> tuple[Adapter, Manifest] | None:
        if self.given and self.given[1].method == agent.name:
            return self._reported(self.given[0].digest, self.given[0].path, agent, None)
        if not self.model.engine.can_train:
            return None
        earlier = None
        if agent.starts_from:
            earlier = self.adapter(build_agent(agent.starts_from, self.settings.agent))
        if not agent.trains:
            return earlier
        start, recipe = earlier[0] if earlier else None, self._recipe(agent)
        # The labels hold all that the stop rule changes, unless the training writes replies too.
        model = self.model.key if "max_new_tokens" in recipe else self.model.lasting_key
        version = vars(type(agent)).get("version") or [agent.version, agent.source]
        parts = model, self._labels_digest, recipe, start and start.digest
        key = digest(version, *parts, *self.model.engine.weights_key)
        # Only transformers has made one, and the engine is in `model`.
        former = digest(vars(type(agent)).get("former_version"), *parts)
        if (
            not self.model.store.adapter_dir(key).exists()
            and self.model.store.adapter_dir(former).exists()
        ):
            key = former
        return self._reported(key, self.model.store.adapter_dir(key), agent, start)

    def _reported(
        self, key: str, folder: Path, agent: Agent, start: Adapter | None
    ) -> tuple[Adapter, Manifest]:
        """Opens or trains the adapter, and sees that the observer has it, even after a crash."""
        stage = f"{self.model.name}: training ({agent.name})"
        with self.model.store.lock(key, stage):
            found = open_adapter(folder) if folder.exists() else None
            if found is None or not self.observer.knows(found[0]):
                facts = found[1].settings if found else self._facts(agent)
                with self.observer.training(facts) as run:
                    if found:
                        for step, metrics in enumerate(found[1].history):
                            run.step(step, metrics)
                    else:
                        with self.model.work.stage("train"):
                            self._train(key, folder, agent, start, run, stage)
                        found = open_adapter(folder)
                    run.register(*found)
        if warning := agent.review(found[1].history):
            log.warning("%s %s", self.model.name, warning)
        return found

    def _train(
        self,
        key: str,
        folder: Path,
        agent: Agent,
        start: Adapter | None,
        run: TrainingLog,
        stage: str,
    ) -> None:
        from disrouter.training.fit import fit_adapter

        model, settings, labels = self.model, self.settings, self.labels
        checkpoint = model.store.checkpoint(key)
        log.info("%s", stage)
        with atomic(folder) as scratch:
            history = fit_adapter(
                model.local,
                lambda: agent.objective(model.local, self.seat, labels, settings),
                settings,
                scratch,
                checkpoint,
                start,
                run.step,
                stage,
            )
            self._leave_a_verdict(agent, Adapter(scratch, key))
            inherited = open_adapter(start.path)[1].topics if start else []
            manifest = Manifest(
                method=agent.name,
                model=model.identity.name,
                revision=model.identity.revision,
                prompt=settings.prompt,
                layers=settings.lora.layers,
                settings=self._facts(agent),
                topics=sorted({*map(_brief, topics(self.splits.train)), *inherited}),
                history=history,
                tokens=int(sum(metrics.get("tokens", 0) for metrics in history)),
                seconds=sum(metrics["seconds"] for metrics in history),
            )
            card = model_card(manifest, agent.purpose)
            (scratch / "README.md").write_text(card, encoding="utf-8")
            seal(scratch, manifest)
        checkpoint.unlink(missing_ok=True)
        model.work.adapters_trained += 1
        model.store.timings.add(
            model.timing(agent.name, read=manifest.tokens, seconds=manifest.seconds)
        )

    def _leave_a_verdict(self, agent: Agent, adapter: Adapter) -> None:
        """The least sure of a few, since a sure one would survive a part being ignored."""
        seats = [replace(self.seat, adapter=adapter, scenario=s) for s in agent.signals.values()]
        calls = [
            call for q in _ANY_QUERIES for s in seats for call in agent.calls(s, q, "Answer: 7")
        ]
        if probes := [call for call in calls if isinstance(call, Probe)]:
            read = zip(probes, in_order(self.model.local.verdicts(probes, adapter)), strict=True)
            write_check(adapter.path, *min(read, key=lambda pair: abs(pair[1].probability - 0.5)))

    def _recipe(self, agent: Agent) -> dict[str, Any]:
        settings = self.settings
        return (
            {"method": agent.name, "prompt": settings.prompt, "seed": settings.seed}
            | {f"lora.{name}": value for name, value in settings.lora}
            | {f"agent.{agent.name}.{name}": value for name, value in agent.options.items()}
            | agent.recipe(settings)
        )

    def _facts(self, agent: Agent) -> dict[str, Any]:
        engine = self.model.engine
        return self._recipe(agent) | {
            "model": engine.identity.name,
            "revision": engine.identity.revision,
            "dtype": engine.dtype,
            **({"chat_template_kwargs": engine.template} if engine.template else {}),
            "benchmarks": ", ".join(sorted({query.benchmark for query in self.splits.train})),
            "synthetic": self.splits.synthetic,
            "training_rows": len(self.splits.train),
            "grader.version": GRADER_VERSION,
            "labels.samples": self.settings.labels.samples,
            "labels.temperature": self.settings.labels.temperature,
        }

    def _open_given(self) -> tuple[Adapter, Manifest]:
        adapter, manifest = open_adapter(Path(str(self.model.member.adapter)).expanduser())
        key, identity = f"pool.members.{self.model.name}.adapter", self.model.identity
        # A server does not say which revision it holds.
        same = manifest.revision == identity.revision
        if not (same if identity.revision else manifest.model == identity.name):
            raise InputError(
                f"{key} belongs to another base model, "
                f"{manifest.model} at {manifest.revision[:12]}, "
                f"not {identity.name} at {identity.revision[:12]}. Set the member's model and "
                "revision to match, or train a new adapter."
            )
        if manifest.prompt != self.settings.prompt:
            raise InputError(
                f"{key} was trained with prompt={manifest.prompt}. Run with that, "
                "or train a new one."
            )
        template = manifest.settings.get("chat_template_kwargs", {})
        if self.model.engine.in_process and template != self.model.engine.template:
            log.warning(
                "%s was trained with the chat_template_kwargs %s, and now runs with %s.",
                *(key, template, self.model.engine.template),
            )
        trained = set(manifest.topics)
        if seen := {
            stem(query)
            for query in self.splits.calibration + self.splits.evaluation
            if trained & set(map(_brief, {stem(query), *topics([query])}))
        }:
            raise InputError(
                f"{key} was trained on {len(seen)} of this run's held-out questions or passages. "
                "Use the data and data.seed that it was trained with, or train a new one."
            )
        return adapter, manifest


def _brief(topic: str) -> str:
    return digest(topic)[:16]
