"""Reads the answer out of free text and decides whether it is right. It needs no model or torch.

The steps: drop reasoning blocks and invented questions (`reply`), find the stated answer
(`markers`), strip its markup (`markup`), and compare it with the gold by its kind's rules.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from inspect import signature
from pkgutil import resolve_name
from typing import get_args

from disrouter.errors import InputError, first_line
from disrouter.grading.choices import LETTERS, extract_choice
from disrouter.grading.markers import is_rejection as is_rejection
from disrouter.grading.maths import extract_math, same_math
from disrouter.grading.numbers import extract_number, same_number
from disrouter.grading.open_ended import extract_open
from disrouter.grading.reply import answering_part
from disrouter.grading.spans import same_span, span_readings
from disrouter.types import Kind, Normaliser, Query

# Runs record it. Raise it when a change here could grade a reply differently.
GRADER_VERSION = 4
Grade = tuple[str | None, bool]
Grader = Callable[[Sequence[str], Sequence[Query]], list[Grade]]
_EXTRACTORS: dict[str, Callable[[str], str | None]] = {
    "number": extract_number,
    "span": lambda text: next(iter(span_readings(text)), None),
    "math": extract_math,
    "judge": extract_open,
}


def extract_answer(response: str, kind: str, choices: Sequence[str] | None = None) -> str | None:
    """The answer that `response` gives: a capital letter, a number, LaTeX, a span, or None."""
    text = answering_part(response)
    if kind == "choice":
        return extract_choice(text, [] if choices is None else [str(c) for c in choices])
    if kind not in _EXTRACTORS:
        raise InputError(f"Unknown kind {kind!r}. Use one of {', '.join(get_args(Kind))}.")
    return _EXTRACTORS[kind](text)


def is_correct(
    response: str,
    gold: str | Sequence[str],
    kind: str,
    choices: Sequence[str] | None = None,
    normaliser: Normaliser | None = None,
) -> bool:
    """Whether the extracted answer equals `gold`, or one of a list of accepted answers."""
    if kind == "judge":
        raise InputError("The kind 'judge' needs a model. Make it a task's kind, and set `judge`.")
    golds = [gold] if isinstance(gold, str | int | float) else gold
    return _graded(response, [str(g) for g in golds], kind, choices, normaliser)[1]


@lru_cache(maxsize=1 << 16)
def grade(response: str, query: Query) -> Grade:
    """The extracted answer and whether it is right. For `judge`, only an exact match is right."""
    if not query.grader:
        return _graded(response, query.golds, query.kind, query.choices, query.normaliser)
    right = own_grader(query.grader)(response, query)
    if right not in (True, False):
        raise InputError(f"{query.grader} returned {right!r} for {query.id}. Return a bool.")
    return extract_answer(response, query.kind, query.choices), bool(right)


def grade_all(responses: Sequence[str], queries: Sequence[Query]) -> list[Grade]:
    return list(map(grade, responses, queries))


def own_grader(name: str) -> Callable[[str, Query], object]:
    """Imports a user's grading function, and checks its signature."""
    try:
        grader: Callable[[str, Query], object] = resolve_name(name)
        signature(grader).bind("response", "query")
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot use the grader {name} ({first_line(error)}). Name a function of a response "
            "and a query as MODULE.NAME, with its module installed or on PYTHONPATH."
        ) from error
    return grader


def _graded(
    response: str,
    golds: Sequence[str],
    kind: str,
    choices: Sequence[str] | None,
    normaliser: Normaliser | None,
) -> Grade:
    if kind == "span":
        readings = span_readings(answering_part(response))
        right = next((r for r in readings if any(same_span(r, g, normaliser) for g in golds)), None)
        return right or next(iter(readings), None), right is not None
    if (answer := extract_answer(response, kind, choices)) is None:
        return None, False
    if kind == "choice":
        texts = set(golds) - set(LETTERS)
        return answer, answer in {*golds, *(extract_answer(g, kind, choices) for g in texts)}
    if kind == "judge":
        return answer, any(same_span(answer, gold, "signs") for gold in golds)
    return answer, any((same_number if kind == "number" else same_math)(answer, g) for g in golds)
