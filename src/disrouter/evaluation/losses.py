"""Where a router loses utility against the oracle."""

from typing import NamedTuple

import numpy as np

from disrouter.evaluation.fitted_routers import Decisions
from disrouter.outcomes.evidence import Evidence
from disrouter.routers import Weights
from disrouter.types import CAUSES, LOSSES

_TOO_EXPENSIVE, _AVOIDABLE, _HOPELESS = range(len(LOSSES))
_PASSED_ON, _OVERCONFIDENT, _NOT_ASKED = range(len(CAUSES))


class Losses(NamedTuple):
    """What each query lost, and why. `right` is queries × members: the best answers, unless 0."""

    lost: np.ndarray
    # Places in `LOSSES` and, for an answer that another would have got right, in `CAUSES`; or −1.
    kind: np.ndarray
    cause: np.ndarray
    right: np.ndarray


def losses(decided: Decisions, evidence: Evidence, formula: str) -> Losses:
    """Against the best of the answers that this router's members give.

    A trained agent is judged by its answer; where it wrote none, by its base model's.
    """
    rows = evidence.evaluation
    routes = decided.routes
    queries = np.arange(len(rows))
    agents_scores = evidence.answers[routes.source].matrix("correct")
    scores = np.where(np.isnan(agents_scores), rows.correct, agents_scores)
    earned = Weights.of(formula, decided.alpha).utility(scores, rows.paid)
    lost = (earned.max(1) - decided.utility).round(12)

    has_credit = decided.correct > 0
    better = scores > decided.correct[:, None]
    # A partly right answer is a fault only where the oracle would pay for a better one.
    oracles_choice = earned.round(12).argmax(1)
    is_avoidable = np.where(has_credit, better[queries, oracles_choice], better.any(1))
    kind = np.where(has_credit, _TOO_EXPENSIVE, _HOPELESS)
    kind[is_avoidable] = _AVOIDABLE
    kind[has_credit & (lost == 0)] = -1

    cause = np.full(len(rows), _NOT_ASKED)
    if routes.signal and routes.read is not None:
        # A router may keep an unsure member's answer, where no other seems worth its cost.
        is_sure = routes.read & (routes.signal.values >= 0.5)
        cause[is_sure[queries, routes.model]] = _OVERCONFIDENT
    cause[(routes.asked & better).any(1)] = _PASSED_ON
    cause[kind != _AVOIDABLE] = -1

    right = (scores > 0) & (scores == scores.max(1, keepdims=True))
    return Losses(lost, kind, cause, right)
