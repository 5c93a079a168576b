"""Continuous batching: when a sequence finishes, its slot in the KV cache goes to the next.

On a GPU the cost of a decode step is launching its kernels. So a step reads and writes only fixed
buffers, which lets it be one CUDA graph. Steps are launched a few at a time, as a burst, and the
host checks one burst's tokens while the card writes the next.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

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
# A cache is made for slots of at least this length, so that a longer one seldom needs a new cache.
_LEAST_LONGEST_SLOT = 4096
# torch allows one capture at a time, and threads serve different members.
_CAPTURING = threading.Lock()


@dataclass(frozen=True)
class DeviceConfig:
    """The batcher's settings for one kind of device. None changes a reply, beyond rounding."""

    attention: Callable[[KVCache, torch.Tensor, torch.Tensor], Attend]
    # Whether a step is captured as a CUDA graph.
    captures: bool
    # The decode steps in a burst: those between two looks at the tokens from the host.
    sync_every: int
    most_rows: int
    # A step's rows are rounded up to one of these, so that few graphs are needed.
    sizes: Sequence[int]
    # A batch holds this many times what the cache does.
    refills: int
    # Whether a burst is launched before the last one's tokens are checked. A row that ended in the
    # last one then runs on for nothing.
    launches_ahead: bool = False


DEVICE_CONFIGS = {
    "cpu": DeviceConfig(
        cpu_attention, captures=False, sync_every=1, most_rows=192, sizes=range(1, 193), refills=3
    ),
    "cuda": DeviceConfig(
        flash_attention,
        captures=True,
        sync_every=8,
        most_rows=1024,
        sizes=(16, *range(64, 1025, 64)),
        refills=8,
        launches_ahead=True,
    ),
}


class Written(NamedTuple):
    """What a burst wrote for one sequence, on the host. All but the first two may be empty."""

    tokens: list[int]
    # The last token's logit.
    score: float
    logprobs: Sequence[float]
    candidate_logprobs: Sequence[float]
    hidden_states: torch.Tensor | None


def head(model: Any, hidden: torch.Tensor) -> torch.Tensor:
    """The logits for the final norm's output. Granite scales them down."""
    logits: torch.Tensor = model.get_output_embeddings()(hidden)
    scale = getattr(model.config, "logits_scaling", None)
    if scale:
        logits = logits / scale
    return logits


