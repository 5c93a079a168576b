"""A pool member that stays in memory and takes one question at a time."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from disrouter.engines.base import in_order
from disrouter.engines.follow_up import with_follow_ups
from disrouter.engines.stored import StoredModel
from disrouter.types import Adapter, Call, OnText, Probe, Reply, Request, Result


class LiveMember:
    """Questions are never batched, so an answer cannot depend on who else is asking."""

    def __init__(self, model: StoredModel, adapter: Adapter | None) -> None:
        self.model, self.engine, self.adapter = model, model.engine, adapter
        self._turn: AbstractContextManager[Any] = nullcontext()
        if self.engine.in_process:
            self._turn = threading.RLock()

    def load(self) -> None:
        with self._turn:
            self.engine.hold(self.adapter)

    def ask(self, calls: Sequence[Call]) -> list[Result]:
        """With the adapter on."""
        requests = [call for call in calls if isinstance(call, Request)]
        probes = [call for call in calls if isinstance(call, Probe)]
        with self._turn:
            self.load()
            replies = iter(self._replies(requests, self.adapter))
            verdicts = iter(in_order(self.engine.verdicts(probes, self.adapter)))
        return [next(replies) if isinstance(call, Request) else next(verdicts) for call in calls]

    def reply(self, request: Request, adapter: Adapter | None, on_text: OnText | None) -> Reply:
        with self._turn:
            self.load()
            return self._replies([request], adapter, on_text)[0]

    def _replies(
        self, requests: Sequence[Request], adapter: Adapter | None, on_text: OnText | None = None
    ) -> list[Reply]:
        return with_follow_ups(
            requests,
            lambda first: in_order(self.engine.generate(first, adapter, on_text)),
            lambda more: in_order(self.engine.generate(more, adapter)),
        )
