"""What a router is given and what it returns. Arrays are queries × models, cheapest model first."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from disrouter.metrics.scopes import row_weights
from disrouter.metrics.utility import Weights
from disrouter.store import Store


@dataclass(frozen=True)
class Signal:
    """A probability that each model gives of being right, and what asking for it takes.

    `charge` is the multiple of the model's cost that asking incurs: 0 before an answer is written.
    It covers the answer too, unless `includes_answer` is false. `compute` is parameters × tokens
    beyond the answer's; where `shared`, an answer reuses that work.
    """

    values: np.ndarray
    charge: float = 0.0
    compute: np.ndarray | None = None
    shared: np.ndarray | bool = False
    includes_answer: bool = True

    @property
    def prepaid(self) -> float:
        """The share of an answer's cost that asking has already paid."""
        return min(self.charge, 1.0) * self.includes_answer

    def take(self, rows: np.ndarray) -> Self:
        """The values and their price on some rows."""
        return replace(self, values=self.values[rows], compute=None, shared=False)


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
    """Queries with whether each base model was right, and, by signal, each agent's own answer."""

    correct: np.ndarray
    own_correct: dict[str, np.ndarray] = field(default_factory=dict)

    @cached_property
    def row_weights(self) -> np.ndarray:
        return row_weights(self.benchmarks)

    def utilities(self, weights: Weights) -> np.ndarray:
        """What each model alone would earn on each query."""
        return np.asarray(weights.utility(self.correct, self.costs))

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
            correct=self.correct[rows],
            own_correct={name: own[rows] for name, own in self.own_correct.items()},
        )


Labelled = Outcomes  # Its former name.


@dataclass(frozen=True)
class Routes:
    """`asked` marks every model on a query's path; `charged` is the multiple of its cost paid.

    `overhead` is parameters × tokens beyond the answers that were written, such as a router's own.
    `source` names whose answers count: the base models', or those of agents in one scenario.
    `written` marks the answers that were written; unset, it is wherever there is a charge.
    """

    model: np.ndarray
    asked: np.ndarray
    charged: np.ndarray
    overhead: np.ndarray | float = 0.0
    source: str = "base"
    written: np.ndarray | None = None

    @classmethod
    def direct(cls, model: np.ndarray, models: int, overhead: np.ndarray | float = 0.0) -> "Routes":
        asked = model[:, None] == np.arange(models)
        return cls(model, asked, asked, overhead)


@dataclass(frozen=True)
class Context:
    """The job's store, for keeping what a router has fitted, its `seed` and `engine.device`."""

    store: Store
    seed: int = 0
    device: str = "auto"


class Router(ABC):
    """`fit` runs once for a job, and `route` once for each α.

    `route` gets the evaluation queries without their outcomes, so it cannot be fitted to them.
    `needs` may hold: calibration, train, questions, responses, and any agent's signal.
    """

    needs: frozenset[str] = frozenset({"train", "calibration"})
    # If not, the router's curve has only the paper's three scenarios and the job's own α.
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
