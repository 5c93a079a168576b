"""Teaches a model to give P(I will be right) before it answers. Not in the paper.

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

from disrouter.agents import prompts
from disrouter.config import Settings
from disrouter.engines.codec import Tokens
from disrouter.engines.local import LocalEngine
from disrouter.progress import progress
from disrouter.training.labels import Label
from disrouter.training.loop import Metrics, Objective, micro_batches, recomputing
from disrouter.training.readout import fit_readout


def objective(engine: LocalEngine, labels: Sequence[Label], settings: Settings) -> Objective:
    codec, schedule = engine.codec, settings.calibrated
    probes = [prompts.confidence(x.query, settings.prompt, codec.encoder_decoder) for x in labels]
    inputs = [codec.encode(probe.prompt) for probe in probes]
    size, rng, everyone = schedule.batch_size, Random(settings.seed), range(len(labels))
    order = [index for _ in range(schedule.epochs) for index in rng.sample(everyone, len(labels))]
    head = engine.model.get_output_embeddings()

    def step(index: int) -> Metrics:
        batch = order[index * size : (index + 1) * size]
        lengths = [len(inputs[example]) for example in batch]
        tokens, total = sum(lengths), 0.0
        if index == 0:
            direction = fit_readout(_final_states(engine, inputs), np.array([x.p for x in labels]))
            _set_readout(head, direction, *codec.sides(probes[0]))
            tokens += sum(map(len, inputs))
        for positions in micro_batches(engine, lengths):
            rows = [batch[position] for position in positions]
            with recomputing(engine.model):
                margins = engine.margins([inputs[i] for i in rows], [probes[i] for i in rows])
                wanted = margins.new_tensor([labels[i].p for i in rows])
                loss = log_loss(margins, wanted, reduction="sum") / len(batch)
                loss.backward()
            total += loss.item()
        for name, weight in head.named_parameters():
            if "lora_" in name:
                weight.grad = None
        return {"loss": total, "tokens": tokens}

    return Objective(math.ceil(len(order) / size), schedule.learning_rate, step)


@torch.no_grad()
def _final_states(engine: LocalEngine, inputs: Sequence[Tokens]) -> torch.Tensor:
    """What enters the output head after each prompt."""
    head, seen, order = engine.model.get_output_embeddings(), [], []
    hook = head.register_forward_hook(
        lambda _, given, __: seen.append(given[0].flatten(0, -2).clone())
    )
    with hook, progress("fitting the readout", len(inputs)) as advance:
        for lead in {tokens.lead for tokens in inputs}:
            alike = [index for index, tokens in enumerate(inputs) if tokens.lead == lead]
            for positions in micro_batches(engine, [len(inputs[index]) for index in alike]):
                order += [alike[position] for position in positions]
                engine.network.logits([inputs[alike[i]] for i in positions], [()] * len(positions))
                advance(len(positions))
    return torch.cat(seen)[torch.tensor(order).argsort()]


@torch.no_grad()
def _set_readout(head: torch.nn.Module, direction: torch.Tensor, yes: int, no: int) -> None:
    """Makes the head's LoRA turn logit(yes) − logit(no) into the product with `direction`."""
    weights = dict(head.named_parameters())
    down, up, base = (
        weights[name]
        for name in ("lora_A.default.weight", "lora_B.default.weight", "base_layer.weight")
    )
    down[0] = direction.to(down) - (base[yes].float() - base[no].float())
    up[yes, 0] = 1 / head.scaling["default"]  # type: ignore[index]
