"""A member's adapters: taken from its config, found in the store, or trained."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from disrouter.agents.model import StoredModel
from disrouter.benchmarks.splits import Splits, topic
from disrouter.config import Settings
from disrouter.errors import InputError
from disrouter.hashing import digest
from disrouter.progress import log
from disrouter.store.adapters import Manifest, open_adapter, seal
from disrouter.store.files import atomic
from disrouter.training.card import model_card
from disrouter.training.labels import Label, label, warn_if_lopsided
from disrouter.types import Adapter, Method, Query

# Part of every adapter's key: raise it when a change to training would give other weights.
RECIPE = 2
# Methods that have not changed since an earlier recipe keep its adapters.
_EARLIER_RECIPES = {"sft": 1, "calibrated": 1}
_COLLAPSE_MARGIN = 0.02


class TrainingLog(Protocol):
    def step(self, step: int, metrics: dict[str, float]) -> None: ...

    def register(self, adapter: Adapter, manifest: Manifest) -> None: ...


class Observer(Protocol):
    """Where curves and finished adapters are reported."""

    def knows(self, adapter: Adapter) -> bool: ...

    def training(self, facts: dict[str, Any]) -> AbstractContextManager[TrainingLog]: ...


class Trainer:
    def __init__(
        self,
        model: StoredModel,
        splits: Splits,
        settings: Settings,
        observer: Observer,
    ) -> None:
        self.labeller = model
        self.model, self.splits, self.settings, self.observer = model, splits, settings, observer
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

    def offers(self, method: Method) -> bool:
        """A served model is not trained here, so it has only the adapter that it was given."""
        return not self.model.member.server or bool(self.given and self.given[1].method == method)

    def adapter(self, method: Method) -> tuple[Adapter, Manifest]:
        if self.given and self.given[1].method == method:
            return self._reported(self.given[0].digest, self.given[0].path, method, None)
        start = self.adapter("sft")[0] if method == "rl" else None
        recipe = self._recipe(method)
        # The labels hold all that the stop rule changes, except in RL, which writes replies too.
        model = self.model.key if method == "rl" else self.model.lasting_key
        version = _EARLIER_RECIPES.get(method, RECIPE)
        key = digest(version, model, self._labels_digest, recipe, start and start.digest)
        return self._reported(key, self.model.store.adapter_dir(key), method, start)

    def _reported(
        self, key: str, folder: Path, method: Method, start: Adapter | None
    ) -> tuple[Adapter, Manifest]:
        """Opens or trains the adapter, and sees that the observer has it, even after a crash."""
        stage = f"{self.model.name}: training ({method})"
        with self.model.store.lock(key, stage):
            found = open_adapter(folder) if folder.exists() else None
            if found is None or not self.observer.knows(found[0]):
                facts = found[1].settings if found else self._facts(method)
                with self.observer.training(facts) as run:
                    if found:
                        for step, metrics in enumerate(found[1].history):
                            run.step(step, metrics)
                    else:
                        with self.model.work.stage("train"):
                            self._train(key, folder, method, start, run, stage)
                        found = open_adapter(folder)
                    run.register(*found)
        if side := collapse(found[1].history):
            log.warning(
                "%s collapsed to %s answering in RL. Raise rl.kl or lower rl.learning_rate, "
                "unless the model really is that good or that weak.",
                self.model.name,
                side,
            )
        elif shortfall := trivial_lead(found[1].history):
            log.warning(
                "%s earned %.3f less in RL than by always answering or always rejecting. Raise "
                "rl.examples or rl.learning_rate, or lower rl.kl.",
                self.model.name,
                shortfall,
            )
        return found

    def _train(
        self,
        key: str,
        folder: Path,
        method: Method,
        start: Adapter | None,
        run: TrainingLog,
        stage: str,
    ) -> None:
        from disrouter.training.fit import fit_adapter

        model, settings = self.model, self.settings
        checkpoint = model.store.checkpoint(key)
        log.info("%s", stage)
        with atomic(folder) as scratch:
            history = fit_adapter(
                model.local,
                method,
                self.labels,
                settings,
                scratch,
                checkpoint,
                start,
                run.step,
                stage,
            )
            inherited = open_adapter(start.path)[1].topics if start else []
            manifest = Manifest(
                method=method,
                model=model.identity.name,
                revision=model.identity.revision,
                prompt=settings.prompt,
                layers=settings.lora.layers,
                settings=self._facts(method),
                topics=sorted(_topics(self.splits.train) | set(inherited)),
                history=history,
                tokens=int(sum(metrics["tokens"] for metrics in history)),
                seconds=sum(metrics["seconds"] for metrics in history),
            )
            (scratch / "README.md").write_text(model_card(manifest), encoding="utf-8")
            seal(scratch, manifest)
        checkpoint.unlink(missing_ok=True)
        model.work.adapters_trained += 1
        model.store.timings.add(
            model.timing(method, read=manifest.tokens, seconds=manifest.seconds)
        )

    def _recipe(self, method: Method) -> dict[str, Any]:
        settings = self.settings
        recipe: dict[str, Any] = {
            "method": method,
            "prompt": settings.prompt,
            "seed": settings.seed,
        }
        recipe |= {f"lora.{name}": value for name, value in settings.lora}
        recipe |= {f"{method}.{name}": value for name, value in getattr(settings, method)}
        if method == "rl":
            limit = settings.generation.limit(settings.prompt)
            recipe |= {"gamma": settings.gamma, "max_new_tokens": limit}
        return recipe

    def _facts(self, method: Method) -> dict[str, Any]:
        return self._recipe(method) | {
            "model": self.model.identity.name,
            "revision": self.model.identity.revision,
            "dtype": self.model.dtype,
            "benchmarks": ", ".join(sorted({query.benchmark for query in self.splits.train})),
            "synthetic": self.splits.synthetic,
            "training_rows": len(self.splits.train),
            "labels.samples": self.settings.labels.samples,
            "labels.temperature": self.settings.labels.temperature,
        }

    def _open_given(self) -> tuple[Adapter, Manifest]:
        adapter, manifest = open_adapter(Path(str(self.model.member.adapter)).expanduser())
        key, identity = f"pool.members.{self.model.name}.adapter", self.model.identity
        # A server does not say which revision it holds.
        served = self.model.member.server and not identity.revision
        if manifest.model != identity.name if served else manifest.revision != identity.revision:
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
        if seen := _topics(self.splits.calibration + self.splits.evaluation) & set(manifest.topics):
            raise InputError(
                f"{key} was trained on {len(seen)} of this run's held-out questions or passages. "
                "Use the data and data.seed that it was trained with, or train a new one."
            )
        return adapter, manifest


def collapse(history: Sequence[dict[str, float]]) -> str | None:
    """'always' or 'never', if that is how the last fifth of an RL training answered."""
    last = history[-max(1, len(history) // 5) :]
    rates = [metrics["answer_rate"] for metrics in last if "answer_rate" in metrics]
    if not rates or _COLLAPSE_MARGIN < sum(rates) / len(rates) < 1 - _COLLAPSE_MARGIN:
        return None
    return "always" if rates[-1] > 0.5 else "never"


def trivial_lead(history: Sequence[dict[str, float]]) -> float:
    """How far the better fixed verdict out-earned the last fifth of an RL training, if it did."""
    last = [x for x in history[-max(1, len(history) // 5) :] if "reward_always_answering" in x]
    lead = max(
        sum(metrics[f"reward_always_{side}"] - metrics["reward"] for metrics in last)
        for side in ("answering", "rejecting")
    ) / max(len(last), 1)
    return lead if lead > _COLLAPSE_MARGIN else 0.0


def _topics(queries: Sequence[Query]) -> set[str]:
    return {digest(topic(query))[:16] for query in queries}
