"""Reads a decoder's hidden state at the last token of each row."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# Shares of the model's depth. Middle to late layers tell most, and all layers would fill the store.
# Stored states have these, so a change needs a new field in `Request`.
DEPTHS = (1 / 2, 2 / 3, 5 / 6, 1)


def recorded_layers(model: Any) -> list[torch.nn.Module]:
    """The layer at each of `DEPTHS`. A shallow model repeats some."""
    # Architectures name their list of layers differently, but it is always the largest list.
    modules = model.get_decoder().modules()
    lists = [module for module in modules if isinstance(module, torch.nn.ModuleList)]
    layers = max(lists, key=_count_parameters)
    recorded = []
    for depth in DEPTHS:
        number = max(round(depth * len(layers)), 1)
        recorded.append(layers[number - 1])
    return recorded


def _count_parameters(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def pooled(outputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each layer's rows × width, as rows × layers × width. Normalised, it cannot overflow fp16."""
    states = torch.stack([output.to(outputs[0].device) for output in outputs], dim=1).float()
    return torch.nn.functional.rms_norm(states, states.shape[-1:], eps=1e-12).half()


class HiddenStateRecorder:
    """A set of forward hooks that collect hidden states from a model's own passes."""

    def __init__(self) -> None:
        # For each hooked layer, its output in each pass.
        self.seen: list[list[torch.Tensor]] = []

    def take(self) -> torch.Tensor | None:
        """The rows of every pass since the last call; None if it is off."""
        if not self.seen:
            return None
        states = pooled([torch.cat(passes) for passes in self.seen])
        for passes in self.seen:
            passes.clear()
        return states

    def hook(self, layer: torch.nn.Module) -> Any:
        passes: list[torch.Tensor] = []
        self.seen.append(passes)

        def keep(_: Any, __: Any, output: Any) -> None:
            if isinstance(output, tuple):
                output = output[0]
            passes.append(output[:, -1].clone())

        return layer.register_forward_hook(keep)


@contextmanager
def recording(model: Any, on: bool) -> Iterator[HiddenStateRecorder]:
    recorder = HiddenStateRecorder()
    with ExitStack() as hooks:
        if on:
            for layer in recorded_layers(model):
                hooks.enter_context(recorder.hook(layer))
        yield recorder
