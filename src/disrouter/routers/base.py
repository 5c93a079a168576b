"""What a router is given and what it returns. Arrays are queries × models, cheapest model first."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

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
    # If these are some of the job's calibration rows, as in cross-fitting: each one's place there.
    calibration_rows: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.benchmarks)


class Measured(NamedTuple):
    """What routes earned on each query: whether it was answered rightly, and its cost."""

    correct: np.ndarray
    cost: np.ndarray

    def utility(self, weights: Weights) -> np.ndarray:
        return np.asarray(weights.utility(self.correct, self.cost))


@dataclass(frozen=True, kw_only=True)
class Outcomes(Observed):
    """Queries with whether each base model was right, and, by signal, each agent's own answer.

    `correct` holds booleans or, where a recorded table gives partial credit, scores from 0 to 1.
    `labels` holds the agents' soft labels where there are any. `real_costs` is what each answer
    came to, where `costs` is only what is expected. Rows with one number in `group_ids` share a
    passage or a question.
    """

    correct: np.ndarray
    own_correct: dict[str, np.ndarray] = field(default_factory=dict)
    labels: np.ndarray | None = None
    real_costs: np.ndarray | None = None
    group_ids: np.ndarray | None = None

    @property
    def groups(self) -> np.ndarray:
        """Each row's group, which no split may divide."""
        return np.arange(len(self)) if self.group_ids is None else self.group_ids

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

    def shares(self, choice: np.ndarray) -> np.ndarray:
        """The share of the queries that each model answers, with benchmarks weighted equally."""
        return np.bincount(choice, self.row_weights, len(self.models))

    def utilities(self, weights: Weights) -> np.ndarray:
        """What each model alone would earn on each query."""
        return np.asarray(weights.utility(self.correct, self.paid))

    def mean_utility(self, choice: np.ndarray, weights: Weights) -> float:
        return float(self.row_weights @ self.utilities(weights)[np.arange(len(self)), choice])

    def best_single(self, weights: Weights) -> int:
        """The model with the highest mean utility; of equals, the cheapest."""
        return int((self.row_weights @ self.utilities(weights)).round(12).argmax())

    def measure(self, routes: Routes) -> Measured:
        correct = self.correct if routes.source == "base" else self.own_correct[routes.source]
        return Measured(correct[np.arange(len(self)), routes.model] * 1.0, routes.cost(self.paid))

    def numbered(self) -> Self:
        """These rows as a job's calibration rows, unless they are some of those already."""
        if self.calibration_rows is not None:
            return self
        return replace(self, calibration_rows=np.arange(len(self)))

    def blinded(self) -> Observed:
        return Observed(**{own.name: getattr(self, own.name) for own in fields(Observed)})

    def take(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            benchmarks=self.benchmarks.iloc[rows],
            questions=None if self.questions is None else self.questions.iloc[rows],
            responses=None if self.responses is None else self.responses.iloc[rows],
            signals={name: signal.take(rows) for name, signal in self.signals.items()},
            calibration_rows=None if self.calibration_rows is None else self.calibration_rows[rows],
            group_ids=self.groups[rows],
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

    `fit` runs once for each instance, and `route` for each α. `route` gets queries without their
    outcomes, so it cannot be fitted to them. A job builds further instances, and fits them on other
    rows, to see how much the fit depends on those. `needs` says what the job must collect:
    calibration, train, labels, questions, responses, or any agent's signal.
    """

    needs: frozenset[str] = frozenset({"train", "calibration"})
    # The needs that it can do without, where a recorded table lacks them.
    optional: frozenset[str] = frozenset()
    # If not, it is fitted only once, and its curve has only the paper's three α, with 0 and 1.
    refits_cheaply: bool = True

    @property
    def can_refit(self) -> bool:
        """Whether it is cheap to fit again, on folds and resamples of its rows."""
        return self.refits_cheaply

    def inherit(self, original: Self) -> None:  # noqa: B027
        """Called before a refit, to take over costly work that does not depend on its rows."""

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
