"""A pool member behind the store: a call is made once, and weights load only when one must be."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from disrouter.config import EngineSettings, Member
from disrouter.engines.base import Engine
from disrouter.engines.follow_up import follow_up_of, with_follow_ups
from disrouter.engines.hf.engine import HfEngine
from disrouter.engines.stopping import STOP_RULE, ends_alike_today, stop_text
from disrouter.engines.work import Work
from disrouter.errors import NoLogprobsError
from disrouter.grading import Grader, grade_all
from disrouter.hashing import digest
from disrouter.progress import log, progress
from disrouter.store import Store
from disrouter.store.results import Values, result_of, values_of
from disrouter.store.store import Arrays
from disrouter.store.timings import Timing
from disrouter.types import Adapter, Call, Probe, Query, Reply, Request, Result, Verdict

if TYPE_CHECKING:
    from disrouter.engines.hf.model import LoadedModel

# What a request's key held under the first stop rule.
_FIRST_FIELDS = ("prompt", "max_new_tokens", "temperature", "seed", "sample")


class StoredModel:
    def __init__(
        self,
        name: str,
        member: Member,
        settings: EngineSettings,
        store: Store,
        work: Work,
        keep_states: bool = False,
    ) -> None:
        self.name, self.member, self.store, self.work = name, member, store, work
        self.keep_states = keep_states
        # Grades its replies. A job with open-ended tasks puts its judge here.
        self.grade: Grader = grade_all
        self.engine = self._engine(settings)
        self.identity, template = self.engine.identity, self.engine.template
        self.stored_name, stored_key = self.engine.stored_as.name, self.engine.stored_as.key
        # `lasting_key` is for what no stop rule can change, such as a verdict.
        self.key, self._rule_two_key, self.lasting_key = (
            digest(stored_key, *self.engine.key_parts, rule, *[template] * bool(template))
            for rule in (STOP_RULE, 2, 1)
        )
        self._verdict_key = digest(self.lasting_key) if member.server else self.lasting_key
        # Calls that this job made before they were asked for. They count as made, not as found.
        self._ahead: set[str] = set()

    def _engine(self, settings: EngineSettings) -> Engine:
        member, weights = self.member, self.member.weights_here
        if not member.server:
            return self._local_engine(member, settings)
        from disrouter.engines.served_with_weights import ServedWithWeights, ServerEngine

        if weights is None:
            return ServerEngine(self.name, member)
        here = member.model_copy(update={"model": weights, "server": None})
        return ServedWithWeights(self.name, member, self._local_engine(here, settings))

    def _local_engine(self, member: Member, settings: EngineSettings) -> HfEngine:
        states = self.store.states_dir if self.keep_states else None
        return self._local_kind(settings)(member, settings, states, self.work.count_load)

    def _local_kind(self, settings: EngineSettings) -> type[HfEngine]:
        if settings.backend == "transformers":
            return HfEngine
        from disrouter.engines.vllm import VllmEngine

        return VllmEngine

    @property
    def local(self) -> "LoadedModel":
        return self.engine.loaded()

    def generate(
        self, stage: str, requests: Sequence[Request], adapter: Adapter | None = None
    ) -> list[Reply]:
        return cast(list[Reply], self.ask(stage, requests, adapter))

    def verdicts(
        self, stage: str, probes: Sequence[Probe], adapter: Adapter | None = None
    ) -> list[Verdict]:
        return cast(list[Verdict], self.ask(stage, probes, adapter))

    judge = verdicts

    def ask(self, stage: str, calls: Sequence[Call], adapter: Adapter | None) -> list[Result]:
        """The result of each call, from the store or else from the engine."""
        requests = [call for call in calls if isinstance(call, Request)]
        probes = [call for call in calls if isinstance(call, Probe)]
        written: Any = self._through_store(stage, requests, adapter) if requests else []
        follow: Any = partial(self._follow_ups, stage, adapter=adapter)
        replies = iter(with_follow_ups(requests, written, follow))
        verdicts = iter(self._through_store(stage, probes, adapter) if probes else [])
        return [next(replies) if isinstance(call, Request) else next(verdicts) for call in calls]

    def prefetch(self, stage: str, requests: Sequence[Request]) -> None:
        """Stores the base model's replies ahead of `ask`. Made together, they share a prefill."""
        by_key = dict(zip(self._keys(requests, None), requests, strict=True))
        held = self.store.replies.held(list(by_key))
        wanted = {key: request for key, request in by_key.items() if key not in held}
        found = self._stored(wanted, None)
        missing = {key: request for key, request in wanted.items() if key not in found}
        self._ahead |= self._make(f"{self.name}: {stage}", missing, None)

    def obstacle(self, request: Request) -> str | None:
        """Why this member cannot give all that the request asks for, where it cannot."""
        if request.hidden_state and not self.engine.gives_hidden_states:
            return f"{self.name} ({self.engine.precision}) gives no hidden states"
        try:
            if request.logprobs and self.member.server:
                self._try_logprobs()
        except NoLogprobsError as error:
            return str(error)
        return None

    def _try_logprobs(self) -> None:
        """A success is kept, so that a sweep over stored replies needs no server."""

        def tried() -> Arrays:
            self.engine.try_logprobs()
            return {"tried": np.ones(1)}

        self.store.arrays(digest(self.key, "logprobs"), self.name, tried)

    def _follow_ups(
        self, stage: str, requests: Sequence[Request], adapter: Adapter | None
    ) -> list[Result]:
        return self._through_store(f"{stage}, follow-ups", requests, adapter)

    def graded(
        self, parts: Sequence[Any], build: Callable[[], pd.DataFrame], queries: Sequence[Query]
    ) -> pd.DataFrame:
        """The table that `build` makes from this model's calls, which `parts` must determine.

        Nothing is kept that a judge or a task's own grader made, since either may change.
        """
        if any(query.grader or query.is_judged for query in queries):
            return build()
        key, work = digest(self.key, self.member.parameters, *parts), self.work
        table = self.store.graded.get(self.stored_name, key)
        if table is not None:
            work.stored_calls += table.attrs["calls"]
            return table
        before = work.calls
        table = build()
        table.attrs["calls"] = work.calls - before
        self._keep(key, table)
        return table

    def _keep(self, key: str, table: pd.DataFrame) -> None:
        self.store.graded.put(self.stored_name, key, table)

    def timing(self, kind: str, calls: Sequence[Call] = (), **measured: Any) -> Timing:
        texts, parameters = {_read(call) for call in calls}, self.engine.parameters
        limit = max((getattr(call, "most_tokens", 0) for call in calls), default=0)
        if any(isinstance(call, Request) and call.looks_inside for call in calls):
            # Requests for one reply write it once.
            calls = list({call.plain if isinstance(call, Request) else call for call in calls})
        return Timing(
            kind=kind,
            device=self.engine.place,
            model=self.stored_name,
            parameters=None if math.isnan(parameters) else parameters,
            calls=len(calls),
            prompts=len(texts),
            characters=sum(map(len, texts)),
            limit=limit,
            **measured,
        )

    def _keys(self, calls: Sequence[Call], adapter: Adapter | None) -> list[str]:
        own = adapter and adapter.digest
        return [
            digest(self.key, own, _keyed(call))
            if isinstance(call, Request)
            else digest(self._verdict_key, own, call)
            for call in calls
        ]

    def _stored(self, calls: Mapping[str, Call], adapter: Adapter | None) -> dict[str, Values]:
        """By key. Replies stored under an earlier stop rule serve wherever today's would agree."""
        found, own = self.store.replies.get(list(calls)), adapter and adapter.digest
        if self._verdict_key != self.lasting_key:
            # Format 1 stored one half for a served verdict that it could not read.
            former = {
                digest(self.lasting_key, own, c): k for k, c in calls.items() if k not in found
            }
            verdicts = self.store.replies.get(list(former)).items()
            found |= {former[old]: v for old, v in verdicts if v.get("probability", 0.5) != 0.5}
        earlier = {
            digest(model, own, fields): (key, call)
            for key, call in calls.items()
            if key not in found and isinstance(call, Request) and not call.looks_inside
            for model, fields in (
                (self.lasting_key, {name: vars(call)[name] for name in _FIRST_FIELDS}),
                (self._rule_two_key, call.plain),
            )
        }
        held = self.store.replies.get(list(earlier))
        for old, (key, request) in earlier.items():
            if old in held and ends_alike_today(request, held[old]["text"], held[old]["finish"]):
                found[key] = held[old]
        # A server's reply used to be stored with all that came after a rejection or a loop.
        for key, call in calls.items() if self.member.server and not adapter else ():
            if key in found and isinstance(call, Request):
                text, finish = stop_text(call, found[key]["text"])
                found[key] = found[key] | ({"text": text, "finish": finish} if finish else {})
        return found

    def _through_store(
        self, stage: str, calls: Sequence[Call], adapter: Adapter | None
    ) -> list[Result]:
        keys = self._keys(calls, adapter)
        by_key = dict(zip(keys, calls, strict=True))
        found = self._stored(by_key, adapter)
        missing = {key: call for key, call in by_key.items() if key not in found}
        made = self._make(f"{self.name}: {stage}", missing, adapter)
        found |= self._stored(missing, adapter)
        self.work.stored_calls += len(by_key.keys() - made - self._ahead)
        self._ahead -= by_key.keys()
        return [result_of(found[key]) for key in keys]

    def _make(self, stage: str, missing: Mapping[str, Call], adapter: Adapter | None) -> set[str]:
        """Makes and stores the calls that no other job has made meanwhile. Returns their keys."""
        if not missing:
            return set()
        with self.store.lock(digest(list(missing)), stage):
            held = self.store.replies.held(list(missing))
            if left := {key: call for key, call in missing.items() if key not in held}:
                self._compute(stage, left, adapter)
        return set(left)

    def _compute(self, stage: str, missing: Mapping[str, Any], adapter: Adapter | None) -> None:
        log.info("%s, %d calls", stage, len(missing))
        # A reply with its log-probabilities is also the reply without them.
        plain = set(map(_keyed, missing.values()))
        twins = {c.plain: c for c in missing.values() if _is_detailed(c) and c.plain in plain}
        calls = [call for call in missing.values() if _keyed(call) not in twins]
        # Long prompts go first, so a count of calls would overstate the time left.
        sizes = [len(_read(call)) + 200 for call in calls]
        kind = "replies" if isinstance(calls[0], Request) else "verdicts"
        run = self.engine.generate if kind == "replies" else self.engine.verdicts
        # This loads the model, which is not timed.
        batches: Iterator[Mapping[int, Result]] = run(calls, adapter)
        started, written = time.monotonic(), 0
        read: dict[str, int] = {}
        with progress(stage, sum(sizes)) as advance:
            for batch in batches:
                made: list[Any] = [(calls[index], result) for index, result in batch.items()]
                read |= {_read(call): result.prompt_tokens for call, result in made}
                written += sum(getattr(result, "new_tokens", 0) for _, result in made)
                made += [_bare(c, r) for c, r in made if twins and c is twins.get(c.plain)]
                self._put(made, adapter)
                advance(sum(sizes[index] for index in batch))
        measured = {"read": sum(read.values()), "written": written}
        seconds = time.monotonic() - started
        self.store.timings.add(self.timing(kind, calls, seconds=seconds, **measured))

    def _put(self, made: Sequence[tuple[Any, Any]], adapter: Adapter | None) -> None:
        """Stores results with their follow-ups, at once, so that no interruption parts them."""
        more: list[tuple[Any, Any]] = [
            (follow_up_of(call, result), result.continuation)
            for call, result in made
            if isinstance(result, Reply) and result.continuation
        ]
        calls, results = zip(*made, *more, strict=True)
        keys = self._keys(calls, adapter)
        # Samples that are alike have one follow-up between them.
        again = self.store.replies.held(keys[len(made) :]) if more else set()
        values = dict(zip(keys, map(values_of, results), strict=True))
        self.store.replies.put(self.stored_name, values)
        self.work.model_calls += len(values.keys() - again)
        self._ahead |= set(keys[len(made) :]) - again


def _read(call: Call) -> str:
    return call.prompt.text + call.prompt.earlier


def _keyed(call: Call) -> Call:
    """Without `follow_up`, so that turning that on or off reuses the stored replies."""
    return replace(call, follow_up=0) if isinstance(call, Request) and call.follow_up else call


def _is_detailed(call: Call) -> bool:
    """Whether it asks for a whole reply, and for more than its text."""
    return isinstance(call, Request) and call.stop_after is None and call.looks_inside


def _bare(request: Any, reply: Any) -> tuple[Request, Reply]:
    """A detailed request and its reply, as those for the text alone."""
    more = reply.continuation and replace(reply.continuation, logprobs=None)
    bare = replace(reply, logprobs=None, hidden_state=None, continuation=more)
    return replace(request, logprobs=False, hidden_state=False), bare
