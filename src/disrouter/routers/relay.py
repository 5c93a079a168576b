"""The relay: a chain in which each agent decides alone, given one number from its successor."""

from functools import partial

import numpy as np
from pydantic.dataclasses import dataclass

from disrouter.agents import Agent
from disrouter.config import STRICT
from disrouter.metrics.utility import Weights
from disrouter.routers.chain import Chain, with_first_gate
from disrouter.routers.self_routing import Curve, SelfRouter

# What passing on earns falls by this much with each unit of the agent's chance of being right,
# since a query that is hard for it is hard for the others.
_SHARED_DIFFICULTY = 0.5
# A gate must be expected to beat the plain choices by this, over the root of the number of rows.
_LEAST_GAIN = 0.2


@dataclass(config=STRICT)
class Relay(SelfRouter):
    """A cascade in which no agent reads another's outcomes.

    An agent's successor tells it V, the mean utility that the rest of the chain expects. The agent
    is right with a chance p, whose mean is m, and takes passing on to earn V + ½(p − m). It gates
    on that, answers everything or steps aside, whichever has the highest expected utility. That
    utility is the V of the agent before it.
    """

    def use(self, agent: Agent) -> None:
        self._require_probabilities(agent)
        super().use(agent)

    def chain(self, weights: Weights) -> Chain:
        chain, _ = self.chain_and_utility(weights)
        return chain

    def chain_and_utility(
        self, weights: Weights, successor_utility: float | None = None
    ) -> tuple[Chain, float]:
        """The chain, and the mean utility that it expects.

        A successor in another process gives its `successor_utility`. Then only the first member
        decides here, and the second stands for all the rest.
        """
        name = self.agent.signal_at(weights.cost)
        rows = self._fitting_rows(name)
        signal = self.signal(rows, name)
        utility_alone = rows.row_weights @ rows.utilities(weights)
        least_gain = _LEAST_GAIN * weights.accuracy / len(rows) ** 0.5

        if successor_utility is None:
            last = len(rows.models) - 1
            utility = utility_alone[last]
        else:
            last = 1
            utility = successor_utility
        chain = Chain((), last)

        for index in reversed(range(last)):
            chance = partial(self.probability, index, signal=name)
            p = chance(signal.values[:, index])
            mean_p = rows.row_weights @ p
            price = weights.cost * rows.costs[index]
            unpaid = price * (1 - signal.prepaid[index])

            # Answering earns slope × p + intercept more than passing on.
            slope = weights.accuracy * (1 - _SHARED_DIFFICULTY)
            intercept = weights.utility(_SHARED_DIFFICULTY * mean_p, 0) - unpaid - utility
            gain = rows.row_weights @ np.maximum(slope * p + intercept, 0)
            gated_utility = utility + gain - signal.charges[index] * price

            ungated_utility = max(utility_alone[index], utility)
            if gated_utility > ungated_utility + least_gain + 1e-12:
                gate = partial(_should_answer, chance, slope, intercept)
                chain = with_first_gate(index, gate, chain)
                utility = gated_utility
            elif utility_alone[index] >= utility:
                chain = Chain((), index)
                utility = utility_alone[index]
            # Otherwise it steps aside, and the chain stays as it is.
        return chain, float(utility)


def _should_answer(
    chance: Curve, slope: float, intercept: float, confidence: np.ndarray
) -> np.ndarray:
    return slope * chance(confidence) + intercept >= 0
