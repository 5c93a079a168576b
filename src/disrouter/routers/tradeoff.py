"""Chooses a router's setting for a budget, or for an accuracy to keep, so that it holds.

The settings form a path, from the safest for the target to the boldest, with random mixes between
neighbours. Each is tested on the router's held-out outcomes with a normal bound, and the last
before the first failure is taken. Such fixed-sequence testing needs no correction for their number.

The bound has a price. Near a setting at which the router changes its mind, the folds may spend far
more than the final fit, and the bound must allow for both. A random mix of two members has no fit,
and at fixed costs no margin. So that mix is taken unless the router's own beats it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri

from disrouter.metrics.curves import frontier
from disrouter.metrics.resampling import UNSEEN, standard_error
from disrouter.metrics.scopes import scored_weights
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Measured
from disrouter.routers.fitted import FittedRouter
from disrouter.routers.simple import BestSingle, Largest, Oracle, Smallest, Uniform

# The accuracy that a unit of cost is worth: the paper's α, carried on until only cost counts.
_PRICES = (*(step / 20 for step in range(21)), 1.25, 1.5, 2.0, 3.0, 5.0, 10.0, 30.0, 100.0, 1e6)
_FEW_PRICES = (0.0, 0.2, 0.5, 0.8, 1e6)
# The share of the allowed risk that the bound takes. The rest is for what it cannot see: how the
# final fit differs from the folds', which moves accuracy more than cost.
_RISK_SHARE = {"budget": 1 / 2, "keep": 1 / 4}
# These are there to be compared with, so they stay what their names say.
_REFERENCES = (Oracle, Smallest, Largest, Uniform)
_ROUNDING = 1e-9


def at_price(fitted: FittedRouter, price: float, member: str = "") -> Weights:
    """The weights under which a unit of cost is worth `price` in accuracy, or `member` answers.

    A target has its own test, so only the most accurate setting is safeguarded.
    """
    weights = Weights(1.0, price) if price <= 1 else Weights(1 / price, 1.0)
    if member:
        return weights.only_for(member)
    return weights if price else fitted.guarded(weights)


def prices_of(fitted: FittedRouter) -> Sequence[float]:
    return _PRICES if fitted.router.refits_cheaply else _FEW_PRICES


@dataclass(frozen=True)
class Mix:
    """A random mix of two settings: a `share` of the queries takes the one that spends more."""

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
        """The price and the member of the cheaper setting, and of the dearer."""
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
    """A price and any member, with each row's outcome when held out, and under the final fit."""

    price: float
    member: str
    held_out: Measured
    final: Measured

    def mixed_with(self, dearer: "_Setting", share: float) -> Mix:
        return Mix(
            self.price, dearer.price, share, cheaper_member=self.member, dearer_member=dearer.member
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
        self.rows = rows = fitted.held_out_rows
        self._shares = scored_weights(rows.benchmarks, unscored)
        # The mean over the future rows is uncertain too.
        both = 1 + np.count_nonzero(self._shares) / future_rows
        self._deviations = {
            target: ndtri(1 - share * (1 - confidence)) * both**0.5
            for target, share in _RISK_SHARE.items()
        }
        self._settings = _distinct_settings(fitted, self._shares)
        members = []
        self._of_members: Tradeoff | None = None
        is_reference = fitted.is_best_single or type(fitted.router) in _REFERENCES
        if with_members and not is_reference:
            given = fitted.calibration
            single = FittedRouter("best_single", BestSingle, given, given, fitted.context)
            self._of_members = Tradeoff(single, confidence, future_rows, unscored)
            members = [_on_rows_of(fitted, setting) for setting in self._of_members._settings]
        self._by_side = {(each.price, each.member): each for each in self._settings + members}

    def mix(self, target: str, value: float) -> Mix:
        """Where no setting is shown to meet the target, the safest."""
        routed = self._boldest_safe(target, value)
        if self._of_members is None:
            return routed
        unrouted = self._of_members.mix(target, value)
        if routed.holds and (not unrouted.holds or self._beats(routed, unrouted, target)):
            return routed
        return unrouted

    def _beats(self, routed: Mix, unrouted: Mix, target: str) -> bool:
        """Whether it is more accurate, or cheaper: held out, and under the final fit."""
        plain = self.held_out(unrouted)
        for outcomes in (self.held_out(routed), self._final(routed)):
            lead = plain.cost - outcomes.cost
            if target == "budget":
                lead = outcomes.correct - plain.correct
            if self._shares @ lead <= _ROUNDING:
                return False
        return True

    def _boldest_safe(self, target: str, value: float) -> Mix:
        path = self._path(target)
        excess = [self._excess(setting, target, value) for setting in path]

        def bound(own: np.ndarray) -> float:
            """The highest of the conditions' upper confidence bounds."""
            return float(np.add(*self._means_and_margins(own, target)).max())

        def boldest_share(safe: np.ndarray, bold: np.ndarray) -> float:
            if bound(safe) >= 0:
                return 0.0
            return float(brentq(lambda share: bound(safe + share * (bold - safe)), 0, 1))

        if bound(excess[0]) > _ROUNDING:
            needed = _rows_needed(len(self.rows), *self._means_and_margins(excess[0], target))
            return replace(path[0].alone(), holds=False, rows_needed=needed)
        for (safe, bold), (low, high) in zip(pairwise(path), pairwise(excess), strict=True):
            if bound(high) > _ROUNDING:
                if target == "budget":
                    return safe.mixed_with(bold, boldest_share(low, high))
                return bold.mixed_with(safe, 1 - boldest_share(low, high))
        return path[-1].alone()

    def held_out(self, mix: Mix) -> Measured:
        """The mix's expected outcome on each held-out row."""
        cheaper, dearer = (np.array(self._by_side[side].held_out) for side in mix.sides)
        return Measured(*mix.of(cheaper, dearer))

    def _final(self, mix: Mix) -> Measured:
        cheaper, dearer = (np.array(self._by_side[side].final) for side in mix.sides)
        return Measured(*mix.of(cheaper, dearer))

    def cheapened(self, mix: Mix, by: float) -> Mix:
        """The mix whose cost is this share of the way from that of `mix` to the least."""
        if self._of_members and mix.cheaper_member:
            return self._of_members.cheapened(mix, by)
        settings = self._settings
        costs = np.array([self._shares @ setting.final.cost for setting in settings])
        cheaper, dearer = (self._shares @ self._by_side[side].final.cost for side in mix.sides)
        cost = mix.of(cheaper, dearer)
        place = float(np.interp(cost - by * (cost - costs[0]), costs, range(len(costs))))
        return settings[math.floor(place)].mixed_with(settings[math.ceil(place)], place % 1)

    def _path(self, target: str) -> list[_Setting]:
        """For a budget, from the cheapest setting to the most accurate; for `keep`, back."""
        accuracy = [self._shares @ setting.held_out.correct for setting in self._settings]
        path = self._settings[: np.round(accuracy, 12).argmax() + 1]
        return path if target == "budget" else path[::-1]

    def _excess(self, setting: _Setting, target: str, value: float) -> np.ndarray:
        """Conditions × rows. The target is met where each condition's mean is at most 0."""
        both = setting.held_out, setting.final
        if target == "budget":
            return np.array([own.cost - value for own in both])
        # Any member may turn out to be the most accurate.
        return np.vstack([value * self.rows.correct.T - own.correct for own in both])

    def _means_and_margins(self, excess: np.ndarray, target: str) -> tuple[np.ndarray, np.ndarray]:
        errors = [standard_error(own, self._shares, self.rows.groups, UNSEEN) for own in excess]
        return excess @ self._shares, self._deviations[target] * np.array(errors)


def _rows_needed(rows: int, means: np.ndarray, margins: np.ndarray) -> int:
    """Margins shrink with the root of the number of rows. Rounded up to two digits."""
    if (means > -_ROUNDING).any():
        return 0
    needed = rows * ((margins / means) ** 2).max()
    step = 10 ** max(int(np.log10(needed)) - 1, 0)
    return int(-(-needed // step) * step)


def _distinct_settings(fitted: FittedRouter, shares: np.ndarray) -> list[_Setting]:
    """Cheapest first. Of prices that cost alike, the middle one, on which the folds agree most."""
    rows = fitted.held_out_rows
    alike: dict[float, list[tuple[float, Measured]]] = {}
    for price in prices_of(fitted):
        final = rows.measure(fitted.route(rows, at_price(fitted, price)))
        alike.setdefault(round(shares @ final.cost, 12), []).append((price, final))
    found = []
    for _, equals in sorted(alike.items()):
        price, final = equals[len(equals) // 2]
        weights = at_price(fitted, price)
        member = rows.models[rows.best_single(weights)] if fitted.is_best_single else ""
        found.append(_Setting(price, member, fitted.held_out(weights), final))
    if fitted.router.refits_cheaply:
        return found
    # Settings that were trained apart lie on no smooth curve, and a mix of two may beat a third.
    points = [(shares @ own.final.cost, shares @ own.held_out.correct) for own in found]
    hull = frontier(points, points[0], points[-1][0] + 1)
    return [own for own, point in zip(found, points, strict=True) if point in hull]


def _on_rows_of(fitted: FittedRouter, member: _Setting) -> _Setting:
    """A member's setting on the router's held-out rows, which may be fewer."""
    rows = fitted.held_out_rows
    outcomes = rows.measure(fitted.route(rows, at_price(fitted, member.price, member.member)))
    return member._replace(held_out=outcomes, final=outcomes)
