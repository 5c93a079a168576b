"""targets.csv: what each router reaches, for a budget or for an accuracy to keep.

A setting is chosen on the calibration rows, and scored on the evaluation rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from disrouter.evaluation.fitted_routers import FittedRouters, Row
from disrouter.routers.base import RouteScores
from disrouter.routers.tradeoff import Mix, at_price
from disrouter.support.progress import log

_ROUNDING = 1e-9


class Reached(NamedTuple):
    """A router's mix for a target, by its expectation on held-out and on evaluation rows."""

    mix: Mix
    held_out: RouteScores
    scored: RouteScores
    dollars: np.ndarray
    compute: np.ndarray
    # Its share of the most accurate member's accuracy, and whether the target is met.
    kept: float
    met: bool
    # Each member's share of the queries.
    shares: dict[str, float]
    # What training did to the answers that it takes, if that was much.
    note: str


def target_table(fitted: FittedRouters, targets: Sequence[tuple[str, float]]) -> pd.DataFrame:
    names = []
    for name in fitted.names:
        if fitted.has_calibration(name):
            names.append(name)
        else:
            log.warning("%s has no calibration rows, so it gets no budget or keep.", name)
    rows = [_row(fitted, name, target, value) for target, value in targets for name in names]
    return pd.DataFrame(rows)


def reach(fitted: FittedRouters, name: str, target: str, value: float) -> Reached:
    """A target is met by a random mix of two settings of the router, one cheaper than the other."""
    evidence = fitted.evidence
    rows = evidence.evaluation
    tradeoff = fitted.tradeoff(name)
    mix = tradeoff.mix(target, value)
    cheaper, costlier = (
        fitted.decide(name, at_price(fitted.fits[name], price, member), price)
        for price, member in mix.sides
    )

    def used(measure: str) -> np.ndarray:
        return mix.of(
            evidence.used(cheaper.routes, measure), evidence.used(costlier.routes, measure)
        )

    scored = RouteScores(
        mix.of(cheaper.correct, costlier.correct), mix.of(cheaper.cost, costlier.cost)
    )
    accuracy, cost = np.array(scored) @ rows.row_weights
    best_accuracy = (rows.row_weights @ rows.correct).max()
    kept = accuracy / max(best_accuracy, _ROUNDING)
    met = cost <= value + _ROUNDING if target == "budget" else kept >= value - _ROUNDING
    shares = mix.of(rows.shares(cheaper.routes.model), rows.shares(costlier.routes.model))
    notes = [evidence.tuning_note(cheaper.routes), evidence.tuning_note(costlier.routes)]
    return Reached(
        mix=mix,
        held_out=tradeoff.held_out(mix),
        scored=scored,
        dollars=used("cost_usd"),
        compute=used("compute"),
        kept=kept,
        met=bool(met),
        shares=dict(zip(rows.models, shares.tolist(), strict=True)),
        note="; ".join(note for note in dict.fromkeys(notes) if note),
    )


def _row(fitted: FittedRouters, name: str, target: str, value: float) -> Row:
    reached = reach(fitted, name, target, value)
    mix = reached.mix
    if mix.rows_needed:
        log.warning("%s: %s", name, mix.warning(target, value, len(fitted.tradeoff(name).rows)))
    if mix.cheaper_member and not fitted.fits[name].is_best_single:
        message = "%s does not beat a random mix of members at %s=%g, so it uses that mix."
        log.info(message, name, target, value)
    scopes = fitted.scopes
    correct, cost = reached.scored
    accuracy_low, accuracy_high = np.clip(scopes.intervals_of([correct])[0]["all"], 0, 1).tolist()
    cost_low, cost_high = scopes.intervals_of([cost], accuracy_weight=0)[0]["all"]
    row = {
        "pool": fitted.evidence.pool,
        "router": name,
        "target": target,
        "value": value,
        "accuracy": scopes.means(correct)["all"],
        "cost": scopes.means(cost)["all"],
        "met": reached.met,
        "accuracy_low": accuracy_low,
        "accuracy_high": accuracy_high,
        "cost_low": cost_low,
        "cost_high": cost_high,
        "kept": reached.kept,
        "cost_usd": fitted.evidence.evaluation.row_weights @ reached.dollars,
        "cheaper_alpha": mix.cheaper,
        "dearer_alpha": mix.dearer,
        "dearer_share": mix.share,
        "cheaper_member": mix.cheaper_member,
        "dearer_member": mix.dearer_member,
        "assured": mix.holds,
        "rows_needed": mix.rows_needed or np.nan,
    }
    return row | {f"share.{member}": share for member, share in reached.shares.items()}
