"""Attaches LoRA adapters to a loaded model, and takes them off again."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, get_peft_model_state_dict
from peft import set_peft_model_state_dict as set_weights
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from disrouter.config import Lora
from disrouter.engines import hardware
from disrouter.engines.hf.loading import is_quantised
from disrouter.errors import InputError, first_line
from disrouter.store.adapters import CONFIG, WEIGHTS
from disrouter.types import Adapter

# Cross-attention's key and value layers. Adapting these would unshare the prompt's pass.
_READS_THE_PROMPT = re.compile(r"(EncDecAttention\.[kv]|encoder_attn\.[kv]_proj)$")


def new_config(model: Any, settings: Lora) -> LoraConfig:
    """A LoRA on the layers that `settings` selects."""
    layers = _adaptable(model, decoder_alone=settings.layers == "decoder")
    if settings.target_modules not in (None, "all-linear"):
        layers = _selected(layers, settings.target_modules, model.name_or_path)
    return LoraConfig(
        r=settings.rank,
        lora_alpha=cast(int, settings.alpha or 2 * settings.rank),
        lora_dropout=settings.dropout,
        target_modules=_target_modules(model, layers, settings),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
    )


def _target_modules(model: Any, layers: dict[str, Any], settings: Lora) -> list[str] | str:
    """These layers as PEFT names them: by their endings where that is exact, else by a pattern."""
    if not model.config.is_encoder_decoder:
        endings = {_ending(name) for name in layers}
        other_endings = {_ending(name) for name, _ in model.named_modules() if name not in layers}
        if endings.isdisjoint(other_endings):
            return sorted(endings)
    patterns = {re.escape(name) for name in layers}
    if not settings.target_modules:  # Every block has the same layers, so its number is not needed.
        patterns = {re.sub(r"\d+", r"\\d+", pattern, count=1) for pattern in patterns}
    return "|".join(sorted(patterns))


def _ending(name: str) -> str:
    """The last part of a module's name, such as q_proj."""
    return name.rpartition(".")[2]


def _adaptable(model: Any, decoder_alone: bool) -> dict[str, Any]:
    """By name, every linear layer that text passes through, except the output head."""
    excluded = {model.get_output_embeddings()}
    if model.config.is_encoder_decoder:
        if decoder_alone:
            excluded.update(model.get_encoder().modules())
    elif model.config.get_text_config() is not model.config:
        # Whatever is outside the decoder, such as a vision tower.
        excluded.update(set(model.modules()) - set(model.get_decoder().modules()))
    for module in model.modules():
        # A Mamba block's fused kernel would pass by an adapter on this layer, so PEFT refuses one.
        if {"A_log", "D", "out_proj"} <= set(dir(module)):
            excluded.add(module.out_proj)

    layers = {}
    for name, module in model.named_modules():
        # GPTQ's and AWQ's layers are of no common type.
        is_linear = isinstance(module, torch.nn.Linear | Conv1D) or hasattr(module, "qweight")
        if is_linear and module not in excluded and not _READS_THE_PROMPT.search(name):
            layers[name] = module
    return layers


def _selected(layers: dict[str, Any], target_modules: Any, model_name: str) -> dict[str, Any]:
    """The layers that `lora.target_modules` names: by a list of endings, or one pattern."""
    if isinstance(target_modules, str):
        patterns = {target_modules: target_modules}
    else:
        patterns = {ending: rf"(.*\.)?{re.escape(ending)}" for ending in target_modules}
    chosen: set[str] = set()
    for given, pattern in patterns.items():
        matching: set[str] = set()
        with suppress(re.error):
            matching = {name for name in layers if re.fullmatch(pattern, name)}
        if not matching:
            endings = sorted({_ending(name) for name in layers})
            raise InputError(
                f"lora.target_modules has {given!r}, which is no layer of {model_name} that can "
                f"be adapted. List some of [{','.join(endings)}]."
            )
        chosen |= matching
    return {name: layer for name, layer in layers.items() if name in chosen}


def attach(model: Any, adapter: Adapter | LoraConfig) -> Any:
    """Adapts `model` in place, with a stored or a fresh adapter, and returns its PEFT wrapper."""
    config: Any = adapter
    if isinstance(adapter, Adapter):
        config = PeftConfig.from_peft_type(**json.loads((adapter.path / CONFIG).read_bytes()))
        config.inference_mode = False
        config.base_model_name_or_path = model.name_or_path
    try:
        # PEFT warns about merging into a tied or transposed head, which is never done.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            wrapper: Any = get_peft_model(model, config)
    except ValueError as error:
        raise InputError(
            f"The adapter matches no module of {model.name_or_path} ({first_line(error)}). "
            "Use an adapter that was trained on this model."
        ) from error
    try:
        if isinstance(adapter, Adapter):
            _load_weights(wrapper, adapter)
    except BaseException:
        _detach(wrapper)
        raise
    if model.dtype == torch.bfloat16 and not is_quantised(model):
        _compute_in_bf16(model)
    return wrapper.eval()


