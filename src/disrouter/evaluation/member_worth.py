"""What each member adds to its pool, and which of them to keep."""

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import combinations
from typing import Any

import numpy as np

from disrouter.evaluation.fitted_routers import MOST_KEPT_ROWS, FittedRouters
from disrouter.routers import Outcomes, Routes, Weights
from disrouter.routers.base import RouteScores
from disrouter.routers.fitted import FittedRouter
from disrouter.support.member_names import join_members

Subset = tuple[int, ...]
# A larger pool always looks a little better on the rows that it was fitted on.
_WORTH_KEEPING = 0.001
# Above this many members, every step of the search would take too many refits.
_MOST_SEARCHED = 8


class MemberWorth:
    """An ablation of the pool under one router: a fitted one of agents, or `best_single`."""

    def __init__(self, fitted: FittedRouters, name: str) -> None:
        self.fitted = fitted
        self.evidence = fitted.evidence
        self.name = name
        self.models = self.evidence.evaluation.models
        self.everyone = tuple(range(len(self.models)))
        self._is_large = len(self.models) > _MOST_SEARCHED
        few_rows = len(self.evidence.evaluation) <= MOST_KEPT_ROWS
        self._among = lru_cache(128 if few_rows else 2)(self._refitted)
        self._best = cache(self._search)

    def members(self, alpha: float) -> Iterator[dict[str, Any]]:
        """The rows of members.csv."""
        weights = Weights.of(self.fitted.formula, alpha)
        whole = self.fitted.route(self.name, alpha)
        for index, model in enumerate(self.models):
            others = self.everyone[:index] + self.everyone[index + 1 :]
            is_idle = self._is_large and not whole.routes.asked[:, index].any()
            without = whole.utility if is_idle else self._scored(others, weights)
            worth = self._lead(whole.utility - without, weights, "worth")
            row = self._head(alpha)
            row["model"] = model
            row |= worth
            row["kept"] = index in self._best(weights)
            yield row

    def subset(self, alpha: float) -> dict[str, Any]:
        """The row of subsets.csv."""
        weights = Weights.of(self.fitted.formula, alpha)
        best = self._best(weights)
        utility = self._scored(best, weights)
        differences = utility - self.fitted.route(self.name, alpha).utility
        row = self._head(alpha)
        row["members"] = join_members(self.models[index] for index in best)
        row["utility"] = self.fitted.scopes.means(utility)["all"]
        return row | self._lead(differences, weights, "difference")

    def _head(self, alpha: float) -> dict[str, Any]:
        return {"pool": self.evidence.pool, "router": self.name, "alpha": alpha}

    def smaller_pool(self, weights: Weights) -> tuple[FittedRouter, Routes, RouteScores] | None:
        """The best subset's router, routes and scores, if that is a cascade of some members."""
        if self.name == "best_single":
            return None
        subset = self._best(weights)
        if len(subset) in (1, len(self.models)):
            return None
        fit = self._among(subset)
        evidence = self.evidence.only(subset)
        routes = fit.route(evidence.evaluation, fit.guarded(weights))
        return fit, routes, RouteScores(*evidence.score(routes))

    def _refitted(self, subset: Subset) -> FittedRouter:
        whole = self.fitted.fits[self.name]
        return whole if subset == self.everyone else whole.only(subset)

    def _scored(self, subset: Subset, weights: Weights) -> np.ndarray:
        """The smaller pool's utility on each evaluation query."""
        evidence = self.evidence.only(subset)
        if len(subset) > _MOST_SEARCHED:
            routes = self._quick_routes(subset, evidence.evaluation, weights)
        else:
            fit = self._among(subset)
            routes = fit.route(evidence.evaluation, fit.guarded(weights))
        return np.asarray(weights.utility(*evidence.score(routes)))

    def _quick_routes(self, subset: Subset, rows: Outcomes, weights: Weights) -> Routes:
        """With the safeguard's bonus if the whole pool has it, which saves cross-fitting."""
        fit = self._among(subset)
        if self._among(self.everyone).guarded(weights).bonus:
            weights = fit.with_bonus(weights)
        return fit.route(rows, weights)

    def _search(self, weights: Weights) -> Subset:
        """The best subset, by backward elimination on the calibration rows."""

        @cache
        def tried(subset: Subset) -> tuple[float, np.ndarray]:
            """Its utility, and how many queries each of its members answers."""
            rows = self._among(subset).calibration
            routes = self._quick_routes(subset, rows, weights)
            utility = rows.row_weights @ rows.score(routes).utility(weights)
            return round(utility, 12), np.bincount(routes.model, minlength=len(subset))

        def earned(subset: Subset) -> float:
            return tried(subset)[0]

        path = [self.everyone]
        while len(path[-1]) > _MOST_SEARCHED:
            subset = path[-1]
            _, answered = tried(subset)
            size = max(len(subset) // 2, _MOST_SEARCHED)
            busiest = np.argsort(-answered, kind="stable")[:size]
            path.append(tuple(sorted(subset[place] for place in busiest)))
        while len(path[-1]) > 2:
            path.append(max(combinations(path[-1], len(path[-1]) - 1), key=earned))
        path.append((self.evidence.calibration.best_single(weights),))
        enough = max(map(earned, path)) - _WORTH_KEEPING
        return next(subset for subset in reversed(path) if earned(subset) >= enough)

    def _lead(self, differences: np.ndarray, weights: Weights, name: str) -> dict[str, Any]:
        lead = self.fitted.scopes.paired(differences, weights.accuracy)["all"]._asdict()
        return {name: lead.pop("difference"), **lead}
