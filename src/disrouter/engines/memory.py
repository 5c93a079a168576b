"""Refuses models that cannot fit or cannot load, before anything is downloaded."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from disrouter.config import EngineSettings, Member
from disrouter.engines import hardware
from disrouter.engines.identity import (
    ModelIdentity,
    count_embedding_parameters,
    count_parameters,
    identify,
)
from disrouter.engines.quantisation import check_loadable, quantisation_of, weight_bits
from disrouter.errors import InputError

BYTES_PER_PARAMETER = {"float32": 4, "bfloat16": 2, "float16": 2}
_WORKING_BYTES = 1.5e9
# Each preset with the size of its largest model, largest first.
_PRESETS = (
    ("pool=qwen2.5 'pool.use=[q0_5b,q1_5b,q3b,q7b]'", 7.62e9),
    ("pool=qwen2.5 'pool.use=[q0_5b,q1_5b,q3b]'", 3.09e9),
    ("experiment=cpu", 0.78e9),
)


def weight_bytes(parameters: float, dtype: str, identity: ModelIdentity | None = None) -> float:
    """The size of a model's weights in memory. `identity` tells whether they are quantised."""
    width = BYTES_PER_PARAMETER[dtype]
    if identity and (config := quantisation_of(identity)):
        plain = count_embedding_parameters(identity) / count_parameters(identity)
        return parameters * (plain * width + (1 - plain) * weight_bits(config) / 8)
    return parameters * width


def needed_bytes(weights: float, trained: bool = False) -> float:
    """Weights and working space. Training needs more, as none of the weights can be offloaded."""
    return max(weights + _WORKING_BYTES, weights / hardware.WEIGHTS_SHARE if trained else 0)


def check_fits(
    members: Mapping[str, Member],
    settings: EngineSettings,
    together: bool = False,
    trained: Collection[str] = (),
) -> None:
    """A run holds one model at a time; a live cascade holds them all `together`.

    `trained` names the members on which an adapter will be trained.
    """
    device = hardware.resolve_device(settings.device)
    dtype = hardware.resolve_dtype(settings.dtype, device, settings.backend)
    available = hardware.memory_bytes(device)
    sizes, identities = {}, {}
    for name, member in members.items():
        if weights := member.weights_here:
            # With `parameters`, a model that is too large is refused even with no hub in reach.
            with suppress(*[InputError] if member.parameters else []):
                identities[name] = identify(weights, member.revision)
            parameters = member.parameters or count_parameters(identities[name])
            sizes[name] = weight_bytes(parameters, dtype, identities.get(name))
    groups = [list(sizes)] if together else [[name] for name in sizes]
    for names in sorted(groups, key=lambda names: -sum(map(sizes.__getitem__, names))):
        trains = any(name in trained for name in names)
        needed = needed_bytes(sum(map(sizes.__getitem__, names)), trains)
        if needed > available:
            raise InputError(
                f"{' + '.join(names)} needs about {needed / 1e9:.0f} GB in {dtype}"
                f"{' to train' if trains else ''}, and this {device} has {available / 1e9:.0f} GB. "
                f"{_remedy(device, dtype, available)}"
            )
    for name, identity in identities.items():
        # vLLM has kernels of its own, but transformers still trains.
        if settings.backend == "transformers" or name in trained:
            check_loadable(identity, name in trained)


def _remedy(device: str, dtype: str, available: float) -> str:
    presets = _PRESETS if device == "cuda" else _PRESETS[-1:]
    fitting = (p for p, n in presets if needed_bytes(weight_bytes(n, dtype), True) <= available)
    halved = (
        " engine.dtype=float16 halves the need." if (device, dtype) == ("cuda", "float32") else ""
    )
    return (
        f"Use {next(fitting, 'experiment=demo')}, which fits, a quantised checkpoint, or give the "
        f"member a `server`.{halved}"
    )