class ContinuousBatcher:
    """The prefill and decode loop over one KV cache. A slot is known by its start in the cache.

    Its CUDA graphs hold the weights' addresses, so a new adapter needs a new batcher.
    """

    def __init__(
        self, model: Any, config: DeviceConfig, read: Callable[[PrefixTree, AttentionFn], Any]
    ) -> None:
        self.model = model
        self.config = config
        self._read_prompts = read
        self.cache: KVCache | None = None
        self._graphs: dict[tuple[int, bool, bool, bool], Step] = {}
        self._pool: Any = None
        # cuBLAS keeps a workspace for each stream, in the memory of the first graph that uses it.
        # On a shared stream, another member's graphs would lose it when these are dropped.
        self._stream = torch.cuda.Stream() if config.captures else None
        # Any adapted layer tells whether the adapter is switched off.
        adapted = (module for module in model.modules() if isinstance(module, BaseTunerLayer))
        self._adapted_layer = next(adapted, None)
        zeros = partial(torch.zeros, device=model.device)
        # For each row: its latest token, that token's position, and the start of its slot.
        self._state = zeros(3, config.most_rows + 1, dtype=torch.long)
        # For each row: its temperature, then a draw for each step.
        self._sampling = zeros(1 + config.sync_every, config.most_rows)
        self._written = zeros(config.sync_every, config.most_rows, dtype=torch.long)
        self._step_index = zeros(1, dtype=torch.long)
        # The logit of each row's latest token, by which the loop is checked.
        self._scores = zeros(config.most_rows)
        self._logprobs = zeros(config.sync_every, config.most_rows)
        # For each row: its candidate tokens, and their log-probabilities at each step.
        self._candidates = zeros(config.most_rows, MOST_CANDIDATES, dtype=torch.long)
        self._candidate_logprobs = zeros(config.sync_every, config.most_rows, MOST_CANDIDATES)
        self._recorded_layers = recorded_layers(model)

    @cached_property
    def _hidden(self) -> torch.Tensor:
        """Steps × rows × layers × width. It is large, so it is made only when it is needed."""
        steps, rows = self._written.shape
        shape = (steps, rows, len(self._recorded_layers), self.model.config.hidden_size)
        return self._written.new_zeros(shape, dtype=torch.float16)

    def write(
        self, seqs: Sequence[SequenceState], cache_tokens: int, pass_tokens: int
    ) -> Iterator[None]:
        """Finishes the sequences, and yields after each burst."""
        # Taken from the end, longest first, so that any freed slot fits whatever comes next.
        waiting = unfinished(seqs)
        waiting.sort(key=lambda seq: (self.slot_length(seq), seq.prompt.followed_by()))
        if not waiting:
            return
        cache, free = self._slots_for(waiting, cache_tokens)
        active: dict[int, SequenceState] = {}
        # These keep the slot of the sequence that they go on from, and wait for the next prefill.
        resumed: dict[int, SequenceState] = {}
        # The rows of a burst that was launched ahead, and is still to be read.
        launched: list[SequenceState] = []
        while waiting or active or resumed:
            idle = len(free) + len(resumed)
            if idle >= _REFILL_SHARE * (idle + len(active)):
                self.catch_up(cache, resumed)
                active |= resumed
                resumed = {}
                while waiting and free:
                    active |= self.prefill(cache, waiting, free, pass_tokens)
            if self.config.launches_ahead:
                written = self._collect(launched)
                launched = self._launch(cache, active, unchecked=written)
                ended = self._check(cache, active, written)
            else:
                ended = self.advance(cache, active)
            for start, rest in ended.items():
                del active[start]
                if rest is None:
                    free.append(start)
                elif rest.tokens:
                    active[start] = rest
                else:
                    resumed[start] = rest
            yield

    def _slots_for(
        self, waiting: Sequence[SequenceState], cache_tokens: int
    ) -> tuple[KVCache, list[int]]:
        """A cache with slots for as many of the longest sequences as fit, and their starts."""
        longest_first = reversed(waiting[-self.config.most_rows :])
        lengths = [self.slot_length(seq) for seq in longest_first]
        longest = lengths[0]
        room = max(cache_tokens, longest)
        starts = []
        end = 0
        for length in lengths:
            if end + length > room:
                break
            starts.append(end)
            end += length
        starts.reverse()  # Like the sequences, they are taken from the end.
        return self.cache_for(end, longest, cache_tokens), starts

    def slot_length(self, seq: SequenceState) -> int:
        """Its positions, and room for the steps that run on after its end."""
        bursts = 2 if self.config.launches_ahead else 1
        return seq.positions + bursts * self.config.sync_every

    def cache_for(self, tokens: int, longest: int, most: int) -> KVCache:
        """A cache of at least `tokens`, for slots up to `longest`. Spare room stops at `most`."""
        # Idle rows write to the last few places.
        spare = self.config.sync_every
        if not self.cache or self.cache.tokens < tokens + spare or self.cache.longest < longest:
            self.free_cache()
            self._pool = torch.cuda.graph_pool_handle() if self.config.captures else None
            # Growing loses the graphs, so leave room for a larger batch.
            size = max(tokens, min(2 * tokens, most)) + spare
            by_head = self.config.attention is cpu_attention
            self.cache = KVCache(self.model, size, max(longest, _LEAST_LONGEST_SLOT), by_head)
        return self.cache

    def free_cache(self) -> None:
        self.cache = None
        self._graphs = {}

    def prefill(
        self, cache: KVCache, waiting: list[SequenceState], free: list[int], pass_tokens: int
    ) -> dict[int, SequenceState]:
        """Reads one pass of waiting prompts into free slots. Decoding reads their last tokens."""
        admitted: dict[int, SequenceState] = {}
        # Each distinct prompt is read once, and its keys and values go to all of its slots.
        slots_of: dict[Row, list[int]] = {}
        tokens = 0
        while waiting and free:
            seq = waiting[-1]
            row = seq.prompt.followed_by()[:-1]
            if not seq.cached and row not in slots_of:
                tokens += len(row)
                if admitted and tokens > pass_tokens:
                    break
            start = free.pop()
            admitted[start] = waiting.pop()
            if seq.cached:
                self._restore(cache, start, seq)
            elif row:
                slots_of.setdefault(row, []).append(start)
        if not slots_of:
            return admitted

        tree = PrefixTree(list(slots_of), pass_tokens, self.model.device)
        # For each slot: its prompt's nodes in the tree, and their places in the cache.
        moves = []
        for path, starts in zip(tree.paths, slots_of.values(), strict=True):
            path_nodes = np.array(path)
            for start in starts:
                moves.append((path_nodes, start + np.arange(len(path))))
        nodes, places = torch.from_numpy(np.concatenate(moves, axis=1)).to(self.model.device)

        def attention_fn(
            layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
        ) -> torch.Tensor:
            cache.put(layer, places, k[nodes], v[nodes])
            return tree.attend(q, k, v, scale)

        self._read_prompts(tree, attention_fn)
        return admitted

    def _restore(self, cache: KVCache, start: int, seq: SequenceState) -> None:
        """Copies the keys and values that a sequence brings with it into its slot."""
        places = start + torch.arange(seq.cached, device=self.model.device)
        for layer, (keys, values) in enumerate(seq.kv_cache):
            cache.put(layer, places, keys[: seq.cached], values[: seq.cached])
        seq.kv_cache = None
        self.catch_up(cache, {start: seq})

    def catch_up(self, cache: KVCache, seqs: dict[int, SequenceState]) -> None:
        """Reads the tokens that resumed sequences have beyond their KV cache, except the last."""
        unread = []
        for start, seq in seqs.items():
            for position, token in enumerate(seq.row[seq.cached : -1], seq.cached):
                unread.append((token, position, start))
        spare_column = (0, 0, cache.tokens)
        # Each token is a row of its own, which attends to its slot up to its position.
        for first in range(0, len(unread), self.config.most_rows):
            columns = unread[first : first + self.config.most_rows]
            columns.append(spare_column)
            self._forward(cache, self._state.new_tensor(columns).T.contiguous())

    def advance(
        self, cache: KVCache, active: dict[int, SequenceState]
    ) -> dict[int, SequenceState | None]:
        """Decodes one burst. Returns the slots that finished, each with what resumes in it."""
        launched = self._launch(cache, active, unchecked={})
        return self._check(cache, active, self._collect(launched))

    def _launch(
        self,
        cache: KVCache,
        active: dict[int, SequenceState],
        unchecked: dict[SequenceState, Written],
    ) -> list[SequenceState]:
        """Starts a burst, and returns its rows. Each goes on after its `unchecked` tokens."""
        seqs = list(active.values())
        steps = self.config.sync_every
        temperatures = [seq.request.temperature for seq in seqs]
        rows = next(size for size in self.config.sizes if size >= len(seqs))
        is_sampling = any(temperatures)
        is_recording = any(seq.records for seq in seqs)
        step = self._step_function(cache, rows, is_sampling, is_recording)
        state = np.zeros(self._state.shape, dtype=np.int64)
        state[2] = cache.tokens - steps  # The slot of every idle row.
        for row, (start, seq) in enumerate(active.items()):
            ahead = unchecked[seq].tokens if seq in unchecked else []
            latest = (ahead or seq.tokens or seq.prompt.lead or seq.prompt.prompt)[-1]
            position = len(seq.prompt) + len(seq.tokens) + len(ahead) - 1
            state[:, row] = latest, position, start
        self._state.copy_(torch.from_numpy(state))
        if is_sampling:
            draws = np.array([seq.uniforms(steps) for seq in seqs]).T
            sampling = torch.from_numpy(np.vstack([temperatures, draws]))
            self._sampling[:, : len(seqs)] = sampling.float()
        if any(seq.awaits_candidates for seq in seqs):
            candidates = np.zeros(self._candidates.shape, dtype=np.int64)
            for row, seq in enumerate(seqs):
                candidates[row, : len(seq.candidates)] = seq.candidates
            self._candidates.copy_(torch.from_numpy(candidates))
        self._step_index.zero_()
        for _ in range(steps):
            step()
        return seqs

    def _collect(self, seqs: Sequence[SequenceState]) -> dict[SequenceState, Written]:
        """Waits for the burst that has these rows, and copies what it wrote to the host."""
        count = len(seqs)
        if not count:
            return {}
        scores = self._scores[:count].cpu()
        check_finite(scores)
        tokens = self._written[:, :count].T.tolist()
        logprobs: list[list[float]] = [[]] * count
        candidate_logprobs: list[list[float]] = [[]] * count
        if any(seq.records for seq in seqs):
            logprobs = self._logprobs[:, :count].T.tolist()
        if any(seq.awaits_candidates for seq in seqs):
            candidate_logprobs = self._candidate_logprobs[0, :count].tolist()
        states = {}
        keeping = [row for row, seq in enumerate(seqs) if seq.keeps_states and not seq.finish]
        if keeping:
            by_row = self._hidden[:, keeping].cpu().unbind(1)
            states = dict(zip(keeping, by_row, strict=True))
        written = {}
        for row, (seq, score) in enumerate(zip(seqs, scores.tolist(), strict=True)):
            written[seq] = Written(
                tokens[row], score, logprobs[row], candidate_logprobs[row], states.get(row)
            )
        return written

    def _check(
        self,
        cache: KVCache,
        active: dict[int, SequenceState],
        written: dict[SequenceState, Written],
    ) -> dict[int, SequenceState | None]:
        """Gives the active sequences their new tokens, and so to their stop rules."""
        ended = {}
        for start, seq in active.items():
            if seq not in written:
                continue
            new = written[seq]
            seq.score = new.score
            if seq.awaits_candidates:
                seq.candidate_logprobs = new.candidate_logprobs[: len(seq.candidates)]
            seq.extend(new.tokens, new.logprobs, new.hidden_states)
            if seq.finish:
                if seq.outlives_its_batch:
                    seq.kv_cache = cache.copy(start, len(seq.row) - 1)
                ended[start] = seq.unfinished()
        return ended

    def _step_function(self, cache: KVCache, rows: int, sampling: bool, recording: bool) -> Step:
        """What runs one decode step. On a GPU it replays a graph, captured on first use."""
        step = partial(self._step, cache, rows, sampling, recording)
        if not self.config.captures:
            return step
        is_adapter_off = bool(self._adapted_layer and self._adapted_layer.disable_adapters)
        key = (rows, sampling, recording, is_adapter_off)
        if key not in self._graphs:
            # Libraries set up on their first call, which a graph cannot hold. All rows are idle.
            self._state[:2] = 0
            self._state[2] = cache.tokens - self.config.sync_every
            self._step_index.zero_()
            step()
            graph = torch.cuda.CUDAGraph()
            capture = torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            )
            with _CAPTURING, capture:
                step()
            self._graphs[key] = graph.replay
        return self._graphs[key]

    def _forward(self, cache: KVCache, state: torch.Tensor) -> list[torch.Tensor]:
        """Reads a token for each column of `state`, except the last, which is spare.

        Returns the outputs of the recorded layers, of which the last is the model's last layer.
        """
        token, position, start = state[:, :-1]
        places = start + position
        attend = self.config.attention(cache, state[2], position + 1)

        def attention_fn(
            layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
        ) -> torch.Tensor:
            cache.put(layer, places, k, v)
            grouped = q.unflatten(1, (-1, cache.group))
            return attend(grouped, cache.keys[layer], cache.values[layer], scale).flatten(1, 2)

        # Layer by layer, since the model's own forward pass may consult the host.
        body = self.model.get_decoder()
        hidden = body.embed_tokens(token[None])
        multiplier = getattr(body, "embedding_multiplier", None)  # Granite's.
        if multiplier:
            hidden = hidden * multiplier
        rotary = body.rotary_emb(hidden, position[None])
        outputs = {}
        for layer in body.layers:
            hidden = layer(
                hidden, position_embeddings=rotary, attention_mask=None, attention_fn=attention_fn
            )
            if layer in self._recorded_layers:
                outputs[layer] = hidden[0]
        return [outputs[layer] for layer in self._recorded_layers]

    def _step(self, cache: KVCache, rows: int, sampling: bool, recording: bool) -> None:
        """One decode step. A graph holds it, so it must not read a tensor's value on the host."""
        token, position, _ = self._state[:, :rows]
        outputs = self._forward(cache, self._state[:, : rows + 1])
        logits = head(self.model, self.model.get_decoder().norm(outputs[-1]))
        if sampling:
            uniforms = self._sampling[1:, :rows].index_select(0, self._step_index)[0]
            token.copy_(choose(logits, self._sampling[0, :rows], uniforms))
        else:
            token.copy_(logits.argmax(-1))
        self._scores[:rows] = logits.gather(1, token[:, None])[:, 0]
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
