"""Policy gradient on the choice between answering, for 1 or 0, and rejecting.

Ours: only the verdict is explored. An answer is valued as it will be given, greedily; sampled
answers are right less often, which would teach an agent to reject too much. With two verdicts and
both rewards known, the policy gradient needs no sampling. A KL penalty towards the SFT policy, on
every token, keeps the answers as they were, so the SFT policy writes them all before the first
step. Advantages are not divided by their deviation, which would move the threshold away from the
rejection's reward.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from disrouter.config import RlSettings
from disrouter.engines.base import in_order
from disrouter.engines.follow_up import with_follow_ups
from disrouter.engines.hf.codec import Tokens
from disrouter.engines.hf.model import LoadedModel
from disrouter.grading import Grader
from disrouter.support.hashing import derive_seed
from disrouter.training.loop import Metrics, Objective, micro_batches
from disrouter.training.losses import kl_divergence, sum_by_row
from disrouter.types import Example, Probe, Query, Reply, Request

__all__ = ["reinforce"]

# The KL penalty is estimated on one example in this many. Reading an answer under two policies
# costs several times what its verdict does.
_KL_STRIDE = 4
T = TypeVar("T")


@dataclass(frozen=True)
class Episode:
    """One RL example: a query in a scenario, with the reward for rejecting it.

    `request` continues the probe's `yes`. Each `group` gets separate curves. `p` is the query's
    label, which is only shown.
    """

    query: Query
    probe: Probe
    request: Request
    rejection_reward: float
    weight: float
    group: str
    p: float = math.nan


def leave_one_out(returns: torch.Tensor) -> torch.Tensor:
    """Advantages under the leave-one-out baseline (RLOO): Aᵢ = Rᵢ − the mean of the other R."""
    count = returns.shape[-1]
    return returns - (returns.sum(-1, keepdim=True) - returns) / (count - 1)


def reward_surrogate(
    margins: torch.Tensor, gains: torch.Tensor, uniforms: torch.Tensor | None
) -> torch.Tensor:
    """For each example, a value whose gradient is that of the expected reward.

    `margins` are the log-odds of answering, and `gains` what answering earns beyond rejecting.
    With `uniforms`, examples × rollouts, the gradient is estimated from sampled verdicts.
    """
    if uniforms is None:
        return margins.sigmoid() * gains
    answers = uniforms < margins.detach().sigmoid()[:, None]
    signs = torch.where(answers, 1, -1)
    log_probs = torch.nn.functional.logsigmoid(signs * margins[:, None])
    advantages = leave_one_out(answers * gains[:, None])
    return (advantages * log_probs).mean(1)


def reinforce(
    model: LoadedModel,
    episodes: Sequence[Episode],
    settings: RlSettings,
    seed: int,
    grade: Grader,
    replies: Sequence[Reply] = (),
) -> Objective:
    """The objective that tunes the attached adapter's verdicts for reward.

    `replies` are that adapter's, to each episode's request. By default they are written now.
    """
    size = settings.batch_size
    starting_policy = _StartingPolicy(model)
    if not replies:
        replies = _write_replies(model, episodes)
    grades = grade([reply.text for reply in replies], [episode.query for episode in episodes])
    rewards = torch.tensor([right for _, right in grades]).float()

    def step(index: int) -> Metrics:
        chosen = slice(index * size, (index + 1) * size)
        batch = episodes[chosen]
        answering = rewards[chosen]
        rejecting = torch.tensor([episode.rejection_reward for episode in batch])
        gains = answering - rejecting
        importance = torch.tensor([episode.weight for episode in batch])
        uniforms = None
        if settings.rollouts:
            stream = torch.Generator().manual_seed(derive_seed(seed, index))
            uniforms = torch.rand(len(batch), settings.rollouts, generator=stream)
        kl_sample = _kl_sample(batch, index)
        prompts, answers = _tokenised(model, batch, replies[chosen], kl_sample)
        lengths = [len(prompts[row]) + len(answers[row]) for row in range(len(batch))]

        margins = torch.zeros(len(batch))
        kl = torch.full([len(batch)], math.nan)
        total = 0.0
        for rows in micro_batches(model, lengths):
            kl_rows = [row for row in rows if row in kl_sample]
            starting_states = starting_policy.read(_take(prompts, kl_rows), _take(answers, kl_rows))
            hidden = model.network.read(_take(prompts, rows), _take(answers, rows))
            # Each row has a state at its verdict, and then one for each token of its answer.
            counts = [len(answers[row]) + 1 for row in rows]
            states = dict(zip(rows, hidden.values.split(counts), strict=True))

            verdict_states = torch.stack([states[row][0] for row in rows])
            sides = model.sides([batch[row].probe for row in rows])
            row_margins = model.network.head.margins(verdict_states, sides).cpu()
            row_uniforms = None if uniforms is None else uniforms[rows]
            earned = reward_surrogate(row_margins, gains[rows], row_uniforms)
            loss = -importance[rows] @ earned / len(batch)
            if kl_rows:
                drift = _drift(model, [states[row] for row in kl_rows], starting_states)
                loss = loss + settings.kl * importance[kl_rows] @ drift / len(kl_sample)
                kl[kl_rows] = drift.detach()
            loss.backward()
            margins[rows] = row_margins.detach()
            total += loss.item()

        curves = {
            "reward": torch.where(margins >= 0, answering, rejecting),
            "reward_always_answering": answering,
            "reward_always_rejecting": rejecting,
            "kl": kl,
            "answer_rate": (margins >= 0).float(),
        }
        return _by_group(curves, importance, batch) | {"loss": total, "tokens": sum(lengths)}

    examples = list(map(_example, episodes, replies, rewards.tolist()))
    steps = math.ceil(len(episodes) / size)
    return Objective(steps, settings.learning_rate, step, examples)


def _write_replies(model: LoadedModel, episodes: Sequence[Episode]) -> list[Reply]:
    def write(requests: list[Request]) -> list[Reply]:
        return in_order(model.generate(requests))

    requests = [episode.request for episode in episodes]
    return with_follow_ups(requests, write(requests), write)


def _tokenised(
    model: LoadedModel, batch: Sequence[Episode], replies: Sequence[Reply], kl_sample: list[int]
) -> tuple[list[Tokens], list[Sequence[int]]]:
    """Each row's prompt and answer. Outside the KL sample, a row is read only up to its verdict."""
    prompts = []
    answers = []
    for row, (episode, reply) in enumerate(zip(batch, replies, strict=True)):
        answer: Sequence[int] = ()
        if row in kl_sample:
            answer = model.codec.plain(f"{episode.probe.yes} {reply.text}")
            answer = answer[: episode.request.max_new_tokens]
        prompts.append(model.codec.encode(episode.probe.prompt, len(answer)))
        answers.append(answer)
    return prompts, answers


