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

import torch

from disrouter.config import RlSettings
from disrouter.engines.base import in_order
from disrouter.engines.follow_up import with_follow_ups
from disrouter.engines.hf.codec import Tokens
from disrouter.engines.hf.model import LoadedModel
from disrouter.grading import Grader
from disrouter.hashing import derive_seed
from disrouter.training.loop import Metrics, Objective, micro_batches
from disrouter.training.losses import kl_divergence, sum_by_row
from disrouter.types import Example, Probe, Query, Reply, Request

__all__ = ["reinforce"]

# The KL penalty is estimated on one example in this many. Reading an answer under two policies
# costs several times what its verdict does.
_KL_STRIDE = 4


@dataclass(frozen=True)
class Episode:
    """One RL example: a query in a scenario, with the reward for rejecting it.

    `request` continues the probe's `yes`. Each `group` gets curves of its own. `p` is the query's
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
    log_probs = torch.nn.functional.logsigmoid(torch.where(answers, 1, -1) * margins[:, None])
    return (leave_one_out(answers * gains[:, None]) * log_probs).mean(1)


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
    size, reference = settings.batch_size, _ReferencePolicy(model)

    def write(requests: list[Request]) -> list[Reply]:
        return in_order(model.generate(requests))

    if not replies:
        requests = [episode.request for episode in episodes]
        replies = with_follow_ups(requests, write(requests), write)
    grades = grade([reply.text for reply in replies], [episode.query for episode in episodes])
    rewards = torch.tensor([right for _, right in grades]).float()

    def step(index: int) -> Metrics:
        chosen = slice(index * size, (index + 1) * size)
        batch, answering = episodes[chosen], rewards[chosen]
        rejecting = torch.tensor([episode.rejection_reward for episode in batch])
        importance = torch.tensor([episode.weight for episode in batch])
        uniforms = None
        if settings.rollouts:
            stream = torch.Generator().manual_seed(derive_seed(seed, index))
            uniforms = torch.rand(len(batch), settings.rollouts, generator=stream)

        # A row is read up to its verdict, or through its answer if it is in the KL sample.
        sampled = _kl_sample(batch, index)
        answers = [
            model.codec.plain(f"{e.probe.yes} {reply.text}")[: e.request.max_new_tokens]
            if row in sampled
            else ()
            for row, (e, reply) in enumerate(zip(batch, replies[chosen], strict=True))
        ]
        prompts = [
            model.codec.encode(e.probe.prompt, len(a)) for e, a in zip(batch, answers, strict=True)
        ]
        lengths = [len(p) + len(a) for p, a in zip(prompts, answers, strict=True)]
        margins, kl, total = torch.zeros(len(batch)), torch.full([len(batch)], math.nan), 0.0
        for rows in micro_batches(model, lengths):
            held = [row for row in rows if row in sampled]
            before = reference.read([prompts[i] for i in held], [answers[i] for i in held])
            hidden = model.network.read([prompts[i] for i in rows], [answers[i] for i in rows])
            counts = [len(answers[row]) + 1 for row in rows]
            states = dict(zip(rows, hidden.values.split(counts), strict=True))
            firsts = torch.stack([states[row][0] for row in rows])
            own = model.network.head.margins(firsts, model.sides([batch[i].probe for i in rows]))
            gains, own = (answering - rejecting)[rows], own.cpu()
            earned = reward_surrogate(own, gains, None if uniforms is None else uniforms[rows])
            loss = -importance[rows] @ earned / len(batch)
            if held:
                now = [states[row] for row in held]
                drift = kl_divergence(model.network.head, torch.cat(now), before)
                drift = sum_by_row(drift, list(map(len, now))).cpu()
                loss = loss + settings.kl * importance[held] @ drift / len(sampled)
                kl[held] = drift.detach()
            loss.backward()
            margins[rows], total = own.detach(), total + loss.item()

        curves = {
            "reward": torch.where(margins >= 0, answering, rejecting),
            "reward_always_answering": answering,
            "reward_always_rejecting": rejecting,
            "kl": kl,
            "answer_rate": (margins >= 0).float(),
        }
        return _by_group(curves, importance, batch) | {"loss": total, "tokens": sum(lengths)}

    examples = list(map(_example, episodes, replies, rewards.tolist()))
    return Objective(math.ceil(len(episodes) / size), settings.learning_rate, step, examples)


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
    return sorted(range(len(batch)), key=lambda row: batch[row].group)[step % stride :: stride]


def _by_group(
    curves: dict[str, torch.Tensor], importance: torch.Tensor, batch: Sequence[Episode]
) -> Metrics:
    """Each curve's weighted mean, over the batch and over each group. NaN rows are left out."""
    groups = {"": torch.ones(len(batch), dtype=torch.bool)}
    groups |= {f"{e.group}/": torch.tensor([x.group == e.group for x in batch]) for e in batch}
    return {
        f"{prefix}{name}": float((values * importance)[rows].sum() / importance[rows].sum())
        for prefix, inside in groups.items()
        for name, values in curves.items()
        if (rows := inside & ~values.isnan()).any()
    }


class _ReferencePolicy:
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
