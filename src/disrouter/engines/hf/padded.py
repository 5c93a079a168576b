"""Static batching for any model of plain attention. A prompt's samples share one prefill."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicCache

from disrouter.engines.hf.batching import by_length, pad
from disrouter.engines.hf.decoder_only import DecoderOnly
from disrouter.engines.hf.decoding import cache_argument, decode
from disrouter.engines.hf.hidden_states import HiddenStateRecorder
from disrouter.engines.hf.sequence import SequenceState


class Padded(DecoderOnly):
    """The network that decodes a left-padded batch over transformers' own KV cache."""

    path = "a padded batch"

    @classmethod
    def obstacle(cls, model: Any) -> str | None:
        layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
        others = set(layer_types) - {"full_attention", "sliding_attention"}
        if others:
            return f"it has {min(others)} layers"
        return None

    def _write(
        self, seqs: Sequence[SequenceState], recorder: HiddenStateRecorder
    ) -> Iterator[None]:
        device = self.model.device
        rows = [seq.row for seq in seqs]

        # Prefill each distinct row once.
        distinct = dict(zip(rows, seqs, strict=True))
        caches = []
        logits = []
        place_of: dict[tuple[int, ...], int] = {}
        for batch, cache in self._prefills(list(distinct.values())):
            ids, mask = pad([seq.row for seq in batch], device, left=True)
            unread = ids[:, cache.get_seq_length() :]
            logits.append(self.forward(unread, mask, cache))
            caches.append(cache)
            for seq in batch:
                place_of[seq.row] = len(place_of)

        # Give each sequence a copy of its row's prefill, and decode them all together.
        places = torch.tensor([place_of[row] for row in rows])
        hidden = recorder.take()
        mask = pad(rows, device, left=True)[1]
        decoding = _Decoding(self, recorder, _merge(caches, places, mask.shape[1]), mask)
        decoding.logits = torch.cat(logits)[places]
        decoding.hidden = None if hidden is None else hidden[places]
        yield from decode(decoding, seqs)

    def _prefills(
        self, seqs: Sequence[SequenceState]
    ) -> Iterator[tuple[list[SequenceState], Cache]]:
        """Divides sequences into prefill passes, each with the KV cache that they resume from."""
        fresh = [seq for seq in seqs if not seq.cached]
        for batch in by_length([len(seq.row) for seq in fresh], self.pass_tokens, slack=0.1):
            yield [fresh[index] for index in batch], DynamicCache()
        # Rows with as many tokens left to read line up on the right, with no gap in any.
        by_unread: dict[int, list[SequenceState]] = defaultdict(list)
        for seq in seqs:
            if seq.cached:
                by_unread[len(seq.row) - seq.cached].append(seq)
        for alike in by_unread.values():
            cache = _joined_cache(alike)
            for seq in alike:
                seq.kv_cache = None
            yield alike, cache

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, cache: Cache) -> torch.Tensor:
        logits: torch.Tensor = self.model(
            input_ids=ids,
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            use_cache=True,
            logits_to_keep=1,
            **{cache_argument(self.model): cache},
        ).logits
        return logits[:, -1].float()


def _stacked(tensors: Sequence[torch.Tensor], length: int) -> torch.Tensor:
    """Joins keys or values of rows × heads × tokens × width, left-padded to `length` tokens."""
    padded = []
    for tensor in tensors:
        missing = length - tensor.shape[2]
        padded.append(torch.nn.functional.pad(tensor, (0, 0, missing, 0)))
    return torch.cat(padded)


def _joined_cache(seqs: Sequence[SequenceState]) -> Cache:
    """One KV cache from those that these sequences resume from."""
    cache = DynamicCache()
    length = max(seq.cached for seq in seqs)
    for layer in range(len(seqs[0].kv_cache)):
        keys = _stacked([seq.kv_cache[layer][0][:, :, : seq.cached] for seq in seqs], length)
        values = _stacked([seq.kv_cache[layer][1][:, :, : seq.cached] for seq in seqs], length)
        cache.update(keys, values, layer)
    return cache


def _merge(caches: list[Any], places: torch.Tensor, length: int) -> Cache:
    """One KV cache from those of the prefill passes. Its row i is their row `places[i]`."""
    merged = DynamicCache()
    for index in range(len(caches[0].layers)):
        layers = [cache.layers.pop(0) for cache in caches]  # Frees each as it is copied.
        keys = _stacked([layer.keys for layer in layers], length)
        values = _stacked([layer.values for layer in layers], length)
        merged.update(keys[places], values[places], index)
    return merged


class _Decoding:
    """A padded batch's KV cache and attention mask, between decode steps."""

    logits: torch.Tensor
    hidden: torch.Tensor | None

    def __init__(
        self, network: Padded, recorder: HiddenStateRecorder, cache: Any, mask: torch.Tensor
    ) -> None:
        self.network = network
        self.recorder = recorder
        self.cache = cache
        self.mask = mask

    def keep(self, rows: torch.Tensor) -> None:
        self.cache.batch_select_indices(rows)
        self.mask = self.mask[rows]

    def step(self, tokens: torch.Tensor) -> None:
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        ids = tokens[:, None].to(self.mask.device)
        self.logits = self.network.forward(ids, self.mask, self.cache)
        self.hidden = self.recorder.take()

    def kv_cache(self, row: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        length = int(self.mask[row].sum())
        layers = []
        for layer in self.cache.layers:
            keys = layer.keys[row : row + 1, :, -length:].clone()
            values = layer.values[row : row + 1, :, -length:].clone()
            layers.append((keys, values))
        return layers
