"""What the learned baselines share: their rows, and their tuning on calibration rows."""

import numpy as np

from disrouter.metrics.utility import Weights
from disrouter.routers.base import Context, Observed, Outcomes, Router

_HELD_OUT_SHARE = 0.3
# Nearest to 1 first, so that a tie keeps the utility's own price.
_PRICE_SCALES = (1.0, 0.7, 1.4, 0.5, 2.0, 0.25, 4.0, 0.0, 16.0, 1e6)


class LearnedRouter(Router):
    def fit(self, train: Outcomes, calibration: Outcomes, context: Context) -> None:
        if train is calibration and len(train) > 1:
            # Thresholds tuned on the rows that a scorer was trained on would be too trusting.
            order = np.random.default_rng(context.seed).permutation(len(train))
            held = max(1, round(_HELD_OUT_SHARE * len(train)))
            train, calibration = train.take(order[held:]), train.take(order[:held])
        super().fit(train, calibration, context)


def questions(rows: Observed) -> list[str]:
    return [] if rows.questions is None else rows.questions.tolist()


def thresholds(scores: np.ndarray) -> np.ndarray:
    """Deciles: a finer search overfits a calibration split of a few hundred rows."""
    return np.unique(np.quantile(scores, np.linspace(0.1, 0.9, 9)))


def tuned_price(scores: np.ndarray, rows: Outcomes, weights: Weights) -> np.ndarray:
    """What to subtract from each model's score so that taking the highest earns most on `rows`."""
    prices: list[np.ndarray] = [scale * weights.cost * rows.costs for scale in _PRICE_SCALES]
    return max(prices, key=lambda price: rows.mean_utility((scores - price).argmax(1), weights))
