"""The tables of a job."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from disrouter.evaluation.contest import Contest, Decisions
from disrouter.metrics import curves
from disrouter.metrics.scopes import Scopes, outcome
from disrouter.metrics.utility import Weights

Row = dict[str, Any]
_PER_ANSWER = ("unreadable", "cut", "shortened", "f1", "containment", "followed_up")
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
    def __init__(self, contest: Contest, alphas: Sequence[float]) -> None:
        self.contest, self.alphas, self.evidence = contest, alphas, contest.evidence
        self.rows = self.evidence.evaluation
        self.scopes = Scopes(self.rows.benchmarks, self.evidence.out_of_domain)
        self.decided = contest.at(alphas)
        self._by_name = {(decided.router, decided.alpha): decided for decided in self.decided}

    def tables(self) -> dict[str, pd.DataFrame]:
        return {
            "results": pd.DataFrame(
                [row for decided in self.decided for row in self._results(decided)]
            ),
            "details": pd.DataFrame(
                [row for decided in self.decided for row in self._details(decided)]
            ),
            "comparisons": pd.DataFrame(list(self._comparisons()), columns=_COMPARISON_COLUMNS),
            "curves": self._curves,
            "frontiers": pd.DataFrame(list(self._frontiers())),
            "models": self._models,
        }

    def _get(self, name: str, alpha: float) -> Decisions:
        return self._by_name.get((name, alpha)) or self.contest.route(name, alpha)

    def _head(self, decided: Decisions, scope: str) -> Row:
        return {
            "pool": self.evidence.pool,
            "router": decided.router,
            "alpha": decided.alpha,
            "scope": scope,
        }

    def _results(self, decided: Decisions) -> Iterator[Row]:
        accuracy, cost = self.scopes.means(decided.correct), self.scopes.means(decided.cost)
        intervals, spend = self.scopes.intervals(decided.utility), self._spend(decided)
        for scope, rows in self.scopes.rows.items():
            paper, blend = (
                Weights.of(formula, decided.alpha).utility(accuracy[scope], cost[scope])
                for formula in ("paper", "blend")
            )
            yield self._head(decided, scope) | {
                "n": len(rows),
                "accuracy": accuracy[scope],
                "cost": cost[scope],
                "spend": spend[scope],
                "utility": paper if self.contest.formula == "paper" else blend,
                "utility_low": intervals[scope][0],
                "utility_high": intervals[scope][1],
                "utility_paper": paper,
                "utility_blend": blend,
            }

    def _spend(self, decided: Decisions) -> dict[str, float]:
        routes = decided.routes
        written = self.evidence.answers[routes.source].matrix("compute")
        paid = routes.charged > 0 if routes.written is None else routes.written
        used = np.where(paid, written, 0).sum(1) + routes.overhead
        largest = self.evidence.answers["base"].matrix("compute")[:, -1]
        if np.isnan(used).any() or np.isnan(largest).any():
            return dict.fromkeys(self.scopes.rows, np.nan)
        used_by_scope, largest_by_scope = self.scopes.means(used), self.scopes.means(largest)
        return {scope: used_by_scope[scope] / largest_by_scope[scope] for scope in self.scopes.rows}

    def _details(self, decided: Decisions) -> Iterator[Row]:
        model, answers = decided.routes.model, self.evidence.answers[decided.routes.source]
        easy = self.rows.correct[:, 0]
        measures = {
            **{
                f"share.{name}": (model == i).astype(float)
                for i, name in enumerate(self.rows.models)
            },
            "hops": decided.routes.asked.sum(1) - 1.0,
            "cost_easy": np.where(easy, decided.cost, np.nan),
            "cost_hard": np.where(easy, np.nan, decided.cost),
            **{name: answers.chosen(name, model) for name in _PER_ANSWER},
        }
        means = {name: self.scopes.means(values) for name, values in measures.items()}
        means["oracle_gain_recovered"] = self._recovered(decided)
        for scope in self.scopes.rows:
            yield self._head(decided, scope) | {
                name: by_scope[scope] for name, by_scope in means.items()
            }

    def _recovered(self, decided: Decisions) -> dict[str, float]:
        if "best_single" not in self.contest.routers:
            return dict.fromkeys(self.scopes.rows, np.nan)
        floor = self._get("best_single", decided.alpha).utility
        gain = self.scopes.means(decided.utility - floor)
        room = self.scopes.means(self._get("oracle", decided.alpha).utility - floor)
        return {
            scope: gain[scope] / room[scope] if room[scope] > 1e-12 else np.nan for scope in gain
        }

    def _comparisons(self) -> Iterator[Row]:
        # best_single goes last, so that it is always the one compared against.
        names = [name for name in self.contest.names if name != "best_single"]
        names += [name for name in self.contest.routers if name == "best_single"]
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
        for name in self.contest.names:
            for alpha in self.contest.curve_alphas(name):
                decided = self._get(name, alpha)
                strong = (decided.routes.model == len(self.rows.models) - 1).astype(float)
                accuracy, cost, utility, share = map(
                    self.scopes.means, (decided.correct, decided.cost, decided.utility, strong)
                )
                intervals = self.scopes.intervals(decided.utility)
                points += [
                    self._head(decided, scope)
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
