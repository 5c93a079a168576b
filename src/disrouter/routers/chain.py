"""The cascade's decision rule, shared by evaluation, `ask` and `serve`. Pure: no I/O, no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from disrouter.metrics.utility import Weights
from disrouter.routers.base import Outcomes, Routes, Signal

__all__ = ["Chain", "at_least"]

# Given a model's signal on some queries, says which of them it answers.
Gate = Callable[[np.ndarray], np.ndarray]


class Step(NamedTuple):
    """Where a live query goes next: to be answered there, or for that member's confidence."""

    member: int
    answers: bool


@dataclass(frozen=True)
class Chain:
    """A cascade: gated models in the order asked, and then one that always answers."""

    gates: tuple[tuple[int, Gate], ...]
    final: int

    def route(self, signal: Signal, source: str = "base") -> Routes:
        model = np.full(len(signal.values), self.final)
        read = np.zeros(signal.values.shape, dtype=bool)
        waiting = np.ones(len(model), dtype=bool)
        for index, gate in self.gates:
            answers = waiting & gate(signal.values[:, index])
            model[answers] = index
            read[:, index] = waiting
            waiting &= ~answers
        return signal.routes(model, read, source)

    def step(self, confidences: Mapping[int, float]) -> Step:
        for index, gate in self.gates:
            if index not in confidences:
                return Step(index, answers=False)
            if gate(np.array([confidences[index]]))[0]:
                return Step(index, answers=True)
        return Step(self.final, answers=True)

    def label(self, names: Sequence[str]) -> str:
        members = list(dict(self.gates))
        members.append(self.final)
        return " > ".join(names[index] for index in members)


def with_first_gate(index: int, gate: Gate, rest: Chain) -> Chain:
    """The chain that asks this model first, and passes on to `rest`."""
    return Chain(((index, gate), *rest.gates), rest.final)


def at_least(threshold: float) -> Gate:
    return lambda values: values >= threshold


def fit_backwards(
    rows: Outcomes,
    signal: Signal,
    weights: Weights,
    fit_gate: Callable[[int, np.ndarray, float], Gate],
) -> Chain:
    """Fits a chain by backward induction, from the last model to the first.

    Each time it keeps the best of three choices: leave the model out, let it answer everything, or
    put a gate before it. `fit_gate(model, passing, price)` is given what passing on each query
    earned, and the utility that answering still costs once the signal has been read.
    """
    bonuses = weights.bonuses(rows.models)
    alone = rows.utilities(weights) + bonuses
    chain = Chain((), len(rows.models) - 1)
    earned = alone[:, -1]
    for index in reversed(range(len(rows.models) - 1)):
        price = weights.cost * rows.costs[index]
        prepaid = signal.prepaid[index] * price
        gate = fit_gate(index, earned, price - prepaid - bonuses[index])
        answering = alone[:, index] + prepaid
        gated = np.where(gate(signal.values[:, index]), answering, earned)
        gated = gated - signal.charges[index] * price
        choices = [
            (Chain((), index), alone[:, index]),
            (chain, earned),
            (with_first_gate(index, gate, chain), gated),
        ]
        chain, earned = max(choices, key=lambda choice: round(rows.row_weights @ choice[1], 12))
    return chain
