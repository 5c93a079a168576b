"""The paper's reinforcement stage: reward 1 if right, 0 if wrong, (1 − α)^γ for a rejection.

Ours: policy gradient with a leave-one-out baseline, and a KL penalty towards the SFT policy.
Advantages are not divided by their deviation, since that would move the threshold p > (1 − α)^γ.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from random import Random

import torch

from disrouter.agents import prompts
from disrouter.config import Settings
from disrouter.engines.local import LocalEngine
from disrouter.grading import grade, is_rejection
from disrouter.hashing import derive_seed
from disrouter.training.labels import Label, balanced
from disrouter.training.loop import Metrics, Objective, micro_batches, recomputing, reply_log_probs
from disrouter.types import Query, Request

# The gradient is unbiased only for draws from the policy itself.
_ON_POLICY = 1.0


def local_reward(response: str, query: Query, alpha: float, gamma: float) -> float:
    return (1 - alpha) ** gamma if is_rejection(response) else float(grade(response, query)[1])


def leave_one_out(returns: torch.Tensor) -> torch.Tensor:
    """Aᵢ = Rᵢ − mean of the other rollouts' R, along the last dimension."""
    count = returns.shape[-1]
    return returns - (returns.sum(-1, keepdim=True) - returns) / (count - 1)


def objective(engine: LocalEngine, labels: Sequence[Label], settings: Settings) -> Objective:
    codec, size, group = engine.codec, settings.rl.batch_size, settings.rl.rollouts
    examples = balanced(labels, settings.rl.examples, Random(derive_seed("rl", settings.seed)))
    weights = [weight for weight in engine.model.parameters() if weight.requires_grad]
    sft_weights = [weight.detach().clone() for weight in weights]
    limit = settings.generation.limit(settings.prompt)

    def step(index: int) -> Metrics:
        batch = [pair for pair in examples[index * size : (index + 1) * size] for _ in range(group)]
        requests = [
            Request(
                prompts.in_scenario(label.query, settings.prompt, scenario, codec.encoder_decoder),
                limit,
                _ON_POLICY,
                derive_seed(settings.seed, index),
                sample,
            )
            for sample, (label, scenario) in enumerate(batch)
        ]
        sampled = {row: result for done in engine.sample(requests) for row, result in done.items()}
        rollouts = [(sampled[row][0], tuple(sampled[row][1])) for row in range(len(batch))]
        texts = [codec.decode(list(reply)) for _, reply in rollouts]
        rewards = torch.tensor(
            [
                local_reward(text, label.query, scenario.alpha, settings.gamma)
                for text, (label, scenario) in zip(texts, batch, strict=True)
            ]
        )

        # Equal rollouts, as rejections are, share one pass.
        distinct = {rollout: slot for slot, rollout in enumerate(dict.fromkeys(rollouts))}
        slots = torch.tensor([distinct[rollout] for rollout in rollouts])
        inputs, replies = zip(*distinct, strict=True)
        lengths = [len(prompt) + len(reply) for prompt, reply in distinct]
        passes = list(micro_batches(engine, lengths))

        def log_probs(rows: list[int]) -> torch.Tensor:
            return reply_log_probs(
                engine, [inputs[i] for i in rows], [replies[i] for i in rows]
            ).cpu()

        log_ratio = torch.zeros(len(distinct))
        with torch.no_grad():
            for rows in passes:
                log_ratio[rows] = log_probs(rows)
            with _swapped(weights, sft_weights):
                for rows in passes:
                    log_ratio[rows] -= log_probs(rows)
        returns = rewards - settings.rl.kl * log_ratio[slots]
        advantages = leave_one_out(returns.view(-1, group)).flatten()
        pull = torch.zeros(len(distinct)).index_add(0, slots, advantages) / len(batch)
        for rows in passes:
            with recomputing(engine.model):
                (-(pull[rows] * log_probs(rows)).sum()).backward()

        answered = torch.tensor([float(not is_rejection(text)) for text in texts])
        curves = {"reward": rewards, "kl": log_ratio[slots], "answer_rate": answered}
        tokens = sum(len(prompt) + len(reply) for prompt, reply in rollouts)
        return _by_scenario(curves, [scenario for _, scenario in batch]) | {"tokens": tokens}

    return Objective(math.ceil(len(examples) / size), settings.rl.learning_rate, step)


def _by_scenario(curves: dict[str, torch.Tensor], scenarios: Sequence[prompts.Scenario]) -> Metrics:
    rows = defaultdict(list)
    for row, scenario in enumerate(scenarios):
        rows[scenario.slug].append(row)
    overall = {name: values.mean().item() for name, values in curves.items()}
    return overall | {
        f"{slug}/{name}": values[chosen].mean().item()
        for slug, chosen in rows.items()
        for name, values in curves.items()
    }


@contextmanager
def _swapped(weights: list[torch.nn.Parameter], others: list[torch.Tensor]) -> Iterator[None]:
    current = [weight.data for weight in weights]
    for weight, other in zip(weights, others, strict=True):
        weight.data = other
    try:
        yield
    finally:
        for weight, data in zip(weights, current, strict=True):
            weight.data = data
