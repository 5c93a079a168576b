"""How a cascade stored in formats 1 to 3 meets a target. It must go on deciding as it did."""

from collections.abc import Sequence
from itertools import pairwise

from disrouter.metrics.curves import frontier
from disrouter.metrics.scopes import scored_weights
from disrouter.routers.fitted import FittedRouter
from disrouter.routers.tradeoff import Mix, at_price, prices_of


class FormerTradeoff:
    """The Pareto frontier on the rows that the router was fitted on, with no margin."""

    def __init__(self, fitted: FittedRouter, unscored: Sequence[str]) -> None:
        rows = fitted.calibration
        self.rows = rows
        shares = scored_weights(rows.benchmarks, unscored)
        # The prices that give each point, which is a cost and an accuracy.
        alike: dict[tuple[float, float], list[float]] = {}
        for price in prices_of(fitted):
            correct, cost = rows.score(fitted.route(rows, at_price(fitted, price)))
            point = round(float(shares @ cost), 12), round(float(shares @ correct), 12)
            alike.setdefault(point, []).append(price)
        self._price = {point: prices[len(prices) // 2] for point, prices in alike.items()}
        cheapest = min(alike, key=lambda point: (point[0], -point[1]))
        self._hull = frontier(list(alike), cheapest, max(alike)[0] + 1)[:-1]
        self._best_accuracy = float((shares @ rows.correct).max())

    def mix(self, target: str, value: float) -> Mix:
        """For a target out of reach, the setting that comes nearest."""
        if target == "budget":
            axis = 0
            wanted = value
            shortfall = self._hull[0][axis] - wanted
        else:
            axis = 1
            wanted = value * self._best_accuracy
            shortfall = wanted - self._hull[-1][axis]
        holds = shortfall <= 1e-9
        for low, high in pairwise(self._hull):
            if wanted < high[axis]:
                share = max((wanted - low[axis]) / (high[axis] - low[axis]), 0.0)
                return Mix(self._price[low], self._price[high], share, holds)
        price = self._price[self._hull[-1]]
        return Mix(price, price, 0.0, holds)
