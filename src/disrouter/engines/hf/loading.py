"""Loads a checkpoint whole, or not at all."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from disrouter.engines import hardware
from disrouter.engines.hf.checks import (
    check_no_adapter,
    check_tensors,
    check_tokenizer,
    check_weights,
    seems_to_drop_layers,
)
from disrouter.engines.hf.codec import Codec
from disrouter.engines.identity import ModelIdentity
from disrouter.engines.memory import weight_bytes
from disrouter.engines.quantisation import check_loadable, quantisation_of
from disrouter.errors import InputError, first_line
from disrouter.support.progress import log


def generator_class(identity: ModelIdentity) -> Any:
    if identity.encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def load_pretrained(kind: Any, identity: ModelIdentity, device: str, dtype: str) -> tuple[Any, Any]:
    """A model and its tokenizer, from safetensors only; on one card if it fits, else on all."""
    name = identity.name
    arguments = identity.load_arguments
    check_loadable(identity)
    # cuDNN's attention plans anew for each length, and every pass has a new one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with _loading(name):
        check_no_adapter(identity)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **arguments)
        config = transformers.AutoConfig.from_pretrained(name, **arguments)
        with torch.device("meta"):
            size = kind.from_config(config, trust_remote_code=False).num_parameters()
        placement = hardware.placement(weight_bytes(size, dtype, identity), device)
        model, report = _from_pretrained(kind, identity, placement, getattr(torch, dtype))
    check_weights(identity)
    spare = check_tensors(name, model, report)
    check_tokenizer(name, tokenizer, config)
    if spare and model.can_generate():  # An encoder's checkpoint often holds a head.
        log.warning("%s has spare tensors: %d unused, such as %s.", name, len(spare), spare[0])
    return model, tokenizer


def load_codec(
    identity: ModelIdentity, max_prompt_tokens: int | None, template: Mapping[str, Any]
) -> Codec:
    """A model's codec, without its weights."""
    name = identity.name
    arguments = identity.load_arguments
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, **arguments)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **arguments)
        try:
            generation = transformers.GenerationConfig.from_pretrained(
                name, revision=arguments["revision"]
            )
        except OSError:
            generation = transformers.GenerationConfig.from_model_config(config)
    model = SimpleNamespace(config=config, generation_config=generation)
    return Codec(tokenizer, model, max_prompt_tokens, template)


def without_weights(identity: ModelIdentity) -> Any:
    """A generator's layers, built from its config alone."""
    with _loading(identity.name), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(identity.name, **identity.load_arguments)
        return generator_class(identity).from_config(config, trust_remote_code=False)


def check_against_config(identity: ModelIdentity) -> None:
    """Refuses a config that leaves out some of the checkpoint's layers, ahead of its loading."""
    kind = generator_class(identity)
    suspect = False
    # What transformers cannot build may still suit vLLM. If not, loading will say so.
    with suppress(InputError), _loading(identity.name):
        suspect = seems_to_drop_layers(without_weights(identity), identity)
    if suspect and not quantisation_of(identity):  # Only loading knows which tensors it expects.
        with _loading(identity.name):
            model, report = _from_pretrained(kind, identity, "cpu", "auto")
            check_tensors(identity.name, model, report)


def is_quantised(model: Any) -> bool:
    """If so, its layers' `weight` is not what they multiply by, and must be left to them."""
    return bool(getattr(model, "is_quantized", False))


def _from_pretrained(kind: Any, identity: ModelIdentity, placement: Any, dtype: Any) -> Any:
    """The model, and transformers' report of the tensors that it did not find or use."""
    return kind.from_pretrained(
        identity.name,
        dtype=dtype,
        use_safetensors=True,
        # On CUDA the default is to fetch compiled code from the hub, some with no backward pass.
        use_kernels=False,
        device_map=placement,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # So that they are reported, and then refused.
        **identity.load_arguments,
    )


@contextmanager
def _loading(name: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"Cannot load {name} ({first_line(error)}). It needs safetensors weights, a "
            "tokenizer, and an architecture that transformers knows; a hub model also needs a "
            "connection, or `disrouter mirror` beforehand."
        ) from error
