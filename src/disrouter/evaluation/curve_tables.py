"""The tables that do not depend on a job's α."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from disrouter.evaluation.fitted_routers import FittedRouters
from disrouter.metrics import curves

Row = dict[str, Any]


def curve_tables(fitted: FittedRouters) -> dict[str, pd.DataFrame]:
    points, models = pd.DataFrame(_points(fitted)), pd.DataFrame(_models(fitted))
    frontiers = pd.DataFrame(_frontiers(points, models))
    return {"curves": points, "frontiers": frontiers, "models": models}


def _points(fitted: FittedRouters) -> list[Row]:
    scopes, last = fitted.scopes, len(fitted.evidence.evaluation.models) - 1
    points: list[tuple[Any, ...]] = []

    def utilities() -> Iterator[np.ndarray]:
        """One at a time, since a large table's decisions would not all fit in memory."""
        for name in fitted.names:
            for alpha in fitted.curve_alphas(name):
                decided = fitted.route(name, alpha)
                strong = (decided.routes.model == last).astype(float)
                measures = decided.correct, decided.cost, decided.utility, strong
                points.append((name, alpha, *map(scopes.means, measures)))
                yield decided.utility

    intervals = scopes.intervals_of(utilities())
    return [
        {"pool": fitted.evidence.pool, "router": name, "alpha": alpha, "scope": scope}
        | {"accuracy": accuracy[scope], "cost": cost[scope], "utility": utility[scope]}
        | {"utility_low": bounds[scope][0], "utility_high": bounds[scope][1]}
        | {"largest_share": share[scope]}
        for (name, alpha, accuracy, cost, utility, share), bounds in zip(
            points, intervals, strict=True
        )
        for scope in scopes.groups
    ]


def _models(fitted: FittedRouters) -> Iterator[Row]:
    rows, scopes = fitted.evidence.evaluation, fitted.scopes
    paid = np.broadcast_to(rows.paid, rows.correct.shape)
    for index, name in enumerate(rows.models):
        accuracy, cost = (scopes.means(m[:, index].astype(float)) for m in (rows.correct, paid))
        head = {"pool": fitted.evidence.pool, "model": name}
        for scope in scopes.rows:
            yield head | {"scope": scope, "accuracy": accuracy[scope], "cost": cost[scope]}


def _frontiers(points: pd.DataFrame, models: pd.DataFrame) -> Iterator[Row]:
    for (pool, router, scope), curve in points.groupby(["pool", "router", "scope"], sort=False):
        own = models[models["scope"] == scope].sort_values("cost", kind="stable")
        costs, singles = own["cost"].tolist(), own["accuracy"].tolist()
        reached = list(zip(curve["cost"], curve["accuracy"], strict=True))
        row: Row = {"pool": pool, "router": router, "scope": scope}
        row |= {"aiq": curves.aiq(reached, (costs[0], singles[0]), costs[-1])}
        row |= dict.fromkeys(["apgr", "cpt50", "cpt80"], np.nan)
        if len(singles) == 2 and singles[1] > singles[0]:
            shares = zip(curve["largest_share"], curve["accuracy"], strict=True)
            gaps = curves.gap_curve(shares, *singles)
            row |= {
                "apgr": curves.apgr(gaps),
                "cpt50": curves.cpt(gaps, 0.5),
                "cpt80": curves.cpt(gaps, 0.8),
            }
        yield row
