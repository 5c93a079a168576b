"""The token loop for Llama and its kin: a finished row's stretch of the cache goes to the next.

On a GPU the cost of a step is launching its kernels. So a step reads and writes only fixed
buffers, which lets it be one CUDA graph, and the host looks at the tokens every few steps.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from disrouter.engines.hf.draft import Draft, unfinished
from disrouter.engines.hf.flat_cache import Attend, FlatCache, cpu_attention, flash_attention
from disrouter.engines.hf.hidden_states import pooled, tapped_layers
from disrouter.engines.hf.prefix_tree import PrefixTree, Row
from disrouter.engines.hf.sampling import check_finite, choose, log_probabilities

Step = Callable[[], None]
# Stands in for a layer's attention: its index, queries, keys and values by token, and the scale.
Mixer = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor, float], torch.Tensor]
# Reading a few prompts takes about as long as reading many, so free stretches wait for company.
_REFILL_SHARE = 0.1
_LEAST_LONGEST = 4096
# Threads that serve different members would otherwise capture on one stream at once.
_CAPTURING = threading.Lock()


@dataclass(frozen=True)
class Pace:
    """What suits a device. None of it changes a reply, beyond rounding."""

    attention: Callable[[FlatCache, torch.Tensor, torch.Tensor], Attend]
    capture: Callable[[Step, Any], Step] | None
    look_every: int
    most_rows: int
    # A step's rows are rounded up to one of these, so that few graphs are needed.
    sizes: Sequence[int]
    # A batch holds this many times what the cache does, and is stored when it ends.
    refills: int


def head(model: Any, hidden: torch.Tensor) -> torch.Tensor:
    """The logits for the final norm's output. Granite scales them down."""
    logits: torch.Tensor = model.get_output_embeddings()(hidden)
    return logits / scale if (scale := getattr(model.config, "logits_scaling", None)) else logits


def _cuda_graph(step: Step, pool: Any) -> Step:
    graph = torch.cuda.CUDAGraph()
    with _CAPTURING, torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        step()
    return graph.replay


PACES = {
    "cpu": Pace(cpu_attention, None, 1, 192, range(1, 193), 3),
    "cuda": Pace(flash_attention, _cuda_graph, 8, 1024, (16, *range(64, 1025, 64)), 8),
}


