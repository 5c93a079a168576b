"""How a member gives its verdict and its answer. Evaluation and the live cascade both ask here."""

from dataclasses import dataclass, replace

from disrouter.agents import prompts
from disrouter.agents.prompts import Scenario
from disrouter.types import Adapter, Probe, PromptStyle, Query, Request


@dataclass(frozen=True)
class Agent:
    """With a `scenario` this is the paper's agent; without, the calibrated one.

    With no adapter it assesses itself by prompt, and its answers are the base model's.
    """

    style: PromptStyle
    max_new_tokens: int
    encoder_decoder: bool
    adapter: Adapter | None = None
    scenario: Scenario | None = None

    @property
    def answering_adapter(self) -> Adapter | None:
        return self.adapter if self.scenario else None

    def probe(self, query: Query) -> Probe:
        if self.scenario is None:
            return prompts.confidence(
                query, self.style, self.encoder_decoder and bool(self.adapter)
            )
        prompt = prompts.in_scenario(query, self.style, self.scenario, self.encoder_decoder)
        probe = prompts.will_answer(prompt, self.style)
        # Untrained, it has no fixed opener: anything but a rejection is an answer.
        return probe if self.adapter else replace(probe, yes="")

    def request(self, query: Query) -> Request:
        if self.scenario is None or self.adapter is None:
            prompt = prompts.answering(query, self.style)
        else:
            asked = prompts.in_scenario(query, self.style, self.scenario, self.encoder_decoder)
            prompt = prompts.forced_to_answer(asked, self.style)
        return prompts.request(prompt, query, self.max_new_tokens)
