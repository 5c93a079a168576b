"""Trains one adapter on a loaded model and writes it in PEFT's format."""

from collections.abc import Sequence
from pathlib import Path

import torch

from disrouter.config import Settings
from disrouter.engines import lora
from disrouter.engines.local import LocalEngine
from disrouter.training import calibrated, rl, sft
from disrouter.training.labels import Label
from disrouter.training.loop import Metrics, Report, optimise
from disrouter.types import Adapter, Method

_OBJECTIVES = {"sft": sft.objective, "rl": rl.objective, "calibrated": calibrated.objective}
_CHECKPOINT_ABOVE_PARAMETERS = 1e9


def fit_adapter(
    engine: LocalEngine,
    method: Method,
    labels: Sequence[Label],
    settings: Settings,
    folder: Path,
    checkpoint: Path,
    start: Adapter | None = None,
    report: Report = lambda step, metrics: None,
    stage: str = "training",
) -> list[Metrics]:
    model = engine.model
    recompute = settings.training.gradient_checkpointing
    if recompute is None:
        recompute = model.num_parameters() > _CHECKPOINT_ABOVE_PARAMETERS
    source = start or lora.new_config(
        model, settings.lora.rank, settings.lora.layers == "decoder", head=method == "calibrated"
    )
    # transformers renamed these methods during version 5.
    renamed = hasattr(model, "activation_checkpointing_enable")
    switch = "activation_checkpointing" if renamed else "gradient_checkpointing"
    torch.manual_seed(settings.seed)
    with engine.adapted(source) as wrapper:
        if recompute:
            getattr(model, f"{switch}_enable")({"use_reentrant": False})
        try:
            history = optimise(
                [weight for weight in model.parameters() if weight.requires_grad],
                _OBJECTIVES[method](engine, labels, settings),
                checkpoint,
                settings.training.checkpoint_every,
                report,
                stage,
                engine.shrink_passes,
            )
        finally:
            if recompute:
                getattr(model, f"{switch}_disable")()
                model.disable_input_require_grads()
        wrapper.save_pretrained(str(folder), save_embedding_layers=False)
    return history
