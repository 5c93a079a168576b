"""Continuous batching: when a sequence finishes, its slot in the KV cache goes to the next.

On a GPU the cost of a decode step is launching its kernels. So a step reads and writes only fixed
buffers, which lets it be one CUDA graph, and the host syncs only every few steps.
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

from disrouter.engines.hf.hidden_states import pooled, recorded_layers
from disrouter.engines.hf.kv_cache import Attend, KVCache, cpu_attention, flash_attention
from disrouter.engines.hf.prefix_tree import PrefixTree, Row
from disrouter.engines.hf.sampling import check_finite, choose
from disrouter.engines.hf.sequence import SequenceState, unfinished
from disrouter.types import MOST_CANDIDATES

Step = Callable[[], None]
# Stands in for a layer's attention: its index, queries, keys and values by token, and the scale.
AttentionFn = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor, float], torch.Tensor]
# Prefill in batches: wait until this share of the KV slots is free.
_REFILL_SHARE = 0.1
_LEAST_LONGEST = 4096
# Threads that serve different members would otherwise capture on one stream at once.
_CAPTURING = threading.Lock()


@dataclass(frozen=True)
class DeviceConfig:
    """The batcher's settings for one kind of device. None changes a reply, beyond rounding."""

    attention: Callable[[KVCache, torch.Tensor, torch.Tensor], Attend]
    # Turns a step into a CUDA graph.
    capture: Callable[[Step, Any], Step] | None
    # The decode steps between two looks at the tokens from the host.
    sync_every: int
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


DEVICE_CONFIGS = {
    "cpu": DeviceConfig(cpu_attention, None, 1, 192, range(1, 193), 3),
    "cuda": DeviceConfig(flash_attention, _cuda_graph, 8, 1024, (16, *range(64, 1025, 64)), 8),
}


