"""The early-exit agent, which is not in the paper."""

from collections.abc import Sequence
from dataclasses import replace

from disrouter.agents.base import Agent, Features, Seat
from disrouter.errors import InputError
from disrouter.types import Query, Reply, Request


class EarlyExitAgent(Agent):
    """An agent that writes its answer's first tokens, and then writes on or stops.

    Its confidence is a linear probe on the hidden state so far, and on those tokens'
    log-probabilities.
    """

    charge = None  # The share of an answer that it writes.

    def __init__(self, tokens: int = 4) -> None:
        if type(tokens) is not int or tokens < 1:
            raise InputError(f"tokens is {tokens!r}. Give a whole number from 1.")
        self.tokens = tokens

    def calls(self, seat: Seat, query: Query, response: str | None) -> list[Request]:
        answer = seat.request(query)
        return [replace(answer, stop_after=self.tokens, hidden_state=True, logprobs=True)]

    def features(self, query: Query, replies: Sequence[Reply]) -> Features:
        reply = replies[0]
        logprobs = reply.logprobs or (0.0,)
        mean = sum(logprobs) / len(logprobs)
        return Features(reply.hidden_state, [mean, min(logprobs)])
