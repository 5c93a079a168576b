"""The relay: a chain in which each agent decides alone, given one number from its successor."""

from functools import partial

import numpy as np
from pydantic.dataclasses import dataclass

from disrouter.agents import Agent
from disrouter.config import STRICT
from disrouter.metrics.utility import Weights
from disrouter.routers.chain import Chain
from disrouter.routers.self_routing import Curve, SelfRouter

# What passing on earns falls by this much with each unit of the agent's own chance of being right,
# since a query that is hard for it is hard for the others.
_SHARED_DIFFICULTY = 0.5
# A gate must promise this much more than the plain choices, over the root of the number of rows.
_LEAST_GAIN = 0.2


@dataclass(config=STRICT)
class Relay(SelfRouter):
    """A cascade in which no agent reads another's outcomes.

    An agent hears V, the mean utility that the rest of the chain promises. With its own chance p,
    whose mean is m, it takes passing on to earn V + ½(p − m). It gates on that, answers everything
    or steps aside, whichever promises most, and reports that value to the agent before it.
    """

    def use(self, agent: Agent) -> None:
        self._require_probabilities(agent)
        super().use(agent)

    def chain(self, weights: Weights) -> Chain:
        return self.promise(weights)[0]

    def promise(self, weights: Weights, heard: float | None = None) -> tuple[Chain, float]:
        """The chain, and its V. With a V `heard` from elsewhere, only the first member decides."""
        name = self.agent.signal_at(weights.cost)
        rows = self._rows(name)
        signal, alone = self.signal(rows, name), rows.row_weights @ rows.utilities(weights)
        least_gain = _LEAST_GAIN * weights.accuracy / len(rows) ** 0.5
        last = len(rows.models) - 1 if heard is None else 1
        chain, value = Chain((), last), alone[last] if heard is None else heard
        for index in reversed(range(last)):
            chance = partial(self.probability, index, signal=name)
            p, price = chance(signal.values[:, index]), weights.cost * rows.costs[index]
            unpaid, usual = price * (1 - signal.prepaid[index]), rows.row_weights @ p
            # Answering earns this much more than passing on, as a line in p.
            slope = weights.accuracy * (1 - _SHARED_DIFFICULTY)
            at_zero = weights.utility(_SHARED_DIFFICULTY * usual, 0) - unpaid - value
            gain = rows.row_weights @ np.maximum(slope * p + at_zero, 0)
            gated = value + gain - signal.charges[index] * price
            plain = (Chain((), index), alone[index]) if alone[index] >= value else (chain, value)
            if gated > plain[1] + least_gain + 1e-12:
                gate = partial(_answers, chance, slope, at_zero)
                chain, value = Chain(((index, gate), *chain.gates), chain.final), gated
            else:
                chain, value = plain
        return chain, float(value)


def _answers(chance: Curve, slope: float, at_zero: float, confidence: np.ndarray) -> np.ndarray:
    return slope * chance(confidence) + at_zero >= 0
