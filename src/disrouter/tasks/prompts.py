"""How a query is put to a model, and the form of a trained agent's answer."""

import re
from collections.abc import Iterable
from itertools import product
from typing import get_args

from disrouter.grading import LETTERS
from disrouter.types import Kind, Prompt, PromptStyle, Query, Request

__all__ = ["about"]

_WANTED: dict[Kind, str] = {
    "choice": "the letter of the right option",
    "number": "a number",
    "span": "a short phrase or a number",
    "math": "a number or an expression in LaTeX",
    "judge": "a sentence or two",
}
# Every answer of a trained agent starts with these, so its first token tells answer from rejection.
OPENERS = {"cot": "Reasoning:", "direct": "Answer:"}


def question_text(query: Query) -> str:
    options = [
        f"({letter}) {choice}" for letter, choice in zip(LETTERS, query.choices, strict=False)
    ]
    return "\n".join([query.question, *(["Options:", *options] if options else [])])


def routed_text(query: Query) -> str:
    """The text that routers read. The passage comes last, since they truncate long texts."""
    return f"{question_text(query)}\n\n{query.context}".strip()


def transcript(turns: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{role.capitalize()}: {text}" for role, text in turns)


def about(query: Query, asking: str, lead: str = "") -> Prompt:
    """A prompt with the query's system prompt, passage and question, followed by `asking`."""
    return Prompt(
        f"Question: {question_text(query)}\n\n{asking}", query.context, lead, query.system
    )


def answering(query: Query, style: PromptStyle) -> Prompt:
    # Asked for a bare number, small models still start to reason and hit the token limit.
    lead = "The answer:" if style == "direct" and query.kind == "number" else ""
    return about(query, query.instruction or instruction(query.kind, style), lead)


def instruction(kind: Kind, style: PromptStyle) -> str:
    if style == "direct":
        return f"Give only the answer, as {_WANTED[kind]}."
    return f'End with "Answer:" and {_WANTED[kind]}. Let\'s think step by step.'


def request(prompt: Prompt, query: Query, limit: int, follow_up: int = 0) -> Request:
    """A request for a greedy reply to `prompt`, which asks `query`."""
    return Request(prompt, limit, kind=query.kind, choices=query.choices, follow_up=follow_up)


def target(reasoning: str, answer: str, style: PromptStyle) -> str:
    line = f"Answer: {answer}"
    return line if style == "direct" else f"{OPENERS[style]} {reasoning}\n{line}"


def unwrapped(
    text: str, own: Iterable[str] = (), own_style: PromptStyle = "cot"
) -> tuple[Query, PromptStyle] | None:
    """Parses a prompt that `answering` made, as another pool sends it. None if `text` is not one.

    `own` lists custom instructions to recognise. They do not tell a number from a span.
    """
    own_kind: Kind = "choice" if "\nOptions:\n(A) " in text else "span"
    usual = product(_WANTED, get_args(PromptStyle), [""])
    for kind, style, wording in [*((own_kind, own_style, words) for words in own), *usual]:
        if text.endswith(ending := f"\n\n{wording or instruction(kind, style)}"):
            passage, _, question = f"\n\n{text[: -len(ending)]}".rpartition("\n\nQuestion: ")
            options = []
            if kind == "choice" and "\nOptions:\n(A) " in question:
                question, _, listed = question.rpartition("\nOptions:\n(A) ")
                options = re.split(r"\n\([B-Z]\) ", listed)
            query = Query("", "", question, kind, (), tuple(options), passage[2:], "drop", wording)
            if answering(query, style).text == text:
                return query, style
    return None
