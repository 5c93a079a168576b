"""A pool member that stays in memory and takes one question at a time."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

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
        results: dict[Call, Result] = {}
        with self._turn:
            self.load()
            for replies in self.engine.generate(requests, self.adapter):
                results |= {requests[index]: reply for index, reply in replies.items()}
            for verdicts in self.engine.verdicts(probes, self.adapter):
                results |= {probes[index]: verdict for index, verdict in verdicts.items()}
        return [results[call] for call in calls]

    def reply(self, request: Request, adapter: Adapter | None, on_text: OnText | None) -> Reply:
        with self._turn:
            self.load()
            (batch,) = self.engine.generate([request], adapter, on_text)
        return batch[0]
