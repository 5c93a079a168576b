"""The tables of a job at its own values of α."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from disrouter.evaluation.fitted_routers import Decisions, FittedRouters
from disrouter.evaluation.losses import losses
from disrouter.metrics.refit_table import RefitTable
from disrouter.metrics.scopes import Interval, widened
from disrouter.metrics.utility import Weights
from disrouter.routers.costs import USAGE
from disrouter.types import CAUSES, LOSSES

Row = dict[str, Any]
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


class Scores:
    """The routers' decisions at the job's α, and the tables of results, details and comparisons."""

    def __init__(
        self,
        fitted: FittedRouters,
        alphas: Sequence[float],
        decided: list[Decisions],
        refits: pd.DataFrame,
    ) -> None:
        self.refits, self._refits = refits, RefitTable(refits)
        self.fitted, self.alphas, self.evidence = fitted, alphas, fitted.evidence
        self.rows = self.evidence.evaluation
        self.scopes = fitted.scopes
        self.decided = decided
        self._by_name = {(decided.router, decided.alpha): decided for decided in self.decided}

    def tables(self) -> dict[str, pd.DataFrame]:
        intervals = self.scopes.intervals_of(decided.utility for decided in self.decided)
        scored = zip(self.decided, intervals, strict=True)
        return {
            "results": pd.DataFrame([row for pair in scored for row in self._results(*pair)]),
            "details": pd.DataFrame(
                [row for decided in self.decided for row in self._details(decided)]
            ),
            "comparisons": pd.DataFrame(list(self._comparisons()), columns=_COMPARISON_COLUMNS),
        }

    def _get(self, name: str, alpha: float) -> Decisions:
        return self._by_name.get((name, alpha)) or self.fitted.route(name, alpha)

    def _head(self, decided: Decisions, scope: str) -> Row:
        return {
            "pool": self.evidence.pool,
            "router": decided.router,
            "alpha": decided.alpha,
            "scope": scope,
        }

    def _results(self, decided: Decisions, intervals: Mapping[str, Interval]) -> Iterator[Row]:
        accuracy, cost = self.scopes.means(decided.correct), self.scopes.means(decided.cost)
        spend = self.fitted.spend(self.evidence.used(decided.routes, "compute"))
        spread = self._refits.spread(decided.router, decided.alpha)
        for scope, rows in self.scopes.rows.items():
            paper, blend = (
                Weights.of(formula, decided.alpha).utility(accuracy[scope], cost[scope])
                for formula in ("paper", "blend")
            )
            utility, interval = paper if self.fitted.formula == "paper" else blend, intervals[scope]
            low, high = widened(interval, utility, spread, scope)
            yield self._head(decided, scope) | {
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

    def _details(self, decided: Decisions) -> Iterator[Row]:
        model, answers = decided.routes.model, self.evidence.answers[decided.routes.source]
        easy = self.rows.correct[:, 0] >= 0.5
        lost, kind, cause, _ = losses(decided, self.evidence, self.fitted.formula)
        measures = {
            **{
                f"share.{name}": (model == i).astype(float)
                for i, name in enumerate(self.rows.models)
            },
            "hops": decided.routes.path_lengths - 1.0,
            "cost_easy": np.where(easy, decided.cost, np.nan),
            "cost_hard": np.where(easy, np.nan, decided.cost),
            **{name: answers.chosen(name, model) for name in _PER_ANSWER},
            **{f"lost.{name}": lost * (kind == place) for place, name in enumerate(LOSSES)},
            **{f"wrong.{name}": lost * (cause == place) for place, name in enumerate(CAUSES)},
        }
        for name in USAGE:
            used = self.evidence.used(decided.routes, name)
            # A mean over only the queries whose price is known would mislead.
            measures[name] = used + np.nan if np.isnan(used).any() else used
        means = {name: self.scopes.means(values) for name, values in measures.items()}
        means["oracle_gain_recovered"] = self._recovered(decided)
        for scope in self.scopes.rows:
            yield self._head(decided, scope) | {
                name: by_scope[scope] for name, by_scope in means.items()
            }

    def _recovered(self, decided: Decisions) -> dict[str, float]:
        if "best_single" not in self.fitted.routers:
            return dict.fromkeys(self.scopes.rows, np.nan)
        floor = self._get("best_single", decided.alpha).utility
        gain = self.scopes.means(decided.utility - floor)
        room = self.scopes.means(self._get("oracle", decided.alpha).utility - floor)
        return {
            scope: gain[scope] / room[scope] if room[scope] > 1e-12 else np.nan for scope in gain
        }

    def _comparisons(self) -> Iterator[Row]:
        # best_single goes last, so that it is always the one compared against.
        names = [name for name in self.fitted.names if name != "best_single"]
        names += [name for name in self.fitted.routers if name == "best_single"]
        for alpha in self.alphas:
            for first, second in combinations([self._get(name, alpha) for name in names], 2):
                leads = self._refits.compare(
                    self.scopes,
                    first.utility - second.utility,
                    Weights.of(self.fitted.formula, alpha).accuracy,
                    (first.router, second.router),
                    alpha,
                    names,
                )
                note = self.evidence.tuning_note(first.routes)
                for scope, lead in leads.items():
                    compared = {"against": second.router, **lead._asdict(), "note": note}
                    yield self._head(first, scope) | compared
