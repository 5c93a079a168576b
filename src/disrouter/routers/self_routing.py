"""DiSRouter: each agent judges itself, and answers or passes the query on."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Literal

import numpy as np
from pydantic.dataclasses import dataclass
from scipy.special import expit, logit

from disrouter.config import STRICT, Cost, Positive
from disrouter.metrics.utility import Weights
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.base import Context, Observed, Outcomes, Routes, Signal
from disrouter.routers.chain import Chain, Gate, Step, at_least, fit_backwards

__all__ = ["SelfRouter"]

_LEAST_PROBABILITY = 1e-6
# Passing on may earn less than a straight line says on this share of queries, the least sure.
_HOPELESS_SHARE = 0.2
_MOST_CHAINS = 64
Curve = Callable[[np.ndarray], np.ndarray]


@dataclass(config=STRICT)
class SelfRouter(AgentRouter):
    """A cascade of one kind of agent, in which each answers or passes to the next.

    An agent with a `threshold` answers from that confidence on. Any other answers where p − α·cost
    is at least what passing on is expected to earn, given p. `verdict_cost` is charged for each
    confidence, in answers, beyond the agent's `charge`.
    """

    rule: Literal["fitted", "local"] = "fitted"
    gamma: Positive = 0.5
    method: str = "calibrated"
    two_sided: bool = True
    verdict_cost: Cost = 0.0

    needs = frozenset()

    @property
    def runs_live(self) -> bool:
        return type(self).route is SelfRouter.route

    @property
    def is_safeguarded(self) -> bool:
        is_fitted = self.rule == "fitted" and self.agent.threshold is None
        return is_fitted and type(self).chain is SelfRouter.chain

    def fit(self, train: Outcomes, calibration: Outcomes, context: Context) -> None:
        super().fit(train, calibration, context)
        self._calibrations: dict[tuple[str, int], tuple[float, float]] = {}
        self._chain_at = lru_cache(_MOST_CHAINS)(self.chain)

    def route(self, queries: Observed, weights: Weights) -> Routes:
        name = self.agent.signal_at(weights.cost)
        chain = self._chain_at(weights)
        return chain.route(self.signal(queries, name), self._answer_source(name))

    def step(self, question: str, confidences: Mapping[int, float], weights: Weights) -> Step:
        return self._chain_at(weights).step(confidences)

    def signal(self, rows: Observed, name: str) -> Signal:
        signal = rows.signals[name]
        if not self.verdict_cost:
            return signal
        charge = signal.charge + self.verdict_cost
        return replace(signal, charge=charge, includes_answer=signal.writes_answer)

    def describe(self, weights: Weights) -> dict[str, str]:
        description = {"chain": self._chain_at(weights).label(self.calibration.models)}
        scenario = self.agent.signals[self.agent.signal_at(weights.cost)]
        if scenario:
            description["scenario"] = scenario.name
        if self.agent.threshold is None:
            description["rule"] = self.rule
        return description

    def chain(self, weights: Weights) -> Chain:
        """The gates for these weights. Override it for another stopping rule."""
        last = len(self.calibration.models) - 1
        name = self.agent.signal_at(weights.cost)
        threshold = self.agent.threshold
        if threshold is not None:
            gates = [(index, at_least(threshold)) for index in range(last)]
            return Chain(tuple(gates), last)

        def gate(index: int, margin: Curve) -> Gate:
            """The model answers where `margin`, given its chance of being right, is at least 0."""
            return lambda confidence: margin(self.probability(index, confidence, name)) >= 0

        if self.rule == "local":
            least_p = (1 - weights.cost) ** self.gamma
            gates = [(index, gate(index, lambda p: p - least_p)) for index in range(last)]
            return Chain(tuple(gates), last)

        rows = self._fitting_rows(name)
        signal = self.signal(rows, name)

        def fit_gate(index: int, passing: np.ndarray, price: float) -> Gate:
            chances = self.probability(index, signal.values[:, index], name)
            value_of_passing = _value_of_passing(chances, passing, rows.row_weights, self.two_sided)
            return gate(index, lambda p: weights.utility(p, 0) - price - value_of_passing(p))

        return fit_backwards(rows, signal, weights, fit_gate)

    def probability(
        self, index: int, confidence: np.ndarray, signal: str = "confidence"
    ) -> np.ndarray:
        """The model's chance of being right: its confidence after Platt scaling."""
        if (signal, index) not in self._calibrations:
            rows = self._fitting_rows(signal)
            log_odds = _log_odds(rows.signals[signal].values[:, index])
            columns = np.stack([log_odds, rows.correct[:, index], rows.row_weights], dtype=float)
            self._calibrations[signal, index] = _platt_scaling(columns.tobytes())
        scale, shift = self._calibrations[signal, index]
        return np.asarray(expit(scale * _log_odds(confidence) + shift))


def _log_odds(probability: np.ndarray) -> np.ndarray:
    clipped = np.clip(probability, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    return np.asarray(logit(clipped))


@lru_cache(64)
def _platt_scaling(columns: bytes) -> tuple[float, float]:
    """The scale and shift, given the bytes of the rows' log-odds, outcomes and weights.

    It is cached by content, as every subset of a pool has the same fit.
    """
    from sklearn.linear_model import LogisticRegression

    log_odds, correct, weights = np.frombuffer(columns).reshape(3, -1)
    if (correct == 1).all() or not correct.any():
        smoothed_accuracy = (correct.sum() + 1) / (len(correct) + 2)
        return 0.0, float(logit(smoothed_accuracy))
    # A score between 0 and 1 is a wrong answer and a right one, which share the row's weight.
    shares = np.column_stack([1 - correct, correct]) * weights[:, None] * len(log_odds)
    rows, labels = shares.nonzero()
    fit = LogisticRegression().fit(log_odds[rows, None], labels, sample_weight=shares[rows, labels])
    return float(fit.coef_[0, 0]), float(fit.intercept_[0])


def _value_of_passing(p: np.ndarray, y: np.ndarray, weights: np.ndarray, may_bend: bool) -> Curve:
    """A regression of what passing on earns, y, on the confidence p: a line, with a hinge at low p.

    With the hinge a gate has two sides: a query that no one can answer stays with the cheap model.
    """
    slope, intercept = _line(p, y, weights)
    knee = float(np.quantile(p, _HOPELESS_SHARE))
    hinge_slope, hinge_intercept = _line(p, np.minimum(p - knee, 0), weights)

    def bend(x: np.ndarray) -> np.ndarray:
        """The part of the hinge that no line explains."""
        return np.asarray(np.minimum(x - knee, 0) - hinge_slope * x - hinge_intercept)

    depth = 0.0
    if may_bend:
        residuals = y - slope * p - intercept
        depth = _shrunk_coefficient(bend(p), residuals, weights)
    return lambda x: slope * x + intercept + depth * bend(x)


def _shrunk_coefficient(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    """The slope of y on x through the origin, with James and Stein's shrinkage. Never negative."""
    mean_square = weights @ x**2
    if mean_square > 1e-12:
        slope = weights @ (x * y) / mean_square
        if slope > 0:
            variance = ((weights * x * (y - slope * x)) ** 2).sum() / mean_square**2
            return float(max(slope - variance / slope, 0.0))
    return 0.0


def _line(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The slope and intercept, by weighted least squares. Flat where x does not vary."""
    centred = x - weights @ x
    variance = weights @ centred**2
    slope = 0.0
    if variance > 1e-12:
        slope = (weights @ (centred * y)) / variance
    intercept = weights @ y - slope * (weights @ x)
    return float(slope), float(intercept)
