"""The simplest routers: the oracle, and those that ignore the query."""

import numpy as np
import pandas as pd

from disrouter.metrics.utility import Weights
from disrouter.routers.base import Observed, Outcomes, Router


class Oracle(Router):
    """The router that knows the outcomes: the best realised utility, and then the cheapest."""

    needs = frozenset()

    def route(self, queries: Observed, weights: Weights) -> np.ndarray:
        if not isinstance(queries, Outcomes):
            raise TypeError("the oracle needs the outcomes")
        return np.asarray(queries.utilities(weights).round(12).argmax(axis=1))


class Smallest(Router):
    """The router that always takes the cheapest model."""

    needs = frozenset()

    def route(self, queries: Observed, weights: Weights) -> np.ndarray:
        return np.zeros(len(queries), dtype=int)


class Largest(Router):
    """The router that always takes the most expensive model."""

    needs = frozenset()

    def route(self, queries: Observed, weights: Weights) -> np.ndarray:
        return np.full(len(queries), len(queries.models) - 1)


class Uniform(Router):
    """The router that takes a model at random."""

    needs = frozenset()

    def route(self, queries: Observed, weights: Weights) -> np.ndarray:
        rng = np.random.default_rng(self.context.seed)
        return rng.integers(len(queries.models), size=len(queries))


class BestSingle(Router):
    """The one model with the highest utility on the calibration rows."""

    needs = frozenset({"calibration"})

    def route(self, queries: Observed, weights: Weights) -> np.ndarray:
        return np.full(len(queries), self.calibration.best_single(weights))

    def describe(self, weights: Weights) -> dict[str, str]:
        best = self.calibration.best_single(weights)
        return {"chain": self.calibration.models[best]}


class BestPerBenchmark(BestSingle):
    """The best model for each benchmark, which it is told. An unseen one gets the best single."""

    def route(self, queries: Observed, weights: Weights) -> np.ndarray:
        rows = self.calibration
        utilities = pd.DataFrame(rows.utilities(weights))
        means = utilities.groupby(rows.benchmarks.to_numpy()).mean()
        best_by_benchmark = means.round(12).idxmax(axis="columns")
        choice = queries.benchmarks.map(best_by_benchmark)
        return np.asarray(choice.fillna(rows.best_single(weights)), dtype=int)

    def describe(self, weights: Weights) -> dict[str, str]:
        return {"told": "the benchmark"}
