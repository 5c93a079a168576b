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

    seq: SequenceState
    writing: SequenceState | None
    adapter: Adapter | None


class LiveBatch(OpenBatch):
    """An `OpenBatch` on a Llama network's KV cache. A request's ticket is the start of its slot."""

    def __init__(self, model: LoadedModel, network: Llama) -> None:
        self.model = model
        self.batcher = network.batcher
        self.pass_tokens = network.pass_tokens
        # By the start of each row's slot of the cache.
        self._rows: dict[int, _Row] = {}
        # Unless it is paused, this context keeps the model under `_adapter`, which may be None.
        self._adapter_context = ExitStack()
        self._adapter: Adapter | None = None
        self._is_paused = True

    @torch.no_grad()
    def admit(self, request: Request, adapter: Adapter | None) -> int | None:
        request = self.model.codec.fitted(request)
        prompt = self.model.codec.encode(request.prompt, request.max_new_tokens)
        seq = SequenceState(request, prompt, self.model.codec)
        slot_length = self.batcher.slot_length(seq)
        if not self._rows:
            size = max(min(self.model.batch_tokens, _MOST_TOKENS), slot_length)
            self._cache = self.batcher.cache_for(size, slot_length, size)
        start = self._free_slot(slot_length)
        if start is None:
            return None
        self._use(adapter)
        # A reply that ended before its pause has nothing left to write.
        writing = seq.unfinished()
        if writing:
            self.batcher.prefill(self._cache, [writing], [start], self.pass_tokens)
        self._rows[start] = _Row(seq, writing, adapter)
        return start

    @torch.no_grad()
    def step(self) -> dict[int, Reply]:
        adapters = dict.fromkeys(row.adapter for row in self._rows.values() if row.writing)
        for adapter in adapters:
            self._advance(adapter)
        replies = {}
        for start, row in list(self._rows.items()):
            if not row.writing:
                del self._rows[start]
                replies[start] = row.seq.reply()
        return replies

    def pause(self) -> None:
        self._adapter_context.close()
        self._is_paused = True

    def _free_slot(self, length: int) -> int | None:
        """The start of the first gap in the cache that has `length` tokens, if a row can join."""
        config = self.batcher.config
        if length > self._cache.longest or len(self._rows) == config.most_rows:
            return None
        gap_start = 0
        for start in sorted(self._rows):
            if start - gap_start >= length:
                return gap_start
            gap_start = start + self.batcher.slot_length(self._rows[start].seq)
        end = self._cache.tokens - config.sync_every  # Idle rows write beyond this.
        if end - gap_start >= length:
            return gap_start
        return None

    def _advance(self, adapter: Adapter | None) -> None:
        """Decodes one burst for the rows that have this adapter."""
        self._use(adapter)
        active = {}
        for start, row in self._rows.items():
            if row.writing and row.adapter == adapter:
                active[start] = row.writing
        ended = self.batcher.advance(self._cache, active)
        resumed = {start: rest for start, rest in ended.items() if rest}
        self.batcher.catch_up(self._cache, resumed)
        for start, rest in ended.items():
            self._rows[start].writing = rest

    def _use(self, adapter: Adapter | None) -> None:
        """Puts the model under this adapter, and leaves it so: a switch walks the whole model."""
        if self._is_paused or self._adapter != adapter:
            self.pause()
            self._adapter_context.enter_context(self.model.under(adapter))
            self._adapter = adapter
            self._is_paused = False
