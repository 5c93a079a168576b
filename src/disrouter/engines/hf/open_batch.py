"""Continuous batching for a server: a request joins the batch between any two decode steps."""

from contextlib import ExitStack
from dataclasses import dataclass

import torch

from disrouter.engines.base import OpenBatch
from disrouter.engines.hf.llama import Llama
from disrouter.engines.hf.model import LoadedModel
from disrouter.engines.hf.sequence import SequenceState
from disrouter.types import Adapter, Reply, Request

# A cascade's members are all in memory, so none takes the cache that a run would give it.
_MOST_TOKENS = 32_768


@dataclass
class _Row:
    """A request's sequence, and the one that is being written: the same, or its follow-up."""

    asked: SequenceState
    writing: SequenceState | None
    adapter: Adapter | None


class LiveBatch(OpenBatch):
    """An `OpenBatch` on a Llama network's KV cache. A request's ticket is the start of its slot."""

    def __init__(self, model: LoadedModel, network: Llama) -> None:
        self.model, self.batcher, self.pass_tokens = model, network.batcher, network.pass_tokens
        # By the start of each row's slot of the cache.
        self._rows: dict[int, _Row] = {}
        self._switch = ExitStack()
        self._adapter: list[Adapter | None] = []

    @torch.no_grad()
    def admit(self, request: Request, adapter: Adapter | None) -> int | None:
        request = self.model.codec.fitted(request)
        prompt = self.model.codec.encode(request.prompt, request.max_new_tokens)
        seq, batcher = SequenceState(request, prompt, self.model.codec), self.batcher
        slot_length = batcher.slot_length(seq)
        if not self._rows:
            size = max(min(self.model.batch_tokens, _MOST_TOKENS), slot_length)
            self._cache = batcher.cache_for(size, slot_length, size)
        taken = sorted(
            (start, start + batcher.slot_length(row.asked)) for start, row in self._rows.items()
        )
        edges = [0, *(edge for pair in taken for edge in pair)]
        edges.append(self._cache.tokens - batcher.config.sync_every)
        gaps = [a for a, b in zip(edges[::2], edges[1::2], strict=True) if b - a >= slot_length]
        if not gaps or slot_length > self._cache.longest or len(taken) == batcher.config.most_rows:
            return None
        self._use(adapter)
        # A reply that ended before its pause has nothing left to write.
        if writing := seq.unfinished():
            batcher.prefill(self._cache, [writing], gaps[:1], self.pass_tokens)
        self._rows[gaps[0]] = _Row(seq, writing, adapter)
        return gaps[0]

    @torch.no_grad()
    def step(self) -> dict[int, Reply]:
        rows = self._rows
        for adapter in dict.fromkeys(row.adapter for row in rows.values() if row.writing):
            self._use(adapter)
            alike = {n: r.writing for n, r in rows.items() if r.writing and r.adapter == adapter}
            ended = self.batcher.advance(self._cache, alike)
            self.batcher.catch_up(
                self._cache, {start: rest for start, rest in ended.items() if rest}
            )
            for start, rest in ended.items():
                rows[start].writing = rest
        done = [start for start, row in rows.items() if not row.writing]
        return {start: rows.pop(start).asked.reply() for start in done}

    def pause(self) -> None:
        self._switch.close()
        self._adapter = []

    def _use(self, adapter: Adapter | None) -> None:
        """Turning an adapter off walks the whole model, so it stays off from step to step."""
        if self._adapter != [adapter]:
            self.pause()
            self._switch.enter_context(self.model.under(adapter))
            self._adapter = [adapter]
