"""candidates.csv: all that a job could recommend, with the held-out figures to choose by.

A candidate is a router on some of the members, for one α, budget or keep. Its `held_out` figure is
its utility, its accuracy within a budget, or its cost for an accuracy. `held_out_gain` is how much
better that is than the best single model's. The other figures are from the evaluation rows.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from disrouter.evaluation.fitted_routers import FittedRouters, Row
from disrouter.evaluation.member_worth import MemberWorth
from disrouter.evaluation.target_table import reach
from disrouter.metrics.resampling import standard_error
from disrouter.metrics.scopes import scored_weights
from disrouter.metrics.utility import Weights
from disrouter.outcomes.evidence import Evidence
from disrouter.routers import Outcomes, Routes
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.base import RouteScores
from disrouter.support.member_names import join_members

SINGLE = "best_single"
# A router's held-out figure counts for this many standard errors less than it is.
_STANDARD_ERRORS = 2.0


def held_out_figure(row: Mapping[str, Any]) -> float:
    """Higher is better."""
    return float(-row["held_out"] if row["target"] == "keep" else row["held_out"])


def merit(row: Mapping[str, Any]) -> float:
    """What a choice goes by. The best single model has no error, so a router must clearly lead."""
    return held_out_figure(row) - _STANDARD_ERRORS * float(row["held_out_error"])


def at_alpha(fitted: FittedRouters, alpha: float, comparisons: pd.DataFrame) -> list[Row]:
    """Each router on the whole pool."""
    calibration = fitted.evidence.calibration
    weights = Weights.of(fitted.formula, alpha)
    compared = comparisons.query("scope == 'all' and against == 'best_single'")
    leads = {(lead["router"], lead["alpha"]): lead for lead in compared.to_dict("records")}
    rows = []
    for name in _competing(fitted):
        fit = fitted.fits[name]
        decided = fitted.route(name, alpha)
        held_out = fit.held_out(fit.guarded(weights))
        members = list(calibration.models)
        if name == SINGLE:
            members = [members[calibration.best_single(weights)]]
        row = _identity(fitted, name, members, "alpha", alpha, decided.scores)
        row |= _utilities(fitted, alpha, fit.held_out_rows, held_out, decided.scores)
        if (name, alpha) in leads:  # The job's comparison covers the refits too.
            row |= {column: leads[name, alpha][column] for column in ("low", "high", "outcome")}
        row |= _about_routes(fitted, calibration.models, decided.routes, fitted.evidence)
        rows.append(row)
    return rows


def of_smaller_pool(fitted: FittedRouters, alpha: float, worth: MemberWorth) -> list[Row]:
    """The router of `worth` on its best subset of the members, if that is a smaller cascade."""
    weights = Weights.of(fitted.formula, alpha)
    smaller = worth.smaller_pool(weights)
    if smaller is None:
        return []
    fit, routes, scored = smaller
    calibration = fitted.evidence.calibration
    held_out = fit.held_out(fit.guarded(weights))
    members = fit.calibration.models
    places = [calibration.models.index(member) for member in members]
    row = _identity(fitted, worth.name, members, "alpha", alpha, scored)
    row |= _utilities(fitted, alpha, calibration, held_out, scored)
    row |= _about_routes(fitted, members, routes, fitted.evidence.only(places))
    return [row]


def for_targets(fitted: FittedRouters, targets: Sequence[tuple[str, float]]) -> Iterator[Row]:
    """Within a budget, routers compete on accuracy. For an accuracy to keep, on cost."""
    names = _competing(fitted)
    if not names:
        return
    members = fitted.evidence.calibration.models
    for target, value in targets:
        single = reach(fitted, SINGLE, target, value)
        against = " and ".join(member for member, share in single.shares.items() if share)
        for name in names:
            reached = reach(fitted, name, target, value)
            rows = fitted.fits[name].held_out_rows
            if target == "budget":
                held_out = _held_out(
                    fitted, rows, reached.held_out.correct, single.held_out.correct
                )
                lead = _lead(fitted, "accuracy", reached.scored.correct - single.scored.correct)
            else:
                held_out = _held_out(
                    fitted, rows, reached.held_out.cost, single.held_out.cost, less_is_better=True
                )
                lead = _lead(fitted, "cost", reached.scored.cost - single.scored.cost)
            row = _identity(fitted, name, members, target, value, reached.scored)
            row |= held_out
            row |= {"assured": reached.mix.holds, "met": reached.met, "against": against}
            row |= lead
            row |= {f"share.{member}": share for member, share in reached.shares.items()}
            row["note"] = reached.note
            row["spend"] = fitted.spend(reached.compute)["all"]
            yield row


def _competing(fitted: FittedRouters) -> list[str]:
    """The routers that have held-out figures. The best single model competes, named or not."""
    names = []
    for name in dict.fromkeys([*fitted.names, SINGLE]):
        if name in fitted.fits and fitted.has_calibration(name) and fitted.fits[name].is_held_out:
            names.append(name)
    return names


def _identity(
    fitted: FittedRouters,
    name: str,
    members: Sequence[str],
    target: str,
    value: float,
    scored: RouteScores,
) -> Row:
    """The columns that every candidate has."""
    router = fitted.routers[name]
    calibration = fitted.evidence.calibration
    row_weights = scored_weights(calibration.benchmarks, fitted.evidence.unscored)
    return {
        "pool": fitted.evidence.pool,
        "router": name,
        "members": join_members(members),
        "target": target,
        "value": value,
        "servable": name == SINGLE or (isinstance(router, AgentRouter) and router.runs_live),
        "accuracy": fitted.scopes.means(scored.correct)["all"],
        "cost": fitted.scopes.means(scored.cost)["all"],
        # That of the member to which `keep` refers.
        "held_out_best_accuracy": round((row_weights @ calibration.correct).max(), 12),
    }


def _utilities(
    fitted: FittedRouters, alpha: float, rows: Outcomes, held_out: RouteScores, scored: RouteScores
) -> Row:
    """The columns of a candidate for an α. `held_out` is on `rows`."""
    calibration = fitted.evidence.calibration
    weights = Weights.of(fitted.formula, alpha)
    best = calibration.best_single(weights)
    utility = scored.utility(weights)
    differences = utility - fitted.route(SINGLE, alpha).utility
    row = _held_out(
        fitted, rows, held_out.utility(weights), calibration.utilities(weights)[:, best]
    )
    row["utility"] = fitted.scopes.means(utility)["all"]
    row["against"] = calibration.models[best]
    return row | _lead(fitted, "utility", differences, weights.accuracy)


def _about_routes(
    fitted: FittedRouters, members: Sequence[str], routes: Routes, of_members: Evidence
) -> Row:
    shares = fitted.evidence.evaluation.shares(routes.model)
    row: Row = {f"share.{member}": shares[place] for place, member in enumerate(members)}
    row["note"] = fitted.evidence.tuning_note(routes, members)
    row["spend"] = fitted.spend(of_members.used(routes, "compute"))["all"]
    return row


def _held_out(
    fitted: FittedRouters,
    rows: Outcomes,
    routers: np.ndarray,
    singles: np.ndarray,
    less_is_better: bool = False,
) -> Row:
    """From the router's figures on `rows`, and the best single model's on all calibration rows.

    A router may have only some of those, so its figure comes from its paired lead.
    """
    evidence = fitted.evidence
    row_weights = scored_weights(rows.benchmarks, evidence.unscored)
    leads = routers - singles[rows.numbered().calibration_rows]
    lead = row_weights @ leads
    level = scored_weights(evidence.calibration.benchmarks, evidence.unscored) @ singles
    gain = -lead if less_is_better else lead
    return {
        "held_out": round(level + lead, 12),
        "held_out_gain": round(gain, 12) + 0.0,  # Never −0.
        "held_out_error": standard_error(leads, row_weights, rows.groups, unseen=1),
    }


def _lead(
    fitted: FittedRouters, measure: str, differences: np.ndarray, accuracy_weight: float = 1.0
) -> Row:
    """Its paired lead over the best single model on the evaluation rows."""
    lead = fitted.scopes.paired(differences, accuracy_weight)["all"]
    return {"measure": measure} | lead._asdict() | {"outcome": "untested"}
