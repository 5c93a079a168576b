"""The words that are accepted for a gold which means yes or no."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from disrouter.types import Query

_YES, _NO = ("yes", "true"), ("no", "false")
_CODES = ({"y": _YES, "n": _NO}, {"t": _YES, "f": _NO})
_DIGITS = {"1": _YES, "0": _NO, "1.0": _YES, "0.0": _NO}
_ASKS_YES_OR_NO = re.compile(
    r"(?:^|[.?!:]\s+)(?:is|are|was|were|do|does|did|can|could|will|would|should|has|have|had)\b",
    re.IGNORECASE,
)
_OFFERS_TRUE = re.compile(r"\btrue(?: or |/)false\b", re.IGNORECASE)
_OFFERS_DIGITS = re.compile(r"(?=.*\b0\b).*\b1\b", re.DOTALL)


def synonyms(word: str) -> tuple[str, ...]:
    """The words that mean the same as yes, no, true or false; () for any other."""
    return next((words for words in (_YES, _NO) if word.lower().rstrip(".") in words), ())


def with_synonyms(queries: Sequence[Query], asks_own_way: bool) -> list[Query]:
    """One benchmark's queries, with "yes" accepted for a gold of true, T, Y or, at times, 1.

    `asks_own_way` says that the task has its own wording or kind, and so may want the digit.
    """
    open_ended = [query for query in queries if query.kind in ("span", "number")]
    golds = {gold.lower() for query in open_ended for gold in query.golds}
    codes = next((code for code in _CODES if golds == set(code)), {})
    if golds <= set(_DIGITS) and not asks_own_way and _ask_yes_or_no(open_ended):
        codes = _DIGITS
    return [
        _widened(query, codes) if query.kind in ("span", "number") else query for query in queries
    ]


def _ask_yes_or_no(queries: Sequence[Query]) -> bool:
    asking = sum(
        bool(_ASKS_YES_OR_NO.search(query.question) or _OFFERS_TRUE.search(query.question))
        and not _OFFERS_DIGITS.match(f"{query.system} {query.question}")
        for query in queries
    )
    return asking > len(queries) / 2


def _widened(query: Query, codes: Mapping[str, tuple[str, ...]]) -> Query:
    gold = query.golds[0].lower().rstrip(".")
    if gold in codes:
        return replace(query, kind="span", golds=(*query.golds, *codes[gold]))
    # A question whose gold is "yes" is answered with "true" only if it offers that word.
    if gold not in ("true", "false") and not _OFFERS_TRUE.search(query.question):
        return query
    given = {own.lower().rstrip(".") for own in query.golds}
    more = tuple(word for word in synonyms(gold) if word not in given)
    return replace(query, golds=(*query.golds, *more))
