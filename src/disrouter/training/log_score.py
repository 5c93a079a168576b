"""Teaches a probe to give a probability.

The loss is the log score against the soft label p. It is a proper scoring rule, and the examples
are not balanced, so its minimum is the true probability. From a random start, a few hundred labels
teach little more than which benchmark a query is from. So one rank of the last layer's LoRA is
solved for first, as a logistic regression, and the other layers are tuned under it. That readout
stays out of the output head, whose LoRA vLLM refuses or ignores.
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
from disrouter.progress import progress
from disrouter.training.loop import Metrics, Objective, micro_batches
from disrouter.training.readout import fit_readout
from disrouter.types import Probe


def predict(
    model: LoadedModel,
    probes: Sequence[Probe],
    p: Sequence[float],
    epochs: int = 2,
    batch_size: int = 16,
    learning_rate: float = 5e-5,
    seed: int = 0,
) -> Objective:
    """All probes have the same two sides."""
    inputs = [model.codec.encode(probe.prompt) for probe in probes]
    rng, everyone = Random(seed), range(len(probes))
    order = [index for _ in range(epochs) for index in rng.sample(everyone, len(probes))]
    readout = lora.last_writer(model.model)

    def step(index: int) -> Metrics:
        batch = order[index * batch_size : (index + 1) * batch_size]
        lengths = [len(inputs[example]) for example in batch]
        tokens, total = sum(lengths), 0.0
        if index == 0 and readout:
            _solve(model, readout, inputs, probes, p)
            tokens += sum(map(len, inputs))
        for positions in micro_batches(model, lengths):
            rows = [batch[position] for position in positions]
            margins = model.margins([inputs[i] for i in rows], [probes[i] for i in rows])
            wanted = margins.new_tensor([p[i] for i in rows])
            loss = log_loss(margins, wanted, reduction="sum") / len(batch)
            loss.backward()
            total += loss.item()
        if readout:
            readout.zero_grad()
        return {"loss": total, "tokens": tokens}

    return Objective(math.ceil(len(order) / batch_size), learning_rate, step)


def _solve(
    model: LoadedModel,
    layer: Any,
    inputs: Sequence[Tokens],
    probes: Sequence[Probe],
    p: Sequence[float],
) -> None:
    """The rank writes along Yes less No. The margin is then nearly linear in what the rank reads,
    and its gradient gives the features, whatever lies between that layer and the head.
    """
    reads, writes = lora.factors(layer)
    yes, no = model.model.get_output_embeddings().weight[list(model.codec.sides(probes[0]))]
    with torch.no_grad():
        reads[0], writes[:, 0] = 0, (yes.float() - no.float()).to(writes)

    def linearised(rows: list[int]) -> dict[int, tuple[torch.Tensor, float]]:
        margins = model.margins([inputs[i] for i in rows], [probes[i] for i in rows])
        return {
            row: (
                torch.autograd.grad(margin, reads, retain_graph=True)[0][0].clone(),
                margin.item(),
            )
            for row, margin in zip(rows, margins, strict=True)
        }

    found: dict[int, tuple[torch.Tensor, float]] = {}
    with progress("fitting the readout", len(inputs)) as advance:
        for rows in micro_batches(model, list(map(len, inputs))):
            found |= linearised(rows)
            advance(len(rows))
    features, untuned = zip(*(found[row] for row in range(len(inputs))), strict=True)
    with torch.no_grad():
        reads[0] = fit_readout(torch.stack(features), np.array(p), np.array(untuned))
