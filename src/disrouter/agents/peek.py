"""The peek agent, which is not in the paper."""

import math
from collections.abc import Sequence
from dataclasses import replace

from scipy.special import logit

from disrouter.agents.base import Agent, Features, Seat
from disrouter.grading import LETTERS
from disrouter.tasks import prompts
from disrouter.types import Query, Reply, Request

# About as many tokens as state a number or a short phrase.
_TOKENS = 4
# Keeps the log-odds finite.
_LEAST_DOUBT = 1e-6


class PeekAgent(Agent):
    """An agent that reads how sure the model is of the answer that it would give at once.

    The model then reasons as usual, from the same prefill, or passes the query on.
    """

    charge = None  # The peek's tokens, as a share of an answer's.
    probe_split = "calibration"

    def calls(self, seat: Seat, query: Query, response: str | None) -> list[Request]:
        answer = seat.request(query)
        letters = tuple(LETTERS[: len(query.choices)])
        if seat.style == "direct":
            return [replace(answer, logprobs=True)]
        peek = replace(answer, logprobs=True, candidates=letters, stop_after=_TOKENS)
        if seat.is_served:
            # A server drops a reply's lead, so it is asked for the answer alone.
            direct = prompts.answering(replace(query, instruction=""), "direct")
            return [replace(peek, prompt=direct)]
        if letters:
            return [replace(peek, branch="Answer: (", stop_after=1)]
        if query.kind == "number":
            # A lone space is followed by a digit. Without it, a model may start to reason here.
            return [replace(peek, branch="Answer: ")]
        return [replace(peek, branch="Answer:")]

    def features(self, query: Query, replies: Sequence[Reply]) -> Features:
        """The log-odds of its answer. Questions with options are calibrated apart."""
        probability = _probability(replies[0])
        sureness = min(max(probability, _LEAST_DOUBT), 1 - _LEAST_DOUBT)
        log_odds = float(logit(sureness))
        has_options = bool(query.choices)
        return Features(values=[log_odds, has_options, has_options * log_odds])


def _probability(peek: Reply) -> float:
    """That of the likeliest letter among the letters, or else that of the tokens written."""
    if peek.candidate_probabilities:
        total = sum(peek.candidate_probabilities)
        if not total:
            return 0.0
        return max(peek.candidate_probabilities) / total
    if not peek.logprobs:  # A server refused the query.
        return 0.0
    return math.exp(sum(peek.logprobs))
