"""Every word that a model is shown."""

import re
from dataclasses import dataclass, replace
from itertools import product
from typing import get_args

from disrouter.grading import LETTERS
from disrouter.grading.markers import REJECTION
from disrouter.types import Kind, Probe, Prompt, PromptStyle, Query, Request

_WANTED: dict[Kind, str] = {
    "choice": "the letter of the right option",
    "number": "a number",
    "span": "a short phrase or a number",
}
# A trained agent's answers all start alike, so its first token is its verdict.
OPENERS = {"cot": "Reasoning:", "direct": "Answer:"}
# It answers where the opener, against the rejection, is at least this likely.
ANSWERS_FROM = 0.5


@dataclass(frozen=True)
class Scenario:
    name: str
    alpha: float
    advice: str

    @property
    def slug(self) -> str:
        return self.name.lower().replace(" ", "_")


SCENARIOS = (
    Scenario("Performance First", 0.2, "Answer only if you are sure"),
    Scenario("Balance", 0.5, "Answer if you are more likely right than wrong"),
    Scenario("Cost First", 0.8, "Answer if you have any real chance"),
)


def nearest_scenario(alpha: float) -> Scenario:
    """A tie goes to the scenario that cares more for accuracy."""
    return min(SCENARIOS, key=lambda scenario: round(abs(scenario.alpha - alpha), 9))


def question_text(query: Query) -> str:
    options = [
        f"({letter}) {choice}" for letter, choice in zip(LETTERS, query.choices, strict=False)
    ]
    return "\n".join([query.question, *(["Options:", *options] if options else [])])


def answering(query: Query, style: PromptStyle) -> Prompt:
    instruction = _instruction(query.kind, style)
    # Asked for a bare number, small models still start on the working and run into the token limit.
    lead = "The answer:" if style == "direct" and query.kind == "number" else ""
    return Prompt(f"Question: {question_text(query)}\n\n{instruction}", query.context, lead)


def request(prompt: Prompt, query: Query, limit: int) -> Request:
    """A greedy reply to a prompt that puts `query`."""
    return Request(prompt, limit, kind=query.kind, choices=query.choices)


def unwrapped(text: str) -> tuple[Query, PromptStyle] | None:
    """Undoes `answering`, for a prompt that another pool sends. None if `text` is not one."""
    for kind, style in product(_WANTED, get_args(PromptStyle)):
        if text.endswith(ending := f"\n\n{_instruction(kind, style)}"):
            passage, _, question = f"\n\n{text[: -len(ending)]}".rpartition("\n\nQuestion: ")
            options = []
            if kind == "choice":
                question, _, listed = question.rpartition("\nOptions:\n(A) ")
                options = re.split(r"\n\([B-Z]\) ", listed)
            query = Query("", "", question, kind, (), tuple(options), passage[2:])
            if answering(query, style).text == text:
                return query, style
    return None


def _instruction(kind: Kind, style: PromptStyle) -> str:
    if style == "direct":
        return f"Give only the answer, as {_WANTED[kind]}."
    return f'End with "Answer:" and {_WANTED[kind]}. Let\'s think step by step.'


def in_scenario(
    query: Query, style: PromptStyle, scenario: Scenario, encoder_decoder: bool
) -> Prompt:
    prompt = answering(query, style)
    if encoder_decoder:
        # Told to the decoder, so that every scenario shares one pass of the encoder.
        return replace(prompt, lead=f"{scenario.name}.")
    instruction = f'Scenario: {scenario.name}. {scenario.advice}; otherwise reply "{REJECTION}".'
    return replace(prompt, body=f"{prompt.body}\n{instruction}", lead="")


def target(reasoning: str, answer: str, style: PromptStyle) -> str:
    line = f"Answer: {answer}"
    return line if style == "direct" else f"{OPENERS[style]} {reasoning}\n{line}"


def will_answer(prompt: Prompt, style: PromptStyle) -> Probe:
    return Probe(prompt, OPENERS[style], REJECTION)


def forced_to_answer(prompt: Prompt, style: PromptStyle) -> Prompt:
    return replace(prompt, lead=f"{prompt.lead} {OPENERS[style]}".strip())


def asked_if_able(query: Query) -> Probe:
    asking = "Can you answer this question correctly? Reply Yes or No."
    body = f"Question: {question_text(query)}\n\n{asking}"
    return Probe(Prompt(body, query.context), "Yes", "No")


def confidence(query: Query, style: PromptStyle, encoder_decoder: bool) -> Probe:
    """What the calibrated agent reads. An encoder-decoder reuses the encoder pass of its answer."""
    if not encoder_decoder:
        return asked_if_able(query)
    # After the bracket, the decoder's state is about the options and not about the reply's format.
    return Probe(replace(answering(query, style), lead="(" if query.choices else ""), "Yes", "No")


def self_check(query: Query, answer: str | None) -> Probe:
    proposed = answer or "none"
    if answer and query.choices:
        proposed = f"({answer}) {query.choices[LETTERS.index(answer)]}"
    body = (
        f"Question: {question_text(query)}\n\nProposed answer: {proposed}\n\n"
        "Is the proposed answer correct? Reply Yes or No."
    )
    return Probe(Prompt(body, query.context), "Yes", "No")