class ContinuousBatcher:
    """The prefill and decode loop over one KV cache. A slot is known by its start in the cache.

    Its CUDA graphs hold the weights' addresses, so a new adapter needs a new batcher.
    """

    def __init__(
        self, model: Any, config: DeviceConfig, read: Callable[[PrefixTree, AttentionFn], Any]
    ) -> None:
        self.model, self.config, self.read = model, config, read
        self.cache: KVCache | None = None
        self._graphs: dict[tuple[int, bool, bool, bool], Step] = {}
        self._pool: Any = None
        self._adapter = next((m for m in model.modules() if isinstance(m, BaseTunerLayer)), None)
        zeros = partial(torch.zeros, device=model.device)
        # For each row: its latest token, that token's position, and the start of its slot.
        self._state = zeros(3, config.most_rows + 1, dtype=torch.long)
        # For each row: its temperature, then a draw for each step.
        self._sampling = zeros(1 + config.sync_every, config.most_rows)
        self._written = zeros(config.sync_every, config.most_rows, dtype=torch.long)
        self._step_index = zeros(1, dtype=torch.long)
        # The logit of each row's latest token, by which the loop is checked.
        self.scores = zeros(config.most_rows)
        self._logprobs = zeros(config.sync_every, config.most_rows)
        # For each row: its candidate tokens, and their log-probabilities at each step.
        self._candidates = zeros(config.most_rows, MOST_CANDIDATES, dtype=torch.long)
        self._candidate_logprobs = zeros(config.sync_every, config.most_rows, MOST_CANDIDATES)
        self._recorded = recorded_layers(model)

    @cached_property
    def _hidden(self) -> torch.Tensor:
        """Steps × rows × layers × width. It is large, so it is made only when it is needed."""
        shape = *self._written.shape, len(self._recorded), self.model.config.hidden_size
        return self._written.new_zeros(shape, dtype=torch.float16)

    def write(self, seqs: Sequence[SequenceState], cache_tokens: int, pass_tokens: int) -> None:
        if not (seqs := unfinished(seqs)):
            return
        # Taken from the end, longest first, so that any freed slot fits whatever comes next.
        waiting = sorted(seqs, key=lambda seq: (self.slot_length(seq), seq.prompt.followed_by()))
        lengths = [self.slot_length(seq) for seq in reversed(waiting[-self.config.most_rows :])]
        edges = [
            edge for edge in accumulate(lengths, initial=0) if edge <= max(cache_tokens, lengths[0])
        ]
        cache = self.cache_for(edges[-1], lengths[0], cache_tokens)
        free = edges[-2::-1]
        active: dict[int, SequenceState] = {}
        # These keep the slot of the sequence that they go on from, and wait for the next prefill.
        resumed: dict[int, SequenceState] = {}
        while waiting or active or resumed:
            if (idle := len(free) + len(resumed)) >= _REFILL_SHARE * (idle + len(active)):
                self.catch_up(cache, resumed)
                active, resumed = active | resumed, {}
                while waiting and free:
                    active |= self.prefill(cache, waiting, free, pass_tokens)
            for start, rest in self.advance(cache, active).items():
                del active[start]
                if rest is None:
                    free.append(start)
                else:
                    (active if rest.tokens else resumed)[start] = rest

    def slot_length(self, seq: SequenceState) -> int:
        return seq.positions + self.config.sync_every

    def cache_for(self, tokens: int, longest: int, most: int) -> KVCache:
        # Idle rows write to the last few places.
        spare = self.config.sync_every
        if not self.cache or self.cache.tokens < tokens + spare or self.cache.longest < longest:
            self.cache, self._graphs = None, {}
            self._pool = torch.cuda.graph_pool_handle() if self._step_index.is_cuda else None
            # Growing loses the graphs, so leave slot_length for a larger batch.
            size = max(tokens, min(2 * tokens, most)) + spare
            by_head = self.config.attention is cpu_attention
            self.cache = KVCache(self.model, size, max(longest, _LEAST_LONGEST), by_head)
        return self.cache

    def prefill(
        self, cache: KVCache, waiting: list[SequenceState], free: list[int], pass_tokens: int
    ) -> dict[int, SequenceState]:
        """Reads one pass of waiting prompts into free slots. Decoding reads their last tokens."""
        admitted: dict[int, SequenceState] = {}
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

    def _restored(self, cache: KVCache, start: int, seq: SequenceState) -> SequenceState:
        places = start + torch.arange(seq.cached, device=self.model.device)
        for layer, (keys, values) in enumerate(seq.kv_cache):
            cache.put(layer, places, keys[: seq.cached], values[: seq.cached])
        seq.kv_cache = None
        self.catch_up(cache, {start: seq})
        return seq

    def catch_up(self, cache: KVCache, seqs: dict[int, SequenceState]) -> None:
        """Reads the tokens that resumed sequences have beyond their KV cache, but for the last."""
        unread = [
            (token, position, start)
            for start, seq in seqs.items()
            for position, token in enumerate(seq.row[seq.cached : -1], seq.cached)
        ]
        # Each token is a row of its own, which attends to its slot up to its position.
        for first in range(0, len(unread), self.config.most_rows):
            part = [*unread[first : first + self.config.most_rows], (0, 0, cache.tokens)]
            self._forward(cache, self._state.new_tensor(part).T.contiguous())

    def advance(
        self, cache: KVCache, active: dict[int, SequenceState]
    ) -> dict[int, SequenceState | None]:
        """Decodes a few steps. Returns the slots that finished, each with what resumes in it."""
        recording = any(seq.records for seq in active.values())
        awaiting = {row: seq for row, seq in enumerate(active.values()) if seq.awaits_candidates}
        if awaiting:
            candidates = np.zeros(self._candidates.shape, dtype=np.int64)
            for row, seq in awaiting.items():
                candidates[row, : len(seq.candidates)] = seq.candidates
            self._candidates.copy_(torch.from_numpy(candidates))
        written, ended = self._decode(cache, active, recording), {}
        if awaiting:
            first_step = self._candidate_logprobs[0].tolist()
            for row, seq in awaiting.items():
                seq.candidate_logprobs = first_step[row][: len(seq.candidates)]
        logprobs = self._logprobs[:, : len(active)].T.tolist() if recording else []
        for row, (start, seq) in enumerate(active.items()):
            recorded = (logprobs[row], self._hidden[:, row]) if seq.records else ()
            seq.extend(written[row], *recorded)
            if seq.finish:
                if seq.outlives_its_batch:
                    seq.kv_cache = cache.copy(start, len(seq.row) - 1)
                ended[start] = seq.unfinished()
        return ended

    def _decode(
        self, cache: KVCache, active: dict[int, SequenceState], recording: bool
    ) -> list[list[int]]:
        """Runs `sync_every` decode steps, and returns each row's new tokens."""
        count, steps, seqs = len(active), self.config.sync_every, active.values()
        temperatures = [seq.request.temperature for seq in seqs]
        rows = next(n for n in self.config.sizes if n >= count)
        step = self._stepper(cache, rows, any(temperatures), recording)
        state = np.zeros(self._state.shape, dtype=np.int64)
        state[0, :count] = [(d.tokens or d.prompt.lead or d.prompt.prompt)[-1] for d in seqs]
        state[1, :count] = [len(seq.prompt) + len(seq.tokens) - 1 for seq in seqs]
        state[2] = cache.tokens - steps
        state[2, :count] = list(active)
        self._state.copy_(torch.from_numpy(state))
        if any(temperatures):
            chance = np.vstack([temperatures, np.array([seq.uniforms(steps) for seq in seqs]).T])
            self._sampling[:, :count] = torch.from_numpy(chance).float()
        self._step_index.zero_()
        for _ in range(steps):
            step()
        check_finite(self.scores[:count])
        return self._written[:, :count].T.tolist()

    def _stepper(self, cache: KVCache, rows: int, sampling: bool, recording: bool) -> Step:
        step = partial(self._step, cache, rows, sampling, recording)
        if self.config.capture is None:
            return step
        key = rows, sampling, recording, bool(self._adapter and self._adapter.disable_adapters)
        if key not in self._graphs:
            # Libraries set up on their first call, which a graph cannot hold. All rows are idle.
            self._state[:2], self._state[2] = 0, cache.tokens - self.config.sync_every
            self._step_index.zero_()
            step()
            self._graphs[key] = self.config.capture(step, self._pool)
        return self._graphs[key]

    def _forward(self, cache: KVCache, state: torch.Tensor) -> list[torch.Tensor]:
        """Reads a token for each column of `state` but its spare last. Gives the tapped outputs."""
        token, position, start = state[:, :-1]
        places = start + position
        attend = self.config.attention(cache, state[2], position + 1)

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
            hidden = layer(
                hidden, position_embeddings=rotary, attention_mask=None, attention_fn=mix
            )
            if layer in self._recorded:
                outputs[layer] = hidden[0]
        return [outputs[layer] for layer in self._recorded]

    def _step(self, cache: KVCache, rows: int, sampling: bool, recording: bool) -> None:
        token, position, _ = self._state[:, :rows]
        outputs = self._forward(cache, self._state[:, : rows + 1])
        logits = head(self.model, self.model.get_decoder().norm(outputs[-1]))
        if sampling:
            uniforms = self._sampling[1:, :rows].index_select(0, self._step_index)[0]
            token.copy_(choose(logits, self._sampling[0, :rows], uniforms))
        else:
            token.copy_(logits.argmax(-1))
        self.scores[:rows] = logits.gather(1, token[:, None])[:, 0]
        self._written[:, :rows].index_copy_(0, self._step_index, token[None])
        if recording:
            distributions = logits.log_softmax(-1, dtype=torch.float32)
            chosen = distributions.gather(1, token[:, None])[:, 0]
            self._logprobs[:, :rows].index_copy_(0, self._step_index, chosen[None])
            candidates = distributions.gather(1, self._candidates[:rows])
            self._candidate_logprobs[:, :rows].index_copy_(0, self._step_index, candidates[None])
            self._hidden[:, :rows].index_copy_(0, self._step_index, pooled(outputs)[None])
        position += 1
        self._step_index += 1
