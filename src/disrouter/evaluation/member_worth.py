"""What each member adds to its pool, and which of them to keep."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import combinations
from typing import Any, cast

import pandas as pd

from disrouter.evaluation.fitted_routers import MOST_KEPT_ROWS, FittedRouters
from disrouter.routers import Router, Weights
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.simple import BestSingle
from disrouter.routers.tradeoff import cost_and_accuracy

Subset = tuple[int, ...]
# A larger pool always looks a little better on the rows that it was fitted on.
_WORTH_KEEPING = 0.001


class MemberWorth:
    """An ablation of the pool, under its first fitted router of agents or else `best_single`."""

    def __init__(self, fitted: FittedRouters, build: Callable[[str], Router]) -> None:
        self.fitted, self.build = fitted, build
        agents = (n for n, router in fitted.routers.items() if isinstance(router, AgentRouter))
        self.name = next((n for n in agents if fitted.calibration_of(n)), "best_single")
        self.models = fitted.evidence.evaluation.models
        self.everyone = tuple(range(len(self.models)))
        small = len(fitted.evidence.evaluation) <= MOST_KEPT_ROWS
        self._among = lru_cache(128 if small else 2)(self._fitted)

    def tables(self, alphas: Sequence[float]) -> dict[str, pd.DataFrame]:
        if len(self.models) < 2 or not len(self.fitted.evidence.calibration):
            return {}
        members, subsets = [], []
        for alpha in alphas:
            head = {"pool": self.fitted.evidence.pool, "router": self.name, "alpha": alpha}
            best = self._best(Weights.of(self.fitted.formula, alpha))
            for index, model in enumerate(self.models):
                others = self.everyone[:index] + self.everyone[index + 1 :]
                worth = self._lead(self.everyone, others, alpha, "worth")
                members.append(head | {"model": model, **worth, "kept": index in best})
            utility = self.fitted.scopes.means(self._among(best).route(self.name, alpha).utility)
            subsets.append(
                head
                | {"members": "+".join(self.models[i] for i in best), "utility": utility["all"]}
                | self._lead(best, self.everyone, alpha, "difference")
            )
        return {"members": pd.DataFrame(members), "subsets": pd.DataFrame(subsets)}

    def _fitted(self, subset: Subset) -> FittedRouters:
        whole = self.fitted
        if subset == self.everyone:
            return whole
        original, router = whole.routers[self.name], cast(Router, BestSingle())
        if isinstance(original, AgentRouter):
            router = self.build(self.name)
            cast(AgentRouter, router).restore(original.fitted_state())
        return FittedRouters(
            {self.name: router}, whole.evidence.only(subset), whole.formula, whole.context
        )

    def _best(self, weights: Weights) -> Subset:
        """The best subset, by backward elimination on the calibration rows."""

        @cache
        def earned(subset: Subset) -> float:
            fitted = self._among(subset)
            router, rows = fitted.routers[self.name], fitted.evidence.calibration
            cost, accuracy = cost_and_accuracy(router, rows, weights)
            return float(weights.utility(accuracy, cost))

        tried = [self.everyone]
        while len(tried[-1]) > 2:
            tried.append(max(combinations(tried[-1], len(tried[-1]) - 1), key=earned))
        tried.append(max(combinations(self.everyone, 1), key=earned))
        enough = max(map(earned, tried)) - _WORTH_KEEPING
        return next(subset for subset in reversed(tried) if earned(subset) >= enough)

    def _lead(self, first: Subset, second: Subset, alpha: float, name: str) -> dict[str, Any]:
        ours, theirs = (self._among(s).route(self.name, alpha).utility for s in (first, second))
        accuracy_weight = Weights.of(self.fitted.formula, alpha).accuracy
        found = self.fitted.scopes.paired(ours - theirs, accuracy_weight)["all"]
        return {
            name: found.difference,
            "low": found.low,
            "high": found.high,
            "outcome": found.outcome,
        }
