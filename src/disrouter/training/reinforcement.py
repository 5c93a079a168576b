"""Policy gradient on the choice between answering, for 1 or 0, and rejecting.

Ours: only the verdict is explored. An answer is valued as it will be given, greedily; sampled
answers are right less often, which would teach an agent to reject too much. With two verdicts and
both rewards known, the policy gradient needs no sampling. A KL penalty towards the SFT policy, on
every token, keeps the answers as they were. Advantages are not divided by their deviation, which
would move the threshold away from the rejection's reward.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from disrouter.config import RlSettings
from disrouter.engines.base import in_order
from disrouter.engines.follow_up import with_follow_ups
from disrouter.engines.hf.model import LoadedModel
from disrouter.grading import Grader
from disrouter.hashing import derive_seed
from disrouter.training.loop import Metrics, Objective, micro_batches
from disrouter.types import Probe, Query, Reply, Request


@dataclass(frozen=True)
class Episode:
    """`request` continues the probe's `yes`. Each `group` gets curves of its own."""

    query: Query
    probe: Probe
    request: Request
    rejection_reward: float
    weight: float
    group: str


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


def reinforce(
    model: LoadedModel, episodes: Sequence[Episode], settings: RlSettings, seed: int, grade: Grader
) -> Objective:
    codec, size = model.codec, settings.batch_size
    weights = [weight for weight in model.model.parameters() if weight.requires_grad]
    sft_weights = [weight.detach().clone() for weight in weights]
    opener, (yes, no) = codec.plain(episodes[0].probe.yes), codec.sides(episodes[0].probe)

    def follow(requests: list[Request]) -> list[Reply]:
        return in_order(model.generate(requests))

    def step(index: int) -> Metrics:
        batch = episodes[index * size : (index + 1) * size]
        rows, requests = range(len(batch)), [episode.request for episode in batch]
        written = in_order(model.write(requests))
        answers = with_follow_ups(requests, [draft.reply() for draft in written], follow)
        grades = grade([reply.text for reply in answers], [episode.query for episode in batch])
        answering = torch.tensor([right for _, right in grades]).float()
        rejecting = torch.tensor([episode.rejection_reward for episode in batch])
        importance = torch.tensor([episode.weight for episode in batch])
        draws = None
        if settings.rollouts:
            stream = torch.Generator().manual_seed(derive_seed(seed, index))
            draws = torch.rand(len(batch), settings.rollouts, generator=stream)

        # One pass over each whole answer gives its verdict too, at the first position.
        inputs = [
            replace(written[i].prompt, lead=codec.plain(batch[i].probe.prompt.lead)) for i in rows
        ]
        replies = [(*opener, *written[i].tokens)[:-1] for i in rows]
        lengths = [len(inputs[i]) + len(replies[i]) for i in rows]
        margins, kl = torch.zeros(len(batch)), torch.zeros(len(batch))
        for part in micro_batches(model, lengths):
            given = [inputs[i] for i in part], [replies[i] for i in part]
            counts = [len(replies[i]) + 1 for i in part]
            with torch.no_grad(), _swapped(weights, sft_weights):
                reference = model.network.logits(*given)
            logits = model.network.logits(*given)
            own = torch.stack([x[0] for x in (logits[:, yes] - logits[:, no]).split(counts)])
            drift = torch.stack([x.sum() for x in divergence(logits, reference).split(counts)])
            own, drift = own.cpu(), drift.cpu()
            earned = reward_surrogate(
                own, (answering - rejecting)[part], None if draws is None else draws[part]
            )
            (importance[part] @ (settings.kl * drift - earned) / len(batch)).backward()
            margins[part], kl[part] = own.detach(), drift.detach()

        curves = {
            "reward": torch.where(margins >= 0, answering, rejecting),
            "reward_always_answering": answering,
            "reward_always_rejecting": rejecting,
            "kl": kl,
            "answer_rate": (margins >= 0).float(),
        }
        return _by_group(curves, importance, batch) | {"tokens": sum(lengths) + len(batch)}

    return Objective(math.ceil(len(episodes) / size), settings.learning_rate, step)


def _by_group(
    curves: dict[str, torch.Tensor], importance: torch.Tensor, batch: Sequence[Episode]
) -> Metrics:
    rows = defaultdict(list)
    for row, episode in enumerate(batch):
        rows[""].append(row)
        rows[f"{episode.group}/"].append(row)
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