@contextmanager
def attached(model: Any, adapter: Adapter | LoraConfig) -> Iterator[Any]:
    wrapper = attach(model, adapter)
    try:
        yield wrapper
    finally:
        _detach(wrapper)


def is_adapted(module: torch.nn.Module) -> bool:
    return any(isinstance(inner, BaseTunerLayer) for inner in module.modules())


def enable_dropout(model: Any) -> None:
    """Turns the attached adapter's dropout on, for just those passes that train its weights."""

    def switch(weight: torch.Tensor, dropout: torch.nn.Module, _: Any) -> None:
        dropout.training = torch.is_grad_enabled() and weight.requires_grad

    for layer in _adapted_layers(model):
        dropout = layer.lora_dropout["default"]
        if isinstance(dropout, torch.nn.Dropout):
            factor_a, _ = factors(layer)
            dropout.register_forward_pre_hook(partial(switch, factor_a.weight))


def _compute_in_bf16(model: Any) -> None:
    """Has the attached adapter of a bf16 model compute in bf16 too. Its weights stay in fp32.

    PEFT would turn every layer's input and output into fp32, which takes a third of a step.
    An fp16 model is left so, since fp16 would round a small update to 0.
    """

    def forward(factor: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(inputs, factor.weight.to(inputs.dtype))

    for layer in _adapted_layers(model):
        layer.cast_input_dtype_enabled = False
        for factor in factors(layer):
            factor.forward = partial(forward, factor)


def last_writer(model: Any) -> Any:
    """The last layer whose output has the width that the output head reads, if it is adapted."""
    head = model.get_output_embeddings()
    adapted = _adapted_layers(model)
    inside_adapted: set[Any] = set()
    for layer in adapted:
        inside_adapted.update(inner for inner in layer.modules() if inner is not layer)
    last = None
    for module in model.get_decoder().modules():
        if module is head or module in inside_adapted:
            continue
        if getattr(module, "out_features", None) == head.weight.shape[1]:
            last = module
    if last not in adapted:
        return None
    return last


def factors(layer: Any) -> tuple[Any, Any]:
    """A layer's two LoRA modules: A, which reads its input, and B, which writes its output."""
    return layer.lora_A["default"], layer.lora_B["default"]


@contextmanager
def frozen(model: Any) -> Iterator[None]:
    """Lets no weight ask for a gradient, so that a pass keeps no activations for them."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in weights:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)


@contextmanager
def merged(wrapper: Any) -> Iterator[None]:
    """Adds the adapter into the weights, which saves a decode step two products for each layer.

    Subtracting it again would not be exact, so the weights are copied to the host and restored.
    Nothing is merged into quantised or offloaded layers, or where the copy would not fit.
    """
    model = wrapper.get_base_model()
    layers = _adapted_layers(model)
    if not _can_merge(model, layers):
        yield
        return
    weights = [layer.get_base_layer().weight for layer in layers]
    originals = [weight.data.to("cpu", copy=True) for weight in weights]
    try:
        wrapper.merge_adapter()
        yield
    finally:
        for layer, weight, original in zip(layers, weights, originals, strict=True):
            weight.data.copy_(original)
            layer.merged_adapters.clear()


def _can_merge(model: Any, layers: list[Any]) -> bool:
    if not layers or is_quantised(model) or model.get_output_embeddings() in layers:
        return False
    weights = [layer.get_base_layer().weight for layer in layers]
    if any(weight.is_meta for weight in weights):  # Offloaded.
        return False
    copy_bytes: int = sum(weight.nbytes for weight in weights)
    return copy_bytes < hardware.free_host_bytes() / 2


def _adapted_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]


def _detach(wrapper: Any) -> None:
    model = wrapper.unload()
    vars(model).pop("peft_config", None)


def _load_weights(wrapper: Any, adapter: Adapter) -> None:
    try:
        weights = load_file(adapter.path / WEIGHTS)
    except SafetensorError as error:
        raise InputError(
            f"{adapter.path / WEIGHTS} is truncated or damaged. Copy it again, or train it again."
        ) from error
    expected = get_peft_model_state_dict(wrapper, save_embedding_layers=False)
    shapes = {name: weight.shape for name, weight in weights.items()}
    expected_shapes = {name: weight.shape for name, weight in expected.items()}
    if shapes != expected_shapes:
        raise InputError(
            f"The weights in {adapter.path} do not fit the layers of {wrapper.name_or_path}. "
            "Use an adapter that was trained on this model."
        )
    set_weights(wrapper, weights)
