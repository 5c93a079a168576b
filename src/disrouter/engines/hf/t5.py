"""Rewrites of T5 that compute the same function with less work."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention


def streamline(model: Any) -> None:
    for block in model.decoder.block:
        attention = block.layer[1].EncDecAttention
        attention.forward = partial(_cross_attention, attention)


def encode_packed(encoder: Any, prompts: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """Encodes prompts end to end in one row: no padding, and no mask to build in each layer."""
    lengths = [len(prompt) for prompt in prompts]
    hidden = encoder.embed_tokens(torch.tensor([token for prompt in prompts for token in prompt]))
    bias = encoder.block[0].layer[0].SelfAttention.compute_bias(max(lengths), max(lengths))
    bias = bias.contiguous()
    for block in encoder.block:
        attention = block.layer[0].SelfAttention
        normed = block.layer[0].layer_norm(hidden)
        queries, keys, values = (
            project(normed)
            .view(1, len(hidden), attention.n_heads, -1)
            .transpose(1, 2)
            .split(lengths, 2)
            for project in (attention.q, attention.k, attention.v)
        )
        mixed = [
            scaled_dot_product_attention(q, k, v, bias[:, :, :n, :n], scale=1.0)[0].transpose(0, 1)
            for q, k, v, n in zip(queries, keys, values, lengths, strict=True)
        ]
        hidden = block.layer[-1](hidden + attention.o(torch.cat(mixed).flatten(1)))
    return list(encoder.final_layer_norm(hidden).split(lengths))


def _cross_attention(
    module: Any, hidden: torch.Tensor, *, key_value_states: torch.Tensor, **kwargs: Any
) -> Any:
    """Moves the key and value projections from the prompt's many tokens to the decoder's few.

    q·(W s) = (Wᵀ q)·s, so the encoder's states are attended to as they are, and nothing is cached.
    """
    rows, length, width = hidden.shape
    heads, head_width = module.n_heads, module.key_value_proj_dim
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
        scores = (
            scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        )
    return scores.softmax(-1, dtype=torch.float32).to(states.dtype) @ states
