"""A pool member that stays in memory and takes one question at a time."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from disrouter.agents.model import StoredModel
from disrouter.types import Adapter, Probe, Reply, Request


class LiveMember:
    """Questions are never batched, so an answer cannot depend on who else is asking."""

    def __init__(self, model: StoredModel, adapter: Adapter | None) -> None:
        self.model, self.adapter = model, adapter
        self._lock = threading.RLock()
        self._wrapper: Any = None

    def load(self) -> None:
        if self.model.member.server:
            return
        with self._lock:
            engine = self.model.local
            if self.adapter and self._wrapper is None:
                self._wrapper = engine.attach(self.adapter)

    def confidence(self, probe: Probe) -> float:
        if self.model.member.server:
            return next(self.model.engine.judge([probe], self.adapter))[0].probability
        with self._lock:
            self.load()
            (batch,) = self.model.local.judge([probe])
        return batch[0].probability

    def reply(
        self, request: Request, adapted: bool, on_text: Callable[[str], None] | None
    ) -> Reply:
        if self.model.member.server:
            return next(self.model.engine.generate([request], self.adapter if adapted else None))[0]
        with self._lock:
            self.load()
            off: AbstractContextManager[Any] = nullcontext()
            if self._wrapper is not None and not adapted:
                off = self._wrapper.disable_adapter()
            self.model.local.on_text = on_text
            with off:
                (batch,) = self.model.local.generate([request])
        return batch[0]
