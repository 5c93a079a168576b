"""AutoMix (Aggarwal et al., 2023): a model checks its own answer, and escalates where that pays."""

import numpy as np
from pydantic.dataclasses import dataclass

from disrouter.config import STRICT, Count
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Observed, Router, Routes
from disrouter.routers.chain import Chain, Gate, fit_backwards


@dataclass(config=STRICT)
class AutoMix(Router):
    bins: Count = 5

    needs = frozenset({"calibration", "self_check"})

    def route(self, queries: Observed, weights: Weights) -> Routes:
        return self._chain(weights).route(queries.signals["self_check"])

    def describe(self, weights: Weights) -> dict[str, str]:
        return {"chain": self._chain(weights).label(self.calibration.models)}

    def _chain(self, weights: Weights) -> Chain:
        rows = self.calibration
        signal = rows.signals["self_check"]

        def fit_gate(index: int, passing: np.ndarray, price: float) -> Gate:
            checks = signal.values[:, index]
            edges = np.unique(np.quantile(checks, np.arange(1, self.bins) / self.bins))
            gains = passing - (weights.utility(rows.correct[:, index], 0) - price)
            by_bin = np.bincount(
                np.searchsorted(edges, checks), gains * rows.row_weights, len(edges) + 1
            )
            return lambda values: by_bin[np.searchsorted(edges, values)] <= 0

        return fit_backwards(rows, signal.charge, signal.values, weights, fit_gate)
