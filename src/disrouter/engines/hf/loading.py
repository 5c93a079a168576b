"""Loads a checkpoint whole, or not at all."""

from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from disrouter.engines import hardware
from disrouter.engines.identity import ModelIdentity
from disrouter.engines.memory import weight_bytes
from disrouter.engines.quantisation import check_loadable
from disrouter.errors import InputError, first_line
from disrouter.progress import log

# BERT's pooler is absent from many encoders' checkpoints, and nothing here reads it.
_UNUSED = "pooler."


def load_pretrained(kind: Any, identity: ModelIdentity, device: str, dtype: str) -> tuple[Any, Any]:
    """A model and its tokenizer, from safetensors only; on one card if it fits, else on all."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name, arguments, precision = identity.name, identity.load_arguments, getattr(torch, dtype)
    check_loadable(identity)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **arguments)
        config = transformers.AutoConfig.from_pretrained(name, **arguments)
        with torch.device("meta"):
            size = kind.from_config(config, trust_remote_code=False).num_parameters()
        model, found = kind.from_pretrained(
            name,
            dtype=precision,
            use_safetensors=True,
            device_map=hardware.placement(weight_bytes(size, dtype, identity), device),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # So that they are reported, and refused below.
            **arguments,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"Cannot load {name} ({first_line(error)}). It needs safetensors weights, a "
            "tokenizer, and an architecture that transformers knows; a hub model also needs a "
            "connection, or `disrouter mirror` beforehand."
        ) from error
    _check_whole(name, found, has_head=model.can_generate())
    return model, tokenizer


def is_quantised(model: Any) -> bool:
    """If so, its layers' `weight` is not what they multiply by, and must be left to them."""
    return bool(getattr(model, "is_quantized", False))


def _check_whole(name: str, found: dict[str, Any], has_head: bool) -> None:
    """transformers fills in what it lacks at random, and drops what it has no place for."""
    faults = {
        "missing": [key for key in found["missing_keys"] if not key.startswith(_UNUSED)],
        "of the wrong shape": [key for key, *_ in found["mismatched_keys"]],
        # An encoder's checkpoint may hold a head that is not wanted.
        "unused": list(found["unexpected_keys"]) if has_head else [],
    }
    said = "; ".join(f"{len(k)} {what}, such as {min(k)}" for what, k in faults.items() if k)
    if faults["missing"] or faults["of the wrong shape"]:
        raise InputError(
            f"The tensors of {name} do not fit its config.json: {said}. Download it again, or "
            "save it with save_pretrained(), after merging any adapter and undoing torch.compile."
        )
    if said:
        log.warning("%s has tensors that its config.json has no place for: %s.", name, said)
