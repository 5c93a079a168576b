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

# A measure is a column that says what a call used: one of these, or "compute".
USAGE = ("tokens_in", "tokens_out", "cost_usd")
# The measure that each `cost_by` goes by. Fixed costs have none.
MEASURES = {"compute": "compute", "dollars": "cost_usd"}
# For each measure, the name of the part that a confidence spends on a branch. No answer reuses it.
ON_A_BRANCH = {measure: f"branch_{measure}" for measure in (*USAGE, "compute")}


def usage_of(read: Any, written: Any, parameters: float, price: Price | None) -> dict[str, Any]:
    """Every measure, for the tokens that a model read and wrote. NaN where unknown."""
    dollars = read * np.nan
    if price:
        dollars = price.of(read, written)
    return {
        "tokens_in": read,
        "tokens_out": written,
        "cost_usd": dollars,
        "compute": parameters * (read + written),
    }


def branch_usage(written: Any, parameters: float, price: Price | None) -> dict[str, Any]:
    """`ON_A_BRANCH`, for the tokens that a model wrote on a branch."""
    nothing_read = 0 * written
    used = usage_of(nothing_read, written, parameters, price)
    return {name: used[measure] for measure, name in ON_A_BRANCH.items()}


@dataclass(frozen=True)
class Signal:
    """Each model's confidence on each query, and what asking for it takes.

    Asking is counted in two ways. Each has fields for what asking takes, and fields for how much of
    that the answer takes over, so that nothing is paid for twice:

                                       what asking takes    what the answer takes over
        in multiples of a model's cost charge               includes_answer, prepays
        in compute, tokens or dollars  compute, usage       shared

    For example, a prompt has 100 tokens and its answer has 40. The model has one parameter, so its
    answer alone is charged 1, and has a compute of 140. There are four ways to get a confidence.

    A verdict is read from one pass over another prompt, here of 110 tokens. Nothing is written.
        charge=0, compute=110
        If the model passes the query on: charged 0, compute 110.
        If it answers: charged 1, compute 110 + 140.

    A started answer is paused after 4 of its 40 tokens, and can go on from there.
        charge=0.1, includes_answer=False, prepays=True, compute=104, shared=True
        If the model passes the query on: charged 0.1, compute 104.
        If it answers: charged 0.1 + 0.9, compute 140.

    A peek's branch is a side reply of 4 tokens. The answer reuses the prompt, but not those 4.
        charge=0.1, includes_answer=False, compute=104, shared=True, usage={"branch_compute": 4}
        If the model passes the query on: charged 0.1, compute 104.
        If it answers: charged 0.1 + 1, compute 4 + 140.

    A whole answer is written first, and the confidence is read from it with no further call.
        charge=1, includes_answer=True, compute=0
        Whether the model passes the query on or answers: charged 1, compute 140.
        A check of that answer, as in AutoMix, adds to `charge` and `compute`.

    `charge`, `shared` and `prepays` are each one value for all models, or an array with one each.
    `values`, `compute` and the arrays in `usage` are queries × models.
    """

    values: np.ndarray
    # The multiple of a model's cost that asking incurs, whether or not the model then answers.
    charge: Any = 0.0
    # The parameters × tokens that asking takes. An answer that is written first is not in it.
    compute: np.ndarray | None = None
    # Whether the model's answer reuses that work, as from a KV cache. It never reuses a branch.
    shared: np.ndarray | bool = False
    # Whether the model writes its answer first, which `charge` covers. Ignored with no charge.
    includes_answer: bool = True
    # Like `compute`, for each of `USAGE` and, if asking writes a branch, of `ON_A_BRANCH`.
    usage: dict[str, np.ndarray] = field(default_factory=dict)
    # The share of `charge` that counts towards an answer that is only started; True for all of it.
    prepays: np.ndarray | float = False

    @property
    def charges(self) -> np.ndarray:
        """`charge`, for each model."""
        model_count = self.values.shape[1]
        return np.broadcast_to(self.charge, model_count)

    @property
    def prepaid(self) -> np.ndarray:
        """For each model, the share of an answer's cost that asking has already paid."""
        share_of_charge = np.maximum(self.includes_answer, self.prepays)
        towards_answer = self.charges * share_of_charge
        return np.asarray(np.minimum(towards_answer, 1.0))

    @property
    def writes_answer(self) -> bool:
        """Whether asking has the model write its answer first."""
        return bool(self.includes_answer and self.charges.any())

    def amounts(self, measure: str) -> np.ndarray | None:
        """What asking uses of this measure; None if that was not recorded."""
        if measure == "compute":
            return self.compute
        return self.usage.get(measure)

    def on_a_branch(self, measure: str) -> np.ndarray:
        """The part of `amounts` that was spent on a branch."""
        return self.usage.get(ON_A_BRANCH[measure], np.zeros_like(self.values))

    def priced(self, fees: np.ndarray, branch_fees: np.ndarray) -> Self:
        """The signal with its charges set by compute or dollars.

        `fees` is what asking each model uses, as a share of what its answer uses. `branch_fees` is
        the part of that which goes on a branch.
        """
        writes_answer = self.writes_answer
        charge = writes_answer + fees  # An answer that is written first adds 1.
        prepays = self.shared
        if branch_fees.any():
            branch_share = branch_fees / np.maximum(fees, 1e-300)
            prepays = self.shared * (1 - branch_share)
        return replace(self, charge=charge, includes_answer=writes_answer, prepays=prepays)

    def take(self, rows: np.ndarray) -> Self:
        """The signal on some of the queries."""
        return self._cut_matrices(lambda matrix: matrix[rows])

    def only(self, members: Sequence[int]) -> Self:
        """The signal of some of the models."""
        per_model_fields: dict[str, Any] = {}
        for name in ("charge", "shared", "prepays"):
            value = getattr(self, name)
            if np.ndim(value):
                per_model_fields[name] = value[list(members)]
        signal = self._cut_matrices(lambda matrix: matrix[:, members])
        return replace(signal, **per_model_fields)

    def routes(
        self, model: np.ndarray, read: np.ndarray, source: str, order: np.ndarray | None = None
    ) -> "Routes":
        """What it takes to read the signal wherever `read` says, and then have `model` answer."""
        answers = _one_hot(model, read.shape[1])
        for_asking = read * self.charge
        for_answering = answers * (1 - read * self.prepaid)
        # Where a model is asked and answers, rounding must not leave its charge short of 1.
        charged = np.maximum(for_asking + for_answering, answers)
        return Routes(
            model=model,
            asked=read | answers,
            charged=charged,
            overhead=self.beyond_answers("compute", model, read),
            source=source,
            written=answers | (read & self.writes_answer),
            signal=self,
            read=read,
            order=order,
        )

    def beyond_answers(self, measure: str, model: np.ndarray, read: np.ndarray) -> Any:
        """What each query's confidences used that its answer did not take over."""
        amounts = self.amounts(measure)
        if amounts is None:
            return 0.0
        answers = _one_hot(model, read.shape[1])
        is_reused = answers & self.shared
        not_reused = np.where(is_reused, self.on_a_branch(measure), amounts)
        return np.where(read, not_reused, 0).sum(1)

    def _cut_matrices(self, cut: Callable[[np.ndarray], np.ndarray]) -> Self:
        compute = None
        if self.compute is not None:
            compute = cut(self.compute)
        usage = {name: cut(matrix) for name, matrix in self.usage.items()}
        return replace(self, values=cut(self.values), compute=compute, usage=usage)


