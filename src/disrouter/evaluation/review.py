"""The review of a training: its agent against two controls, on rows that it was not trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from disrouter.agents import Agent
from disrouter.agents.calibrated import Control
from disrouter.metrics.assessment import auroc, auroc_groups, auroc_influence, mean_auroc
from disrouter.outcomes.evidence import SelfAssessment
from disrouter.tasks.splits import stem
from disrouter.types import Query

Judgement = Literal["better", "tie", "worse", "unknown"]
_Z = 1.96
# Training may cost an agent this much of its accuracy before that counts against it.
_TOLERATED_DROP = 0.05
# An agent that answers or rejects less often than this, when left to write, has not learned to.
LEAST_FOLLOWS_FORMAT = 0.9


class Estimate(NamedTuple):
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "unknown"
        if math.isnan(self.low):
            return f"{self.value:.3f}"
        return f"{self.value:.3f} ({self.low:.2f}, {self.high:.2f})"


@dataclass(frozen=True)
class Review:
    """AUROCs within benchmarks on held-out rows, and the agent's paired lead over each control.

    `control` is the untrained model's verdict, or chance if `control=false`. `length` takes a
    shorter question as the surer one.
    """

    judgement: Judgement
    reason: str
    rows: int
    auroc: Estimate
    control: Estimate
    length: Estimate
    over_control: Estimate
    over_length: Estimate

    @property
    def metrics(self) -> dict[str, float]:
        """The estimates as flat columns, such as `auroc`, `auroc_low` and `auroc_high`."""
        metrics = {}
        for name, estimate in vars(self).items():
            if isinstance(estimate, Estimate):
                metrics[name] = estimate.value
                metrics[f"{name}_low"] = estimate.low
                metrics[f"{name}_high"] = estimate.high
        return metrics

    @property
    def for_card(self) -> str:
        """The line that a model card gives it, in Markdown."""
        return (
            f"**Verdict: {self.reason}.** On {self.rows:,} held-out rows its AUROC is "
            f"{self.auroc}, and its control's is {self.control}."
        )


class _Auroc(NamedTuple):
    """An AUROC with what its DeLong variance is made from."""

    value: float
    # Each passage's part in its sampling error, after DeLong.
    influence: np.ndarray
    # DeLong's error is 0 for a few rows that happen to be in order. This is about one row's worth.
    least_error: float

    @property
    def estimate(self) -> Estimate:
        return Estimate(*mean_auroc([self.value], [float(self.influence @ self.influence)]))

    def lead(self, other: "_Auroc") -> Estimate:
        lead = self.value - other.value
        error = np.fmax(np.linalg.norm(self.influence - other.influence), self.least_error)
        return Estimate(lead, float(lead - _Z * error), float(lead + _Z * error))


def review(
    agent: Agent,
    held_out: Sequence[SelfAssessment],
    queries: Sequence[Query],
    history: Sequence[dict[str, float]] | None = None,
) -> Review | None:
    """Judges the agent by its assessment on `queries`. None if `held_out` lacks that.

    `history` has its training's metrics at each step, if it was trained.
    """
    by_name = {assessment.agent: assessment for assessment in held_out}
    assessed = by_name.get(agent.shown_name(agent.middle_signal))
    if assessed is None:
        return None
    control = by_name.get(Control.name)
    area = _within(assessed.confidence, assessed, queries)
    chance = _Auroc(0.5, np.zeros_like(area.influence), 0.0)
    untrained = _within(control.confidence, control, queries) if control else chance
    length = _within(-np.asarray(assessed.lengths), assessed, queries)
    # A control that ranks the wrong way round is no bar to clear.
    if control and untrained.value >= chance.value:
        judgement, reason = _judge(
            agent, assessed, area, untrained, "its untrained control", history
        )
    else:
        judgement, reason = _judge(agent, assessed, area, chance, "chance", history)
    return Review(
        judgement,
        reason,
        rows=len(queries),
        auroc=area.estimate,
        control=untrained.estimate,
        length=length.estimate,
        over_control=area.lead(untrained),
        over_length=area.lead(length),
    )


def _judge(
    agent: Agent,
    assessed: SelfAssessment,
    area: _Auroc,
    rival: _Auroc,
    rival_name: str,
    history: Sequence[dict[str, float]] | None,
) -> tuple[Judgement, str]:
    """The judgement and its reason. The first rule that applies decides."""
    if assessed.follows_format < LEAST_FOLLOWS_FORMAT:
        return "worse", (
            f"it has not learned the task, since only {assessed.follows_format:.1%} of its "
            "unforced replies answer or reject"
        )
    drop = _lost_accuracy(assessed)
    if drop:
        return "worse", f"its answers are worse than the untrained model's by {drop:.0%}"
    lead = area.lead(rival)
    if lead.low > 0:
        return "better", f"it is better than {rival_name}"
    if history is not None and agent.diverged(history):
        return "worse", "its training diverged, which leaves it worse than untrained"
    # Confidences that are all 0 or all 1 can be right, where the model's answers are too.
    if math.isnan(lead.value):
        return "unknown", "its held-out answers are all right or all wrong"
    if history is not None and not np.ptp(assessed.confidence):
        return "worse", "it gives every query the same confidence"
    # One standard error, since a false alarm costs less than a bad agent in a pool.
    standard_error = (lead.high - lead.value) / _Z
    if lead.value < -standard_error:
        return "worse", f"it is worse than {rival_name}"
    if area.value < 0.5:
        return "worse", "its AUROC is under one half"
    return "tie", f"it is not clearly better than {rival_name}"


def _within(score: np.ndarray, assessment: SelfAssessment, queries: Sequence[Query]) -> _Auroc:
    """The mean of the benchmarks' AUROCs, over the rows whose outcome is known."""
    known = np.flatnonzero(_known(assessment))
    correct = assessment.correct
    influence = np.zeros(len(queries))
    groups = auroc_groups(correct[known], np.array([q.benchmark for q in queries])[known])
    areas = []
    for group in groups:
        rows = known[group]
        areas.append(auroc(score[rows], correct[rows]))
        influence[rows] = auroc_influence(score[rows], correct[rows]) / len(groups)
    passages = np.unique([stem(q) if q.context else q.id for q in queries], return_inverse=True)[1]
    rarer = max(min(correct[known].sum(), (~correct[known]).sum()), 1)
    return _Auroc(float(np.mean(areas)), np.bincount(passages, influence), 0.5 / rarer)


def _lost_accuracy(assessment: SelfAssessment) -> float:
    """How far its answers fall short of the base model's; 0 unless that is large and clear."""
    if assessment.base_correct is None:
        return 0.0
    lost = (assessment.base_correct.astype(int) - assessment.correct)[_known(assessment)]
    clear = lost.mean() > max(_Z * lost.std() / math.sqrt(len(lost)), _TOLERATED_DROP)
    return float(lost.mean()) if clear else 0.0


def _known(assessment: SelfAssessment) -> np.ndarray:
    everywhere = np.ones(len(assessment.correct), dtype=bool)
    return everywhere if assessment.forced is None else assessment.forced
