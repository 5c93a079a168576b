"""The self-verification that AutoMix reads."""

from disrouter.agents.base import Agent, Seat
from disrouter.grading import LETTERS, extract_answer
from disrouter.tasks import prompts
from disrouter.types import Probe, Query


class SelfCheckAgent(Agent):
    """An agent that answers, and is then asked whether that answer is right."""

    reads_answer = True
    charge = 2.0  # The answer and the check.
    in_self_assessment = False

    def calls(self, seat: Seat, query: Query, response: str | None) -> list[Probe]:
        answer = extract_answer(response or "", query.kind, query.choices)
        proposed = answer or "none"
        if answer and query.choices:
            proposed = f"({answer}) {query.choices[LETTERS.index(answer)]}"
        asking = f"Proposed answer: {proposed}\n\nIs the proposed answer correct? Reply Yes or No."
        return [Probe(prompts.about(query, asking), "Yes", "No")]
