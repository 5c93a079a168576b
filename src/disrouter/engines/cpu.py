"""Changes to a loaded model that keep its function and make it faster on a CPU."""

from functools import partial
from typing import Any

import torch

from disrouter.engines import hardware
from disrouter.engines.encoder_decoder import READS_THE_PROMPT

_RMS_NORMS = ("LlamaRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "T5LayerNorm")


def tune(model: Any) -> None:
    hardware.keep_freed_memory()
    stepping = model.get_decoder() if model.config.is_encoder_decoder else model
    layers = {layer: name for name, layer in stepping.named_modules()}
    for layer, name in (layers | {model.get_output_embeddings(): ""}).items():
        single = isinstance(layer, torch.nn.Linear) and layer.weight.dtype == torch.float32
        if single and not READS_THE_PROMPT.search(name):
            # Stored by column, a weight is multiplied by 4 to 40 rows up to twice as fast in fp32,
            # but more slowly in bf16.
            layer.weight.data = layer.weight.data.t().contiguous().t()
    for module in model.modules():
        if type(module).__name__ in _RMS_NORMS:
            module.forward = partial(_rms_norm, module)


def _rms_norm(module: Any, hidden: torch.Tensor) -> torch.Tensor:
    return torch.rms_norm(hidden, module.weight.shape, module.weight, module.variance_epsilon)