class SlotLoop:
    """Graphs hold the weights' addresses: they follow an optimiser, but not a new adapter."""

    def __init__(self, model: Any, pace: Pace, read: Callable[[PrefixTree, Mixer], Any]) -> None:
        self.model, self.pace, self.read = model, pace, read
        self.cache: FlatCache | None = None
        self._graphs: dict[tuple[int, bool, bool, bool], Step] = {}
        self._pool: Any = None
        self._adapter = next((m for m in model.modules() if isinstance(m, BaseTunerLayer)), None)
        zeros = partial(torch.zeros, device=model.device)
        # For each row: its latest token, that token's position, and the start of its stretch.
        self._state = zeros(3, pace.most_rows + 1, dtype=torch.long)
        # For each row: its temperature, then a draw for each step.
        self._chance = zeros(1 + pace.look_every, pace.most_rows)
        self._written = zeros(pace.look_every, pace.most_rows, dtype=torch.long)
        self._turn = zeros(1, dtype=torch.long)
        # The logit of each row's latest token, by which the loop is checked.
        self.scores = zeros(pace.most_rows)
        self._logprobs = zeros(pace.look_every, pace.most_rows)
        self._tapped = tapped_layers(model)

    @cached_property
    def _hidden(self) -> torch.Tensor:
        """Steps × rows × layers × width. It is large, so it is made only when a draft records."""
        shape = *self._written.shape, len(self._tapped), self.model.config.hidden_size
        return self._written.new_zeros(shape, dtype=torch.float16)

    def write(self, drafts: Sequence[Draft], cache_tokens: int, pass_tokens: int) -> None:
        if not (drafts := unfinished(drafts)):
            return
        # Taken from the end, longest first, so that any freed stretch fits whatever comes next.
        waiting = sorted(drafts, key=lambda draft: (self.room(draft), draft.prompt.followed_by()))
        rooms = [self.room(draft) for draft in reversed(waiting[-self.pace.most_rows :])]
        edges = [
            edge for edge in accumulate(rooms, initial=0) if edge <= max(cache_tokens, rooms[0])
        ]
        cache = self.cache_for(edges[-1], rooms[0], cache_tokens)
        free = edges[-2::-1]
        active: dict[int, Draft] = {}
        # These keep the stretch of the draft that they go on from, and wait for the next prefill.
        resumed: dict[int, Draft] = {}
        while waiting or active or resumed:
            if (idle := len(free) + len(resumed)) >= _REFILL_SHARE * (idle + len(active)):
                self.catch_up(cache, resumed)
                active, resumed = active | resumed, {}
                while waiting and free:
                    active |= self.admit(cache, waiting, free, pass_tokens)
            for start, rest in self.advance(cache, active).items():
                del active[start]
                if rest is None:
                    free.append(start)
                else:
                    (active if rest.tokens else resumed)[start] = rest

    def room(self, draft: Draft) -> int:
        return draft.positions + self.pace.look_every

    def cache_for(self, tokens: int, longest: int, most: int) -> FlatCache:
        # Idle rows write to the last few places.
        spare = self.pace.look_every
        if not self.cache or self.cache.tokens < tokens + spare or self.cache.longest < longest:
            self.cache, self._graphs = None, {}
            self._pool = torch.cuda.graph_pool_handle() if self._turn.is_cuda else None
            # Growing loses the graphs, so leave room for a larger batch.
            size = max(tokens, min(2 * tokens, most)) + spare
            by_head = self.pace.attention is cpu_attention
            self.cache = FlatCache(self.model, size, max(longest, _LEAST_LONGEST), by_head)
        return self.cache

    def admit(
        self, cache: FlatCache, waiting: list[Draft], free: list[int], pass_tokens: int
    ) -> dict[int, Draft]:
        """Reads one pass of prompts, but for their last tokens, into free stretches."""
        admitted: dict[int, Draft] = {}
        readers: dict[Row, list[int]] = {}
        tokens = 0
        while waiting and free:
            if waiting[-1].cached:
                admitted[free[-1]] = self._restored(cache, free[-1], waiting.pop())
                free.pop()
                continue
            row = waiting[-1].prompt.followed_by()[:-1]
            tokens += 0 if row in readers else len(row)
            if admitted and row not in readers and tokens > pass_tokens:
                break
            admitted[start := free.pop()] = waiting.pop()
            if row:
                readers.setdefault(row, []).append(start)
        if not readers:
            return admitted
        tree = PrefixTree(list(readers), pass_tokens, self.model.device)
        paths = zip(map(np.array, tree.paths), readers.values(), strict=True)
        moves = [(path, at + np.arange(len(path))) for path, starts in paths for at in starts]
        nodes, places = torch.from_numpy(np.concatenate(moves, axis=1)).to(self.model.device)

        def mix(
            layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
        ) -> torch.Tensor:
            cache.put(layer, places, k[nodes], v[nodes])
            return tree.attend(q, k, v, scale)

        self.read(tree, mix)
        return admitted

    def _restored(self, cache: FlatCache, start: int, draft: Draft) -> Draft:
        places = start + torch.arange(draft.cached, device=self.model.device)
        for layer, (keys, values) in enumerate(draft.kv_cache):
            cache.put(layer, places, keys[: draft.cached], values[: draft.cached])
        draft.kv_cache = None
        self.catch_up(cache, {start: draft})
        return draft

    def catch_up(self, cache: FlatCache, drafts: dict[int, Draft]) -> None:
        """Reads what resumed drafts have beyond their cached tokens, but for their last."""
        unread = [
            (token, position, start)
            for start, draft in drafts.items()
            for position, token in enumerate(draft.row[draft.cached : -1], draft.cached)
        ]
        # Each token is a row of its own, which attends to its stretch up to its position.
        for first in range(0, len(unread), self.pace.most_rows):
            part = [*unread[first : first + self.pace.most_rows], (0, 0, cache.tokens)]
            self._forward(cache, self._state.new_tensor(part).T.contiguous())

    def advance(self, cache: FlatCache, active: dict[int, Draft]) -> dict[int, Draft | None]:
        """Takes a few steps. Returns the stretches whose drafts ended, with what goes on there."""
        recording = any(draft.records for draft in active.values())
        written, ended = self._look(cache, active, recording), {}
        logprobs = self._logprobs[:, : len(active)].T.tolist() if recording else []
        for row, (start, draft) in enumerate(active.items()):
            recorded = (logprobs[row], self._hidden[:, row]) if draft.records else ()
            draft.extend(written[row], *recorded)
            if draft.finish:
                if draft.outlives_its_batch:
                    draft.kv_cache = cache.copy(start, len(draft.row) - 1)
                ended[start] = draft.unfinished()
        return ended

    def _look(self, cache: FlatCache, active: dict[int, Draft], recording: bool) -> list[list[int]]:
        """Each row's new tokens."""
        count, steps, drafts = len(active), self.pace.look_every, active.values()
        heat = [draft.request.temperature for draft in drafts]
        rows = next(n for n in self.pace.sizes if n >= count)
        step = self._stepper(cache, rows, any(heat), recording)
        state = np.zeros(self._state.shape, dtype=np.int64)
        state[0, :count] = [(d.tokens or d.prompt.lead or d.prompt.prompt)[-1] for d in drafts]
        state[1, :count] = [len(draft.prompt) + len(draft.tokens) - 1 for draft in drafts]
        state[2] = cache.tokens - steps
        state[2, :count] = list(active)
        self._state.copy_(torch.from_numpy(state))
        if any(heat):
            chance = np.vstack([heat, np.array([draft.draws(steps) for draft in drafts]).T])
            self._chance[:, :count] = torch.from_numpy(chance).float()
        self._turn.zero_()
        for _ in range(steps):
            step()
        check_finite(self.scores[:count])
        return self._written[:, :count].T.tolist()

    def _stepper(self, cache: FlatCache, rows: int, sampling: bool, recording: bool) -> Step:
        step = partial(self._step, cache, rows, sampling, recording)
        if self.pace.capture is None:
            return step
        key = rows, sampling, recording, bool(self._adapter and self._adapter.disable_adapters)
        if key not in self._graphs:
            # Libraries set up on their first call, which a graph cannot hold. All rows are idle.
            self._state[:2], self._state[2] = 0, cache.tokens - self.pace.look_every
            self._turn.zero_()
            step()
            self._graphs[key] = self.pace.capture(step, self._pool)
        return self._graphs[key]

    def _forward(self, cache: FlatCache, state: torch.Tensor) -> list[torch.Tensor]:
        """Reads a token for each column of `state` but its spare last. Gives the tapped outputs."""
        token, position, start = state[:, :-1]
        places = start + position
        attend = self.pace.attention(cache, state[2], position + 1)

        def mix(
            layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
        ) -> torch.Tensor:
            cache.put(layer, places, k, v)
            grouped = q.unflatten(1, (-1, cache.group))
            return attend(grouped, cache.keys[layer], cache.values[layer], scale).flatten(1, 2)

        # Layer by layer, since the model's own forward pass may consult the host.
        body = self.model.get_decoder()
        hidden = body.embed_tokens(token[None])
        if scale := getattr(body, "embedding_multiplier", None):  # Granite's.
            hidden = hidden * scale
        rotary = body.rotary_emb(hidden, position[None])
        outputs = {}
        for layer in body.layers:
            hidden = layer(hidden, position_embeddings=rotary, attention_mask=None, mixer=mix)
            if layer in self._tapped:
                outputs[layer] = hidden[0]
        return [outputs[layer] for layer in self._tapped]

    def _step(self, cache: FlatCache, rows: int, sampling: bool, recording: bool) -> None:
        token, position, _ = self._state[:, :rows]
        outputs = self._forward(cache, self._state[:, : rows + 1])
        logits = head(self.model, self.model.get_decoder().norm(outputs[-1]))
        if sampling:
            draws = self._chance[1:, :rows].index_select(0, self._turn)[0]
            token.copy_(choose(logits, self._chance[0, :rows], draws))
        else:
            token.copy_(logits.argmax(-1))
        self.scores[:rows] = logits.gather(1, token[:, None])[:, 0]
        self._written[:, :rows].index_copy_(0, self._turn, token[None])
        if recording:
            logprobs = log_probabilities(logits, token)
            self._logprobs[:, :rows].index_copy_(0, self._turn, logprobs[None])
            self._hidden[:, :rows].index_copy_(0, self._turn, pooled(outputs)[None])
        position += 1
        self._turn += 1
