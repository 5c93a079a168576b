"""The tables of a job."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from disrouter.evaluation.routing import Routed, Routing
from disrouter.metrics import curves
from disrouter.metrics.scopes import Scopes, outcome
from disrouter.metrics.utility import Weights

Row = dict[str, Any]
_PER_ANSWER = ("unreadable", "cut", "shortened", "f1", "containment")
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
]


class Scores:
    def __init__(self, routing: Routing, alphas: Sequence[float]) -> None:
        self.routing, self.alphas, self.evidence = routing, alphas, routing.evidence
        self.rows = self.evidence.evaluation
        self.scopes = Scopes(self.rows.benchmarks, self.evidence.out_of_domain)
        self.routed = routing.at(alphas)
        self._by_name = {(routed.router, routed.alpha): routed for routed in self.routed}

    def tables(self) -> dict[str, pd.DataFrame]:
        return {
            "results": pd.DataFrame(
                [row for routed in self.routed for row in self._results(routed)]
            ),
            "details": pd.DataFrame(
                [row for routed in self.routed for row in self._details(routed)]
            ),
            "comparisons": pd.DataFrame(list(self._comparisons()), columns=_COMPARISON_COLUMNS),
            "curves": self._curves,
            "frontiers": pd.DataFrame(list(self._frontiers())),
            "models": self._models,
        }

    def _get(self, name: str, alpha: float) -> Routed:
        return self._by_name.get((name, alpha)) or self.routing.route(name, alpha)

    def _head(self, routed: Routed, scope: str) -> Row:
        return {
            "pool": self.evidence.pool,
            "router": routed.router,
            "alpha": routed.alpha,
            "scope": scope,
        }

    def _results(self, routed: Routed) -> Iterator[Row]:
        accuracy, cost = self.scopes.means(routed.correct), self.scopes.means(routed.cost)
        intervals, spend = self.scopes.intervals(routed.utility), self._spend(routed)
        for scope, rows in self.scopes.rows.items():
            paper, blend = (
                Weights.of(formula, routed.alpha).utility(accuracy[scope], cost[scope])
                for formula in ("paper", "blend")
            )
            yield self._head(routed, scope) | {
                "n": len(rows),
                "accuracy": accuracy[scope],
                "cost": cost[scope],
                "spend": spend[scope],
                "utility": paper if self.routing.formula == "paper" else blend,
                "utility_low": intervals[scope][0],
                "utility_high": intervals[scope][1],
                "utility_paper": paper,
                "utility_blend": blend,
            }

    def _spend(self, routed: Routed) -> dict[str, float]:
        routes = routed.routes
        written = self.evidence.answers[routes.source].matrix("compute")
        used = np.where(routes.charged > 0, written, 0).sum(1) + routes.overhead
        largest = self.evidence.answers["base"].matrix("compute")[:, -1]
        if np.isnan(used).any() or np.isnan(largest).any():
            return dict.fromkeys(self.scopes.rows, np.nan)
        used_by_scope, largest_by_scope = self.scopes.means(used), self.scopes.means(largest)
        return {scope: used_by_scope[scope] / largest_by_scope[scope] for scope in self.scopes.rows}

    def _details(self, routed: Routed) -> Iterator[Row]:
        model, answers = routed.routes.model, self.evidence.answers[routed.routes.source]
        easy = self.rows.correct[:, 0]
        measures = {
            **{
                f"share.{name}": (model == i).astype(float)
                for i, name in enumerate(self.rows.models)
            },
            "hops": routed.routes.asked.sum(1) - 1.0,
            "cost_easy": np.where(easy, routed.cost, np.nan),
            "cost_hard": np.where(easy, np.nan, routed.cost),
            **{name: answers.chosen(name, model) for name in _PER_ANSWER},
        }
        means = {name: self.scopes.means(values) for name, values in measures.items()}
        means["oracle_gain_recovered"] = self._recovered(routed)
        for scope in self.scopes.rows:
            yield self._head(routed, scope) | {
                name: by_scope[scope] for name, by_scope in means.items()
            }

    def _recovered(self, routed: Routed) -> dict[str, float]:
        if "best_single" not in self.routing.routers:
            return dict.fromkeys(self.scopes.rows, np.nan)
        floor = self._get("best_single", routed.alpha).utility
        gain = self.scopes.means(routed.utility - floor)
        room = self.scopes.means(self._get("oracle", routed.alpha).utility - floor)
        return {
            scope: gain[scope] / room[scope] if room[scope] > 1e-12 else np.nan for scope in gain
        }

    def _comparisons(self) -> Iterator[Row]:
        # best_single goes last, so that it is always the one compared against.
        names = [name for name in self.routing.names if name != "best_single"]
        names += [name for name in self.routing.routers if name == "best_single"]
        for alpha in self.alphas:
            for first, second in combinations([self._get(name, alpha) for name in names], 2):
                difference = first.utility - second.utility
                means, intervals = self.scopes.means(difference), self.scopes.intervals(difference)
                for scope, (low, high) in intervals.items():
                    yield self._head(first, scope) | {
                        "against": second.router,
                        "difference": means[scope],
                        "low": low,
                        "high": high,
                        "outcome": outcome(low, high),
                    }

    @cached_property
    def _curves(self) -> pd.DataFrame:
        points = []
        for name in self.routing.names:
            for alpha in self.routing.curve_alphas(name):
                routed = self._get(name, alpha)
                strong = (routed.routes.model == len(self.rows.models) - 1).astype(float)
                accuracy, cost, utility, share = map(
                    self.scopes.means, (routed.correct, routed.cost, routed.utility, strong)
                )
                intervals = self.scopes.intervals(routed.utility)
                points += [
                    self._head(routed, scope)
                    | {"accuracy": accuracy[scope], "cost": cost[scope], "utility": utility[scope]}
                    | {"utility_low": intervals[scope][0], "utility_high": intervals[scope][1]}
                    | {"largest_share": share[scope]}
                    for scope in self.scopes.groups
                ]
        return pd.DataFrame(points)

    @cached_property
    def _models(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "pool": self.evidence.pool,
                "model": name,
                "scope": scope,
                "accuracy": accuracy,
                "cost": cost,
            }
            for index, (name, cost) in enumerate(
                zip(self.rows.models, self.rows.costs, strict=True)
            )
            for scope, accuracy in self.scopes.means(
                self.rows.correct[:, index].astype(float)
            ).items()
        )

    def _frontiers(self) -> Iterator[Row]:
        costs = self.rows.costs
        for (router, scope), curve in self._curves.groupby(["router", "scope"], sort=False):
            singles = self._models.loc[self._models["scope"] == scope, "accuracy"].tolist()
            points = list(zip(curve["cost"], curve["accuracy"], strict=True))
            row = {"pool": self.evidence.pool, "router": router, "scope": scope}
            row |= {"aiq": curves.aiq(points, (costs[0], singles[0]), costs[-1])}
            row |= dict.fromkeys(["apgr", "cpt50", "cpt80"], np.nan)
            if len(singles) == 2 and singles[1] > singles[0]:
                gaps = curves.gap_curve(
                    zip(curve["largest_share"], curve["accuracy"], strict=True), *singles
                )
                row |= {
                    "apgr": curves.apgr(gaps),
                    "cpt50": curves.cpt(gaps, 0.5),
                    "cpt80": curves.cpt(gaps, 0.8),
                }
            yield row
