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


class RouteScores(NamedTuple):
    """What routes earned on each query: whether it was answered rightly, and its cost."""

    correct: np.ndarray
    cost: np.ndarray

    def utility(self, weights: Weights) -> np.ndarray:
        return np.asarray(weights.utility(self.correct, self.cost))


@dataclass(frozen=True, kw_only=True)
class Outcomes(Observed):
    """Queries with whether each model was right."""

    # For the base models: booleans or, where a table gives partial credit, scores from 0 to 1.
    correct: np.ndarray
    # The same, by signal, for the agents that write answers with their adapter on.
    own_correct: dict[str, np.ndarray] = field(default_factory=dict)
    # The agents' soft labels, where there are any.
    labels: np.ndarray | None = None
    # What each answer came to, where `costs` is only what is expected.
    real_costs: np.ndarray | None = None
    # Rows with the same number share a passage or a question.
    group_ids: np.ndarray | None = None

    @property
    def groups(self) -> np.ndarray:
        """Each row's group, which no split may divide."""
        if self.group_ids is None:
            return np.arange(len(self))
        return self.group_ids

    @property
    def targets(self) -> np.ndarray:
        """What to learn from: a soft label, or else whether the answer was right."""
        labels = np.nan if self.labels is None else self.labels
        return np.where(np.isnan(labels), self.correct, labels).astype(float)

    @property
    def paid(self) -> np.ndarray:
        """What answers cost: for each query and model if that is known, or else for each model."""
        if self.real_costs is None:
            return self.costs
        return self.real_costs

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
        earned = self.utilities(weights)[np.arange(len(self)), choice]
        return float(self.row_weights @ earned)

    def best_single(self, weights: Weights) -> int:
        """The model with the highest mean utility; of equals, the cheapest."""
        mean_utilities = self.row_weights @ self.utilities(weights)
        return int(mean_utilities.round(12).argmax())

    def score(self, routes: Routes) -> RouteScores:
        """What these routes earn on each query."""
        correct = self.correct
        if routes.source != "base":
            correct = self.own_correct[routes.source]
        chosen = correct[np.arange(len(self)), routes.model]
        return RouteScores(correct=chosen * 1.0, cost=routes.cost(self.paid))

    def numbered(self) -> Self:
        """These rows as a job's calibration rows, unless they are some of those already."""
        if self.calibration_rows is not None:
            return self
        return replace(self, calibration_rows=np.arange(len(self)))

    def blinded(self) -> Observed:
        """The queries without their outcomes."""
        names = [observed.name for observed in fields(Observed)]
        return Observed(**{name: getattr(self, name) for name in names})

    def take(self, rows: np.ndarray) -> Self:
        """Some of the queries."""
        taken = self._cut_matrices(lambda matrix: matrix[rows])
        taken["benchmarks"] = self.benchmarks.iloc[rows]
        taken["signals"] = {name: signal.take(rows) for name, signal in self.signals.items()}
        taken["group_ids"] = self.groups[rows]
        if self.questions is not None:
            taken["questions"] = self.questions.iloc[rows]
        if self.responses is not None:
            taken["responses"] = self.responses.iloc[rows]
        if self.calibration_rows is not None:
            taken["calibration_rows"] = self.calibration_rows[rows]
        return replace(self, **taken)

    def only(self, members: Sequence[int]) -> Self:
        """The outcomes as a smaller pool would have recorded them."""
        members = list(members)
        kept = self._cut_matrices(lambda matrix: matrix[:, members])
        kept["models"] = tuple(self.models[index] for index in members)
        kept["costs"] = self.costs[members]
        kept["signals"] = {name: signal.only(members) for name, signal in self.signals.items()}
        if self.responses is not None:
            kept["responses"] = self.responses.iloc[:, members]

        # In a run, a pool's last member has no agent: it gives no confidence, and its base answer.
        for name, signal in kept["signals"].items():
            if np.isnan(self.signals[name].values[:, -1]).all():
                signal.values[:, -1] = np.nan
        for agent_correct in kept["own_correct"].values():
            agent_correct[:, -1] = kept["correct"][:, -1]
        return replace(self, **kept)

    def _cut_matrices(self, cut: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
        """The fields that are queries × models, by name, each after `cut`."""
        matrices: dict[str, Any] = {
            "correct": cut(self.correct),
            "own_correct": {name: cut(matrix) for name, matrix in self.own_correct.items()},
        }
        if self.labels is not None:
            matrices["labels"] = cut(self.labels)
        if self.real_costs is not None:
            matrices["real_costs"] = cut(self.real_costs)
        return matrices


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
        """Called before a refit, to take over slow work that does not depend on its rows."""

    def fit(self, train: Outcomes, calibration: Outcomes, context: Context) -> None:
        """Keeps its arguments. They are the same rows where a table has only one of the splits."""
        self.train = train
        self.calibration = calibration
        self.context = context

    @abstractmethod
    def route(self, queries: Observed, weights: Weights) -> Routes | np.ndarray:
        """Full routes, or simply the index of the one model to call for each query."""

    def pretrained_models(self) -> list[str]:
        """The pretrained models that the router itself loads, for `disrouter mirror` to fetch."""
        return []

    def describe(self, weights: Weights) -> dict[str, str]:
        """What the router chose at these weights, for its MLflow run."""
        return {}
