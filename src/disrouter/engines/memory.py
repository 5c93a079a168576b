"""Refuses a pool that cannot fit, before anything is downloaded."""

from collections.abc import Mapping
from functools import partial

from disrouter.config import EngineSettings, Member
from disrouter.engines import hardware
from disrouter.engines.identity import count_parameters, identify
from disrouter.errors import InputError

BYTES_PER_PARAMETER = {"float32": 4, "bfloat16": 2}
_WORKING_BYTES = 1.5e9
# Each preset with the size of its largest model, largest first.
_PRESETS = (
    ("pool=qwen2.5 'pool.use=[q0_5b,q1_5b,q3b,q7b]'", 7.62e9),
    ("pool=qwen2.5 'pool.use=[q0_5b,q1_5b,q3b]'", 3.09e9),
    ("experiment=cpu", 0.78e9),
)


def needed_bytes(parameters: float, dtype: str) -> float:
    return parameters * BYTES_PER_PARAMETER[dtype] + _WORKING_BYTES


def check_fits(
    members: Mapping[str, Member], settings: EngineSettings, together: bool = False
) -> None:
    """A run holds one model at a time; a live cascade holds them all `together`."""
    device = hardware.resolve_device(settings.device)
    dtype = hardware.resolve_dtype(settings.dtype, device)
    available = hardware.memory_bytes(device)
    needed = partial(needed_bytes, dtype=dtype)
    sizes = {
        name: member.parameters or count_parameters(identify(weights, member.revision))
        for name, member in members.items()
        if (weights := member.weights_here)
    }
    if together:
        sizes = {" + ".join(sizes): sum(sizes.values())}
    for name, size in sorted(sizes.items(), key=lambda item: -item[1]):
        if needed(size) > available:
            presets = _PRESETS if device == "cuda" else _PRESETS[-1:]
            fits = next(
                (p for p, largest in presets if needed(largest) <= available), "experiment=demo"
            )
            raise InputError(
                f"{name} needs about {needed(size) / 1e9:.0f} GB in {dtype}, and this {device} has "
                f"{available / 1e9:.0f} GB. Use {fits}, which fits, or give the member a `server`."
            )
