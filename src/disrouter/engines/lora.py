"""Attaches LoRA adapters to a loaded model, and takes them off again."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, get_peft_model_state_dict
from peft import set_peft_model_state_dict as set_weights
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from disrouter.engines.encoder_decoder import READS_THE_PROMPT
from disrouter.errors import InputError, first_line
from disrouter.store.adapters import CONFIG, WEIGHTS
from disrouter.types import Adapter


def new_config(model: Any, rank: int, decoder_alone: bool, head: bool = False) -> LoraConfig:
    """Targets every linear layer, whatever the architecture calls it; the output head if asked."""
    seq2seq = model.config.is_encoder_decoder
    encoder = set(model.get_encoder().modules()) if seq2seq and decoder_alone else set()
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and (head or module is not model.get_output_embeddings())
        and module not in encoder
        and not READS_THE_PROMPT.search(name)  # Adapting these would unshare the prompt's pass.
    }
    patterns = {re.sub(r"\d+", r"\\d+", re.escape(name), count=1) for name in layers}
    return LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="|".join(sorted(patterns))
        if seq2seq
        else sorted({name.rpartition(".")[2] for name in layers}),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
        task_type="SEQ_2_SEQ_LM" if seq2seq else "CAUSAL_LM",
    )


def attach(model: Any, source: Adapter | LoraConfig) -> Any:
    """Adapts `model` in place, with a stored or a fresh adapter, and returns its PEFT wrapper."""
    config: Any = source
    if isinstance(source, Adapter):
        config = PeftConfig.from_peft_type(**json.loads((source.path / CONFIG).read_bytes()))
        config.inference_mode = False
        config.base_model_name_or_path = model.name_or_path
    try:
        # PEFT's warnings about a tied or transposed head concern merging, which is never done.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            wrapper: Any = get_peft_model(model, config)
    except ValueError as error:
        raise InputError(
            f"The adapter matches no module of {model.name_or_path} ({first_line(error)}). "
            "Use an adapter that was trained on this model."
        ) from error
    try:
        if isinstance(source, Adapter):
            _load_weights(wrapper, source)
    except BaseException:
        _detach(wrapper)
        raise
    return wrapper.eval()


@contextmanager
def attached(model: Any, source: Adapter | LoraConfig) -> Iterator[Any]:
    wrapper = attach(model, source)
    try:
        yield wrapper
    finally:
        _detach(wrapper)


def _detach(wrapper: Any) -> None:
    vars(wrapper.unload()).pop("peft_config", None)


def _load_weights(wrapper: Any, adapter: Adapter) -> None:
    try:
        weights = load_file(adapter.path / WEIGHTS)
    except SafetensorError as error:
        raise InputError(
            f"{adapter.path / WEIGHTS} is truncated or damaged. Copy it again, or train it again."
        ) from error
    expected = get_peft_model_state_dict(wrapper, save_embedding_layers=False)
    if {k: v.shape for k, v in weights.items()} != {k: v.shape for k, v in expected.items()}:
        raise InputError(
            f"The weights in {adapter.path} do not fit the layers of {wrapper.name_or_path}. "
            "Use an adapter that was trained on this model."
        )
    set_weights(wrapper, weights)