@dataclass(frozen=True)
class Routes:
    """A router's decisions: each query's path, and its bill. `Signal.routes` fills them all in."""

    # The index of the model that answers.
    model: np.ndarray
    # Which models are on the path, and the multiple of each one's cost that is paid.
    asked: np.ndarray
    charged: np.ndarray
    # Parameters × tokens beyond the answers that were written, such as those of a router's model.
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
        if self.order is None:
            _, models = self.asked.nonzero()
            return models
        return np.asarray(self.order[self.order >= 0])

    @property
    def path_lengths(self) -> np.ndarray:
        if self.order is None:
            return np.asarray(self.asked.sum(1))
        return np.asarray((self.order >= 0).sum(1))

    def cost(self, costs: np.ndarray) -> np.ndarray:
        """Each query's cost, given an answer's: for each model, or for each query and model."""
        return np.asarray((self.charged * costs).sum(1))

    def used(self, measure: str, answers: np.ndarray) -> np.ndarray:
        """Each query's tokens, compute or dollars, given what each answer uses of that measure."""
        times_written = self.charged if self.written is None else self.written
        # An answer that was not written may have NaN, which must not reach the sum.
        used = np.where(times_written, times_written * answers, 0).sum(1)
        if measure == "compute":
            return np.asarray(used + self.overhead)
        if self.signal and self.read is not None:
            used = used + self.signal.beyond_answers(measure, self.model, self.read)
        return np.asarray(used)

    @classmethod
    def direct(cls, model: np.ndarray, models: int, overhead: np.ndarray | float = 0.0) -> "Routes":
        """Routes that go straight to the model that answers, in a pool of this many `models`."""
        asked = _one_hot(model, models)
        return cls(model, asked=asked, charged=asked, overhead=overhead)


def _one_hot(model: np.ndarray, model_count: int) -> np.ndarray:
    """Queries × models: true at each query's `model`."""
    return np.asarray(model[:, None] == np.arange(model_count))
