"""A model behind the store: a call is made once, and weights load only when one must be."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd

from disrouter.config import EngineSettings, Member
from disrouter.engines.base import Engine
from disrouter.engines.executor import CallExecutor, prompt_text
from disrouter.engines.follow_up import with_follow_ups
from disrouter.engines.hf.engine import HfEngine
from disrouter.engines.keys import ModelKeys
from disrouter.engines.stats import RunStats
from disrouter.errors import NoLogprobsError, UnreadableVerdictError
from disrouter.grading import Grader, grade_all
from disrouter.store import Store
from disrouter.store.results import NoVerdict, Values, result_of
from disrouter.store.store import Arrays
from disrouter.store.timings import Timing
from disrouter.support.hashing import digest
from disrouter.support.progress import log
from disrouter.types import Adapter, Call, Probe, Query, Reply, Request, Result, Verdict

# A served model may give no verdict on this share of queries, or on this few, and still be used.
_MOST_UNREAD_SHARE = 0.1
_FEW_UNREAD = 3


class CachedModel:
    """An engine whose results are kept in the store. `executor` makes the calls that it lacks."""

    def __init__(
        self,
        name: str,
        member: Member,
        settings: EngineSettings,
        store: Store,
        stats: RunStats,
        keep_states: bool = False,
        executor: CallExecutor | None = None,
    ) -> None:
        self.name = name
        self.member = member
        self.store = store
        self.stats = stats
        self.keep_states = keep_states
        self.executor = executor or CallExecutor()
        # Grades its replies. A job with open-ended tasks puts its judge here.
        self.grade: Grader = grade_all
        self.engine = self._engine(settings)
        identity = self.engine.identity
        former = store.former_revisions(identity.revision, identity.former_revisions)
        self.identity = replace(identity, former_revisions=former)
        self.stored_name = self.engine.stored_as.name
        every_keys = self._every_keys()
        self.keys = every_keys[0]
        self.former_keys = every_keys[1:]
        # Kept for this job alone, so that nothing is graded, or counted by a plan, twice.
        self._unstored_tables: dict[str, pd.DataFrame] = {}

    def _every_keys(self) -> list[ModelKeys]:
        """How its calls are keyed today, and then each way in which an earlier release did."""
        served = bool(self.member.server)
        models = [self.engine.stored_as.key]
        if not served:
            models += self.identity.former_revisions
        every_keys = []
        for model in models:
            for parts in [self.engine.key_parts, *self.engine.former_key_parts]:
                every_keys.append(ModelKeys(self.engine, model, parts, served))
        return every_keys

    def _engine(self, settings: EngineSettings) -> Engine:
        member = self.member
        weights = member.weights_here
        if not member.server:
            return self._local_engine(member, settings)
        from disrouter.engines.remote.engine import ServerEngine
        from disrouter.engines.remote.served_with_weights import ServedWithWeights

        if weights is None:
            return ServerEngine(self.name, member)
        here = member.model_copy(update={"model": weights, "server": None})
        return ServedWithWeights(self.name, member, self._local_engine(here, settings))

    def _local_engine(self, member: Member, settings: EngineSettings) -> HfEngine:
        kind: type[HfEngine] = HfEngine
        if settings.backend == "vllm":
            from disrouter.engines.vllm import VllmEngine

            kind = VllmEngine
        states = self.store.states_dir if self.keep_states else None
        on_load = self.stats.count_load
        return kind(member, settings, states, on_load, self.executor.dry_run, self.store)

    def generate(
        self, stage: str, requests: Sequence[Request], adapter: Adapter | None = None
    ) -> list[Reply]:
        return cast(list[Reply], self.ask(stage, requests, adapter))

    def verdicts(
        self, stage: str, probes: Sequence[Probe], adapter: Adapter | None = None
    ) -> list[Verdict]:
        return cast(list[Verdict], self.ask(stage, probes, adapter))

    def ask(self, stage: str, calls: Sequence[Call], adapter: Adapter | None) -> list[Result]:
        """The result of each call, from the store or else from the engine."""
        requests = [call for call in calls if isinstance(call, Request)]
        probes = [call for call in calls if isinstance(call, Probe)]
        written: Any = self._results(stage, requests, adapter)
        follow: Any = partial(self._results, f"{stage}, follow-ups", adapter=adapter)
        replies = iter(with_follow_ups(requests, written, follow))
        every_verdict = self._results(stage, probes, adapter)
        self._check_unread(probes, every_verdict)
        verdicts = iter(every_verdict)
        return [next(replies) if isinstance(call, Request) else next(verdicts) for call in calls]

    def prefetch(self, stage: str, requests: Sequence[Request]) -> None:
        """Stores the base model's replies ahead of `ask`. Made together, they share a prefill."""
        by_key = {self.keys.of(request, None): request for request in requests}
        held = self.store.replies.held(list(by_key))
        wanted = {key: request for key, request in by_key.items() if key not in held}
        found = self.stored(wanted, None)
        missing = {key: request for key, request in wanted.items() if key not in found}
        if missing:
            self.executor.make_calls(self, stage, missing, None)

    def stored(self, calls: Mapping[str, Call], adapter: Adapter | None) -> dict[str, Values]:
        """What the store has for these calls, which are given by key."""
        found = self.keys.look_up(self.store.replies, calls, adapter)
        for keys in self.former_keys:
            today = {keys.of(call, adapter): key for key, call in calls.items() if key not in found}
            asked = {former: calls[key] for former, key in today.items()}
            held = keys.look_up(self.store.replies, asked, adapter)
            found |= {today[former]: values for former, values in held.items()}
        return found

    def obstacle(self, request: Request) -> str | None:
        """Why this model cannot give all that the request asks for, where it cannot."""

        def tried() -> Arrays:
            self.engine.try_logprobs()
            return {"tried": np.ones(1)}

        if request.hidden_state and not self.engine.gives_hidden_states:
            return f"{self.name} ({self.engine.precision}) gives no hidden states"
        if request.branch and self.member.server:
            return f"{self.name}'s server cannot open a reply with given words"
        needs_logprobs = request.logprobs or request.candidates
        try:
            if needs_logprobs and self.member.server and not self.executor.dry_run:
                # A success is kept, so that a sweep over stored replies needs no server.
                self.store.arrays(digest(self.keys.current, "logprobs"), self.name, tried)
        except NoLogprobsError as error:
            return str(error)
        return None

    def cached_table(
        self, parts: Sequence[Any], build: Callable[[], pd.DataFrame], queries: Sequence[Query]
    ) -> pd.DataFrame:
        """The table that `build` makes from this model's calls, which `parts` must determine.

        Nothing is stored that a judge or a user's grader made, since either may change.
        """
        key = digest(self.keys.current, self.member.parameters, *parts)
        if key in self._unstored_tables:
            return self._unstored_tables[key]
        lasts = not any(query.grader or query.is_judged for query in queries)
        table = self.store.graded.get(self.stored_name, key) if lasts else None
        if table is None:
            before = len(self.stats.used_calls)
            table = build()
            table.attrs["calls"] = self.stats.used_calls[before:]
            if lasts and not self.executor.dry_run:
                self.store.graded.put(self.stored_name, key, table)
            else:
                self._unstored_tables[key] = table
        self.stats.used_calls += table.attrs.pop("calls")
        return table

    def timing(self, kind: str, calls: Sequence[Call] = (), **measured: Any) -> Timing:
        """The size of some work on this model, with whatever was `measured` of it."""
        texts = set(map(prompt_text, calls))
        parameters = self.engine.parameters
        limit = max((getattr(call, "most_tokens", 0) for call in calls), default=0)
        if any(isinstance(call, Request) and call.looks_inside for call in calls):
            # Requests for one reply write it once.
            calls = list({call.trunk if isinstance(call, Request) else call for call in calls})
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

    def _check_unread(self, probes: Sequence[Probe], verdicts: Sequence[Result]) -> None:
        """Refuses too many missing verdicts, stored ones included, and tells of a few."""
        unread = {p for p, v in zip(probes, verdicts, strict=True) if isinstance(v, NoVerdict)}
        if not unread:
            return
        asked = len(set(probes))
        problem = f"{self.name} gave no verdict on {len(unread)} of {asked} queries"
        again = "`disrouter store prune what=failed` has them asked again"
        if len(unread) > max(_MOST_UNREAD_SHARE * asked, _FEW_UNREAD):
            raise UnreadableVerdictError(
                f"{problem}. Use a model that follows the instruction, on a server that does not "
                f"filter them; {again}."
            )
        effect = "exact match grades them" if probes[0].must_be_read else "it passes them on"
        log.warning("%s, so %s; %s.", problem, effect, again)

    def _results(self, stage: str, calls: Sequence[Call], adapter: Adapter | None) -> list[Result]:
        """The results of calls of one type, without follow-ups."""
        if not calls:
            return []
        keys = self.executor.keys(self, calls, adapter)
        by_key = dict(zip(keys, calls, strict=True))
        found = self.stored(by_key, adapter)
        missing = {key: call for key, call in by_key.items() if key not in found}
        if missing:
            found |= self.executor.make_calls(self, stage, missing, adapter)
        self.stats.used_calls += by_key
        return [result_of(found[key]) for key in keys]
