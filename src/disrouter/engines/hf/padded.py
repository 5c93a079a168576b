"""The token loop for any model of plain attention: a prompt is read once for all its samples."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicCache

from disrouter.engines.hf.batching import pad
from disrouter.engines.hf.codec import Tokens
from disrouter.engines.hf.decoder_only import DecoderOnly
from disrouter.engines.hf.decoding import cache_argument, decode
from disrouter.engines.hf.draft import Draft


class Padded(DecoderOnly):
    path = "the padded loop"

    @classmethod
    def obstacle(cls, model: Any) -> str | None:
        kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
        others = kinds - {"full_attention", "sliding_attention"}
        return f"it has {min(others)} layers" if others else None

    def write(self, drafts: Sequence[Draft], cache_tokens: int) -> None:
        places = {prompt: n for n, prompt in enumerate(dict.fromkeys(d.prompt for d in drafts))}
        decode(self._start(list(places), [places[draft.prompt] for draft in drafts]), drafts)

    def _start(self, prompts: Sequence[Tokens], owners: Sequence[int]) -> "_Decoding":
        """Row i of the decoding continues prompt `owners[i]`."""
        device = self.model.device
        rows = [p.followed_by() for p in prompts]
        passes, order, logits = [], [], []
        for batch in self.passes(prompts):
            passes.append(DynamicCache())
            order += batch
            ids, batch_mask = pad([rows[index] for index in batch], device, left=True)
            logits.append(self.forward(ids, batch_mask, passes[-1]))
        source = torch.tensor(order).argsort()[list(owners)]
        cache = _merge(passes, source, max(map(len, rows)))
        mask = pad([rows[owner] for owner in owners], device, left=True)[1]
        return _Decoding(self, cache, mask, torch.cat(logits)[source])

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


def _merge(passes: list[Any], source: torch.Tensor, width: int) -> Cache:
    merged = DynamicCache()
    for index in range(len(passes[0].layers)):
        layers = [cache.layers.pop(0) for cache in passes]  # Frees each as it is copied.
        keys, values = (
            torch.cat([torch.nn.functional.pad(t, (0, 0, width - t.shape[2], 0)) for t in tensors])
            for tensors in ([layer.keys for layer in layers], [layer.values for layer in layers])
        )
        merged.update(keys[source], values[source], index)
    return merged


class _Decoding:
    def __init__(
        self, network: Padded, cache: Cache, mask: torch.Tensor, logits: torch.Tensor
    ) -> None:
        self.network, self.cache, self.mask, self.logits = network, cache, mask, logits

    def keep(self, rows: torch.Tensor) -> None:
        self.cache.batch_select_indices(rows)
        self.mask = self.mask[rows]

    def step(self, tokens: torch.Tensor) -> None:
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        ids = tokens[:, None].to(self.mask.device)
        self.logits = self.network.forward(ids, self.mask, self.cache)
