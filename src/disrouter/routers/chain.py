"""The cascade's decision rule, shared by evaluation, `ask` and `serve`. Pure: no I/O, no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from disrouter.metrics.utility import Weights
from disrouter.routers.base import Outcomes, Routes, Signal

# Given a model's signal on some queries, says which of them it answers.
Gate = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Chain:
    """Gated models in the order asked, then one that always answers. The rest are left out."""

    gates: tuple[tuple[int, Gate], ...]
    final: int

    def route(self, signal: Signal, source: str = "base") -> Routes:
        count = len(signal.values)
        model = np.full(count, self.final)
        asked = np.zeros(signal.values.shape, dtype=bool)
        charged = np.zeros(signal.values.shape, dtype=np.float32)
        overhead = np.zeros(count)
        shared = np.broadcast_to(signal.shared, signal.values.shape[1])
        waiting = np.ones(count, dtype=bool)
        for index, gate in self.gates:
            answers = waiting & gate(signal.values[:, index])
            model[answers] = index
            asked[:, index] = waiting
            charged[:, index] = waiting * signal.charge + answers * (1 - signal.prepaid)
            if signal.compute is not None:
                overhead += signal.compute[:, index] * (waiting & ~(answers & shared[index]))
            waiting &= ~answers
        asked[:, self.final] = charged[:, self.final] = waiting
        written = asked if signal.prepaid else model[:, None] == np.arange(len(shared))
        return Routes(model, asked, charged, overhead, source, written)

    def label(self, names: Sequence[str]) -> str:
        return " > ".join(names[index] for index in (*dict(self.gates), self.final))


def at_least(threshold: float) -> Gate:
    return lambda values: values >= threshold


def fit_backwards(
    rows: Outcomes,
    charge: float,
    values: np.ndarray,
    weights: Weights,
    fit_gate: Callable[[int, np.ndarray, float], Gate],
    includes_answer: bool = True,
) -> Chain:
    """Works from the last model to the first, each time keeping the best of three choices:
    leave the model out, let it answer everything, or put a gate before it.

    `fit_gate(model, passing, price)` is given what passing on each query earned, and the utility
    that answering still costs once the signal has been read.
    """
    alone = rows.utilities(weights)
    chain = Chain((), len(rows.models) - 1)
    earned = alone[:, -1]
    for index in reversed(range(len(rows.models) - 1)):
        price = weights.cost * rows.costs[index]
        unpaid = (1 - min(charge, 1.0) * includes_answer) * price
        gate = fit_gate(index, earned, unpaid)
        answering = weights.utility(rows.correct[:, index], 0) - unpaid
        gated = np.where(gate(values[:, index]), answering, earned) - charge * price
        choices = [
            (Chain((), index), alone[:, index]),
            (chain, earned),
            (Chain(((index, gate), *chain.gates), chain.final), gated),
        ]
        chain, earned = max(choices, key=lambda choice: round(rows.row_weights @ choice[1], 12))
    return chain
