"""Where a router loses utility against the oracle."""

import numpy as np

from disrouter.evaluation.fitted_routers import Decisions
from disrouter.routers import Outcomes, Weights
from disrouter.types import LOSSES

_TOO_DEAR, _AVOIDABLE, _HOPELESS = range(len(LOSSES))


def losses(decided: Decisions, rows: Outcomes, formula: str) -> tuple[np.ndarray, np.ndarray]:
    """What each query lost, and its kind as a place in `LOSSES`; −1 if it was right and lost none.

    A right answer can only have cost too much. A wrong one either could have been right, or could
    not, and then lost only what was spent on it.
    """
    best = rows.utilities(Weights.of(formula, decided.alpha)).max(1)
    lost, right = (best - decided.utility).round(12), decided.correct > 0
    anyone = rows.correct.any(1)
    kind = np.where(anyone, np.where(right, _TOO_DEAR, _AVOIDABLE), _HOPELESS)
    return lost, np.where(right & (lost == 0), -1, kind)
