"""An unfinished training on disk: its weights, AdamW's moments and each step's metrics."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from disrouter.support.files import atomic
from disrouter.support.progress import log

Metrics = dict[str, float]


def save_checkpoint(path: Path, optimiser: torch.optim.Optimizer, history: list[Metrics]) -> None:
    tensors = {}
    for index, weight in enumerate(_weights(optimiser)):
        tensors[f"{index}.weight"] = weight.detach()
        for name, value in optimiser.state[weight].items():
            tensors[f"{index}.{name}"] = value
    with atomic(path) as scratch:
        scratch.write_bytes(save(tensors, {"history": json.dumps(history)}))


def resume(path: Path, optimiser: torch.optim.Optimizer) -> list[Metrics]:
    """Restores the optimiser and its weights, and returns the steps already taken."""
    if not path.exists():
        return []
    state: dict[int, dict[str, torch.Tensor]] = {}
    try:
        with safe_open(path, "pt") as file:
            history: list[Metrics] = json.loads(file.metadata()["history"])
            for key in list(file.keys()):
                index, name = key.split(".")
                of_weight = state.setdefault(int(index), {})
                of_weight[name] = file.get_tensor(key).clone()
    except SafetensorError:
        log.warning("%s is damaged; training starts again", path)
        return []
    for position, weight in enumerate(_weights(optimiser)):
        weight.data.copy_(state[position].pop("weight"))
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    log.info("Resuming after step %d", len(history))
    return history


def _weights(optimiser: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimiser.param_groups for weight in group["params"]]
