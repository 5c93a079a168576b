"""Where a router loses utility against the oracle."""

from typing import NamedTuple

import numpy as np

from disrouter.evaluation.fitted_routers import Decisions
from disrouter.pool.evidence import Evidence
from disrouter.routers import Weights
from disrouter.types import CAUSES, LOSSES

_TOO_DEAR, _AVOIDABLE, _HOPELESS = range(len(LOSSES))
_PASSED_ON, _OVERCONFIDENT, _NOT_ASKED = range(len(CAUSES))


class Losses(NamedTuple):
    """What each query lost, and why. `right` is queries × members."""

    lost: np.ndarray
    # Places in `LOSSES` and, for an answer that another would have got right, in `CAUSES`; or −1.
    kind: np.ndarray
    cause: np.ndarray
    right: np.ndarray


def losses(decided: Decisions, evidence: Evidence, formula: str) -> Losses:
    """Against the best of the answers that this router's members give.

    An agent that writes its own is judged by that; where it wrote none, by its base model's.
    """
    rows, routes = evidence.evaluation, decided.routes
    own = evidence.answers[routes.source].matrix("correct")
    right = np.where(np.isnan(own), rows.correct, own > 0)
    best = Weights.of(formula, decided.alpha).utility(right, rows.paid).max(1)
    lost, is_right = (best - decided.utility).round(12), decided.correct > 0
    kind = np.where(is_right, _TOO_DEAR, np.where(right.any(1), _AVOIDABLE, _HOPELESS))
    read = np.zeros_like(right) if routes.read is None else routes.read
    was_sure = read[np.arange(len(rows)), routes.model]
    cause = np.where(was_sure, _OVERCONFIDENT, _NOT_ASKED)
    cause = np.where((routes.asked & right).any(1), _PASSED_ON, cause)
    kind = np.where(is_right & (lost == 0), -1, kind)
    return Losses(lost, kind, np.where(kind == _AVOIDABLE, cause, -1), right)
