"""Runs routers on the evaluation rows, and scores each query."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from disrouter.agents.paper import SCENARIOS
from disrouter.config import Settings
from disrouter.errors import InputError
from disrouter.metrics.scopes import Scopes
from disrouter.metrics.utility import Weights
from disrouter.outcomes.evidence import Evidence
from disrouter.routers import Context, Router, Routes
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.base import RouteScores
from disrouter.routers.factory import build_router
from disrouter.routers.fitted import FittedRouter
from disrouter.routers.self_routing import SelfRouter
from disrouter.routers.simple import BestSingle, Oracle
from disrouter.routers.tradeoff import Tradeoff
from disrouter.support.progress import log

# A row of one of the job's tables, by column.
Row = dict[str, Any]
CURVE_ALPHAS = [step / 10 for step in range(11)]
# Up to this many queries, decisions are kept in memory for the other tables and jobs.
MOST_KEPT_ROWS = 20_000


@dataclass(frozen=True)
class Decisions:
    """One router's routes at one α, and what each query earned by them."""

    router: str
    alpha: float
    routes: Routes
    correct: np.ndarray
    cost: np.ndarray
    utility: np.ndarray

    @property
    def scores(self) -> RouteScores:
        return RouteScores(self.correct, self.cost)


class FittedRouters:
    """A job's routers, each fitted once, beside the oracle and the best single model."""

    def __init__(
        self, names: Sequence[str], evidence: Evidence, settings: Settings, context: Context
    ) -> None:
        self.names = list(names)
        self.evidence = evidence
        self.formula = settings.utility
        self.repeats = settings.fit_repeats
        self._target_confidence = settings.target_confidence
        builders: dict[str, Callable[[], Router]] = {"oracle": Oracle}
        if len(evidence.calibration):
            builders["best_single"] = BestSingle
        for name in names:
            builders[name] = partial(build_router, name, settings.router_spec(name), settings.agent)
        self.fits = {}
        for name, build in builders.items():
            self.fits[name] = FittedRouter(
                name, build, evidence.train, evidence.calibration, context, settings.safeguard
            )
        self.routers = {name: fit.router for name, fit in self.fits.items()}
        self._decided: dict[tuple[str, float], Decisions] = {}
        self._refits: dict[tuple[str, int], FittedRouter] = {}
        self._tradeoffs: dict[str, Tradeoff] = {}

    @cached_property
    def scopes(self) -> Scopes:
        evidence = self.evidence
        passages = evidence.query_ids if evidence.passages is None else evidence.passages
        return Scopes(evidence.evaluation.benchmarks, evidence.out_of_domain, passages)

    def has_calibration(self, name: str) -> bool:
        """Whether the calibration rows have all that the router reads."""
        needs = self.routers[name].needs
        calibration = self.evidence.calibration
        read = {s for s in self.evidence.evaluation.signals if s.partition("/")[0] in needs}
        return bool(len(calibration)) and read <= set(calibration.signals)

    def refit(self, name: str, repeat: int) -> FittedRouter:
        """The router, fitted on one bootstrap sample of its rows."""
        refitted = self._refits.get((name, repeat)) or self.fits[name].refit(repeat)
        if len(self.evidence.calibration) + len(self.evidence.train) <= 2 * MOST_KEPT_ROWS:
            self._refits[name, repeat] = refitted
        return refitted

    def tradeoff(self, name: str) -> Tradeoff:
        """The router's held-out accuracy against its cost, by which a target is met."""
        if name not in self._tradeoffs:
            queries = len(self.evidence.evaluation)
            self._tradeoffs[name] = Tradeoff(
                self.fits[name], self._target_confidence, queries, self.evidence.unscored
            )
        return self._tradeoffs[name]

    def decisions_at(self, alphas: Sequence[float]) -> list[Decisions]:
        decisions = []
        for alpha in alphas:
            for name in self.names:
                self._tell_of_nearest_scenario(name, alpha)
                decisions.append(self.route(name, alpha))
        return decisions

    def _tell_of_nearest_scenario(self, name: str, alpha: float) -> None:
        router = self.routers[name]
        if not isinstance(router, SelfRouter):
            return
        cost_weight = Weights.of(self.formula, alpha).cost
        scenario = router.agent.signals[router.agent.signal_at(cost_weight)]
        if scenario and scenario.alpha != cost_weight:
            log.info("At α=%g %s uses its nearest scenario, %s", alpha, name, scenario.name)

    def curve_alphas(self, name: str) -> list[float]:
        router = self.routers[name]
        if router.refits_cheaply:
            return CURVE_ALPHAS
        # A curve that stops short of the ends loses AIQ, but agents have only their scenarios.
        if isinstance(router, AgentRouter) and router.agent.scenarios:
            return sorted(scenario.alpha for scenario in router.agent.scenarios)
        return [0.0, *(scenario.alpha for scenario in SCENARIOS), 1.0]

    def weights(self, name: str, alpha: float) -> Weights:
        """Those of this α, with any bonus that the safeguard gives the best single model."""
        return self.fits[name].guarded(Weights.of(self.formula, alpha))

    def describe(self, name: str, alpha: float) -> dict[str, str]:
        weights = self.weights(name, alpha)
        params = dict(self.routers[name].describe(weights))
        if weights.bonus:
            params["safeguard"] = f"+{weights.bonus:.3f} for {weights.favourite}"
        return params

    def route(self, name: str, alpha: float) -> Decisions:
        decided = self._decided.get((name, alpha))
        if decided is None:
            decided = self.decide(name, self.weights(name, alpha), alpha)
        if len(decided.cost) <= MOST_KEPT_ROWS:
            self._decided[name, alpha] = decided
        return decided

    def decide(self, name: str, weights: Weights, alpha: float) -> Decisions:
        routes = self.fits[name].route(self.evidence.evaluation, weights)
        correct, cost = self.evidence.score(routes)
        if np.isnan(correct).any():
            raise InputError(
                f"{name}.route chose an answer that its agent did not write. Add "
                f"{routes.source.partition('/')[0]!r} to the router's `needs`."
            )
        return Decisions(name, alpha, routes, correct, cost, weights.utility(correct, cost))

    def spend(self, compute: np.ndarray) -> dict[str, float]:
        """By scope, the queries' compute as a share of the largest member's. NaN if unknown."""
        largest = self.evidence.answers["base"].matrix("compute")[:, -1]
        if np.isnan(compute).any() or np.isnan(largest).any():
            return dict.fromkeys(self.scopes.rows, np.nan)
        used = self.scopes.means(compute)
        used_by_largest = self.scopes.means(largest)
        return {scope: used[scope] / used_by_largest[scope] for scope in self.scopes.rows}
