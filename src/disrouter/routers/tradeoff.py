"""Chooses a router's setting for a budget, or for an accuracy to keep, so that it holds.

A setting is a price: the accuracy that a unit of cost is worth. The settings form a path, from the
safest for the target to the boldest, with random mixes between neighbours. Each is tested on the
router's held-out scores with a normal bound, and the last before the first failure is taken. Such
fixed-sequence testing needs no correction for their number.

The bound can waste part of a budget. Near a setting at which the router changes its mind, the folds
may spend far more than the final fit, and the bound must allow for both. A random mix of two
members has no fit, and at fixed costs needs no margin. So that mix is taken unless the router's
mix beats it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri

from disrouter.metrics.curves import frontier
from disrouter.metrics.resampling import UNSEEN, standard_error
from disrouter.metrics.scopes import scored_weights
from disrouter.metrics.utility import Weights
from disrouter.routers.base import RouteScores
from disrouter.routers.fitted import FittedRouter
from disrouter.routers.simple import BestSingle, Largest, Oracle, Smallest, Uniform

# The accuracy that a unit of cost is worth: the paper's α, carried on until only cost counts.
_ALPHAS = tuple(step / 20 for step in range(21))
_PRICES = (*_ALPHAS, 1.25, 1.5, 2.0, 3.0, 5.0, 10.0, 30.0, 100.0, 1e6)
_FEW_PRICES = (0.0, 0.2, 0.5, 0.8, 1e6)
# The share of the allowed risk that the bound takes. The rest is for what it cannot see: how the
# final fit differs from the folds', which moves accuracy more than cost.
_RISK_SHARE = {"budget": 1 / 2, "keep": 1 / 4}
# These are there to be compared with, so the members' mix never replaces them.
_FIXED_ROUTERS = (Oracle, Smallest, Largest, Uniform)
_ROUNDING = 1e-9


def at_price(fitted: FittedRouter, price: float, member: str = "") -> Weights:
    """The weights under which a unit of cost is worth `price` in accuracy, or `member` answers.

    A target is tested anyway, so only the most accurate setting, at a price of 0, is safeguarded.
    """
    if price <= 1:
        weights = Weights(accuracy=1.0, cost=price)
    else:
        weights = Weights(accuracy=1 / price, cost=1.0)
    if member:
        return weights.only_for(member)
    if price == 0:
        return fitted.guarded(weights)
    return weights


def prices_of(fitted: FittedRouter) -> Sequence[float]:
    if fitted.router.refits_cheaply:
        return _PRICES
    return _FEW_PRICES


@dataclass(frozen=True)
class Mix:
    """A random mix of two settings: a `share` of the queries takes the one that spends more."""

    # The prices of the setting that spends less and of the one that spends more, under the names
    # that targets.csv has for them.
    cheaper: float
    dearer: float
    share: float
    # Whether the target is shown to hold. If not, the rows that would show it, or 0 if none would.
    holds: bool = True
    rows_needed: int = 0
    # Where it is a mix of two members, with no routing: the best single model at each price.
    cheaper_member: str = ""
    dearer_member: str = ""

    @property
    def sides(self) -> list[tuple[float, str]]:
        """The price and the member of the cheaper setting, and of the more expensive one."""
        return [(self.cheaper, self.cheaper_member), (self.dearer, self.dearer_member)]

    def of(self, cheaper: np.ndarray, dearer: np.ndarray) -> np.ndarray:
        """The expectation of what each setting gives."""
        return np.asarray(cheaper + self.share * (dearer - cheaper))

    def warning(self, target: str, value: float, rows: int) -> str | None:
        if self.holds:
            return None
        if not self.rows_needed:
            return f"No setting reaches {target}={value:g}, so the nearest is used."
        return (
            f"{rows:,} calibration rows are too few to be sure of {target}={value:g}, so the "
            f"safest setting is used. About {self.rows_needed:,} would do."
        )


class _Setting(NamedTuple):
    """A price and any member, with each row's scores when held out, and under the final fit."""

    price: float
    member: str
    held_out: RouteScores
    final: RouteScores

    def mixed_with(self, expensive: "_Setting", share: float) -> Mix:
        return Mix(
            cheaper=self.price,
            dearer=expensive.price,
            share=share,
            cheaper_member=self.member,
            dearer_member=expensive.member,
        )

    def alone(self) -> Mix:
        return self.mixed_with(self, 0.0)


