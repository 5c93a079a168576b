"""The probe agent, which is not in the paper."""

from collections.abc import Sequence
from dataclasses import replace

from disrouter.agents.base import Agent, Features, Seat
from disrouter.types import Query, Reply, Request


class ProbeAgent(Agent):
    """An agent whose confidence is a linear probe on the hidden state after the prompt."""

    def calls(self, seat: Seat, query: Query, response: str | None) -> list[Request]:
        return [replace(seat.request(query), stop_after=0, hidden_state=True)]

    def features(self, query: Query, replies: Sequence[Reply]) -> Features:
        return Features(replies[0].hidden_state)
