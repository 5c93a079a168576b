"""Walks a run's own stages with stand-ins that note missing work instead of doing it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from disrouter.agents import Agent, Seat
from disrouter.agents.trainer import Observer, Trainer
from disrouter.config import Settings
from disrouter.engines import hardware
from disrouter.engines.hf.engine import HfEngine
from disrouter.engines.identity import ModelIdentity
from disrouter.engines.stored import StoredModel, result_of
from disrouter.errors import InputError
from disrouter.evaluation.collector import Collector
from disrouter.progress import log
from disrouter.store.adapters import Manifest, open_adapter
from disrouter.store.timings import Timing
from disrouter.tasks.splits import Splits
from disrouter.training.labels import Label, label
from disrouter.types import Adapter, Call, Finish, Query, Reply, Request, Result, Verdict

_REPLY, _VERDICT = Reply("", Finish.END, 0, 0), Verdict(1.0, 0)
_UNTRAINED = Path("untrained")


@dataclass(frozen=True)
class Missing:
    """Some calls, or else the training of `agent`."""

    model: StoredModel
    work: Timing
    adapted: bool = False
    agent: Agent | None = None


@dataclass
class Pending:
    """The pool's missing work. `bounded` says that the run may make fewer calls."""

    missing: list[Missing] = field(default_factory=list)
    bounded: bool = False
    # Members with one model share their calls and adapters.
    noted: set[int] = field(default_factory=set)

    def is_new(self, *parts: object) -> bool:
        before = len(self.noted)
        self.noted.add(hash(parts))
        return len(self.noted) > before


class _AbsentEngine(HfEngine):
    """Lets a run be planned where its GPU, or its models, are not at hand."""

    def _placement(self) -> tuple[str, str]:
        if self.settings.device == "cuda" and hardware.resolve_device("auto") == "cpu":
            return "cuda", "bfloat16" if self.settings.dtype == "auto" else self.settings.dtype
        return super()._placement()

    def _identify(self) -> ModelIdentity:
        try:
            return super()._identify()
        except InputError as error:
            if not self.member.parameters or self.member.adapter:
                raise
            log.warning("%s The plan goes by its `parameters`, with nothing stored.", error)
            return ModelIdentity(self.member.model, "", {})


class RehearsedModel(StoredModel):
    local_engine = _AbsentEngine

    def __init__(self, pending: Pending, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.pending = pending
        # Whether calls are being made from answers that are not yet written.
        self.guessing = False
        self._has_replies = self.store.replies.has(self.identity.name)

    def _keep(self, key: str, table: pd.DataFrame) -> None:
        """A table may hold stand-ins, so none is kept."""

    def _through_store(
        self, stage: str, calls: Sequence[Call], adapter: Adapter | None
    ) -> list[Result]:
        found: dict[Call, Result] = {}
        untrained = adapter is not None and adapter.path == _UNTRAINED
        if self._has_replies and not untrained and not self.guessing:
            by_key = dict(zip(self._keys(calls, adapter), calls, strict=True))
            found = {by_key[k]: result_of(v) for k, v in self._stored(by_key, adapter).items()}
        writes, own = isinstance(calls[0], Request), adapter and adapter.digest
        missing = [call for call in calls if call not in found]
        # A guessed call stands for one that may differ from every other.
        if new := [c for c in missing if self.guessing or self.pending.is_new(self.key, own, c)]:
            work = self.timing("replies" if writes else "verdicts", new)
            self.pending.missing.append(Missing(self, work, adapted=bool(own)))
            self.pending.bounded |= self.guessing
        return [found.get(call, _REPLY if writes else _VERDICT) for call in calls]


class RehearsedTrainer(Trainer):
    model: RehearsedModel

    def __init__(self, model: RehearsedModel, splits: Splits, settings: Settings) -> None:
        # Nothing is trained, so nothing is reported.
        super().__init__(model, splits, settings, cast(Observer, None))

    @cached_property
    def labels(self) -> list[Label]:
        return label(self.labeller, self.splits.train, self.settings)

    def _reported(
        self, key: str, folder: Path, agent: Agent, start: Adapter | None
    ) -> tuple[Adapter, Manifest]:
        if folder.exists():
            return open_adapter(folder)
        model, style, layers = self.model, self.settings.prompt, self.settings.lora.layers
        if model.pending.is_new(key):
            work = model.timing(agent.name, list(map(self.seat.request, self.splits.train)))
            model.pending.missing.append(Missing(model, work, agent=agent))
        return Adapter(_UNTRAINED, key), Manifest(
            agent.name, "", "", style, layers, {}, [], [], 0, 0
        )


class Rehearsal(Collector):
    model: RehearsedModel

    def _listen(
        self, split: str, agent: Agent, seats: Mapping[str, Seat], frozen_encoder: bool
    ) -> None:
        read = [self._answers_of(agent, split, name) for name in seats if agent.reads_answer]
        # A stand-in has no tokens, and nor has the reply of a server that does not count them.
        self.model.guessing = any((a["compute"].isna() & (a["response"] == "")).any() for a in read)
        self._unheard = False
        super()._listen(split, agent, seats, frozen_encoder)
        self.model.guessing = False

    def _confidence(self, agent: Agent, query: Query, results: Sequence[Result]) -> float:
        if not any(result is _REPLY or result is _VERDICT for result in results):
            return super()._confidence(agent, query, results)
        self._unheard = True
        return 1.0  # An agent that answers everything needs the most replies.

    def _wanted(self, agent: Agent, checked: np.ndarray | None) -> dict[str, np.ndarray] | None:
        wanted = super()._wanted(agent, checked)
        self.model.pending.bounded |= bool(wanted and self._unheard and not self._sample.all())
        return wanted
