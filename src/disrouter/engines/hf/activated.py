"""Verdicts under an activated LoRA (Greenewald et al., 2025), which acts only on a prompt's lead.

The base model reads the prompt, so its KV cache serves the answer too, and training takes no
backward pass through it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from disrouter.engines.hf.batching import pad
from disrouter.engines.hf.codec import Codec, Tokens
from disrouter.engines.hf.decoding import cache_argument
from disrouter.engines.hf.draft import Draft
from disrouter.engines.hf.padded import last_logits
from disrouter.errors import InputError
from disrouter.types import Probe, Request


def invocation_of(wrapper: Any) -> tuple[int, ...]:
    """The tokens that turn a PEFT model's adapter on; none if it is always on."""
    return tuple(getattr(wrapper.active_peft_config, "alora_invocation_tokens", None) or ())


def activated_logits(
    wrapper: Any, codec: Codec, prompts: Sequence[Tokens], probes: Sequence[Probe]
) -> torch.Tensor:
    """After each prompt's lead. A live probe leaves the prompt's KV cache in its session."""
    model, lead = wrapper.get_base_model(), invocation_of(wrapper)
    cache: Any = DynamicCache()
    if any(prompt.lead != lead for prompt in prompts):
        raise InputError(
            f"This adapter acts only after {codec.decode(list(lead))!r}, which must be each "
            "probe's lead. For other probes, train with lora.layers=all."
        )
    given = {cache_argument(model): cache}
    ids, mask = pad([prompt.followed_by() for prompt in prompts], model.device, left=True)
    # Only the wrapper's forward pass looks for the invocation, so this one is the base model's.
    with torch.no_grad():
        last_logits(model, ids[:, : -len(lead)], mask[:, : -len(lead)], given)
    for row, (prompt, probe) in enumerate(zip(prompts, probes, strict=True)):
        if probe.session:
            own = slice(row, row + 1), slice(None), slice(-len(prompt.prompt), None)
            read = Draft(Request(probe.prompt, 1), Tokens(prompt.prompt, ()), codec)
            read.kv_cache = [(layer.keys[own], layer.values[own]) for layer in cache.layers]
            probe.session.paused = read
    return last_logits(wrapper, ids[:, -len(lead) :], mask, given)
