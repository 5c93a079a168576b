"""What a router is given and what it returns. Arrays are queries × models, cheapest model first."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from disrouter.metrics.scopes import row_weights
from disrouter.metrics.utility import Weights
from disrouter.routers.costs import Routes, Signal
from disrouter.store import Store


@dataclass(frozen=True)
class Observed:
    """Queries without their outcomes. A router that reads a response must charge for it."""

    models: tuple[str, ...]
    costs: np.ndarray
    benchmarks: pd.Series
    questions: pd.Series | None = None
    responses: pd.DataFrame | None = None
    signals: dict[str, Signal] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.benchmarks)


@dataclass(frozen=True, kw_only=True)
class Outcomes(Observed):
    """Queries with whether each base model was right, and, by signal, each agent's own answer.

    `labels` holds the agents' soft labels where there are any. `real_costs` is what each answer
    came to, where `costs` is only what is expected.
    """

    correct: np.ndarray
    own_correct: dict[str, np.ndarray] = field(default_factory=dict)
    labels: np.ndarray | None = None
    real_costs: np.ndarray | None = None

    @property
    def targets(self) -> np.ndarray:
        """What to learn from: a soft label, or else whether the answer was right."""
        labels = np.nan if self.labels is None else self.labels
        return np.where(np.isnan(labels), self.correct, labels).astype(float)

    @property
    def paid(self) -> np.ndarray:
        return self.costs if self.real_costs is None else self.real_costs

    @cached_property
    def row_weights(self) -> np.ndarray:
        return row_weights(self.benchmarks)

    def utilities(self, weights: Weights) -> np.ndarray:
        """What each model alone would earn on each query."""
        return np.asarray(weights.utility(self.correct, self.paid))

    def mean_utility(self, choice: np.ndarray, weights: Weights) -> float:
        return float(self.row_weights @ self.utilities(weights)[np.arange(len(self)), choice])

    def blinded(self) -> Observed:
        return Observed(
            self.models, self.costs, self.benchmarks, self.questions, self.responses, self.signals
        )

    def take(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            benchmarks=self.benchmarks.iloc[rows],
            questions=None if self.questions is None else self.questions.iloc[rows],
            responses=None if self.responses is None else self.responses.iloc[rows],
            signals={name: signal.take(rows) for name, signal in self.signals.items()},
            **self._matrices(lambda matrix: matrix[rows]),
        )

    def only(self, members: Sequence[int]) -> Self:
        """As a smaller pool would have recorded them."""
        members = list(members)
        signals = {name: signal.only(members) for name, signal in self.signals.items()}
        matrices = self._matrices(lambda matrix: matrix[:, members])
        # In a run, a pool's last member has no agent.
        for name, signal in signals.items():
            if np.isnan(self.signals[name].values[:, -1]).all():
                signal.values[:, -1] = np.nan
        for own in matrices["own_correct"].values():
            own[:, -1] = matrices["correct"][:, -1]
        return replace(
            self,
            models=tuple(self.models[index] for index in members),
            costs=self.costs[members],
            responses=None if self.responses is None else self.responses.iloc[:, members],
            signals=signals,
            **matrices,
        )

    def _matrices(self, cut: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
        held = {"correct": self.correct, "labels": self.labels, "real_costs": self.real_costs}
        own = {name: cut(matrix) for name, matrix in self.own_correct.items()}
        return {n: cut(m) for n, m in held.items() if m is not None} | {"own_correct": own}


@dataclass(frozen=True)
class Context:
    """The job's store, to keep what a router has fitted, its `seed`, and its engine settings."""

    store: Store
    seed: int = 0
    device: str = "auto"
    dtype: str = "float32"


class Router(ABC):
    """A rule that chooses the model for each query.

    `fit` runs once for a job, and `route` once for each α. `route` gets the evaluation queries
    without their outcomes, so it cannot be fitted to them. `needs` says what the job must collect:
    calibration, train, labels, questions, responses, or any agent's signal.
    """

    needs: frozenset[str] = frozenset({"train", "calibration"})
    # The needs that it can do without, where a recorded table lacks them.
    optional: frozenset[str] = frozenset()
    # If not, the router's curve has only the paper's three α, with 0 and 1.
    refits_cheaply: bool = True

    def fit(self, train: Outcomes, calibration: Outcomes, context: Context) -> None:
        """Keeps its arguments. They are the same rows where a table has only one of the splits."""
        self.train, self.calibration, self.context = train, calibration, context

    @abstractmethod
    def route(self, queries: Observed, weights: Weights) -> Routes | np.ndarray:
        """Full routes, or simply the index of the one model to call for each query."""

    def pretrained_models(self) -> list[str]:
        """The pretrained models that the router itself loads, for `disrouter mirror` to fetch."""
        return []

    def describe(self, weights: Weights) -> dict[str, str]:
        """What the router chose at these weights, for its MLflow run."""
        return {}
