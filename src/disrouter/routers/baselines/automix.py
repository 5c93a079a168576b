"""AutoMix (Aggarwal et al., 2023): a model checks its own answer, and escalates where that pays."""

from dataclasses import replace

import numpy as np
from pydantic.dataclasses import dataclass

from disrouter.config import STRICT, Count
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Observed, Router, Routes, Signal
from disrouter.routers.chain import Chain, Gate, fit_backwards


@dataclass(config=STRICT)
class AutoMix(Router):
    """A cascade that escalates by binned self-verification. With `free_check`, that is free."""

    bins: Count = 5
    free_check: bool = False

    needs = frozenset({"calibration", "self_check"})

    def route(self, queries: Observed, weights: Weights) -> Routes:
        return self._chain(weights).route(self._checks(queries))

    def describe(self, weights: Weights) -> dict[str, str]:
        return {"chain": self._chain(weights).label(self.calibration.models)}

    def _checks(self, rows: Observed) -> Signal:
        signal = rows.signals["self_check"]
        return replace(signal, charge=1.0) if self.free_check else signal

    def _chain(self, weights: Weights) -> Chain:
        rows = self.calibration
        signal = self._checks(rows)

        def fit_gate(index: int, passing: np.ndarray, price: float) -> Gate:
            checks = signal.values[:, index]
            edges = np.unique(np.quantile(checks, np.arange(1, self.bins) / self.bins))
            gains = passing - (weights.utility(rows.correct[:, index], 0) - price)

            def bin_of(values: np.ndarray) -> np.ndarray:
                # A value that many share, such as a sure Yes, is an edge, and gets a bin to itself.
                shared = edges[(checks[:, None] == edges).sum(0) > 1]
                return np.asarray(edges.searchsorted(values) + shared.searchsorted(values, "right"))

            by_bin = np.bincount(bin_of(checks), gains * rows.row_weights, 2 * len(edges) + 1)
            return lambda values: by_bin[bin_of(values)] <= 0

        return fit_backwards(rows, signal, weights, fit_gate)
