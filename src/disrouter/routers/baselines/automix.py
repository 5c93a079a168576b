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
        if self.free_check:
            return replace(signal, charge=1.0)  # Only the answer is paid for.
        return signal

    def _chain(self, weights: Weights) -> Chain:
        rows = self.calibration
        signal = self._checks(rows)

        def fit_gate(index: int, passing: np.ndarray, price: float) -> Gate:
            checks = signal.values[:, index]
            edges = np.unique(np.quantile(checks, np.arange(1, self.bins) / self.bins))
            # A value that many share, such as a sure Yes, is an edge, and gets a bin to itself.
            rows_on_edge = (checks[:, None] == edges).sum(0)
            common = edges[rows_on_edge > 1]

            def bin_of(values: np.ndarray) -> np.ndarray:
                return np.asarray(edges.searchsorted(values) + common.searchsorted(values, "right"))

            answering = weights.utility(rows.correct[:, index], 0) - price
            gains = passing - answering
            most_bins = 2 * len(edges) + 1
            gain_by_bin = np.bincount(bin_of(checks), gains * rows.row_weights, most_bins)
            return lambda values: gain_by_bin[bin_of(values)] <= 0

        return fit_backwards(rows, signal, weights, fit_gate)
