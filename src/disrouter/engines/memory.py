"""Refuses models that cannot fit or cannot load, before anything is downloaded."""

from collections.abc import Collection, Mapping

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
    if identity is None or not quantisation_of(identity):
        return parameters * width
    bits = weight_bits(quantisation_of(identity))
    unquantised_share = count_embedding_parameters(identity) / count_parameters(identity)
    mean_width = unquantised_share * width + (1 - unquantised_share) * bits / 8
    return parameters * mean_width


def needed_bytes(weights: float, trained: bool = False) -> float:
    """Weights and working space. Training needs more, as none of the weights can be offloaded."""
    needed = weights + _WORKING_BYTES
    if trained:
        return max(needed, weights / hardware.WEIGHTS_SHARE)
    return needed


def check_fits(
    members: Mapping[str, Member],
    settings: EngineSettings,
    together: bool = False,
    trained: Collection[str] = (),
) -> None:
    """Refuses members whose weights do not fit the device, or cannot be loaded here.

    A run holds one model at a time; a live cascade holds them all `together`.
    `trained` names the members on which an adapter will be trained.
    """
    device = hardware.resolve_device(settings.device)
    dtype = hardware.resolve_dtype(settings.dtype, device, settings.backend)
    available = hardware.memory_bytes(device)

    sizes: dict[str, float] = {}
    identities: dict[str, ModelIdentity] = {}
    for name, member in members.items():
        weights = member.weights_here
        if not weights:
            continue
        try:
            identities[name] = identify(weights, member.revision)
        except InputError:
            # With `parameters`, a model that is too large is refused even with no hub in reach.
            if not member.parameters:
                raise
        parameters = member.parameters or count_parameters(identities[name])
        sizes[name] = weight_bytes(parameters, dtype, identities.get(name))

    if together:
        groups = [list(sizes)]
    else:
        largest_first = sorted(sizes, key=lambda name: -sizes[name])
        groups = [[name] for name in largest_first]
    for names in groups:
        is_trained = any(name in trained for name in names)
        needed = needed_bytes(sum(sizes[name] for name in names), is_trained)
        if needed > available:
            purpose = " to train" if is_trained else ""
            raise InputError(
                f"{' + '.join(names)} needs about {needed / 1e9:.0f} GB in {dtype}{purpose}, and "
                f"this {device} has {available / 1e9:.0f} GB. {_fix(device, dtype, available)}"
            )

    for name, identity in identities.items():
        # vLLM has kernels of its own, but transformers still trains.
        if settings.backend == "transformers" or name in trained:
            check_loadable(identity, name in trained)


def _fix(device: str, dtype: str, available: float) -> str:
    preset = _largest_preset_that_fits(device, dtype, available)
    fix = f"Use {preset}, which fits, a quantised checkpoint, or give the member a `server`."
    if device == "cuda" and dtype == "float32":
        fix += " engine.dtype=float16 halves the need."
    return fix


def _largest_preset_that_fits(device: str, dtype: str, available: float) -> str:
    presets = _PRESETS if device == "cuda" else _PRESETS[-1:]
    for preset, parameters in presets:
        if needed_bytes(weight_bytes(parameters, dtype), trained=True) <= available:
            return preset
    return "experiment=demo"
