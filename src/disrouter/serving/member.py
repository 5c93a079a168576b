"""A pool member that stays in memory."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from disrouter.engines.base import in_order
from disrouter.engines.cached import CachedModel
from disrouter.engines.follow_up import with_follow_ups
from disrouter.errors import AbandonedError
from disrouter.serving.scheduler import Scheduler
from disrouter.store.store import Arrays
from disrouter.types import Adapter, Call, Finish, OnText, Probe, Reply, Request, Result


@dataclass(frozen=True)
class Caller:
    """The client of one request: where its text is streamed, its stop strings, and if it left."""

    on_text: OnText | None = None
    stop: Sequence[str] = ()
    gone: Callable[[], bool] = field(default=lambda: False)

    def cut(self, text: str) -> str:
        return text[: min((text.find(end) for end in self.stop if end in text), default=None)]

    def stopped(self, reply: Reply) -> Reply:
        """The reply up to the caller's first stop string."""
        kept = self.cut(reply.text)
        return reply if kept == reply.text else replace(reply, text=kept, finish=Finish.END)

    def watch(self, text: str) -> bool:
        """Streams the reply so far, and says whether to stop writing it."""
        stopped = (kept := self.cut(text)) != text
        if self.on_text and not stopped:
            # What may be the start of a stop string is held back.
            starts = (n for end in self.stop for n in range(len(end)) if kept.endswith(end[:n]))
            self.on_text(kept[: len(kept) - max(starts, default=0)].strip())
        return stopped or self.gone()

    def raise_if_gone(self) -> None:
        if self.gone():
            raise AbandonedError


class LiveMember:
    """A member's model and adapter, kept in memory behind a scheduler."""

    def __init__(
        self,
        model: CachedModel,
        adapter: Adapter | None,
        assessor: Arrays,
        probes: Mapping[str, Arrays],
    ) -> None:
        self.model, self.engine = model, model.engine
        self.adapter, self.assessor, self.linear_probes = adapter, assessor, probes
        self._loading = threading.Lock()
        self._scheduler: Scheduler | None = None

    def load(self) -> None:
        with self._loading:
            if self._scheduler is None and self._is_here(self.adapter):
                self.engine.hold(self.adapter)
                self._scheduler = Scheduler(self.engine)

    def ask(self, calls: Sequence[Call], caller: Caller) -> list[Result]:
        """The results of an agent's calls, made with its adapter on."""
        requests = [call for call in calls if isinstance(call, Request)]
        probes = [call for call in calls if isinstance(call, Probe)]
        replies = iter(self._replies(requests, self.adapter, Caller(gone=caller.gone)))
        verdicts = iter(self._run(probes, self.adapter, caller))
        return [next(replies) if isinstance(call, Request) else next(verdicts) for call in calls]

    def reply(self, request: Request, adapter: Adapter | None, caller: Caller) -> Reply:
        return caller.stopped(self._replies([request], adapter, caller)[0])

    def _replies(
        self, requests: Sequence[Request], adapter: Adapter | None, caller: Caller
    ) -> list[Reply]:
        def write(asked: Sequence[Request], reader: Caller) -> list[Reply]:
            watched = [replace(request, watch=reader.watch) for request in asked]
            return cast(list[Reply], self._run(watched, adapter, caller))

        quiet = Caller(gone=caller.gone)
        return with_follow_ups(requests, write(requests, caller), lambda r: write(r, quiet))

    def _run(self, calls: Sequence[Any], adapter: Adapter | None, caller: Caller) -> list[Result]:
        caller.raise_if_gone()
        if not calls:
            return []
        if self._is_here(adapter):
            self.load()
            results = cast(Scheduler, self._scheduler).run(calls, adapter, caller.gone)
        else:
            run: Any = self.engine.verdicts if isinstance(calls[0], Probe) else self.engine.generate
            results = in_order(run(calls, adapter))
        caller.raise_if_gone()
        return results

    def _is_here(self, adapter: Adapter | None) -> bool:
        """A served member's own weights are used only with its adapter."""
        return self.engine.in_process or (self.engine.can_train and adapter is not None)