def _take(values: Sequence[T], rows: Sequence[int]) -> list[T]:
    return [values[row] for row in rows]


def _drift(
    model: LoadedModel, states: list[torch.Tensor], starting_states: torch.Tensor
) -> torch.Tensor:
    """Each row's KL divergence from the starting policy, summed over its tokens."""
    by_token = kl_divergence(model.network.head, torch.cat(states), starting_states)
    counts = [len(row_states) for row_states in states]
    return sum_by_row(by_token, counts).cpu()


def _example(episode: Episode, reply: Reply, reward: float) -> Example:
    """The episode, with the reply that earns more as its target."""
    probe = episode.probe
    target = probe.no
    if reward > episode.rejection_reward:
        target = f"{probe.yes} {reply.text}"
    return Example(probe.prompt, target, episode.query.id, episode.group, episode.p)


def _kl_sample(batch: Sequence[Episode], step: int) -> list[int]:
    """The rows on which a step's KL penalty is estimated: a systematic sample across the groups."""
    stride = min(_KL_STRIDE, len(batch))
    by_group = sorted(range(len(batch)), key=lambda row: batch[row].group)
    return by_group[step % stride :: stride]


def _by_group(
    curves: dict[str, torch.Tensor], importance: torch.Tensor, batch: Sequence[Episode]
) -> Metrics:
    """Each curve's weighted mean, over the batch and over each group. NaN rows are left out."""
    groups = {"": torch.ones(len(batch), dtype=torch.bool)}
    for group in dict.fromkeys(episode.group for episode in batch):
        groups[f"{group}/"] = torch.tensor([episode.group == group for episode in batch])
    means = {}
    for prefix, in_group in groups.items():
        for name, values in curves.items():
            rows = in_group & ~values.isnan()
            if rows.any():
                weighted = values * importance
                means[f"{prefix}{name}"] = float(weighted[rows].sum() / importance[rows].sum())
    return means


class _StartingPolicy:
    """The attached adapter as it was before RL. It shares the model, by swapping weights in."""

    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        self._weights = [weight for weight in model.model.parameters() if weight.requires_grad]
        self._start = [weight.detach().clone() for weight in self._weights]

    @torch.no_grad()
    def read(self, prompts: Sequence[Tokens], answers: Sequence[Sequence[int]]) -> torch.Tensor:
        """Its final hidden states at each verdict, and along each answer."""
        if not prompts:
            return torch.empty(0)
        current = [weight.data for weight in self._weights]
        try:
            self._point_at(self._start)
            return self.model.network.read(prompts, answers).values
        finally:
            self._point_at(current)

    def _point_at(self, values: Sequence[torch.Tensor]) -> None:
        for weight, data in zip(self._weights, values, strict=True):
            weight.data = data