class Tradeoff:
    """A fitted router's settings, from which a target takes the boldest that is safe.

    A target should hold with probability `confidence` on `future_rows` further queries. It is for
    the benchmarks that are scored, so the `unscored` ones have no say in it. `with_members` is
    off for a stored cascade whose run did not compare with the members' mix.
    """

    def __init__(
        self,
        fitted: FittedRouter,
        confidence: float,
        future_rows: int,
        unscored: Sequence[str],
        with_members: bool = True,
    ) -> None:
        self.rows = fitted.held_out_rows
        self._row_weights = scored_weights(self.rows.benchmarks, unscored)

        # The mean over the future rows is uncertain too.
        variance_factor = 1 + np.count_nonzero(self._row_weights) / future_rows
        # For each target, how many standard errors its bound lies from the mean.
        self._deviations = {}
        for target, risk_share in _RISK_SHARE.items():
            risk = risk_share * (1 - confidence)
            self._deviations[target] = ndtri(1 - risk) * variance_factor**0.5

        self._settings = _distinct_settings(fitted, self._row_weights)
        all_settings = list(self._settings)
        self._of_members: Tradeoff | None = None
        is_fixed = fitted.is_best_single or type(fitted.router) in _FIXED_ROUTERS
        if with_members and not is_fixed:
            rows = fitted.calibration
            best_single = FittedRouter("best_single", BestSingle, rows, rows, fitted.context)
            self._of_members = Tradeoff(best_single, confidence, future_rows, unscored)
            for setting in self._of_members._settings:
                all_settings.append(_on_rows_of(fitted, setting))
        self._by_side = {(setting.price, setting.member): setting for setting in all_settings}

    def mix(self, target: str, value: float) -> Mix:
        """The mix to use for this target. Where none is shown to meet it, the safest setting."""
        routed = self._boldest_safe(target, value)
        if self._of_members is None:
            return routed
        unrouted = self._of_members.mix(target, value)
        if routed.holds and (not unrouted.holds or self._beats(routed, unrouted, target)):
            return routed
        return unrouted

    def _beats(self, routed: Mix, unrouted: Mix, target: str) -> bool:
        """Whether it is more accurate, or cheaper: held out, and under the final fit."""
        unrouted_scores = self.held_out(unrouted)
        for scores in (self.held_out(routed), self._final(routed)):
            if target == "budget":
                lead = scores.correct - unrouted_scores.correct
            else:
                lead = unrouted_scores.cost - scores.cost
            if self._row_weights @ lead <= _ROUNDING:
                return False
        return True

    def _boldest_safe(self, target: str, value: float) -> Mix:
        """Walks the path from its safe end, and stops where the bound reaches the target."""
        path = self._path(target)
        excesses = [self._excess(setting, target, value) for setting in path]

        if self._upper_bound(excesses[0], target) > _ROUNDING:
            means, margins = self._means_and_margins(excesses[0], target)
            needed = _rows_needed(len(self.rows), means, margins)
            return replace(path[0].alone(), holds=False, rows_needed=needed)

        for place in range(1, len(path)):
            if self._upper_bound(excesses[place], target) > _ROUNDING:
                safe = path[place - 1]
                bold = path[place]
                bold_share = self._largest_safe_share(excesses[place - 1], excesses[place], target)
                if target == "budget":
                    return safe.mixed_with(bold, bold_share)
                return bold.mixed_with(safe, 1 - bold_share)
        return path[-1].alone()

    def _upper_bound(self, excess: np.ndarray, target: str) -> float:
        """The highest of the conditions' upper confidence bounds."""
        means, margins = self._means_and_margins(excess, target)
        return float((means + margins).max())

    def _largest_safe_share(self, safe: np.ndarray, bold: np.ndarray, target: str) -> float:
        """The share of the queries that may take the bold setting, given both settings' excess."""
        if self._upper_bound(safe, target) >= 0:
            return 0.0

        def bound_at(share: float) -> float:
            return self._upper_bound(safe + share * (bold - safe), target)

        return float(brentq(bound_at, 0, 1))

    def held_out(self, mix: Mix) -> RouteScores:
        """The mix's expected scores on each held-out row."""
        cheap, expensive = self._settings_of(mix)
        return _mixed_scores(mix, cheap.held_out, expensive.held_out)

    def _final(self, mix: Mix) -> RouteScores:
        """The same under the final fit."""
        cheap, expensive = self._settings_of(mix)
        return _mixed_scores(mix, cheap.final, expensive.final)

    def _settings_of(self, mix: Mix) -> list[_Setting]:
        return [self._by_side[side] for side in mix.sides]

    def cheapened(self, mix: Mix, by: float) -> Mix:
        """The mix whose cost is this share of the way from that of `mix` to the least."""
        if self._of_members and mix.cheaper_member:
            return self._of_members.cheapened(mix, by)
        costs = np.array([self._mean_cost(setting) for setting in self._settings])
        cheap, expensive = self._settings_of(mix)
        cost = mix.of(self._mean_cost(cheap), self._mean_cost(expensive))
        lower_cost = cost - by * (cost - costs[0])
        place = float(np.interp(lower_cost, costs, range(len(costs))))
        below = self._settings[math.floor(place)]
        above = self._settings[math.ceil(place)]
        return below.mixed_with(above, place % 1)

    def _mean_cost(self, setting: _Setting) -> np.ndarray:
        return np.asarray(self._row_weights @ setting.final.cost)

    def _path(self, target: str) -> list[_Setting]:
        """For a budget, from the cheapest setting to the most accurate; for `keep`, back."""
        accuracies = [self._row_weights @ setting.held_out.correct for setting in self._settings]
        most_accurate = np.round(accuracies, 12).argmax()
        path = self._settings[: most_accurate + 1]
        if target == "budget":
            return path
        return path[::-1]

    def _excess(self, setting: _Setting, target: str, value: float) -> np.ndarray:
        """Conditions × rows. The target is met where each condition's mean is at most 0."""
        both_fits = [setting.held_out, setting.final]
        if target == "budget":
            return np.array([scores.cost - value for scores in both_fits])
        # Any member may turn out to be the most accurate, so each gives a condition.
        to_keep = value * self.rows.correct.T
        return np.vstack([to_keep - scores.correct for scores in both_fits])

    def _means_and_margins(self, excess: np.ndarray, target: str) -> tuple[np.ndarray, np.ndarray]:
        errors = [
            standard_error(condition, self._row_weights, self.rows.groups, UNSEEN)
            for condition in excess
        ]
        means = excess @ self._row_weights
        margins = self._deviations[target] * np.array(errors)
        return means, margins


