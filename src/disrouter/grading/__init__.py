"""Reads the answer out of free text and decides whether it is right. It needs no model or torch.

The steps: drop reasoning blocks and invented questions (`reply`), find the stated answer
(`markers`), strip its markup (`markup`), and compare it with the gold. `kinds` has an object for
each kind of answer, which takes those steps in that kind's way.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from inspect import signature
from pkgutil import resolve_name

from disrouter.errors import InputError, first_line
from disrouter.grading.choices import LETTERS as LETTERS
from disrouter.grading.kinds import KINDS as KINDS
from disrouter.grading.kinds import Grade, answer_kind
from disrouter.grading.markers import is_rejection as is_rejection
from disrouter.grading.markup import typed
from disrouter.types import Normaliser, Query

# Runs record it. Raise it when a change here could grade a reply differently.
GRADER_VERSION = 4
Grader = Callable[[Sequence[str], Sequence[Query]], list[Grade]]


def extract_answer(response: str, kind: str, choices: Sequence[str] | None = None) -> str | None:
    """The answer that `response` gives: a capital letter, a number, LaTeX, a span, or None."""
    return answer_kind(kind).extract(response, choices)


def is_correct(
    response: str,
    gold: str | Sequence[str],
    kind: str,
    choices: Sequence[str] | None = None,
    normaliser: Normaliser | None = None,
) -> bool:
    """Whether the extracted answer equals `gold`, or one of a list of accepted answers."""
    rules = answer_kind(kind)
    if rules.needs_judge:
        raise InputError(
            f"The kind '{kind}' needs a model. Make it a task's kind, and set `judge`."
        )
    if isinstance(gold, str | int | float):
        golds = [str(gold)]
    else:
        golds = [str(accepted) for accepted in gold]
    _, is_right = rules.grade(response, golds, choices, normaliser)
    return is_right


@lru_cache(maxsize=1 << 16)
def grade(response: str, query: Query) -> Grade:
    """The extracted answer and whether it is right. For `judge`, only an exact match is right."""
    kind = answer_kind(query.kind)
    if not query.grader:
        return kind.grade(response, query.golds, query.choices, query.normaliser)
    user_grader = load_grader(query.grader)
    is_right = user_grader(response, query)
    if is_right not in (True, False):
        raise InputError(f"{query.grader} returned {is_right!r} for {query.id}. Return a bool.")
    return kind.extract(response, query.choices), bool(is_right)


def grade_all(responses: Sequence[str], queries: Sequence[Query]) -> list[Grade]:
    return list(map(grade, responses, queries))


def mentions_gold(response: str, query: Query) -> bool:
    """Whether a response holds the gold anywhere. A wrong one that does may be misgraded."""
    kind = answer_kind(query.kind)
    text = typed(response)
    return any(kind.mentions(text, gold, query.choices, query.normaliser) for gold in query.golds)


def load_grader(name: str) -> Callable[[str, Query], object]:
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
