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
        self._best_single_rows = calibration
        if train is calibration:
            # Thresholds tuned on the rows that a scorer was trained on would be too trusting.
            held, rest = hold_out(train.groups, _HELD_OUT_SHARE, context.seed)
            if len(rest):
                calibration = train.take(held)
                train = train.take(rest)
        super().fit(train, calibration, context)

    def tuned(self, predicted: np.ndarray, weights: Weights) -> Tuning:
        """The best rule for `predicted`, which is each model's accuracy on each calibration row.

        Each model's level is set to its real mean utility. The predicted departures from it are
        shrunk by their regression slope. With no trust, that is the best single model.
        """
        rows = self.calibration
        levels = self.levels(weights)
        mean_predicted = rows.row_weights @ predicted
        mean_correct = rows.row_weights @ rows.correct
        predicted_leads = _weighted_leads(predicted - mean_predicted, rows.row_weights)
        real_leads = _weighted_leads(rows.correct - mean_correct, rows.row_weights)
        slope = (predicted_leads * real_leads).sum() / ((predicted_leads**2).sum() + 1e-12)
        most_trust = max(slope, 0.0) * weights.accuracy

        tunings = []
        for trust in (most_trust, most_trust / 2, 0.0):
            tunings.append(Tuning(trust, bonus=levels - trust * mean_predicted))

        def utility(tuning: Tuning) -> float:
            return round(rows.mean_utility(tuning.choose(predicted), weights), 12)

        return max(tunings, key=utility)

    def levelled(self, weights: Weights) -> np.ndarray:
        """Each model's utility on each calibration row, shifted so that its mean is its level."""
        earned = self.calibration.utilities(weights)
        return np.asarray(earned - self.calibration.row_weights @ earned + self.levels(weights))

    def sure_lead(self, choice: np.ndarray, weights: Weights, extra_cost: Any = 0.0) -> float:
        """What these choices gain on the best single model, less one standard error.

        The best of many candidates is partly lucky, the more so the further it departs.
        """
        rows = self.calibration
        earned = self.levelled(weights)
        best_single = self.levels(weights).argmax()
        leads = earned[np.arange(len(rows)), choice] - earned[:, best_single]
        leads -= weights.cost * extra_cost
        error = standard_error(leads, rows.row_weights, rows.groups)
        return float(rows.row_weights @ leads - error)

    def levels(self, weights: Weights) -> np.ndarray:
        """Each model's mean utility, on the rows from which `best_single` chooses."""
        rows = self._best_single_rows
        return np.asarray(rows.row_weights @ rows.utilities(weights))


def _weighted_leads(departures: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """Each model's lead over the mean of all on each query, scaled for weighted least squares."""
    leads = departures - departures.mean(1, keepdims=True)
    return np.asarray(np.sqrt(row_weights)[:, None] * leads)


def questions(rows: Observed) -> list[str]:
    if rows.questions is None:
        return []
    return list(rows.questions.tolist())


def thresholds(scores: np.ndarray, *also: float) -> np.ndarray:
    """Deciles: a finer search overfits a calibration split of a few hundred rows."""
    deciles = np.quantile(scores, np.linspace(0.1, 0.9, 9))
    return np.unique(list(deciles) + list(also))
