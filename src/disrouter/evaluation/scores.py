"""The tables of a job at its values of α: results, details and comparisons."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from disrouter.evaluation.fitted_routers import Decisions, FittedRouters, Row
from disrouter.evaluation.losses import losses
from disrouter.metrics.refit_table import RefitTable
from disrouter.metrics.scopes import Interval, widened
from disrouter.metrics.utility import Weights
from disrouter.routers.costs import USAGE
from disrouter.types import CAUSES, LOSSES

# By router and α.
Decided = Mapping[tuple[str, float], Decisions]

_PER_ANSWER = ("unreadable", "cut", "shortened", "f1", "containment", "followed_up", "refused")
_COMPARISON_COLUMNS = [
    "pool",
    "router",
    "against",
    "alpha",
    "scope",
    "difference",
    "low",
    "high",
    "outcome",
    "note",
]


def score_tables(
    fitted: FittedRouters, decisions: Sequence[Decisions], refits: pd.DataFrame
) -> dict[str, pd.DataFrame]:
    refit_table = RefitTable(refits)
    alphas = list(dict.fromkeys(decided.alpha for decided in decisions))
    by_router = {(decided.router, decided.alpha): decided for decided in decisions}
    # The oracle and the best single model are compared with, even where the job does not name them.
    for name in fitted.routers:
        for alpha in alphas:
            if (name, alpha) not in by_router:
                by_router[name, alpha] = fitted.route(name, alpha)

    results: list[Row] = []
    details: list[Row] = []
    intervals = fitted.scopes.intervals_of(decided.utility for decided in decisions)
    for decided, by_scope in zip(decisions, intervals, strict=True):
        results += _results(fitted, decided, by_scope, refit_table)
        details += _details(fitted, decided, by_router)
    comparisons: list[Row] = []
    for alpha in alphas:
        comparisons += _comparisons(fitted, alpha, by_router, refit_table)
    return {
        "results": pd.DataFrame(results),
        "details": pd.DataFrame(details),
        "comparisons": pd.DataFrame(comparisons, columns=_COMPARISON_COLUMNS),
    }


def _keys(fitted: FittedRouters, decided: Decisions, scope: str) -> Row:
    pool = fitted.evidence.pool
    return {"pool": pool, "router": decided.router, "alpha": decided.alpha, "scope": scope}


def _results(
    fitted: FittedRouters, decided: Decisions, intervals: Mapping[str, Interval], refits: RefitTable
) -> Iterator[Row]:
    accuracy = fitted.scopes.means(decided.correct)
    cost = fitted.scopes.means(decided.cost)
    spend = fitted.spend(fitted.evidence.used(decided.routes, "compute"))
    spread = refits.spread(decided.router, decided.alpha)
    for scope, rows in fitted.scopes.rows.items():
        paper = Weights.of("paper", decided.alpha).utility(accuracy[scope], cost[scope])
        blend = Weights.of("blend", decided.alpha).utility(accuracy[scope], cost[scope])
        utility = paper if fitted.formula == "paper" else blend
        low, high = widened(intervals[scope], utility, spread, scope)
        yield _keys(fitted, decided, scope) | {
            "n": len(rows),
            "accuracy": accuracy[scope],
            "cost": cost[scope],
            "spend": spend[scope],
            "utility": utility,
            "utility_low": low,
            "utility_high": high,
            "utility_paper": paper,
            "utility_blend": blend,
        }


def _details(fitted: FittedRouters, decided: Decisions, by_router: Decided) -> Iterator[Row]:
    evidence = fitted.evidence
    routes = decided.routes
    per_query = {}
    for index, name in enumerate(evidence.evaluation.models):
        per_query[f"share.{name}"] = (routes.model == index).astype(float)
    per_query["hops"] = routes.path_lengths - 1.0
    is_easy = evidence.evaluation.correct[:, 0] >= 0.5
    per_query["cost_easy"] = np.where(is_easy, decided.cost, np.nan)
    per_query["cost_hard"] = np.where(is_easy, np.nan, decided.cost)
    for name in _PER_ANSWER:
        per_query[name] = evidence.answers[routes.source].chosen(name, routes.model)
    loss = losses(decided, evidence, fitted.formula)
    for place, name in enumerate(LOSSES):
        per_query[f"lost.{name}"] = loss.lost * (loss.kind == place)
    for place, name in enumerate(CAUSES):
        per_query[f"wrong.{name}"] = loss.lost * (loss.cause == place)
    for name in USAGE:
        used = evidence.used(routes, name)
        # A mean over only the queries whose price is known would mislead.
        per_query[name] = used + np.nan if np.isnan(used).any() else used

    means = {name: fitted.scopes.means(values) for name, values in per_query.items()}
    means["oracle_gain_recovered"] = _recovered(fitted, decided, by_router)
    for scope in fitted.scopes.rows:
        figures = {name: by_scope[scope] for name, by_scope in means.items()}
        yield _keys(fitted, decided, scope) | figures


def _recovered(fitted: FittedRouters, decided: Decisions, by_router: Decided) -> dict[str, float]:
    """By scope, the router's gain over the best single model as a share of the oracle's."""
    shares = dict.fromkeys(fitted.scopes.rows, np.nan)
    if "best_single" not in fitted.routers:
        return shares
    floor = by_router["best_single", decided.alpha].utility
    gain = fitted.scopes.means(decided.utility - floor)
    room = fitted.scopes.means(by_router["oracle", decided.alpha].utility - floor)
    for scope in shares:
        if room[scope] > 1e-12:
            shares[scope] = gain[scope] / room[scope]
    return shares


def _comparisons(
    fitted: FittedRouters, alpha: float, by_router: Decided, refits: RefitTable
) -> Iterator[Row]:
    # best_single goes last, so that it is always the one compared against.
    names = [name for name in fitted.names if name != "best_single"]
    if "best_single" in fitted.routers:
        names.append("best_single")
    accuracy_weight = Weights.of(fitted.formula, alpha).accuracy
    for name, against in combinations(names, 2):
        decided = by_router[name, alpha]
        differences = decided.utility - by_router[against, alpha].utility
        pair = name, against
        leads = refits.compare(fitted.scopes, differences, accuracy_weight, pair, alpha, names)
        note = fitted.evidence.tuning_note(decided.routes)
        for scope, lead in leads.items():
            yield (
                _keys(fitted, decided, scope) | lead._asdict() | {"against": against, "note": note}
            )
