"""DiSRouter: each agent judges itself, and answers or passes the query on."""

from abc import abstractmethod
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np
from pydantic.dataclasses import dataclass
from scipy.special import expit, logit

from disrouter.agents.prompts import ANSWERS_FROM, nearest_scenario
from disrouter.config import STRICT, Positive
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Observed, Router, Routes
from disrouter.routers.chain import Chain, Gate, at_least, fit_backwards
from disrouter.types import Method

_LEAST_PROBABILITY = 1e-6


class SelfRouter(Router):
    method: ClassVar[Method]

    @abstractmethod
    def chain(self, weights: Weights) -> Chain: ...

    def describe(self, weights: Weights) -> dict[str, str]:
        return {"chain": self.chain(weights).label(self.calibration.models)}


class _PaperRouter(SelfRouter):
    """An agent answers where, in the nearest scenario, answering is likelier than rejecting."""

    refits_cheaply = False

    def chain(self, weights: Weights) -> Chain:
        last = len(self.calibration.models) - 1
        return Chain(tuple((index, at_least(ANSWERS_FROM)) for index in range(last)), last)

    def route(self, queries: Observed, weights: Weights) -> Routes:
        source = f"{self.method}/{nearest_scenario(weights.cost).slug}"
        return self.chain(weights).route(queries.signals[source], source)

    def describe(self, weights: Weights) -> dict[str, str]:
        return super().describe(weights) | {"scenario": nearest_scenario(weights.cost).name}


class Sft(_PaperRouter):
    method = "sft"
    needs = frozenset({"sft"})


class Rl(_PaperRouter):
    method = "rl"
    needs = frozenset({"rl"})


@dataclass(config=STRICT)
class Calibrated(SelfRouter):
    """Answers where p − α·cost is at least what passing on is expected to earn, given p."""

    rule: Literal["fitted", "local"] = "fitted"
    gamma: Positive = 0.5

    method = "calibrated"
    needs = frozenset({"confidence", "calibration"})

    def route(self, queries: Observed, weights: Weights) -> Routes:
        return self.chain(weights).route(queries.signals["confidence"])

    def describe(self, weights: Weights) -> dict[str, str]:
        return super().describe(weights) | {"rule": self.rule}

    def chain(self, weights: Weights) -> Chain:
        rows, last = self.calibration, len(self.calibration.models) - 1
        signal = rows.signals["confidence"]
        if self.rule == "local":
            threshold = (1 - weights.cost) ** self.gamma
            return Chain(tuple((i, self._gate(i, 1.0, threshold)) for i in range(last)), last)

        def fit_gate(index: int, passing: np.ndarray, price: float) -> Gate:
            p = self.probability(index, signal.values[:, index])
            slope, intercept = _line(p, passing, rows.row_weights)
            return self._gate(index, weights.accuracy - slope, intercept + price - weights.offset)

        return fit_backwards(rows, signal.charge, signal.values, weights, fit_gate)

    def probability(self, index: int, confidence: np.ndarray) -> np.ndarray:
        """The model's confidence after logistic calibration."""
        scale, shift = self._calibrations[index]
        return np.asarray(expit(scale * _log_odds(confidence) + shift))

    def _gate(self, index: int, slope: float, threshold: float) -> Gate:
        return lambda confidence: slope * self.probability(index, confidence) >= threshold

    @cached_property
    def _calibrations(self) -> list[tuple[float, float]]:
        rows = self.calibration
        values = rows.signals["confidence"].values
        return [
            _logistic(_log_odds(values[:, index]), rows.correct[:, index], rows.row_weights)
            for index in range(len(rows.models) - 1)
        ]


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