def _mixed_scores(mix: Mix, cheap: RouteScores, expensive: RouteScores) -> RouteScores:
    return RouteScores(
        correct=mix.of(cheap.correct, expensive.correct),
        cost=mix.of(cheap.cost, expensive.cost),
    )


def _rows_needed(rows: int, means: np.ndarray, margins: np.ndarray) -> int:
    """Margins shrink with the root of the number of rows. Rounded up to two digits."""
    if (means > -_ROUNDING).any():
        return 0
    needed = rows * ((margins / means) ** 2).max()
    step = 10 ** max(int(np.log10(needed)) - 1, 0)
    steps = -(-needed // step)  # Division that rounds up.
    return int(steps * step)


def _distinct_settings(fitted: FittedRouter, row_weights: np.ndarray) -> list[_Setting]:
    """Cheapest first. Of prices that cost alike, the middle one, on which the folds agree most."""
    rows = fitted.held_out_rows
    by_cost: dict[float, list[tuple[float, RouteScores]]] = {}
    for price in prices_of(fitted):
        final = rows.score(fitted.route(rows, at_price(fitted, price)))
        cost = round(row_weights @ final.cost, 12)
        by_cost.setdefault(cost, []).append((price, final))

    settings = []
    for cost in sorted(by_cost):
        alike = by_cost[cost]
        price, final = alike[len(alike) // 2]
        weights = at_price(fitted, price)
        member = ""
        if fitted.is_best_single:
            member = rows.models[rows.best_single(weights)]
        settings.append(_Setting(price, member, fitted.held_out(weights), final))

    if fitted.router.refits_cheaply:
        return settings
    return _on_frontier(settings, row_weights)


def _on_frontier(settings: list[_Setting], row_weights: np.ndarray) -> list[_Setting]:
    """The settings that no mix of two others beats. Ones trained apart lie on no smooth curve."""
    points = []
    for setting in settings:
        cost = row_weights @ setting.final.cost
        accuracy = row_weights @ setting.held_out.correct
        points.append((cost, accuracy))
    highest_cost, _ = points[-1]
    hull = frontier(points, points[0], highest_cost + 1)
    return [setting for setting, point in zip(settings, points, strict=True) if point in hull]


def _on_rows_of(fitted: FittedRouter, setting: _Setting) -> _Setting:
    """A member's setting on the router's held-out rows, which may be fewer."""
    rows = fitted.held_out_rows
    weights = at_price(fitted, setting.price, setting.member)
    scores = rows.score(fitted.route(rows, weights))
    return setting._replace(held_out=scores, final=scores)
