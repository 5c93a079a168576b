"""What the learned baselines share: their rows, and their tuning on calibration rows."""

from typing import Any, NamedTuple

import numpy as np

from disrouter.metrics.resampling import hold_out, standard_error
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Context, Observed, Outcomes, Router

_HELD_OUT_SHARE = 0.3
# Of many candidates, this many with the highest means are compared by `sure_lead`.
FINALISTS = 20


class Tuning(NamedTuple):
    """A decision rule: a query goes to the model with the highest trust × score + bonus."""

    trust: float
    bonus: np.ndarray

    def choose(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray((self.trust * scores + self.bonus).round(12).argmax(1))


class LearnedRouter(Router):
    """A baseline that trains on the training rows and is tuned on the calibration rows."""

    @property
    def can_refit(self) -> bool:
        return False  # Most train a network.

    def fit(self, train: Outcomes, calibration: Outcomes, context: Context) -> None:
        # The rows from which `best_single` chooses.
        self.reference = calibration
        if train is calibration:
            # Thresholds tuned on the rows that a scorer was trained on would be too trusting.
            held, rest = hold_out(train.groups, _HELD_OUT_SHARE, context.seed)
            if len(rest):
                train, calibration = train.take(rest), train.take(held)
        super().fit(train, calibration, context)

    def tuned(self, predicted: np.ndarray, weights: Weights) -> Tuning:
        """The best rule for `predicted`, which is each model's accuracy on each calibration row.

        Each model's level is set to its real mean utility. The predicted departures from it are
        shrunk by their regression slope. With no trust, that is the best single model.
        """
        rows = self.calibration
        level, usual = self.levels(weights), rows.row_weights @ predicted
        said, seen = (
            np.sqrt(rows.row_weights)[:, None] * (x - x.mean(1, keepdims=True))
            for x in (predicted - usual, rows.correct - rows.row_weights @ rows.correct)
        )
        slope = max((said * seen).sum() / ((said**2).sum() + 1e-12), 0.0) * weights.accuracy
        tunings = [Tuning(trust, level - trust * usual) for trust in (slope, slope / 2, 0.0)]
        return max(
            tunings, key=lambda t: round(rows.mean_utility(t.choose(predicted), weights), 12)
        )

    def levelled(self, weights: Weights) -> np.ndarray:
        """Each model's utility on each calibration row, shifted so that its mean is its level."""
        earned = self.calibration.utilities(weights)
        return np.asarray(earned - self.calibration.row_weights @ earned + self.levels(weights))

    def sure_lead(self, choice: np.ndarray, weights: Weights, extra_cost: Any = 0.0) -> float:
        """What these choices gain on the best single model, less one standard error.

        The best of many candidates is partly lucky, the more so the further it departs.
        """
        rows, earned = self.calibration, self.levelled(weights)
        leads = earned[np.arange(len(rows)), choice] - earned[:, self.levels(weights).argmax()]
        leads -= weights.cost * extra_cost
        error = standard_error(leads, rows.row_weights, rows.groups)
        return float(rows.row_weights @ leads - error)

    def levels(self, weights: Weights) -> np.ndarray:
        """Each model's mean utility, on the rows from which `best_single` chooses."""
        return np.asarray(self.reference.row_weights @ self.reference.utilities(weights))


def questions(rows: Observed) -> list[str]:
    return [] if rows.questions is None else rows.questions.tolist()


def thresholds(scores: np.ndarray, *also: float) -> np.ndarray:
    """Deciles: a finer search overfits a calibration split of a few hundred rows."""
    return np.unique([*np.quantile(scores, np.linspace(0.1, 0.9, 9)), *also])
