"""The log-probability agent, which is not in the paper."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from disrouter.agents.base import Agent, Features, Seat
from disrouter.types import Query, Reply, Request

# About as many tokens as state the answer.
_ENDING = 8


class LogprobAgent(Agent):
    """An agent that writes its whole answer, and judges it by its log-probabilities."""

    charge = 1.0
    # Written again, a reply may differ by rounding. So the one that it judges is the one it gives.
    own_answers = True

    def request(self, seat: Seat, query: Query) -> Request:
        return replace(seat.request(query), logprobs=True)

    def calls(self, seat: Seat, query: Query, response: str | None) -> list[Request]:
        return [self.request(seat, query)]

    def features(self, query: Query, replies: Sequence[Reply]) -> Features:
        logprobs = np.array(replies[0].logprobs or (0.0,))
        ending = logprobs[-_ENDING:]
        return Features(
            values=[logprobs.mean(), logprobs.min(), ending.min(), np.log(len(logprobs))]
        )
