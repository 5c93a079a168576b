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
        kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
        others = kinds - {"full_attention", "sliding_attention"}
        return f"it has {min(others)} layers" if others else None

    def _write(
        self, seqs: Sequence[SequenceState], recorder: HiddenStateRecorder
    ) -> Iterator[None]:
        device, rows = self.model.device, [seq.row for seq in seqs]
        passes, logits, places = [], [], dict[tuple[int, ...], int]()
        for batch, cache in self._prefills(list(dict(zip(rows, seqs, strict=True)).values())):
            ids, mask = pad([seq.row for seq in batch], device, left=True)
            logits.append(self.forward(ids[:, cache.get_seq_length() :], mask, cache))
            passes.append(cache)
            places |= {seq.row: place for place, seq in enumerate(batch, len(places))}
        source, hidden = torch.tensor([places[row] for row in rows]), recorder.take()
        mask = pad(rows, device, left=True)[1]
        decoding = _Decoding(self, recorder, _merge(passes, source, mask.shape[1]), mask)
        decoding.logits = torch.cat(logits)[source]
        decoding.hidden = hidden if hidden is None else hidden[source]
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
        for seq in (seq for seq in seqs if seq.cached):
            by_unread[len(seq.row) - seq.cached].append(seq)
        for alike in by_unread.values():
            cache, width = DynamicCache(), max(seq.cached for seq in alike)
            for index in range(len(alike[0].kv_cache)):
                keys, values = (
                    _stacked([d.kv_cache[index][side][:, :, : d.cached] for d in alike], width)
                    for side in (0, 1)
                )
                cache.update(keys, values, index)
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


def _stacked(tensors: Sequence[torch.Tensor], width: int) -> torch.Tensor:
    """Joins keys or values of rows × heads × tokens × width, padded on the left."""
    return torch.cat([torch.nn.functional.pad(t, (0, 0, width - t.shape[2], 0)) for t in tensors])


def _merge(passes: list[Any], source: torch.Tensor, width: int) -> Cache:
    merged = DynamicCache()
    for index in range(len(passes[0].layers)):
        layers = [cache.layers.pop(0) for cache in passes]  # Frees each as it is copied.
        keys = _stacked([layer.keys for layer in layers], width)
        values = _stacked([layer.values for layer in layers], width)
        merged.update(keys[source], values[source], index)
    return merged


class _Decoding:
    """A padded batch's KV cache and attention mask, between decode steps."""

    logits: torch.Tensor
    hidden: torch.Tensor | None

    def __init__(
        self, network: Padded, recorder: HiddenStateRecorder, cache: Any, mask: torch.Tensor
    ) -> None:
        self.network, self.recorder, self.cache, self.mask = network, recorder, cache, mask

    def keep(self, rows: torch.Tensor) -> None:
        self.cache.batch_select_indices(rows)
        self.mask = self.mask[rows]

    def step(self, tokens: torch.Tensor) -> None:
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        ids = tokens[:, None].to(self.mask.device)
        self.logits = self.network.forward(ids, self.mask, self.cache)
        self.hidden = self.recorder.take()

    def kv_cache(self, row: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        own = slice(row, row + 1), slice(None), slice(-int(self.mask[row].sum()), None)
        return [(layer.keys[own].clone(), layer.values[own].clone()) for layer in self.cache.layers]
