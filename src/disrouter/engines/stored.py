"""A pool member behind the store: a call is made once, and weights load only when one must be."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import pandas as pd

from disrouter.config import EngineSettings, Member
from disrouter.engines.base import Engine
from disrouter.engines.follow_up import with_follow_ups
from disrouter.engines.hf.engine import HfEngine
from disrouter.engines.stopping import STOP_RULE, ends_alike_today
from disrouter.engines.work import Work
from disrouter.grading import Grader, grade_all
from disrouter.hashing import digest
from disrouter.progress import log, progress
from disrouter.store import Store
from disrouter.store.timings import Timing
from disrouter.types import Adapter, Call, Finish, Probe, Query, Reply, Request, Result, Verdict

if TYPE_CHECKING:
    from disrouter.engines.hf.model import LoadedModel

Values = dict[str, Any]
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
        write: Any = partial(self._through_store, stage, adapter=adapter)
        follow: Any = partial(self._follow_ups, stage, adapter=adapter)
        replies = iter(with_follow_ups(requests, write, follow) if requests else [])
        verdicts = iter(self._through_store(stage, probes, adapter) if probes else [])
        return [next(replies) if isinstance(call, Request) else next(verdicts) for call in calls]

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
        return Timing(
            kind=kind,
            device=self.engine.place,
            model=self.stored_name,
            parameters=None if math.isnan(parameters) else parameters,
            calls=len(calls),
            prompts=len(texts),
            characters=sum(map(len, texts)),
            limit=getattr(calls[0], "max_new_tokens", 0) if calls else 0,
            **measured,
        )

    def _keys(self, calls: Sequence[Call], adapter: Adapter | None) -> list[str]:
        own = adapter and adapter.digest
        return [
            digest(self.key if isinstance(call, Request) else self._verdict_key, own, call)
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
            if key not in found and isinstance(call, Request)
            for model, fields in (
                (self.lasting_key, {name: vars(call)[name] for name in _FIRST_FIELDS}),
                (self._rule_two_key, call),
            )
        }
        held = self.store.replies.get(list(earlier))
        for old, (key, request) in earlier.items():
            if old in held and ends_alike_today(request, held[old]["text"], held[old]["finish"]):
                found[key] = held[old]
        return found

    def _through_store(
        self, stage: str, calls: Sequence[Call], adapter: Adapter | None
    ) -> list[Result]:
        stage, keys = f"{self.name}: {stage}", self._keys(calls, adapter)
        by_key = dict(zip(keys, calls, strict=True))
        found = self._stored(by_key, adapter)
        missing = [key for key in by_key if key not in found]
        if missing:
            with self.store.lock(digest(keys), stage):
                found |= self._stored({key: by_key[key] for key in missing}, adapter)
                missing = [key for key in missing if key not in found]
                self._compute(stage, missing, [by_key[key] for key in missing], adapter)
            found |= self.store.replies.get(missing)
        self.work.stored_calls += len(by_key) - len(missing)
        return [result_of(found[key]) for key in keys]

    def _compute(
        self, stage: str, keys: list[str], calls: list[Any], adapter: Adapter | None
    ) -> None:
        if not calls:
            return
        log.info("%s, %d calls", stage, len(calls))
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
                values = {keys[index]: _values_of(result) for index, result in batch.items()}
                self.store.replies.put(self.stored_name, values)
                self.work.model_calls += len(batch)
                advance(sum(sizes[index] for index in batch))
                read |= {_read(calls[i]): result.prompt_tokens for i, result in batch.items()}
                written += sum(value.get("new_tokens", 0) for value in values.values())
        measured = {"read": sum(read.values()), "written": written}
        seconds = time.monotonic() - started
        self.store.timings.add(self.timing(kind, calls, seconds=seconds, **measured))


def _read(call: Call) -> str:
    return call.prompt.text + call.prompt.earlier


def _values_of(result: Result) -> Values:
    # A follow-up is stored as a call of its own.
    return {name: value for name, value in vars(result).items() if name != "followed_up"}


def result_of(value: Values) -> Result:
    if "finish" not in value:
        return Verdict(**value)
    return Reply(**{**value, "finish": Finish(value["finish"])})
