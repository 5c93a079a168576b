"""Forward passes of a decoder-only model."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache

from disrouter.engines.batching import by_length, pad
from disrouter.engines.cache import cache_argument, keep_rows, new_cache
from disrouter.engines.codec import Tokens


class DecoderOnly:
    def __init__(self, model: Any, pass_tokens: int) -> None:
        self.model = model
        self.pass_tokens = pass_tokens
        self._cache_argument = cache_argument(model)

    @property
    def training_tokens(self) -> int:
        return self.pass_tokens // 2

    def passes(self, prompts: Sequence[Tokens]) -> list[list[int]]:
        """The prompts' positions, divided into calls of `logits` that fit."""
        return list(by_length([len(prompt) for prompt in prompts], self.pass_tokens, slack=0.1))

    def logits(self, prompts: Sequence[Tokens], replies: Sequence[Sequence[int]]) -> torch.Tensor:
        """The logits after each prompt and after each token of its reply, row after row."""
        rows = [p.followed_by(reply) for p, reply in zip(prompts, replies, strict=True)]
        ids, mask = pad(rows, self.model.device, left=True)
        counts = torch.tensor([len(reply) + 1 for reply in replies])
        kept = int(counts.max())
        logits = self.forward(ids, mask, None, kept)
        return logits[torch.arange(kept) >= kept - counts[:, None]]

    def start(self, prompts: Sequence[Tokens], owners: Sequence[int]) -> "_Decoding":
        """Reads each prompt once. Row i of the decoding continues prompt `owners[i]`."""
        device = self.model.device
        rows = [p.followed_by() for p in prompts]
        passes, order, logits = [], [], []
        for batch in self.passes(prompts):
            passes.append(new_cache())
            order += batch
            ids, batch_mask = pad([rows[index] for index in batch], device, left=True)
            logits.append(self.forward(ids, batch_mask, passes[-1], 1)[:, 0])
        source = torch.tensor(order).argsort()[list(owners)]
        cache = _merge(passes, source, max(map(len, rows)))
        mask = pad([rows[owner] for owner in owners], device, left=True)[1]
        return _Decoding(self, cache, mask, torch.cat(logits)[source])

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor, cache: Cache | None, kept: int
    ) -> torch.Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        logits: torch.Tensor = self.model(
            input_ids=ids,
            attention_mask=mask,
            position_ids=positions,
            use_cache=cache is not None,
            logits_to_keep=kept,
            **{self._cache_argument: cache},
        ).logits
        return logits[:, -kept:].float()


def _merge(passes: list[Any], source: torch.Tensor, width: int) -> Cache:
    merged = new_cache()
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
        self, network: DecoderOnly, cache: Cache, mask: torch.Tensor, logits: torch.Tensor
    ) -> None:
        self.network, self.cache, self.mask, self.logits = network, cache, mask, logits

    def keep(self, rows: torch.Tensor) -> None:
        self.cache.batch_select_indices(rows)
        self.mask = keep_rows(self.mask, rows)

    def step(self, tokens: torch.Tensor) -> None:
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        ids = tokens[:, None].to(self.mask.device)
        self.logits = self.network.forward(ids, self.mask, self.cache, 1)[:, 0]
