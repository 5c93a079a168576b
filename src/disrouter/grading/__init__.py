"""Reads the answer out of free text and decides whether it is right. Pure: no I/O, no torch."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from inspect import signature
from pkgutil import resolve_name

from disrouter.errors import InputError, first_line
from disrouter.grading.choices import LETTERS, extract_choice
from disrouter.grading.markers import is_rejection
from disrouter.grading.numbers import extract_number, same_number
from disrouter.grading.spans import extract_span, same_span
from disrouter.types import Normaliser, Query

__all__ = ["LETTERS", "extract_answer", "grade", "is_correct", "is_rejection"]


def extract_answer(response: str, kind: str, choices: Sequence[str] | None = None) -> str | None:
    """The answer that `response` gives: a capital letter, a number, a span, or None."""
    if kind == "choice":
        return extract_choice(response, [] if choices is None else [str(c) for c in choices])
    if kind == "number":
        return extract_number(response)
    if kind == "span":
        return extract_span(response)
    raise InputError(f"Unknown kind {kind!r}. Use 'choice', 'number' or 'span'.")


def is_correct(
    response: str,
    gold: str | Sequence[str],
    kind: str,
    choices: Sequence[str] | None = None,
    normaliser: Normaliser = "drop",
) -> bool:
    """Whether the extracted answer equals `gold`, or one of a list of accepted answers."""
    golds = [gold] if isinstance(gold, str | int | float) else gold
    answer = extract_answer(response, kind, choices)
    return _matches(answer, [str(g) for g in golds], kind, choices, normaliser)


@lru_cache(maxsize=1 << 16)
def grade(response: str, query: Query) -> tuple[str | None, bool]:
    answer = extract_answer(response, query.kind, query.choices)
    if query.grader:
        right = own_grader(query.grader)(response, query)
        if right not in (True, False):
            raise InputError(f"{query.grader} returned {right!r} for {query.id}. Return a bool.")
        return answer, bool(right)
    return answer, _matches(answer, query.golds, query.kind, query.choices, query.normaliser)


def own_grader(name: str) -> Callable[[str, Query], object]:
    try:
        grader: Callable[[str, Query], object] = resolve_name(name)
        signature(grader).bind("response", "query")
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot use the grader {name} ({first_line(error)}). Name a function of a response "
            "and a query as MODULE.NAME, with its module installed or on PYTHONPATH."
        ) from error
    return grader


def _matches(
    answer: str | None,
    golds: Sequence[str],
    kind: str,
    choices: Sequence[str] | None,
    normaliser: Normaliser,
) -> bool:
    if answer is None:
        return False
    if kind == "choice":
        return any(answer == extract_answer(gold, kind, choices) for gold in golds)
    if kind == "number":
        return any(same_number(answer, gold) for gold in golds)
    return any(same_span(answer, gold, normaliser) for gold in golds)
