"""A live batch on the flat cache: a request joins it between any two steps."""

from contextlib import ExitStack

import torch

from disrouter.engines.base import OpenBatch
from disrouter.engines.hf.draft import Draft
from disrouter.engines.hf.llama import Llama
from disrouter.engines.hf.model import LoadedModel
from disrouter.types import Adapter, Reply, Request

# A cascade's members are all in memory, so none takes the cache that a run would give it.
_MOST_TOKENS = 32_768


class FlatBatch(OpenBatch):
    def __init__(self, model: LoadedModel, network: Llama) -> None:
        self.model, self.loop, self.pass_tokens = model, network.loop, network.pass_tokens
        # By the start of each row's stretch of the cache.
        self._rows: dict[int, tuple[Draft, Adapter | None]] = {}
        self._switch = ExitStack()
        self._adapter: list[Adapter | None] = []

    @torch.no_grad()
    def admit(self, request: Request, adapter: Adapter | None) -> int | None:
        request = self.model.codec.fitted(request)
        prompt = self.model.codec.encode(request.prompt, request.max_new_tokens)
        draft, loop = Draft(request, prompt, self.model.codec), self.loop
        room = loop.room(draft)
        if not self._rows:
            size = max(min(self.model.batch_tokens, _MOST_TOKENS), room)
            self._cache = loop.cache_for(size, room, size)
        taken = sorted((start, start + loop.room(own)) for start, (own, _) in self._rows.items())
        edges = [0, *(edge for pair in taken for edge in pair)]
        edges.append(self._cache.tokens - loop.pace.look_every)
        gaps = [a for a, b in zip(edges[::2], edges[1::2], strict=True) if b - a >= room]
        if not gaps or room > self._cache.longest or len(taken) == loop.pace.most_rows:
            return None
        self._use(adapter)
        loop.admit(self._cache, [draft], gaps[:1], self.pass_tokens)
        self._rows[gaps[0]] = draft, adapter
        return gaps[0]

    @torch.no_grad()
    def step(self) -> dict[int, Reply]:
        for adapter in dict.fromkeys(adapter for _, adapter in self._rows.values()):
            self._use(adapter)
            alike = {start: draft for start, (draft, own) in self._rows.items() if own == adapter}
            for draft, tokens in zip(
                alike.values(), self.loop.look(self._cache, alike), strict=True
            ):
                draft.extend(tokens)
        ended = [start for start, (draft, _) in self._rows.items() if draft.finish]
        return {start: self._rows.pop(start)[0].reply() for start in ended}

    def pause(self) -> None:
        self._switch.close()
        self._adapter = []

    def _use(self, adapter: Adapter | None) -> None:
        """Turning an adapter off walks the whole model, so it stays off from step to step."""
        if self._adapter != [adapter]:
            self.pause()
            self._switch.enter_context(self.model.under(adapter))
            self._adapter = [adapter]
