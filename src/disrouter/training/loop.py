"""The optimiser loop that every objective shares. A resumed run equals an unbroken one.

A step is a function of its number and the weights alone: dropout is seeded by that number, and
there is no running random state. So a checkpoint holds only the weights, AdamW's moments and the
curves.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from disrouter.engines.hf.model import LoadedModel
from disrouter.errors import NotFiniteError
from disrouter.support.progress import progress
from disrouter.training.checkpoint import Metrics as Metrics
from disrouter.training.checkpoint import resume, save_checkpoint
from disrouter.types import Example

__all__ = ["Objective"]

Report = Callable[[int, Metrics], None]
_WARMUP_SHARE = 0.05
_MOST_GRADIENT_NORM = 1.0
# Held-out metrics are taken after the first step, and after each of this many parts.
_VALIDATIONS = 4


@dataclass(frozen=True)
class Objective:
    """A training's steps. `step(i)` leaves batch i's gradients on the adapter.

    It returns that step's metrics, of which `tokens` is the number of tokens trained on.
    `examples` are for the user to inspect, in training_examples.parquet.
    """

    steps: int
    learning_rate: float
    step: Callable[[int], Metrics]
    examples: Sequence[Example] = ()


def optimise(
    weights: Sequence[torch.nn.Parameter],
    objective: Objective,
    checkpoint: Path,
    checkpoint_every: int,
    report: Report,
    stage: str,
    validate: Callable[[], Metrics] = dict,
) -> list[Metrics]:
    """Runs AdamW with a linear warm-up and decay, and returns each step's metrics."""
    optimiser = torch.optim.AdamW(weights, weight_decay=0.0)
    history = resume(checkpoint, optimiser)
    for step, metrics in enumerate(history):
        report(step, metrics)
    warmup = max(1, round(_WARMUP_SHARE * objective.steps))
    validated = {(objective.steps - 1) * part // _VALIDATIONS for part in range(_VALIDATIONS + 1)}
    with progress(stage, objective.steps - len(history)) as advance:
        for step in range(len(history), objective.steps):
            started = time.monotonic()
            share = min((step + 1) / warmup, 1 - step / objective.steps)
            optimiser.param_groups[0]["lr"] = objective.learning_rate * share
            optimiser.zero_grad()
            try:
                metrics = objective.step(step)
                norm = torch.nn.utils.clip_grad_norm_(weights, _MOST_GRADIENT_NORM)
                if not math.isfinite(float(norm) + metrics.get("loss", 0)):
                    raise NotFiniteError
                optimiser.step()
                if step in validated:
                    metrics = metrics | validate()
            except NotFiniteError:
                checkpoint.unlink(missing_ok=True)
                raise NotFiniteError(
                    f"{stage} diverged: its loss is not finite at step {step}. Lower its "
                    f"learning_rate from {objective.learning_rate:g}. In float16, try float32."
                ) from None
            history.append(metrics | {"seconds": time.monotonic() - started})
            if len(history) % checkpoint_every == 0:
                save_checkpoint(checkpoint, optimiser, history)
            report(step, history[-1])
            advance(1)
    return history


def micro_batches(model: LoadedModel, lengths: Sequence[int]) -> Iterator[list[int]]:
    """Divides a batch into passes that fit in memory; their gradients accumulate."""
    return model.training_passes.split(model.network, lengths)
