"""Trains one adapter on a loaded model and writes it in PEFT's format."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch

from disrouter.config import Settings
from disrouter.engines.hf import lora
from disrouter.engines.hf.model import LoadedModel
from disrouter.errors import InputError
from disrouter.training.loop import Metrics, Objective, Report, optimise
from disrouter.types import Adapter

_CHECKPOINT_ABOVE_PARAMETERS = 1e9


def fit_adapter(
    loaded: LoadedModel,
    build_objective: Callable[[], Objective],
    settings: Settings,
    folder: Path,
    checkpoint: Path,
    start: Adapter | None = None,
    report: Report = lambda step, metrics: None,
    stage: str = "training",
) -> list[Metrics]:
    """The objective is built once the adapter is attached."""
    model = loaded.model
    recompute = settings.training.gradient_checkpointing
    if recompute is None:
        recompute = model.num_parameters() > _CHECKPOINT_ABOVE_PARAMETERS
    decoder_alone = settings.lora.layers == "decoder"
    source = start or lora.new_config(model, settings.lora.rank, decoder_alone)
    torch.manual_seed(settings.seed)
    frugal = recompute and model.supports_gradient_checkpointing
    with loaded.adapted(source) as wrapper, lora.checkpointing(model) if frugal else nullcontext():
        if not (objective := build_objective()).steps:
            raise InputError(f"{stage} has no examples. Give it more training rows.")
        history = optimise(
            [weight for weight in model.parameters() if weight.requires_grad],
            objective,
            checkpoint,
            settings.training.checkpoint_every,
            report,
            stage,
            loaded.shrink_passes,
        )
        wrapper.save_pretrained(str(folder), save_embedding_layers=False)
    return history
