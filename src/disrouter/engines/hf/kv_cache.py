"""The KV cache for continuous batching, and a decode step's attention over it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

# Given a layer's queries, as rows × key heads × queries for each key head × width, that layer's
# cached keys and values, and the scale. The queries that share a key read it once.
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, float], torch.Tensor]
# Below this, copying a row's keys takes less time than a call of its own.
_GATHERED_BYTES = 48_000


class KVCache:
    """Keys and values in one flat array for each layer: tokens × heads × width.

    Each sequence owns a contiguous slot, so nothing is padded or moved. A CPU stores it `by_head`.
    `longest` bounds any slot's length.
    """

    def __init__(self, model: Any, tokens: int, longest: int, by_head: bool) -> None:
        config = model.config
        layers = model.get_decoder().layers
        heads = config.num_key_value_heads
        width = layers[0].self_attn.head_dim
        self.tokens = tokens
        self.longest = longest
        # The query heads that share one key head.
        self.group = config.num_attention_heads // heads

        def array() -> torch.Tensor:
            zeros = torch.zeros(tokens * heads, width, dtype=model.dtype, device=model.device)
            if by_head:
                return zeros.view(heads, tokens, width).transpose(0, 1)
            return zeros.view(tokens, heads, width)

        self.keys = [array() for _ in layers]
        self.values = [array() for _ in layers]

    def put(self, layer: int, at: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.keys[layer].index_copy_(0, at, keys)
        self.values[layer].index_copy_(0, at, values)

    def copy(self, start: int, tokens: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """One row's keys and values, by layer."""
        slot = slice(start, start + tokens)
        layers = zip(self.keys, self.values, strict=True)
        return [(keys[slot].clone(), values[slot].clone()) for keys, values in layers]


def flash_attention(cache: KVCache, starts: torch.Tensor, used: torch.Tensor) -> Attend:
    """For a GPU. Row i reads `used[i]` tokens from `starts[i]`, and `starts` has a spare entry."""
    rows = len(used)
    group = cache.group
    query_starts = torch.arange(rows + 1, dtype=torch.int32, device=used.device) * group
    starts = starts.int()
    used = used.int()

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> torch.Tensor:
        packed = q.transpose(1, 2).flatten(0, 1).contiguous()
        # Private, but the public `varlen_attn` around it lacks `seqused_k` in older releases.
        mixed: torch.Tensor = torch.ops.aten._flash_attention_forward(
            packed, k, v, query_starts, starts, group, cache.longest, 0.0, False, False,
            scale=scale, seqused_k=used,
        )[0]  # fmt: skip
        return mixed.view(rows, group, *mixed.shape[1:]).transpose(1, 2)

    return attend


def cpu_attention(cache: KVCache, starts: torch.Tensor, used: torch.Tensor) -> Attend:
    """The same function from torch's ordinary attention."""
    spans = zip(starts.tolist(), used.tolist(), strict=False)
    slots = [slice(start, start + length) for start, length in spans]
    offsets = torch.arange(int(used.max()))
    seen = offsets < used[:, None]
    places = (starts[:-1, None] + offsets * seen).flatten()

    def gathered(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> torch.Tensor:
        """Copies the rows' keys and values into one padded batch, for a single call."""
        k = k.transpose(0, 1).index_select(1, places).unflatten(1, seen.shape)
        v = v.transpose(0, 1).index_select(1, places).unflatten(1, seen.shape)
        k = k.transpose(0, 1)
        v = v.transpose(0, 1)
        return scaled_dot_product_attention(q, k, v, seen[:, None, None], scale=scale)

    def in_place(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> torch.Tensor:
        """Makes a call for each row, on its slot."""
        k = k.transpose(0, 1)[None]
        v = v.transpose(0, 1)[None]
        # For so few queries, the fp32 kernel is up to five times as fast as the bf16 one.
        mixed = [
            scaled_dot_product_attention(
                row, k[:, :, slot].float(), v[:, :, slot].float(), scale=scale
            )
            for row, slot in zip(q.float().split(1), slots, strict=True)
        ]
        return torch.cat(mixed).to(q.dtype)

    longest_row_bytes = len(offsets) * cache.keys[0][0].nbytes
    if longest_row_bytes < _GATHERED_BYTES:
        return gathered
    return in_place
