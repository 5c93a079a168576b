"""The token loop for any model of plain attention: a prompt is read once for all its samples."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicCache

from disrouter.engines.hf.batching import by_length, pad
from disrouter.engines.hf.decoder_only import DecoderOnly
from disrouter.engines.hf.decoding import cache_argument, decode
from disrouter.engines.hf.draft import Draft
from disrouter.engines.hf.hidden_states import Tap


class Padded(DecoderOnly):
    path = "the padded loop"

    @classmethod
    def obstacle(cls, model: Any) -> str | None:
        kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
        others = kinds - {"full_attention", "sliding_attention"}
        return f"it has {min(others)} layers" if others else None

    def _write(self, drafts: Sequence[Draft], tap: Tap) -> None:
        device, rows = self.model.device, [draft.row for draft in drafts]
        passes, logits, places = [], [], dict[tuple[int, ...], int]()
        for batch, cache in self._prefills(list(dict(zip(rows, drafts, strict=True)).values())):
            ids, mask = pad([draft.row for draft in batch], device, left=True)
            logits.append(self.forward(ids[:, cache.get_seq_length() :], mask, cache))
            passes.append(cache)
            places |= {draft.row: place for place, draft in enumerate(batch, len(places))}
        source, hidden = torch.tensor([places[row] for row in rows]), tap.take()
        mask = pad(rows, device, left=True)[1]
        decoding = _Decoding(self, tap, _merge(passes, source, mask.shape[1]), mask)
        decoding.logits = torch.cat(logits)[source]
        decoding.hidden = hidden if hidden is None else hidden[source]
        decode(decoding, drafts)

    def _prefills(self, drafts: Sequence[Draft]) -> Iterator[tuple[list[Draft], Cache]]:
        """Divides drafts into passes, each with the KV cache that its drafts resume from."""
        fresh = [draft for draft in drafts if not draft.cached]
        for batch in by_length([len(draft.row) for draft in fresh], self.pass_tokens, slack=0.1):
            yield [fresh[index] for index in batch], DynamicCache()
        # Rows with as many tokens left to read line up on the right, with no gap in any.
        by_unread: dict[int, list[Draft]] = defaultdict(list)
        for draft in (draft for draft in drafts if draft.cached):
            by_unread[len(draft.row) - draft.cached].append(draft)
        for alike in by_unread.values():
            cache, width = DynamicCache(), max(draft.cached for draft in alike)
            for index in range(len(alike[0].kv_cache)):
                keys, values = (
                    _stacked([d.kv_cache[index][side][:, :, : d.cached] for d in alike], width)
                    for side in (0, 1)
                )
                cache.update(keys, values, index)
            for draft in alike:
                draft.kv_cache = None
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
    logits: torch.Tensor
    hidden: torch.Tensor | None

    def __init__(self, network: Padded, tap: Tap, cache: Any, mask: torch.Tensor) -> None:
        self.network, self.tap, self.cache, self.mask = network, tap, cache, mask

    def keep(self, rows: torch.Tensor) -> None:
        self.cache.batch_select_indices(rows)
        self.mask = self.mask[rows]

    def step(self, tokens: torch.Tensor) -> None:
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        ids = tokens[:, None].to(self.mask.device)
        self.logits = self.network.forward(ids, self.mask, self.cache)
        self.hidden = self.tap.take()

    def kv_cache(self, row: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        own = slice(row, row + 1), slice(None), slice(-int(self.mask[row].sum()), None)
        return [(layer.keys[own].clone(), layer.values[own].clone()) for layer in self.cache.layers]
