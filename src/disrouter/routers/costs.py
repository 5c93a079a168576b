"""The cost model that routers, tables and serving share. Arrays are queries × models.

A query pays for each confidence that it reads, and for the answer. Whatever part of the answer a
confidence has already computed is paid for once. `Routes.charged` counts that in multiples of
each model's cost, and `Routes.used` in tokens, compute or dollars.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from disrouter.config import Price

# What a call uses, by its column's name, and the column that each `cost_by` but `fixed` goes by.
USAGE = ("tokens_in", "tokens_out", "cost_usd")
MEASURES = {"compute": "compute", "dollars": "cost_usd"}
# For each measure, the name of the part that a confidence spends on a branch. No answer reuses it.
ON_A_BRANCH = {measure: f"branch_{measure}" for measure in (*USAGE, "compute")}


def usage_of(read: Any, written: Any, parameters: float, price: Price | None) -> dict[str, Any]:
    """`USAGE` and `compute`, for the tokens that a model read and wrote. NaN where unknown."""
    return {
        "tokens_in": read,
        "tokens_out": written,
        "cost_usd": price.of(read, written) if price else read * np.nan,
        "compute": parameters * (read + written),
    }


def branch_usage(written: Any, parameters: float, price: Price | None) -> dict[str, Any]:
    """`ON_A_BRANCH`, for the tokens that a model wrote on a branch."""
    used = usage_of(0 * written, written, parameters, price)
    return {name: used[measure] for measure, name in ON_A_BRANCH.items()}


@dataclass(frozen=True)
class Signal:
    """Each model's confidence on each query, and what asking for it takes.

    `charge`, `shared` and `prepays` are each one value for all models, or an array with one each.
    A verdict has a charge of 0. A started answer has a charge under 1, and `prepays`. A confidence
    that is read from a whole answer has a charge of 1, which covers that answer. A branch has a
    charge under 1, which comes on top of the answer's.
    """

    values: np.ndarray
    # The multiple of a model's cost that asking incurs: 0 if nothing is written.
    charge: Any = 0.0
    # Parameters × tokens, beyond the answer's.
    compute: np.ndarray | None = None
    # Whether the model's answer reuses that compute, as from a KV cache.
    shared: np.ndarray | bool = False
    # Whether `charge` pays for an answer that is written first.
    includes_answer: bool = True
    # Like `compute`, for each of `USAGE` and, if it writes a branch, of `ON_A_BRANCH`.
    usage: dict[str, np.ndarray] = field(default_factory=dict)
    # The share of `charge` that counts towards an answer that is only started; True for all of it.
    prepays: np.ndarray | float = False

    @property
    def charges(self) -> np.ndarray:
        """`charge`, for each model."""
        return np.broadcast_to(self.charge, self.values.shape[1])

    @property
    def prepaid(self) -> np.ndarray:
        """For each model, the share of an answer's cost that asking has already paid."""
        counted = self.charges * np.maximum(self.includes_answer, self.prepays)
        return np.asarray(np.minimum(counted, 1.0))

    @property
    def writes_answer(self) -> bool:
        """Whether asking has the model write its answer first."""
        return bool(self.includes_answer and self.charges.any())

    def amounts(self, measure: str) -> np.ndarray | None:
        """What asking uses of one of `USAGE`, or of `compute`; None if that was not recorded."""
        return self.compute if measure == "compute" else self.usage.get(measure)

    def on_a_branch(self, measure: str) -> np.ndarray:
        """The part of `amounts` that was spent on a branch."""
        return self.usage.get(ON_A_BRANCH[measure], np.zeros_like(self.values))

    def priced(self, fees: np.ndarray, branch_fees: np.ndarray) -> Self:
        """With each model's charge set by what asking really takes, as a share of its answer."""
        written = self.writes_answer
        prepays = self.shared
        if branch_fees.any():
            prepays = self.shared * (1 - branch_fees / np.maximum(fees, 1e-300))
        return replace(self, charge=written + fees, includes_answer=written, prepays=prepays)

    def take(self, rows: np.ndarray) -> Self:
        return self._each(lambda matrix: matrix[rows])

    def only(self, members: Sequence[int]) -> Self:
        by_model = {"charge": self.charge, "shared": self.shared, "prepays": self.prepays}
        kept: Any = {name: own[list(members)] for name, own in by_model.items() if np.ndim(own)}
        return replace(self._each(lambda matrix: matrix[:, members]), **kept)

    def routes(
        self, model: np.ndarray, read: np.ndarray, source: str, order: np.ndarray | None = None
    ) -> "Routes":
        """What it takes to read the signal wherever `read` says, and then have `model` answer."""
        answers = model[:, None] == np.arange(read.shape[1])
        charged = read * self.charge + answers * (1 - read * self.prepaid)
        # Where it is read and answers, rounding must not leave the charge short of 1.
        charged = np.maximum(charged, answers)
        written = answers | (read & self.writes_answer)
        overhead = self.beyond_answers("compute", model, read)
        return Routes(model, read | answers, charged, overhead, source, written, self, read, order)

    def beyond_answers(self, measure: str, model: np.ndarray, read: np.ndarray) -> Any:
        """What each query's confidences used that its answer did not take over."""
        if (amounts := self.amounts(measure)) is None:
            return 0.0
        answers = model[:, None] == np.arange(read.shape[1])
        not_reused = np.where(answers & self.shared, self.on_a_branch(measure), amounts)
        return np.where(read, not_reused, 0).sum(1)

    def _each(self, cut: Callable[[np.ndarray], np.ndarray]) -> Self:
        return replace(
            self,
            values=cut(self.values),
            compute=None if self.compute is None else cut(self.compute),
            usage={name: cut(matrix) for name, matrix in self.usage.items()},
        )


