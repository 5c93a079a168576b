"""How a query is put to a model."""

import re
from collections.abc import Iterable
from typing import get_args

from disrouter.grading import KINDS, LETTERS, answer_kind
from disrouter.types import Kind, Prompt, PromptStyle, Query, Request

__all__ = ["about"]

# How `question_text` starts a list of options.
_FIRST_OPTION = "\nOptions:\n(A) "


def question_text(query: Query) -> str:
    lines = [query.question]
    if query.choices:
        lines.append("Options:")
    for letter, choice in zip(LETTERS, query.choices, strict=False):
        lines.append(f"({letter}) {choice}")
    return "\n".join(lines)


def routed_text(query: Query) -> str:
    """The text that routers read. The passage comes last, since they truncate long texts."""
    return f"{question_text(query)}\n\n{query.context}".strip()


def transcript(turns: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{role.capitalize()}: {text}" for role, text in turns)


def about(query: Query, asking: str, lead: str = "") -> Prompt:
    """A prompt with the query's system prompt, passage and question, followed by `asking`."""
    body = f"Question: {question_text(query)}\n\n{asking}"
    return Prompt(body, query.context, lead, query.system)


def answering(query: Query, style: PromptStyle) -> Prompt:
    """The prompt that asks for the query's answer."""
    kind = answer_kind(query.kind)
    instruction = query.instruction or kind.instruction(style)
    return about(query, instruction, kind.lead(style))


def request(prompt: Prompt, query: Query, limit: int, follow_up: int = 0) -> Request:
    """A request for a greedy reply to `prompt`, which asks `query`."""
    return Request(prompt, limit, kind=query.kind, choices=query.choices, follow_up=follow_up)


def unwrapped(
    text: str, custom_instructions: Iterable[str] = (), custom_style: PromptStyle = "cot"
) -> tuple[Query, PromptStyle] | None:
    """Parses a prompt that `answering` made, as another pool sends it. None if `text` is not one.

    `custom_instructions` are recognised too. They do not tell a number from a span.
    """
    custom_kind: Kind = "choice" if _FIRST_OPTION in text else "span"
    for instruction in custom_instructions:
        query = _query_in(text, custom_kind, custom_style, instruction)
        if query:
            return query, custom_style
    for kind in KINDS:
        for style in get_args(PromptStyle):
            query = _query_in(text, kind, style, "")
            if query:
                return query, style
    return None


def _query_in(text: str, kind: Kind, style: PromptStyle, custom_instruction: str) -> Query | None:
    """The query of this kind and wording whose prompt is exactly `text`, if there is one."""
    instruction = custom_instruction or answer_kind(kind).instruction(style)
    ending = f"\n\n{instruction}"
    if not text.endswith(ending):
        return None
    # With a blank line in front, a prompt that has no passage splits as the others do.
    padded = "\n\n" + text.removesuffix(ending)
    passage, _, question = padded.rpartition("\n\nQuestion: ")
    options = []
    if answer_kind(kind).has_options and _FIRST_OPTION in question:
        question, _, listed = question.rpartition(_FIRST_OPTION)
        options = re.split(r"\n\([B-Z]\) ", listed)
    query = Query(
        id="",
        benchmark="",
        question=question,
        kind=kind,
        golds=(),
        choices=tuple(options),
        context=passage.removeprefix("\n\n"),
        instruction=custom_instruction,
    )
    if answering(query, style).text != text:
        return None
    return query
