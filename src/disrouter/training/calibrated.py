"""Teaches a model to give P(I will be right) before it answers. Not in the paper.

The loss is the log score against the soft label p. It is a proper scoring rule, and the examples
are not balanced, so its minimum is the true probability.
"""

import math
from collections.abc import Sequence
from random import Random

from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

from disrouter.agents import prompts
from disrouter.config import Settings
from disrouter.engines.local import LocalEngine
from disrouter.training.labels import Label
from disrouter.training.loop import Metrics, Objective, micro_batches, recomputing


def objective(engine: LocalEngine, labels: Sequence[Label], settings: Settings) -> Objective:
    codec, schedule = engine.codec, settings.calibrated
    size, rng = schedule.batch_size, Random(settings.seed)
    examples = [label for _ in range(schedule.epochs) for label in rng.sample(labels, len(labels))]

    def step(index: int) -> Metrics:
        batch = examples[index * size : (index + 1) * size]
        probes = [
            prompts.confidence(x.query, settings.prompt, codec.encoder_decoder) for x in batch
        ]
        inputs = [codec.encode(probe.prompt) for probe in probes]
        lengths = [len(tokens) for tokens in inputs]
        total = 0.0
        for rows in micro_batches(engine, lengths):
            with recomputing(engine.model):
                margins = engine.margins([inputs[i] for i in rows], [probes[i] for i in rows])
                wanted = margins.new_tensor([batch[i].p for i in rows])
                loss = log_loss(margins, wanted, reduction="sum") / len(batch)
                loss.backward()
            total += loss.item()
        return {"loss": total, "tokens": sum(lengths)}

    return Objective(math.ceil(len(examples) / size), schedule.learning_rate, step)
