"""Supervised tuning on prompts and the replies wanted for them."""

import math
from collections.abc import Sequence

from disrouter.engines.hf.model import LoadedModel
from disrouter.training.loop import Metrics, Objective, micro_batches
from disrouter.training.losses import reply_log_probs
from disrouter.types import Example, Prompt

__all__ = ["imitate"]


def imitate(
    model: LoadedModel,
    examples: Sequence[Example | tuple[Prompt, str]],
    batch_size: int = 16,
    learning_rate: float = 2e-4,
) -> Objective:
    """One pass over the examples, in their order."""
    codec = model.codec
    ordered = [Example(*example) for example in examples]

    def step(index: int) -> Metrics:
        batch = ordered[index * batch_size : (index + 1) * batch_size]
        prompts = []
        replies = []
        lengths = []
        for example in batch:
            reply = codec.target(example.target)
            prompt = codec.encode(example.prompt, len(reply))
            prompts.append(prompt)
            replies.append(reply)
            lengths.append(len(prompt) + len(reply))
        total = 0.0
        for rows in micro_batches(model, lengths):
            log_probs = reply_log_probs(
                model, [prompts[row] for row in rows], [replies[row] for row in rows]
            )
            # Summed over tokens: a mean for each reply would favour the short rejections.
            loss = -log_probs.sum() / len(batch)
            loss.backward()
            total += loss.item()
        return {"loss": total, "tokens": sum(lengths)}

    steps = math.ceil(len(examples) / batch_size)
    return Objective(steps, learning_rate, step, ordered)
