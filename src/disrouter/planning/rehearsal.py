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
from disrouter.config import EngineSettings, Settings
from disrouter.engines import hardware
from disrouter.engines.hf.engine import HfEngine
from disrouter.engines.identity import ModelIdentity
from disrouter.engines.judge import Judge
from disrouter.engines.stored import StoredModel
from disrouter.errors import InputError
from disrouter.evaluation.collector import Collector
from disrouter.grading import Grade
from disrouter.grading.open_ended import judging
from disrouter.progress import log
from disrouter.store.adapters import Manifest, open_adapter
from disrouter.store.results import result_of
from disrouter.store.store import Arrays
from disrouter.store.timings import Timing
from disrouter.tasks.splits import Splits
from disrouter.training.labels import Label, label
from disrouter.types import Adapter, Call, Finish, Query, Reply, Request, Result, Verdict

# Marks a stand-in, in whatever is made from it. It holds no word, so it is graded as no answer.
_UNWRITTEN = "\0"
_REPLY, _VERDICT = Reply(_UNWRITTEN, Finish.END, 0, 0), Verdict(1.0, 0)
_UNTRAINED = Path("untrained")


@dataclass(frozen=True)
class Missing:
    """Some calls, or else the training of `agent`."""

    model: StoredModel
    work: Timing
    adapted: bool = False
    agent: Agent | None = None
    # Calls beyond `work.calls`, which take their results from those; and the hidden states stored.
    riders: int = 0
    hidden_states: int = 0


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
    def __init__(self, pending: Pending, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.pending = pending
        # Whether calls are being made from answers that are not yet written.
        self.guessing = False
        self._has_replies = self.store.replies.has(self.stored_name)

    def _local_kind(self, settings: EngineSettings) -> type[HfEngine]:
        real = super()._local_kind(settings)
        return _AbsentEngine if real is HfEngine else type("Absent", (_AbsentEngine, real), {})

    def _keep(self, key: str, table: pd.DataFrame) -> None:
        """A table may hold stand-ins, so none is kept."""

    def _try_logprobs(self) -> None:
        """A plan calls no server."""

    def prefetch(self, stage: str, requests: Sequence[Request]) -> None:
        self._through_store(stage, requests, None)

    def _follow_ups(
        self, stage: str, requests: Sequence[Request], adapter: Adapter | None
    ) -> list[Result]:
        """Any reply that is not yet written may need one."""
        known = [request for request in requests if _UNWRITTEN not in request.prompt.earlier]
        found = iter(self._through_store(stage, known, adapter) if known else [])
        self.guess([r for r in requests if _UNWRITTEN in r.prompt.earlier], adapter)
        return [_REPLY if _UNWRITTEN in r.prompt.earlier else next(found) for r in requests]

    def guess(self, calls: Sequence[Call], adapter: Adapter | None = None) -> None:
        """Notes calls that stand for ones which depend on unwritten replies."""
        if calls:
            self._note(calls, adapter)
            self.pending.bounded = True

    def _note(self, calls: Sequence[Call], adapter: Adapter | None) -> None:
        requests = [call for call in calls if isinstance(call, Request)]
        work = self.timing("replies" if requests else "verdicts", calls)
        if self.engine.in_process and any(request.prompt.earlier for request in requests):
            # A follow-up goes on from its reply's KV cache, and reads next to nothing.
            work = work.model_copy(update={"characters": 0})
        states = sum(request.hidden_state for request in requests)
        riders = len(calls) - work.calls
        self.pending.missing.append(Missing(self, work, bool(adapter), None, riders, states))

    def _through_store(
        self, stage: str, calls: Sequence[Call], adapter: Adapter | None
    ) -> list[Result]:
        if self.guessing:
            self.guess(calls, adapter)
            return [_REPLY if isinstance(call, Request) else _VERDICT for call in calls]
        found: dict[Call, Result] = {}
        if self._has_replies and not (adapter and adapter.path == _UNTRAINED):
            by_key = dict(zip(self._keys(calls, adapter), calls, strict=True))
            found = {by_key[k]: result_of(v) for k, v in self._stored(by_key, adapter).items()}
        writes, own = isinstance(calls[0], Request), adapter and adapter.digest
        if new := [c for c in calls if c not in found and self.pending.is_new(self.key, own, c)]:
            self._note(new, adapter)
        return [found.get(call, _REPLY if writes else _VERDICT) for call in calls]


class RehearsedJudge(Judge):
    model: RehearsedModel

    def __call__(self, responses: Sequence[str], queries: Sequence[Query]) -> list[Grade]:
        pairs = zip(responses, queries, strict=True)
        self.model.guess(
            [judging(q, q.golds[0]) for r, q in pairs if q.is_judged and _UNWRITTEN in r]
        )
        return super().__call__(responses, queries)


class RehearsedTrainer(Trainer):
    model: RehearsedModel

    def __init__(self, model: RehearsedModel, splits: Splits, settings: Settings) -> None:
        # Nothing is trained, so nothing is reported.
        super().__init__(model, splits, settings, cast(Observer, None))

    @cached_property
    def labels(self) -> list[Label]:
        return label(self.labeller, self.splits.train, self.settings)

    @cached_property
    def assessor(self) -> Arrays:
        return {"usual": np.array([label.p for label in self.labels][:1])}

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
        self.model.guessing = any(_UNWRITTEN in text for a in read for text in a["response"])
        self._unheard = False
        super()._listen(split, agent, seats, frozen_encoder)
        self.model.guessing = False

    def _fit(
        self,
        agent: Agent,
        queries: Sequence[Query],
        results: Sequence[Sequence[Result]],
        correct: np.ndarray,
    ) -> Arrays:
        return {"bias": np.zeros(1)}  # No call depends on the probe.

    def _confidence(
        self, agent: Agent, query: Query, results: Sequence[Result], probe: Arrays | None
    ) -> float:
        if not any(r is _VERDICT or _UNWRITTEN in getattr(r, "text", "") for r in results):
            return super()._confidence(agent, query, results, probe)
        self._unheard = True
        return 1.0  # An agent that answers everything needs the most replies.

    def _wanted(self, agent: Agent, checked: np.ndarray | None) -> dict[str, np.ndarray] | None:
        wanted = super()._wanted(agent, checked)
        self.model.pending.bounded |= bool(wanted and self._unheard and not self._sample.all())
        return wanted