@dataclass(frozen=True)
class Routes:
    """A router's decisions: each query's path, and its bill. `Signal.routes` fills them all in."""

    # The index of the model that answers.
    model: np.ndarray
    # Which models are on the path, and the multiple of each one's cost that is paid.
    asked: np.ndarray
    charged: np.ndarray
    # Parameters × tokens beyond the answers that were written, such as a router's own.
    overhead: np.ndarray | float = 0.0
    # Whose answers count: the base models', or those of the agents with this signal.
    source: str = "base"
    # Which models wrote an answer. Unset, it is wherever there is a charge.
    written: np.ndarray | None = None
    # The signal that was read, and from which models.
    signal: Signal | None = None
    read: np.ndarray | None = None
    # Each path in order, padded with −1. Unset, a path rises in cost.
    order: np.ndarray | None = None

    @property
    def paths(self) -> np.ndarray:
        """Every query's path, one after another."""
        return self.asked.nonzero()[1] if self.order is None else self.order[self.order >= 0]

    @property
    def path_lengths(self) -> np.ndarray:
        return np.asarray((self.asked if self.order is None else self.order >= 0).sum(1))

    def cost(self, costs: np.ndarray) -> np.ndarray:
        """Each query's, given what an answer costs: for each model, or for each query and model."""
        return np.asarray((self.charged * costs).sum(1))

    def used(self, measure: str, answers: np.ndarray) -> np.ndarray:
        """Each query's tokens, compute or dollars, given what each answer uses of that measure."""
        times = self.charged if self.written is None else self.written
        used = np.where(times, times * answers, 0).sum(1)
        if measure == "compute":
            return np.asarray(used + self.overhead)
        if self.signal and self.read is not None:
            used = used + self.signal.beyond_answers(measure, self.model, self.read)
        return np.asarray(used)

    @classmethod
    def direct(cls, model: np.ndarray, models: int, overhead: np.ndarray | float = 0.0) -> "Routes":
        asked = model[:, None] == np.arange(models)
        return cls(model, asked, asked, overhead)
