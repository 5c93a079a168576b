"""What each router reaches on the evaluation rows, for a budget or for an accuracy to keep."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from disrouter.evaluation.fitted_routers import FittedRouters
from disrouter.progress import log
from disrouter.routers.base import RouteScores
from disrouter.routers.tradeoff import Mix, Tradeoff, at_price

_ROUNDING = 1e-9
_BOUNDS = ("accuracy_low", "accuracy_high", "cost_low", "cost_high")


class Reached(NamedTuple):
    """A router's mix for a target, by its expectation on held-out and on evaluation rows."""

    mix: Mix
    held_out: RouteScores
    scored: RouteScores
    dollars: np.ndarray
    # Its share of the most accurate member's accuracy, and whether the target is met.
    kept: float
    met: bool
    # Each member's share of the queries.
    shares: dict[str, float]
    # What training did to the answers that it takes, if that was much.
    note: str
    compute: np.ndarray


class TargetTable:
    """The maker of targets.csv. A setting is chosen on calibration rows, and scored on the rest."""

    def __init__(self, fitted: FittedRouters, confidence: float) -> None:
        self.fitted, evidence = fitted, fitted.evidence
        terms = confidence, len(evidence.evaluation), evidence.unscored
        self._tradeoff = cache(lambda name: Tradeoff(fitted.fits[name], *terms))
        self.names = [name for name in fitted.names if fitted.has_calibration(name)]
        for name in (name for name in fitted.names if name not in self.names):
            log.warning("%s has no calibration rows, so it gets no budget or keep.", name)

    def table(self, targets: Sequence[tuple[str, float]]) -> pd.DataFrame:
        return pd.DataFrame([self._row(name, *goal) for goal in targets for name in self.names])

    def reach(self, name: str, target: str, value: float) -> Reached:
        evidence, fit, tradeoff = self.fitted.evidence, self.fitted.fits[name], self._tradeoff(name)
        mix, rows = tradeoff.mix(target, value), evidence.evaluation
        pair = [
            self.fitted.decide(name, at_price(fit, price, member), price)
            for price, member in mix.sides
        ]
        scored = RouteScores(*mix.of(*(np.array(own.measured) for own in pair)))
        dollars = mix.of(*(evidence.used(own.routes, "cost_usd") for own in pair))
        accuracy, cost = np.array(scored) @ rows.row_weights
        kept = accuracy / max((rows.row_weights @ rows.correct).max(), _ROUNDING)
        met = cost <= value + _ROUNDING if target == "budget" else kept >= value - _ROUNDING
        shares = mix.of(*(rows.shares(own.routes.model) for own in pair))
        by_member = dict(zip(rows.models, shares.tolist(), strict=True))
        notes = dict.fromkeys(evidence.tuning_note(own.routes) for own in pair)
        note = "; ".join(filter(None, notes))
        compute = mix.of(*(evidence.used(own.routes, "compute") for own in pair))
        return Reached(
            mix, tradeoff.held_out(mix), scored, dollars, kept, bool(met), by_member, note, compute
        )

    def _row(self, name: str, target: str, value: float) -> dict[str, Any]:
        evidence, scopes = self.fitted.evidence, self.fitted.scopes
        mix, _, scored, dollars, kept, met, shares, _, _ = self.reach(name, target, value)
        if mix.rows_needed:
            log.warning("%s: %s", name, mix.warning(target, value, len(self._tradeoff(name).rows)))
        if mix.cheaper_member and not self.fitted.fits[name].is_best_single:
            log.info(
                "%s does not beat a random mix of members at %s=%g, so it uses that mix.",
                *(name, target, value),
            )
        accuracy, cost = (scopes.means(values)["all"] for values in scored)
        of_accuracy = scopes.intervals_of([scored.correct])[0]["all"]
        of_cost = scopes.intervals_of([scored.cost], accuracy_weight=0)[0]["all"]
        bounds = [*np.clip(of_accuracy, 0, 1).tolist(), *of_cost]
        return (
            {"pool": evidence.pool, "router": name, "target": target, "value": value}
            | {"accuracy": accuracy, "cost": cost, "met": met}
            | dict(zip(_BOUNDS, bounds, strict=True))
            | {"kept": kept, "cost_usd": evidence.evaluation.row_weights @ dollars}
            | {"cheaper_alpha": mix.cheaper, "dearer_alpha": mix.dearer, "dearer_share": mix.share}
            | {"cheaper_member": mix.cheaper_member, "dearer_member": mix.dearer_member}
            | {"assured": mix.holds, "rows_needed": mix.rows_needed or np.nan}
            | {f"share.{member}": share for member, share in shares.items()}
        )
