"""What the learned baselines share: their rows, and their tuning on calibration rows."""

from typing import NamedTuple

import numpy as np

from disrouter.metrics.utility import Weights
from disrouter.routers.base import Context, Observed, Outcomes, Router

_HELD_OUT_SHARE = 0.3
# The price of cost, as a multiple of the utility's own.
_PRICE_SCALES = (1.0, 0.7, 1.4, 0.5, 2.0, 0.25, 4.0, 0.0, 16.0, 1e6)


class Tuning(NamedTuple):
    """A query goes to the model with the highest trust × score + bonus."""

    trust: float
    bonus: np.ndarray

    def choose(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray((self.trust * scores + self.bonus).round(12).argmax(1))


class LearnedRouter(Router):
    def fit(self, train: Outcomes, calibration: Outcomes, context: Context) -> None:
        # The rows from which `best_single` chooses.
        self.reference = calibration
        if train is calibration and len(train) > 1:
            # Thresholds tuned on the rows that a scorer was trained on would be too trusting.
            order = np.random.default_rng(context.seed).permutation(len(train))
            held = max(1, round(_HELD_OUT_SHARE * len(train)))
            train, calibration = train.take(order[held:]), train.take(order[:held])
        super().fit(train, calibration, context)

    def tuned(self, predicted: np.ndarray, weights: Weights) -> Tuning:
        """For a prediction of each model's accuracy on each calibration row.

        Each model's level is set to its real mean utility, and only the departures from it are
        trusted, as far as they predict. With no trust, that is the best single model.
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

    def levels(self, weights: Weights) -> np.ndarray:
        return np.asarray(self.reference.row_weights @ self.reference.utilities(weights))


def questions(rows: Observed) -> list[str]:
    return [] if rows.questions is None else rows.questions.tolist()


def thresholds(scores: np.ndarray, *also: float) -> np.ndarray:
    """Deciles: a finer search overfits a calibration split of a few hundred rows."""
    return np.unique([*np.quantile(scores, np.linspace(0.1, 0.9, 9)), *also])


def tuned_price(scores: np.ndarray, rows: Outcomes, weights: Weights) -> np.ndarray:
    """For your own router: what to subtract from each score so that the highest earns most."""
    prices: list[np.ndarray] = [scale * weights.cost * rows.costs for scale in _PRICE_SCALES]
    return max(prices, key=lambda price: rows.mean_utility((scores - price).argmax(1), weights))
