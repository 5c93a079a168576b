"""A pool member that stays ready for live calls, and the queue of requests at each member."""

import math
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from disrouter.engines.base import in_order
from disrouter.engines.cached import CachedModel
from disrouter.engines.follow_up import with_follow_ups
from disrouter.engines.remote.engine import ServerEngine
from disrouter.errors import BusyError, MemberError, NoLogprobsError, ServerError
from disrouter.serving.request import Caller
from disrouter.serving.scheduler import Scheduler
from disrouter.store.store import Arrays
from disrouter.types import Adapter, Call, Finish, Probe, Reply, Request, Result

# Stands for a call that a server worked on and did not finish. Its token counts are unknown.
_UNFINISHED = Reply("", Finish.END, prompt_tokens=0, new_tokens=0)


class Queues:
    """The number of requests at each member. Each has its own limit, so none can block another."""

    def __init__(self) -> None:
        self.limit = math.inf
        self._lock = threading.Lock()
        self._lengths = Counter[str]()

    @contextmanager
    def place_at(self, name: str) -> Iterator[None]:
        with self._lock:
            if self._lengths[name] >= self.limit:
                raise BusyError(
                    f"{self.limit} requests are already waiting for {name}. Try again shortly."
                )
            self._lengths[name] += 1
        try:
            yield
        finally:
            with self._lock:
                self._lengths[name] -= 1


class LiveMember:
    """A member's model and its agent's adapter, assessor or linear probes.

    Calls to weights in this process go through a `Scheduler`, and calls to a server through a
    `LiveClient`. Either way, the caller is told of each result as its call ends.
    """

    def __init__(
        self,
        model: CachedModel,
        adapter: Adapter | None,
        assessor: Arrays,
        linear_probes: Mapping[str, Arrays],
    ) -> None:
        self.model = model
        self.engine = model.engine
        self.adapter = adapter
        self.assessor = assessor
        self.linear_probes = linear_probes
        self._loading = threading.Lock()
        self._scheduler: Scheduler | None = None

    def load(self) -> None:
        with self._loading:
            if self._scheduler is None and self._runs_here(self.adapter):
                self.engine.hold(self.adapter)
                self._scheduler = Scheduler(self.engine)

    def ask(self, calls: Sequence[Call], caller: Caller) -> list[Result]:
        """The results of an agent's calls, made with its adapter on."""
        requests = [call for call in calls if isinstance(call, Request)]
        probes = [call for call in calls if isinstance(call, Probe)]
        replies = iter(self._replies(requests, self.adapter, caller.quiet()))
        verdicts = iter(self._results(probes, self.adapter, caller))
        return [next(replies) if isinstance(call, Request) else next(verdicts) for call in calls]

    def reply(self, request: Request, adapter: Adapter | None, caller: Caller) -> Reply:
        """The member's answer, up to the caller's first stop string."""
        (reply,) = self._replies([request], adapter, caller)
        return caller.stopped(reply)

    def _replies(
        self, requests: Sequence[Request], adapter: Adapter | None, caller: Caller
    ) -> list[Reply]:
        """The replies, each with its follow-up if it needs one. A follow-up is not streamed."""

        def write(asked: Sequence[Request], reader: Caller) -> list[Reply]:
            watched = [replace(request, watch=reader.watch) for request in asked]
            return cast(list[Reply], self._results(watched, adapter, reader))

        replies = write(requests, caller)
        return with_follow_ups(requests, replies, lambda more: write(more, caller.quiet()))

    def _results(
        self, calls: Sequence[Any], adapter: Adapter | None, caller: Caller
    ) -> list[Result]:
        """The calls are all requests, or all probes."""
        caller.raise_if_gone()
        if not calls:
            return []
        if self._runs_here(adapter):
            self.load()
            results = cast(Scheduler, self._scheduler).run(calls, adapter, caller.gone)
            caller.on_results(results)
        else:
            results = self._served_results(calls, adapter, caller)
        caller.raise_if_gone()
        return results

    def _served_results(
        self, calls: Sequence[Any], adapter: Adapter | None, caller: Caller
    ) -> list[Result]:
        engine = cast(ServerEngine, self.engine)
        batches = []
        try:
            for batch in engine.live_results(calls, adapter, caller.gone):
                caller.on_results(list(batch.values()))
                batches.append(batch)
        except BusyError:
            raise
        except MemberError as error:
            if error.was_worked_on:
                caller.on_results([_UNFINISHED])
            raise
        except NoLogprobsError as error:
            caller.on_results([_UNFINISHED])
            raise MemberError(str(error), self.model.name) from None
        except ServerError as error:
            raise MemberError(str(error), self.model.name) from None
        return in_order(batches)

    def _runs_here(self, adapter: Adapter | None) -> bool:
        """A served member's own weights are used only with its adapter."""
        return self.engine.in_process or (self.engine.can_train and adapter is not None)
