"""Quantised checkpoints: their size, and whether the packages here can load them."""

from typing import Any

from disrouter.engines.identity import ModelIdentity
from disrouter.errors import InputError, first_line

# For each weight's share of its group's scale and zero point.
_OVERHEAD_BITS = 0.5


def quantisation_of(identity: ModelIdentity) -> dict[str, Any]:
    """The checkpoint's `quantization_config`; empty if it is not quantised."""
    nested = identity.config.get("text_config") or {}
    return identity.config.get("quantization_config") or nested.get("quantization_config") or {}


def weight_bits(config: dict[str, Any]) -> float:
    """The bits that a quantised weight takes. Each method has its own word for them."""
    fields = [config.get("bits"), config.get("w_bit")]
    groups = config.get("config_groups") or {}
    for group in groups.values():
        weights = group.get("weights") or {}
        fields.append(weights.get("num_bits"))
    stated = [bits for bits in fields if bits]
    if stated:
        return float(max(stated)) + _OVERHEAD_BITS
    if config.get("load_in_4bit") or "fp4" in str(config.get("quant_method")):
        return 4 + _OVERHEAD_BITS
    return 8 + _OVERHEAD_BITS


def check_loadable(identity: ModelIdentity, trained: bool = False) -> None:
    """Refuses a quantised checkpoint that transformers cannot load here, or cannot train."""
    config = quantisation_of(identity)
    if not config:
        return
    from transformers.quantizers import AutoHfQuantizer

    what = f"{identity.name} is quantised with {config.get('quant_method', 'bitsandbytes')}"
    try:
        quantiser = AutoHfQuantizer.from_config(dict(config), pre_quantized=True)
        quantiser.validate_environment(device_map=None, weights_only=True)
    except ImportError as error:
        raise InputError(
            f"{what}, which needs a package: {first_line(error)}. Install it, or use the model's "
            "unquantised checkpoint."
        ) from error
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{what}, which cannot be loaded here ({first_line(error)}). Use the model's "
            "unquantised checkpoint, or give the member a `server`."
        ) from error
    if trained and not quantiser.is_trainable:
        raise InputError(
            f"{what}, on which no adapter can be trained. Use another checkpoint, make it the "
            "pool's last member, or use routers that train no adapter, such as disrouter_probe."
        )
