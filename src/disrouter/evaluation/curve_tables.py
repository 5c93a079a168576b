"""The tables that do not depend on a job's α."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from disrouter.evaluation.fitted_routers import FittedRouters, Row
from disrouter.metrics import curves


def curve_tables(fitted: FittedRouters) -> dict[str, pd.DataFrame]:
    points = pd.DataFrame(_points(fitted))
    models = pd.DataFrame(_models(fitted))
    frontiers = pd.DataFrame(_frontiers(points, models))
    return {"curves": points, "frontiers": frontiers, "models": models}


def _points(fitted: FittedRouters) -> Iterator[Row]:
    """Each router's figures along its curve of α."""
    scopes = fitted.scopes
    largest = len(fitted.evidence.evaluation.models) - 1
    points = [(name, alpha) for name in fitted.names for alpha in fitted.curve_alphas(name)]
    means = []

    def utilities() -> Iterator[np.ndarray]:
        """Fills `means` as it goes, since a large table's decisions would not all fit in memory."""
        for name, alpha in points:
            decided = fitted.route(name, alpha)
            by_largest = (decided.routes.model == largest).astype(float)
            per_query = decided.correct, decided.cost, decided.utility, by_largest
            means.append([scopes.means(values) for values in per_query])
            yield decided.utility

    intervals = scopes.intervals_of(utilities())
    for place, (name, alpha) in enumerate(points):
        accuracy, cost, utility, largest_share = means[place]
        for scope in scopes.groups:
            low, high = intervals[place][scope]
            yield {
                "pool": fitted.evidence.pool,
                "router": name,
                "alpha": alpha,
                "scope": scope,
                "accuracy": accuracy[scope],
                "cost": cost[scope],
                "utility": utility[scope],
                "utility_low": low,
                "utility_high": high,
                "largest_share": largest_share[scope],
            }


def _models(fitted: FittedRouters) -> Iterator[Row]:
    """Each member's figures alone."""
    rows = fitted.evidence.evaluation
    paid = np.broadcast_to(rows.paid, rows.correct.shape)
    for index, name in enumerate(rows.models):
        accuracy = fitted.scopes.means(rows.correct[:, index].astype(float))
        cost = fitted.scopes.means(paid[:, index].astype(float))
        for scope in fitted.scopes.rows:
            yield {
                "pool": fitted.evidence.pool,
                "model": name,
                "scope": scope,
                "accuracy": accuracy[scope],
                "cost": cost[scope],
            }


def _frontiers(points: pd.DataFrame, models: pd.DataFrame) -> Iterator[Row]:
    """One figure for each whole curve: AIQ and, for a weak and a strong member, APGR and CPT."""
    for (pool, router, scope), curve in points.groupby(["pool", "router", "scope"], sort=False):
        members = models[models["scope"] == scope].sort_values("cost", kind="stable")
        costs = members["cost"].tolist()
        accuracies = members["accuracy"].tolist()
        reached = list(zip(curve["cost"], curve["accuracy"], strict=True))
        row: Row = {"pool": pool, "router": router, "scope": scope}
        row["aiq"] = curves.aiq(reached, (costs[0], accuracies[0]), costs[-1])
        row |= dict.fromkeys(["apgr", "cpt50", "cpt80"], np.nan)
        if len(accuracies) == 2 and accuracies[1] > accuracies[0]:
            shares = zip(curve["largest_share"], curve["accuracy"], strict=True)
            gaps = curves.gap_curve(shares, *accuracies)
            row["apgr"] = curves.apgr(gaps)
            row["cpt50"] = curves.cpt(gaps, 0.5)
            row["cpt80"] = curves.cpt(gaps, 0.8)
        yield row
