"""Trains one adapter on a loaded model and writes it in PEFT's format."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch

from disrouter.config import Settings
from disrouter.engines import hardware
from disrouter.engines.hf import lora
from disrouter.engines.hf.codec import Codec
from disrouter.engines.hf.model import LoadedModel
from disrouter.engines.hf.training_passes import TrainingPasses
from disrouter.errors import InputError
from disrouter.store.adapters import EXAMPLES
from disrouter.support.hashing import derive_seed
from disrouter.training.loop import Metrics, Objective, Report, optimise
from disrouter.types import Adapter, Example

# In fp16, a step takes the first of these at which its gradients do not overflow.
_LOSS_SCALES = (1024.0, 32.0, 1.0)


def fit_adapter(
    loaded: LoadedModel,
    build_objective: Callable[[], Objective],
    settings: Settings,
    folder: Path,
    checkpoint: Path,
    start: Adapter | None = None,
    report: Report = lambda step, metrics: None,
    stage: str = "training",
    validate: Callable[[], Metrics] = dict,
) -> list[Metrics]:
    """Trains a fresh LoRA, or continues `start`. The objective is built once that is attached."""
    model = loaded.model
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError(
            f"{stage} cannot start, since part of the model is offloaded. Free the card's memory, "
            "then run the same command; its labels are kept."
        )
    adapter_or_config = start or lora.new_config(model, settings.lora)
    torch.manual_seed(settings.seed)
    with loaded.adapted(adapter_or_config) as wrapper:
        objective = build_objective()
        if not objective.steps:
            raise InputError(f"{stage} has no examples. Give it more training rows.")
        hardware.release_memory()
        loaded.training_passes = TrainingPasses(model, settings.training.gradient_checkpointing)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        lora.enable_dropout(model)

        def step(index: int) -> Metrics:
            torch.manual_seed(derive_seed("dropout", settings.seed, index))
            return _step_that_fits(objective, loaded, weights, index)

        history = optimise(
            weights,
            replace(objective, step=step),
            checkpoint,
            settings.training.checkpoint_every,
            report,
            stage,
            validate,
        )
        wrapper.save_pretrained(str(folder), save_embedding_layers=False)
    if objective.examples:
        _as_seen(objective.examples, loaded.codec).to_parquet(folder / EXAMPLES)
    return history


def _as_seen(examples: Sequence[Example], codec: Codec) -> pd.DataFrame:
    """The examples, with each prompt as the model read it: shortened, and in its chat template."""
    prompts = []
    for example in examples:
        reply_length = len(codec.target(example.target))
        tokens = codec.encode(example.prompt, reply_length)
        prompts.append(codec.tokenizer.decode(list(tokens.followed_by())))
    table = pd.DataFrame(examples)
    table["prompt"] = prompts
    return table[["query_id", "scenario", "prompt", "target", "p"]]


def _step_that_fits(
    objective: Objective, loaded: LoadedModel, weights: Sequence[torch.Tensor], index: int
) -> Metrics:
    """One step, taken again in smaller passes whenever the device runs out of memory."""
    while True:
        try:
            return _loss_scaled_step(objective, loaded, weights, index)
        except torch.OutOfMemoryError:
            pass
        # Outside the handler, whose traceback holds the failed pass's tensors.
        loaded.training_passes.shrink()


def _loss_scaled_step(
    objective: Objective, loaded: LoadedModel, weights: Sequence[torch.Tensor], index: int
) -> Metrics:
    """Unlike torch's GradScaler it keeps no state, so a resumed run equals an unbroken one."""
    scales = _LOSS_SCALES if loaded.model.dtype == torch.float16 else (1.0,)
    for scale in scales:
        for weight in weights:
            weight.grad = None
        loaded.network.head.loss_scale = scale
        metrics = objective.step(index)
        if scale == 1:
            break
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        for gradient in gradients:
            gradient.div_(scale)
        if torch.nn.utils.get_total_norm(gradients).isfinite():
            break
    return metrics
