"""Rewrites of T5 that compute the same function with less work."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention


def streamline(model: Any) -> None:
    """Gives each decoder block the cheaper cross-attention below."""
    for block in model.decoder.block:
        attention = block.layer[1].EncDecAttention
        attention.forward = partial(_cross_attention, attention)


def encode_packed(encoder: Any, prompts: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """Encodes prompts end to end in one row: no padding, and no mask to build in each layer."""
    lengths = [len(prompt) for prompt in prompts]
    longest = max(lengths)
    ids = torch.tensor([token for prompt in prompts for token in prompt])
    hidden = encoder.embed_tokens(ids)
    bias = encoder.block[0].layer[0].SelfAttention.compute_bias(longest, longest)
    bias = bias.contiguous()
    for block in encoder.block:
        attention = block.layer[0].SelfAttention
        normed = block.layer[0].layer_norm(hidden)
        queries = _by_prompt(attention.q(normed), attention.n_heads, lengths)
        keys = _by_prompt(attention.k(normed), attention.n_heads, lengths)
        values = _by_prompt(attention.v(normed), attention.n_heads, lengths)
        mixed = []
        for q, k, v, length in zip(queries, keys, values, lengths, strict=True):
            out = scaled_dot_product_attention(q, k, v, bias[:, :, :length, :length], scale=1.0)
            mixed.append(out[0].transpose(0, 1))
        hidden = hidden + attention.o(torch.cat(mixed).flatten(1))
        feed_forward = block.layer[-1]
        hidden = feed_forward(hidden)
    return list(encoder.final_layer_norm(hidden).split(lengths))


def _by_prompt(states: torch.Tensor, heads: int, lengths: list[int]) -> Sequence[torch.Tensor]:
    """Tokens × width, as one tensor of 1 × heads × tokens × head width for each prompt."""
    by_head = states.view(1, len(states), heads, -1).transpose(1, 2)
    by_prompt: Sequence[torch.Tensor] = by_head.split(lengths, 2)
    return by_prompt


def _cross_attention(
    module: Any, hidden: torch.Tensor, *, key_value_states: torch.Tensor, **kwargs: Any
) -> Any:
    """Moves the key and value projections from the prompt's many tokens to the decoder's few.

    q·(W s) = (Wᵀ q)·s, so the encoder's states are attended to as they are, and nothing is cached.
    """
    rows, length, width = hidden.shape
    heads = module.n_heads
    head_width = module.key_value_proj_dim
    adapted = type(module.k) is not torch.nn.Linear or type(module.v) is not torch.nn.Linear
    offloaded = module.k.weight.device != hidden.device
    if adapted or offloaded or length > head_width:
        return type(module).forward(module, hidden, key_value_states=key_value_states, **kwargs)

    queries = module.q(hidden).view(rows * length, heads, head_width).transpose(0, 1)
    queries = queries @ module.k.weight.view(heads, head_width, width)
    queries = queries.transpose(0, 1).reshape(rows, length * heads, width)
    mixed = _attend(queries, key_value_states.to(hidden.device), kwargs.get("mask"))
    mixed = mixed.view(rows * length, heads, width).transpose(0, 1)
    values = mixed @ module.v.weight.view(heads, head_width, width).transpose(1, 2)
    return module.o(values.transpose(0, 1).reshape(rows, length, -1)), None, None


def _attend(queries: torch.Tensor, states: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    scores = queries @ states.mT
    if mask is not None:
        mask = mask[:, 0, :1].to(scores.device)
        if mask.dtype == torch.bool:
            scores = scores.masked_fill(~mask, -torch.inf)
        else:
            scores = scores + mask
    return scores.softmax(-1, dtype=torch.float32).to(states.dtype) @ states
