"""DiSRouter: each agent judges itself, and answers or passes the query on."""

from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic.dataclasses import dataclass
from scipy.special import expit, logit

from disrouter.agents import Agent
from disrouter.agents.calibrated import CalibratedAgent
from disrouter.agents.paper import RlAgent, SftAgent
from disrouter.config import STRICT, Positive
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Context, Observed, Outcomes, Router, Routes
from disrouter.routers.chain import Chain, Gate, at_least, fit_backwards

_LEAST_PROBABILITY = 1e-6
_PACKAGED: dict[str, type[Agent]] = {"calibrated": CalibratedAgent, "sft": SftAgent, "rl": RlAgent}


@dataclass(config=STRICT)
class SelfRouter(Router):
    """The cascade of one kind of agent, which answers from its `threshold` on.

    With none, it answers where p − α·cost is at least what passing on is expected to earn, given p.
    """

    rule: Literal["fitted", "local"] = "fitted"
    gamma: Positive = 0.5
    method: str = "calibrated"

    needs = frozenset()

    @cached_property
    def agent(self) -> Agent:
        """The package's own kind, until `use` gives the one from a job's config."""
        agent = _PACKAGED[self.method]()
        agent.name = self.method
        return agent

    def use(self, agent: Agent) -> None:
        self.agent = agent
        self.needs |= {agent.signal, *["calibration"] * (agent.threshold is None)}
        self.refits_cheaply &= not agent.scenarios

    @property
    def runs_live(self) -> bool:
        """Whether its chain is all that decides, as it is in `ask` and `serve`."""
        return type(self).route is SelfRouter.route

    def fit(self, train: Outcomes, calibration: Outcomes, context: Context) -> None:
        super().fit(train, calibration, context)
        self._calibrations: dict[tuple[str, int], tuple[float, float]] = {}

    def route(self, queries: Observed, weights: Weights) -> Routes:
        name = self.agent.signal_at(weights.cost)
        source = name if self.agent.own_answers else "base"
        return self.chain(weights).route(queries.signals[name], source)

    def describe(self, weights: Weights) -> dict[str, str]:
        scenario = self.agent.signals[self.agent.signal_at(weights.cost)]
        return (
            {"chain": self.chain(weights).label(self.calibration.models)}
            | ({"scenario": scenario.name} if scenario else {})
            | ({"rule": self.rule} if self.agent.threshold is None else {})
        )

    def chain(self, weights: Weights) -> Chain:
        last, name = len(self.calibration.models) - 1, self.agent.signal_at(weights.cost)
        if (fixed := self.agent.threshold) is not None:
            return Chain(tuple((index, at_least(fixed)) for index in range(last)), last)

        def gate(index: int, slope: float, threshold: float) -> Gate:
            return lambda confidence: slope * self.probability(index, confidence, name) >= threshold

        if self.rule == "local":
            threshold = (1 - weights.cost) ** self.gamma
            return Chain(tuple((index, gate(index, 1.0, threshold)) for index in range(last)), last)
        rows = self._rows(name)
        signal = rows.signals[name]

        def fit_gate(index: int, passing: np.ndarray, price: float) -> Gate:
            p = self.probability(index, signal.values[:, index], name)
            slope, intercept = _line(p, passing, rows.row_weights)
            return gate(index, weights.accuracy - slope, intercept + price - weights.offset)

        return fit_backwards(
            rows, signal.charge, signal.values, weights, fit_gate, signal.includes_answer
        )

    def probability(
        self, index: int, confidence: np.ndarray, signal: str = "confidence"
    ) -> np.ndarray:
        """The model's confidence after logistic calibration."""
        if (signal, index) not in self._calibrations:
            rows = self._rows(signal)
            said, right = rows.signals[signal].values[:, index], rows.correct[:, index]
            self._calibrations[signal, index] = _logistic(_log_odds(said), right, rows.row_weights)
        scale, shift = self._calibrations[signal, index]
        return np.asarray(expit(scale * _log_odds(confidence) + shift))

    def _rows(self, signal: str) -> Outcomes:
        """The calibration rows, with the outcomes of the answers that this kind would give."""
        rows = self.calibration
        return replace(rows, correct=rows.own_correct[signal]) if self.agent.own_answers else rows


@dataclass(config=STRICT)
class Calibrated(SelfRouter):
    needs = frozenset({"confidence", "calibration"})


@dataclass(config=STRICT)
class Sft(SelfRouter):
    method: str = "sft"
    needs = frozenset({"sft"})


@dataclass(config=STRICT)
class Rl(SelfRouter):
    method: str = "rl"
    needs = frozenset({"rl"})


def _log_odds(probability: np.ndarray) -> np.ndarray:
    return np.asarray(logit(np.clip(probability, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)))


def _logistic(x: np.ndarray, correct: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    from sklearn.linear_model import LogisticRegression

    if correct.all() or not correct.any():
        return 0.0, float(logit((correct.sum() + 1) / (len(correct) + 2)))
    fit = LogisticRegression().fit(x[:, None], correct, sample_weight=weights * len(x))
    return float(fit.coef_[0, 0]), float(fit.intercept_[0])


def _line(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Weighted least squares. Flat where x does not vary."""
    centred = x - weights @ x
    variance = weights @ centred**2
    slope = (weights @ (centred * y)) / variance if variance > 1e-12 else 0.0
    return float(slope), float(weights @ y - slope * (weights @ x))
