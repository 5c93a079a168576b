"""The device at hand: its dtype, its memory and the batch that fits."""

import ctypes
import os
import platform
from typing import Any

import numpy as np
import psutil

from disrouter.errors import InputError

CUDA_CARDS = "CUDA_VISIBLE_DEVICES"
CPU_BATCH_BYTES = 1 << 30
# Of the free memory. transformers' own KV cache is copied as it grows.
_PADDED_BATCH_SHARE = 0.4
# A logit, with the fp32 copies that sampling and log-probabilities make.
_BYTES_PER_LOGIT = 12
_MOST_CPU_TOKENS = 32_768
_MOST_GPU_TOKENS = 1_400_000
_ACTIVATION_SHARE = 0.7
# Weights may take this share of a card and still leave room to work.
WEIGHTS_SHARE = 0.8
# vLLM's default share of a card.
_VLLM_SHARE = 0.92
# Room for vLLM's process to start CUDA before it measures what is free.
_VLLM_SLACK_BYTES = 1e9


def _cuda() -> Any:
    # Imported on use, since `replay` reaches this module and needs no torch.
    import torch

    return torch.cuda


def resolve_device(device: str) -> str:
    if device == "auto":
        return "cuda" if _cuda().is_available() else "cpu"
    if device == "cuda" and not _cuda().is_available():
        raise InputError("engine.device=cuda, but torch sees no GPU. Use engine.device=auto.")
    return device


def resolve_dtype(dtype: str, device: str, backend: str = "transformers") -> str:
    """A card without bf16 gets fp32, since some models overflow fp16. vLLM's LoRA needs 16 bits."""
    needs_half = backend == "vllm" and device == "cuda"
    if needs_half and dtype == "float32":
        raise InputError("vLLM cannot run adapters on a GPU in float32. Use engine.dtype=auto.")
    if dtype != "auto":
        return dtype
    if device == "cuda" and _cuda().is_bf16_supported(including_emulation=False):
        return "bfloat16"
    if needs_half:
        return "float16"
    return "float32"


def visible_cards() -> list[str]:
    """This machine's GPUs, each as $CUDA_VISIBLE_DEVICES would name it."""
    count = _cuda().device_count()
    if CUDA_CARDS in os.environ:
        return os.environ[CUDA_CARDS].split(",")[:count]
    return [str(number) for number in range(count)]


def memory_bytes(device: str) -> int:
    if device == "cpu":
        return int(psutil.virtual_memory().total)
    cards = range(_cuda().device_count())
    return int(sum(_cuda().get_device_properties(card).total_memory for card in cards))


def cache_bytes(config: Any, itemsize: int) -> int:
    """What one token takes in the KV cache of a model with this config."""
    config = config.get_text_config()
    # A model with no attention is sized as if it had one head.
    heads = getattr(config, "num_attention_heads", None) or 1
    head_width = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 4096) // heads
    cached_heads = getattr(config, "num_key_value_heads", None) or heads
    layers = getattr(config, "num_hidden_layers", 32)
    return int(2 * layers * np.max(cached_heads) * head_width * itemsize)


def batch_tokens(model: Any) -> int:
    """How many tokens, prompts and replies together, a padded batch or a CPU's cache may hold."""
    per_token = cache_bytes(model.config, model.dtype.itemsize)
    if model.device.type == "cpu":
        # Fixed, so that every run forms the same batches.
        return min(CPU_BATCH_BYTES // per_token, _MOST_CPU_TOKENS)
    return int(min(_PADDED_BATCH_SHARE * free_bytes(model) // per_token, _MOST_GPU_TOKENS))


def tokens_that_fill_the_card(model: Any, most_rows: int) -> int:
    """The size of a KV cache that leaves free only what a prefill and a decode step need."""
    config = model.config
    itemsize = model.dtype.itemsize
    # One layer's activations, with the copies that attention and the cache take.
    widths = 3 * config.intermediate_size + 6 * config.hidden_size
    prefill = pass_tokens("cuda") * widths * itemsize
    step = most_rows * config.vocab_size * _BYTES_PER_LOGIT
    _cuda().empty_cache()
    free = free_bytes(model)
    # On a card that is nearly full, a prefill that does not fit is halved.
    cache = max(free - prefill - step, free / 2)
    return int(min(cache // cache_bytes(config, itemsize), _MOST_GPU_TOKENS))


def activation_bytes(model: Any) -> int:
    """About the most that training keeps of one token for the backward pass."""
    config = model.config
    if not config.is_encoder_decoder:
        config = config.get_text_config()
    width = getattr(config, "hidden_size", 4096)
    inner = np.max(getattr(config, "intermediate_size", None) or 4 * width)
    layers = getattr(config, "num_hidden_layers", 32)
    return int(4 * layers * (12 * width + 4 * inner))


def activation_tokens(model: Any) -> int:
    """How many tokens a training pass can hold without gradient checkpointing."""
    return int(_ACTIVATION_SHARE * free_bytes(model) // activation_bytes(model))


def free_host_bytes() -> int:
    return int(psutil.virtual_memory().available)


def free_bytes(model: Any) -> int:
    """The memory that is free where the model is."""
    if model.device.type == "cpu":
        return free_host_bytes()
    cards = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    least_free = min(_cuda().mem_get_info(card)[0] for card in cards)
    return int(least_free * len(cards))


def vllm_memory_share(reserved: float) -> float:
    """The share of the card for vLLM: what is free, less `reserved` bytes for another model."""
    free, total = _cuda().mem_get_info()
    allowed = min(_VLLM_SHARE * total - reserved, free - _VLLM_SLACK_BYTES)
    return float(round(allowed / total, 2))


def placement(weight_bytes: float, device: str) -> str | None:
    """A `device_map`: one card if that leaves room to work, as a CUDA graph cannot span several."""
    if device != "cuda":
        return None
    free = _cuda().mem_get_info()[0]
    if weight_bytes < WEIGHTS_SHARE * free:
        return "cuda"
    return "auto"


def device_name(device: str) -> str:
    if device == "cuda":
        if not _cuda().is_available():
            return "a GPU"
        return str(_cuda().get_device_name())
    import torch

    return f"{platform.machine()} CPU, threads: {torch.get_num_threads()}"


def pass_tokens(device: str) -> int:
    """How many prompt tokens one forward pass reads."""
    return 1_536 if device == "cpu" else 16_384


def release_memory() -> None:
    _cuda().empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
