"""The paper's reinforcement stage: reward 1 if right, 0 if wrong, (1 − α)^γ for a rejection.

Ours: only the verdict is explored. An answer is valued as it will be given, greedily; sampled
answers are right less often, which would teach an agent to reject too much. With two verdicts and
both rewards known, the policy gradient needs no sampling. A KL penalty towards the SFT policy, on
every token, keeps the answers as they were. Two things would move the threshold p > (1 − α)^γ:
dividing advantages by their deviation, which is not done, and balancing, which weights undo.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from random import Random

import torch

from disrouter.agents import prompts
from disrouter.config import Settings
from disrouter.engines.local import LocalEngine
from disrouter.grading import grade, is_rejection
from disrouter.grading.markers import REJECTION
from disrouter.hashing import derive_seed
from disrouter.training.labels import Label, balanced, natural_weights
from disrouter.training.loop import Metrics, Objective, micro_batches, recomputing
from disrouter.types import Query


def local_reward(response: str, query: Query, alpha: float, gamma: float) -> float:
    return (1 - alpha) ** gamma if is_rejection(response) else float(grade(response, query)[1])


def leave_one_out(returns: torch.Tensor) -> torch.Tensor:
    """Aᵢ = Rᵢ − mean of the other rollouts' R, along the last dimension."""
    count = returns.shape[-1]
    return returns - (returns.sum(-1, keepdim=True) - returns) / (count - 1)


def reward_surrogate(
    margins: torch.Tensor, gains: torch.Tensor, draws: torch.Tensor | None
) -> torch.Tensor:
    """For each example, a value whose gradient is that of the expected reward.

    `margins` are the log-odds of answering, and `gains` what answering earns beyond rejecting.
    With `draws`, examples × rollouts, the gradient is estimated from sampled verdicts.
    """
    if draws is None:
        return margins.sigmoid() * gains
    answers = draws < margins.detach().sigmoid()[:, None]
    log_probs = torch.nn.functional.logsigmoid(torch.where(answers, 1, -1) * margins[:, None])
    return (leave_one_out(answers * gains[:, None]) * log_probs).mean(1)


def divergence(logits: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """KL(π ‖ π_ref) at each position."""
    own = logits.log_softmax(-1)
    return (own.exp() * (own - reference.log_softmax(-1))).sum(-1)


def objective(engine: LocalEngine, labels: Sequence[Label], settings: Settings) -> Objective:
    codec, style, size = engine.codec, settings.prompt, settings.rl.batch_size
    examples = balanced(labels, settings.rl.examples, Random(derive_seed("rl", settings.seed)))
    importance = torch.tensor(natural_weights(labels, examples)).split(size)
    weights = [weight for weight in engine.model.parameters() if weight.requires_grad]
    sft_weights = [weight.detach().clone() for weight in weights]
    limit, opener = settings.generation.limit(style), codec.plain(prompts.OPENERS[style])

    def step(index: int) -> Metrics:
        batch = examples[index * size : (index + 1) * size]
        queries, scenarios = [label.query for label, _ in batch], [s for _, s in batch]
        asked = [prompts.in_scenario(x.query, style, s, codec.encoder_decoder) for x, s in batch]
        requests = [
            prompts.request(prompts.forced_to_answer(prompt, style), query, limit)
            for prompt, query in zip(asked, queries, strict=True)
        ]
        written = {row: result for done in engine.sample(requests) for row, result in done.items()}
        rows = range(len(batch))
        right = [grade(engine.reply(*written[i]).text, queries[i])[1] for i in rows]
        answering = torch.tensor(right).float()
        rejecting = torch.tensor(
            [local_reward(REJECTION, x.query, s.alpha, settings.gamma) for x, s in batch]
        )
        draws = None
        if rollouts := settings.rl.rollouts:
            stream = torch.Generator().manual_seed(derive_seed(settings.seed, index))
            draws = torch.rand(len(batch), rollouts, generator=stream)

        # One pass over each whole answer gives its verdict too, at the first position.
        inputs = [replace(written[i][0], lead=codec.plain(asked[i].lead)) for i in rows]
        replies = [(*opener, *written[i][1])[:-1] for i in rows]
        lengths = [len(inputs[i]) + len(replies[i]) for i in rows]
        yes, no = codec.sides(prompts.will_answer(asked[0], style))
        margins, kl = torch.zeros(len(batch)), torch.zeros(len(batch))
        for part in micro_batches(engine, lengths):
            given = [inputs[i] for i in part], [replies[i] for i in part]
            counts = [len(replies[i]) + 1 for i in part]
            with torch.no_grad(), _swapped(weights, sft_weights):
                reference = engine.network.logits(*given)
            with recomputing(engine.model):
                logits = engine.network.logits(*given)
                own = torch.stack([x[0] for x in (logits[:, yes] - logits[:, no]).split(counts)])
                drift = torch.stack([x.sum() for x in divergence(logits, reference).split(counts)])
                own, drift = own.cpu(), drift.cpu()
                earned = reward_surrogate(
                    own, (answering - rejecting)[part], None if draws is None else draws[part]
                )
                (
                    importance[index][part] @ (settings.rl.kl * drift - earned) / len(batch)
                ).backward()
            margins[part], kl[part] = own.detach(), drift.detach()

        curves = {
            "reward": torch.where(margins >= 0, answering, rejecting),
            "reward_always_answering": answering,
            "reward_always_rejecting": rejecting,
            "kl": kl,
            "answer_rate": (margins >= 0).float(),
        }
        return _by_scenario(curves, importance[index], scenarios) | {
            "tokens": sum(lengths) + len(batch)
        }

    return Objective(math.ceil(len(examples) / size), settings.rl.learning_rate, step)


def _by_scenario(
    curves: dict[str, torch.Tensor], importance: torch.Tensor, scenarios: Sequence[prompts.Scenario]
) -> Metrics:
    rows = defaultdict(list)
    for row, scenario in enumerate(scenarios):
        rows[""].append(row)
        rows[f"{scenario.slug}/"].append(row)
    return {
        f"{prefix}{name}": float((values * importance)[chosen].sum() / importance[chosen].sum())
        for prefix, chosen in rows.items()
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
