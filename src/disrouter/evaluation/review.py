"""The verdict on a training: its agent against two controls, on rows that it was not trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from disrouter.agents import Agent
from disrouter.agents.calibrated import Control
from disrouter.metrics.assessment import auroc, auroc_groups, auroc_influence, mean_auroc
from disrouter.outcomes.evidence import SelfAssessment
from disrouter.pool.inference import MemberResults
from disrouter.tasks.splits import stem
from disrouter.types import Query

Outcome = Literal["better", "tie", "worse", "unknown"]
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

    outcome: Outcome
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
        return {
            name + suffix: number
            for name, estimate in vars(self).items()
            if isinstance(estimate, Estimate)
            for suffix, number in zip(("", "_low", "_high"), estimate, strict=True)
        }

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


def review(agent: Agent, outcomes: MemberResults, queries: Sequence[Query]) -> Review | None:
    """Judges the agent by `outcomes.held_out`, which is on `queries`. None if that lacks it."""
    assessed = {assessment.agent: assessment for assessment in outcomes.held_out}
    if (own := assessed.get(agent.shown_name(agent.middle_signal))) is None:
        return None
    control = assessed.get(Control.name)
    area = _within(own.confidence, own, queries)
    chance = _Auroc(0.5, np.zeros_like(area.influence), 0.0)
    untrained = _within(control.confidence, control, queries) if control else chance
    length = _within(-np.asarray(own.lengths), own, queries)
    # A control that ranks the wrong way round is no bar to clear.
    if control and untrained.value >= chance.value:
        lead, rival = area.lead(untrained), "its untrained control"
    else:
        lead, rival = area.lead(chance), "chance"
    trained = outcomes.adapters.get(agent.name)
    # Verdicts that are all 0 or all 1 can be right, where the model's answers are too.
    flat = not np.ptp(own.confidence) and not math.isnan(lead.value)
    outcome: Outcome
    if own.follows_format < LEAST_FOLLOWS_FORMAT:
        outcome = "worse"
        reason = (
            f"it has not learned the task, since only {own.follows_format:.1%} of its unforced "
            "replies answer or reject"
        )
    elif drop := _lost_accuracy(own):
        outcome, reason = "worse", f"its answers are worse than the untrained model's by {drop:.0%}"
    elif lead.low > 0:
        outcome, reason = "better", f"it is better than {rival}"
    elif trained and agent.diverged(trained.manifest.history):
        outcome, reason = "worse", "its training diverged, which leaves it worse than untrained"
    elif trained and flat:
        outcome, reason = "worse", "it gives every query the same confidence"
    elif math.isnan(lead.value):
        outcome, reason = "unknown", "its held-out answers are all right or all wrong"
    # One standard error, since a false alarm costs less than a bad agent in a pool.
    elif lead.value < -(lead.high - lead.value) / _Z:
        outcome, reason = "worse", f"it is worse than {rival}"
    elif area.value < chance.value:
        outcome, reason = "worse", "its AUROC is under one half"
    else:
        outcome, reason = "tie", f"it is not clearly better than {rival}"
    estimates = area.estimate, untrained.estimate, length.estimate
    return Review(
        outcome, reason, len(queries), *estimates, area.lead(untrained), area.lead(length)
    )


def _within(score: np.ndarray, assessment: SelfAssessment, queries: Sequence[Query]) -> _Auroc:
    """The mean of the benchmarks' AUROCs, over the rows whose outcome is known."""
    known = np.flatnonzero(_known(assessment))
    correct, influence = assessment.correct, np.zeros(len(queries))
    groups = auroc_groups(correct[known], np.array([q.benchmark for q in queries])[known])
    areas = []
    for rows in (known[group] for group in groups):
        areas.append(auroc(score[rows], correct[rows]))
        influence[rows] = auroc_influence(score[rows], correct[rows]) / len(groups)
    passages = np.unique([stem(q) if q.context else q.id for q in queries], return_inverse=True)[1]
    rarer = max(min(correct[known].sum(), (~correct[known]).sum()), 1)
    return _Auroc(float(np.mean(areas)), np.bincount(passages, influence), 0.5 / rarer)


def _lost_accuracy(assessment: SelfAssessment) -> float:
    """How far its own answers fall short of the base model's; 0 unless that is large and clear."""
    if assessment.base_correct is None:
        return 0.0
    lost = (assessment.base_correct.astype(int) - assessment.correct)[_known(assessment)]
    clear = lost.mean() > max(_Z * lost.std() / math.sqrt(len(lost)), _TOLERATED_DROP)
    return float(lost.mean()) if clear else 0.0


def _known(assessment: SelfAssessment) -> np.ndarray:
    everywhere = np.ones(len(assessment.correct), dtype=bool)
    return everywhere if assessment.forced is None else assessment.forced
