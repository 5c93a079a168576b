"""Teaches a probe to give a probability.

The loss is the log score against the soft label p. It is a proper scoring rule, and the examples
are not balanced, so its minimum is the true probability. The head's LoRA is solved for first, as a
logistic regression, and the other layers are tuned under it. From a random start, a few hundred
labels teach little more than which benchmark a query is from.
"""

import math
from collections.abc import Sequence
from random import Random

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
    """All probes have the same two sides, and the agent sets `adapts_head`."""
    inputs = [model.codec.encode(probe.prompt) for probe in probes]
    rng, everyone = Random(seed), range(len(probes))
    order = [index for _ in range(epochs) for index in rng.sample(everyone, len(probes))]
    head = model.model.get_output_embeddings()

    def step(index: int) -> Metrics:
        batch = order[index * batch_size : (index + 1) * batch_size]
        lengths = [len(inputs[example]) for example in batch]
        tokens, total = sum(lengths), 0.0
        if index == 0:
            direction = fit_readout(_final_states(model, inputs), np.array(p))
            lora.set_readout(head, direction, *model.codec.sides(probes[0]))
            tokens += sum(map(len, inputs))
        for positions in micro_batches(model, lengths):
            rows = [batch[position] for position in positions]
            margins = model.margins([inputs[i] for i in rows], [probes[i] for i in rows])
            wanted = margins.new_tensor([p[i] for i in rows])
            loss = log_loss(margins, wanted, reduction="sum") / len(batch)
            loss.backward()
            total += loss.item()
        head.zero_grad()
        return {"loss": total, "tokens": tokens}

    return Objective(math.ceil(len(order) / batch_size), learning_rate, step)


@torch.no_grad()
def _final_states(model: LoadedModel, inputs: Sequence[Tokens]) -> torch.Tensor:
    """What enters the output head after each prompt."""
    head, seen, order = model.model.get_output_embeddings(), [], []
    hook = head.register_forward_hook(
        lambda _, given, __: seen.append(given[0].flatten(0, -2).clone())
    )
    with hook, progress("fitting the readout", len(inputs)) as advance:
        for lead in {tokens.lead for tokens in inputs}:
            alike = [index for index, tokens in enumerate(inputs) if tokens.lead == lead]
            for positions in micro_batches(model, [len(inputs[index]) for index in alike]):
                order += [alike[position] for position in positions]
                model.network.logits([inputs[alike[i]] for i in positions], [()] * len(positions))
                advance(len(positions))
    return torch.cat(seen)[torch.tensor(order).argsort()]
