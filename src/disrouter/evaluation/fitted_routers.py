"""Runs routers on the evaluation rows, and measures each query's outcome."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from disrouter.agents.paper import SCENARIOS
from disrouter.errors import InputError
from disrouter.metrics.scopes import Scopes
from disrouter.metrics.utility import Weights
from disrouter.pool.evidence import Evidence
from disrouter.progress import log
from disrouter.routers import Context, Outcomes, Router, Routes
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.self_routing import SelfRouter
from disrouter.routers.simple import BestSingle, Oracle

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


class FittedRouters:
    """A job's routers, each fitted once, beside the oracle and the best single model."""

    def __init__(
        self, routers: Mapping[str, Router], evidence: Evidence, formula: str, context: Context
    ) -> None:
        self.names, self.evidence, self.formula = list(routers), evidence, formula
        references: dict[str, Router] = {"oracle": Oracle()}
        if len(evidence.calibration):
            references["best_single"] = BestSingle()
        self.routers = references | dict(routers)
        for router in self.routers.values():
            router.fit(evidence.train, evidence.calibration, context)
        self.context = context
        self._decided: dict[tuple[str, float], Decisions] = {}

    @cached_property
    def scopes(self) -> Scopes:
        evidence = self.evidence
        passages = evidence.query_ids if evidence.passages is None else evidence.passages
        return Scopes(evidence.evaluation.benchmarks, evidence.out_of_domain, passages)

    def calibration_of(self, name: str) -> Outcomes | None:
        """The rows on which a router can choose a setting. The paper's agents have none."""
        router, evidence = self.routers[name], self.evidence
        read = {s for s in evidence.evaluation.signals if s.partition("/")[0] in router.needs}
        if not len(evidence.calibration) or read - set(evidence.calibration.signals):
            return None
        return getattr(router, "calibration", evidence.calibration)

    def at(self, alphas: Sequence[float]) -> list[Decisions]:
        cascades = {n: r.agent for n, r in self.routers.items() if isinstance(r, SelfRouter)}
        for alpha, (name, agent) in product(alphas, cascades.items()):
            cost_weight = Weights.of(self.formula, alpha).cost
            if (told := agent.signals[agent.signal_at(cost_weight)]) and told.alpha != cost_weight:
                log.info("At α=%g %s uses its nearest scenario, %s", alpha, name, told.name)
        return [self.route(name, alpha) for alpha in alphas for name in self.names]

    def curve_alphas(self, name: str) -> list[float]:
        router, few = self.routers[name], [scenario.alpha for scenario in SCENARIOS]
        if router.refits_cheaply:
            return CURVE_ALPHAS
        # A curve that stops short of the ends loses AIQ, but agents have only their scenarios.
        trained = isinstance(router, AgentRouter) and router.agent.scenarios
        return few if trained else [0.0, *few, 1.0]

    def describe(self, name: str, alpha: float) -> dict[str, str]:
        return self.routers[name].describe(Weights.of(self.formula, alpha))

    def route(self, name: str, alpha: float) -> Decisions:
        decided = self._decided.get((name, alpha))
        decided = decided or self.decide(name, Weights.of(self.formula, alpha), alpha)
        if len(decided.cost) <= MOST_KEPT_ROWS:
            self._decided[name, alpha] = decided
        return decided

    def decide(self, name: str, weights: Weights, alpha: float) -> Decisions:
        router, rows = self.routers[name], self.evidence.evaluation
        routes = router.route(rows if type(router) is Oracle else rows.blinded(), weights)
        model = np.asarray(routes.model if isinstance(routes, Routes) else routes)
        if (
            model.shape != (len(rows),)
            or model.dtype.kind not in "iu"
            or model.min() < 0
            or model.max() >= len(rows.models)
        ):
            raise InputError(
                f"{name}.route must return one model index, from 0 to {len(rows.models) - 1}, "
                "for each query."
            )
        if not isinstance(routes, Routes):
            routes = Routes.direct(model, len(rows.models))
        if (routes.charged[np.arange(len(rows)), model] < 1).any():
            raise InputError(f"{name}.route must charge in full for the model that answers.")
        correct = self.evidence.answers[routes.source].chosen("correct", model)
        if np.isnan(correct).any():
            raise InputError(
                f"{name}.route chose an answer that its agent did not write. Add "
                f"{routes.source.partition('/')[0]!r} to the router's `needs`."
            )
        cost = self.evidence.cost(routes)
        return Decisions(name, alpha, routes, correct, cost, weights.utility(correct, cost))
