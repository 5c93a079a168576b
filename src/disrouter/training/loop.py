"""The optimiser loop that every objective shares. A resumed run equals an unbroken one.

A step is a function of its number and the weights alone: there is no dropout and no running
random state, so a checkpoint holds only the weights, AdamW's moments and the curves.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from disrouter.engines.hf.batching import by_length
from disrouter.engines.hf.codec import Tokens
from disrouter.engines.hf.lora import recomputing
from disrouter.engines.hf.model import LoadedModel
from disrouter.errors import DisrouterError
from disrouter.progress import progress
from disrouter.training.checkpoint import Metrics as Metrics
from disrouter.training.checkpoint import resume, save_checkpoint

Report = Callable[[int, Metrics], None]
_WARMUP_SHARE = 0.05
_MOST_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Objective:
    """`step(i)` leaves batch i's gradients on the adapter and returns its metrics and `tokens`."""

    steps: int
    learning_rate: float
    step: Callable[[int], Metrics]


def optimise(
    weights: Sequence[torch.nn.Parameter],
    objective: Objective,
    checkpoint: Path,
    checkpoint_every: int,
    report: Report,
    stage: str,
    shrink: Callable[[], None] | None = None,
) -> list[Metrics]:
    """After running out of memory, calls `shrink` and takes the same step again."""
    optimiser = torch.optim.AdamW(weights, weight_decay=0.0)
    history = resume(checkpoint, optimiser)
    for step, metrics in enumerate(history):
        report(step, metrics)
    warmup = max(1, round(_WARMUP_SHARE * objective.steps))
    with progress(stage, objective.steps - len(history)) as advance:
        for step in range(len(history), objective.steps):
            started = time.monotonic()
            share = min((step + 1) / warmup, 1 - step / objective.steps)
            optimiser.param_groups[0]["lr"] = objective.learning_rate * share
            metrics = _gradients(objective, step, optimiser, shrink)
            if not torch.nn.utils.clip_grad_norm_(weights, _MOST_GRADIENT_NORM).isfinite():
                raise DisrouterError(f"{stage} diverged at step {step}. Lower its learning_rate.")
            optimiser.step()
            history.append(metrics | {"seconds": time.monotonic() - started})
            if len(history) % checkpoint_every == 0:
                save_checkpoint(checkpoint, optimiser, history)
            report(step, history[-1])
            advance(1)
    return history


def _gradients(
    objective: Objective,
    step: int,
    optimiser: torch.optim.Optimizer,
    shrink: Callable[[], None] | None,
) -> Metrics:
    while True:
        optimiser.zero_grad()
        try:
            return objective.step(step)
        except torch.OutOfMemoryError:
            if shrink is None:
                raise
        shrink()  # Outside the handler, whose traceback holds the failed pass's tensors.


def micro_batches(model: LoadedModel, lengths: Sequence[int]) -> Iterator[list[int]]:
    """Divides a batch into passes that fit in memory; their gradients accumulate."""
    with recomputing(model.model):
        yield from by_length(lengths, model.network.training_tokens, slack=0.6)


def reply_log_probs(
    model: LoadedModel, prompts: Sequence[Tokens], replies: Sequence[Sequence[int]]
) -> torch.Tensor:
    """log π(reply | prompt) for each row. Logits exist only at the replies' positions."""
    logits = model.network.logits(prompts, [reply[:-1] for reply in replies])
    targets = torch.tensor([token for reply in replies for token in reply], device=logits.device)
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return -torch.stack([row.sum() for row in losses.split([len(reply) for reply in replies])])
