"""The calibrated agent's objective: the log loss of a verdict against the soft label p.

That is a proper scoring rule, and the examples are not balanced, so its minimum is the true
probability. From a random start, a few hundred labels teach little more than which benchmark a
query is from. So one rank of the last layer's LoRA, the readout, is solved for first as a logistic
regression, and the other layers are tuned under it. It stays out of the output head, whose LoRA
vLLM refuses or ignores.
"""

import math
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

from disrouter.engines.hf import lora
from disrouter.engines.hf.codec import Tokens
from disrouter.engines.hf.model import LoadedModel
from disrouter.support.progress import progress
from disrouter.training.loop import Metrics, Objective, micro_batches
from disrouter.training.readout import fit_readout
from disrouter.types import Example, Probe

__all__ = ["predict"]


def predict(
    model: LoadedModel,
    probes: Sequence[Probe],
    p: Sequence[float],
    epochs: int = 2,
    batch_size: int = 16,
    learning_rate: float = 5e-5,
    seed: int = 0,
    query_ids: Sequence[str] = (),
) -> Objective:
    """The objective that makes each probe's verdict its `p`. All probes have the same two sides."""
    inputs = [model.codec.encode(probe.prompt) for probe in probes]
    rng = Random(seed)
    order: list[int] = []
    for _ in range(epochs):
        order += rng.sample(range(len(probes)), len(probes))
    readout = lora.last_writer(model.model)
    is_solved = False

    def step(index: int) -> Metrics:
        nonlocal is_solved
        batch = order[index * batch_size : (index + 1) * batch_size]
        lengths = [len(inputs[example]) for example in batch]
        tokens = sum(lengths)
        if index == 0 and readout:
            if not is_solved:  # A step that runs out of memory is taken again.
                _solve(model, readout, inputs, probes, p)
            is_solved = True
            tokens += sum(map(len, inputs))
        total = 0.0
        for positions in micro_batches(model, lengths):
            rows = [batch[position] for position in positions]
            margins = model.margins([inputs[row] for row in rows], [probes[row] for row in rows])
            wanted = margins.new_tensor([p[row] for row in rows])
            loss = log_loss(margins, wanted, reduction="sum") / len(batch)
            loss.backward()
            total += loss.item()
        if readout:
            readout.zero_grad()
        return {"loss": total, "tokens": tokens}

    if not query_ids:
        query_ids = [""] * len(p)
    examples = []
    for probe, share, query_id in zip(probes, p, query_ids, strict=True):
        examples.append(Example(probe.prompt, probe.yes, query_id, p=share))
    steps = math.ceil(len(order) / batch_size)
    return Objective(steps, learning_rate, step, examples)


def _solve(
    model: LoadedModel,
    layer: Any,
    inputs: Sequence[Tokens],
    probes: Sequence[Probe],
    p: Sequence[float],
) -> None:
    """Fits the readout, which is rank 0 of this layer's LoRA.

    That rank's column of B is set to W_yes − W_no, so that it moves the verdict's margin. The
    margin is then nearly linear in its row of A, which a logistic regression can solve for.
    """
    down, up = lora.factors(layer)
    sides = list(model.codec.sides(probes[0]))
    yes, no = model.model.get_output_embeddings().weight[sides]
    with torch.no_grad():
        down.weight[0] = 0
        up.weight[:, 0] = (yes.float() - no.float()).to(up.weight)
    features = torch.zeros(len(inputs), down.in_features)
    untuned = torch.zeros(len(inputs))
    with progress("fitting the readout", len(inputs)) as advance:
        for rows in micro_batches(model, list(map(len, inputs))):
            batch_inputs = [inputs[row] for row in rows]
            batch_probes = [probes[row] for row in rows]
            features[rows], untuned[rows] = _linearised(model, down, batch_inputs, batch_probes)
            advance(len(rows))
    with torch.no_grad():
        groups = [probe.prompt.passage or probe.prompt.body for probe in probes]
        direction = fit_readout(features, np.array(p), groups, untuned.numpy())
        down.weight[0] = direction.to(down.weight)


def _linearised(
    model: LoadedModel, down: torch.nn.Module, inputs: Sequence[Tokens], probes: Sequence[Probe]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each margin's gradient in the readout's weights, and the margins.

    Above the last layer no token reads another, so one backward pass serves every row.
    """
    seen = []

    def tap(_: Any, given: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        output.requires_grad_()
        seen.append((given[0], output))
        return output

    with lora.frozen(model.model), down.register_forward_hook(tap):
        hidden = model.network.read(inputs, [()] * len(inputs))
        margins = model.network.head.margins(hidden.values, model.sides(probes))
        layer_input, rank_values = seen[0]
        (slopes,) = torch.autograd.grad(margins.sum() / model.network.head.loss_scale, rank_values)
    positions = hidden.positions.to(slopes.device)
    # Equal prompts share a position, where their slopes add up.
    slopes = slopes.flatten(0, -2)[positions, 0] / positions.bincount()[positions]
    features = slopes[:, None] * layer_input.flatten(0, -2)[positions]
    return features.float().cpu(), margins.detach().cpu()
