"""The paper's supervised stage: reject where p < 1 − α, and elsewhere give an own right answer.

Departures: LoRA in place of full tuning; the answer line comes from our extractor, not from a
stronger model; the scenario wording is ours.
"""

import math
from collections.abc import Sequence
from random import Random

from disrouter.agents import prompts
from disrouter.config import Settings
from disrouter.engines.local import LocalEngine
from disrouter.grading.markers import REJECTION
from disrouter.training.labels import Label, balanced
from disrouter.training.loop import Metrics, Objective, micro_batches, recomputing, reply_log_probs


def objective(engine: LocalEngine, labels: Sequence[Label], settings: Settings) -> Objective:
    codec, size = engine.codec, settings.sft.batch_size
    rng = Random(settings.seed)
    examples = [
        (
            prompts.in_scenario(label.query, settings.prompt, scenario, codec.encoder_decoder),
            REJECTION if label.rejects(scenario) else rng.choice(label.targets),
        )
        for label, scenario in balanced(labels, settings.sft.examples, rng)
    ]

    def step(index: int) -> Metrics:
        batch = examples[index * size : (index + 1) * size]
        targets = [codec.target(target) for _, target in batch]
        inputs = [codec.encode(p, len(t)) for (p, _), t in zip(batch, targets, strict=True)]
        lengths = [len(p) + len(t) for p, t in zip(inputs, targets, strict=True)]
        total = 0.0
        for rows in micro_batches(engine, lengths):
            with recomputing(engine.model):
                log_probs = reply_log_probs(
                    engine, [inputs[i] for i in rows], [targets[i] for i in rows]
                )
                # Summed over tokens: a mean for each reply would favour the short rejections.
                loss = -log_probs.sum() / len(batch)
                loss.backward()
            total += loss.item()
        return {"loss": total, "tokens": sum(lengths)}

    return Objective(math.ceil(len(examples) / size), settings.sft.learning_rate, step)
