"""Chooses a router's setting for a budget, or for an accuracy to keep, on its calibration rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from disrouter.metrics.curves import frontier
from disrouter.metrics.scopes import scored_weights
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Outcomes, Router, Routes
from disrouter.routers.simple import Oracle

# The accuracy that a unit of cost is worth: the paper's α, carried on until only cost counts.
_PRICES = (*(step / 20 for step in range(21)), 1.25, 1.5, 2.0, 3.0, 5.0, 10.0, 30.0, 100.0, 1e6)
_FEW_PRICES = (0.0, 0.2, 0.5, 0.8, 1e6)


def at_price(price: float) -> Weights:
    """The weights under which a unit of cost is worth `price` in accuracy."""
    return Weights(1.0, price) if price <= 1 else Weights(1 / price, 1.0)


@dataclass(frozen=True)
class Mix:
    """A random mix of two settings: a `share` of the queries takes the one that spends more."""

    cheaper: float
    dearer: float
    share: float


def cost_and_accuracy(
    router: Router, rows: Outcomes, weights: Weights, shares: np.ndarray | None = None
) -> tuple[float, float]:
    """The router's mean cost and accuracy on rows whose outcomes are known."""
    shares = rows.row_weights if shares is None else shares
    routes = router.route(rows if type(router) is Oracle else rows.blinded(), weights)
    if not isinstance(routes, Routes):
        routes = Routes.direct(np.asarray(routes), len(rows.models))
    correct = rows.correct if routes.source == "base" else rows.own_correct[routes.source]
    cost = shares @ routes.cost(rows.paid)
    accuracy = shares @ correct[np.arange(len(rows)), routes.model]
    return round(float(cost), 12), round(float(accuracy), 12)


class Tradeoff:
    """A fitted router's Pareto frontier of cost and accuracy on `rows`, over all prices of cost.

    A target is for the benchmarks that are scored, so the `unscored` ones have no say in it.
    """

    def __init__(self, router: Router, rows: Outcomes, unscored: Sequence[str] = ()) -> None:
        shares = scored_weights(rows.benchmarks, unscored)
        alike: dict[tuple[float, float], list[float]] = {}
        for price in _PRICES if router.refits_cheaply else _FEW_PRICES:
            point = cost_and_accuracy(router, rows, at_price(price), shares)
            alike.setdefault(point, []).append(price)
        self._price = {point: own[len(own) // 2] for point, own in alike.items()}
        cheapest = min(alike, key=lambda point: (point[0], -point[1]))
        self._hull = frontier(list(alike), cheapest, max(alike)[0] + 1)[:-1]
        self._best_member = float((shares @ rows.correct).max())

    def reaches(self, target: str, value: float) -> bool:
        if target == "budget":
            return self._hull[0][0] <= value + 1e-9
        return self._hull[-1][1] >= value * self._best_member - 1e-9

    def mix(self, target: str, value: float) -> Mix:
        """For a target out of reach, the setting that comes nearest."""
        axis, wanted = (0, value) if target == "budget" else (1, value * self._best_member)
        for low, high in pairwise(self._hull):
            if wanted < high[axis]:
                share = max((wanted - low[axis]) / (high[axis] - low[axis]), 0.0)
                return Mix(self._price[low], self._price[high], share)
        return Mix(self._price[self._hull[-1]], self._price[self._hull[-1]], 0.0)
