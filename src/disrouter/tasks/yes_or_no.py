"""The words that are accepted for a gold which means yes or no."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from disrouter.types import Query

_YES = ("yes", "true")
_NO = ("no", "false")
# The kinds that a row with such a gold is first taken for.
_KINDS = ("span", "number")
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
    for words in (_YES, _NO):
        if _bare(word) in words:
            return words
    return ()


def with_synonyms(queries: Sequence[Query], is_reworded: bool) -> list[Query]:
    """One benchmark's queries, with "yes" accepted for a gold of true, T, Y or, at times, 1.

    `is_reworded` says that the task sets its wording or kind, and so may want the digit.
    """
    open_ended = [query for query in queries if query.kind in _KINDS]
    codes = _codes_in(open_ended, is_reworded)
    widened = []
    for query in queries:
        if query.kind in _KINDS:
            query = _widened(query, codes)
        widened.append(query)
    return widened


def _codes_in(queries: Sequence[Query], is_reworded: bool) -> Mapping[str, tuple[str, ...]]:
    """What the golds stand for, if they are all codes for yes and no; otherwise empty."""
    golds = {gold.lower() for query in queries for gold in query.golds}
    for codes in _CODES:
        if golds == set(codes):
            return codes
    if golds <= set(_DIGITS) and not is_reworded:
        asking = [query for query in queries if _asks_yes_or_no(query)]
        if len(asking) > len(queries) / 2:
            return _DIGITS
    return {}


def _asks_yes_or_no(query: Query) -> bool:
    """Whether the question wants a yes or a no, and does not offer 0 and 1 for them."""
    if not (_ASKS_YES_OR_NO.search(query.question) or _OFFERS_TRUE.search(query.question)):
        return False
    return not _OFFERS_DIGITS.match(f"{query.system} {query.question}")


def _widened(query: Query, codes: Mapping[str, tuple[str, ...]]) -> Query:
    gold = _bare(query.golds[0])
    if gold in codes:
        return replace(query, kind="span", golds=query.golds + codes[gold])
    # A question whose gold is "yes" is answered with "true" only if it offers that word.
    if gold not in ("true", "false") and not _OFFERS_TRUE.search(query.question):
        return query
    given = {_bare(accepted) for accepted in query.golds}
    more = tuple(word for word in synonyms(gold) if word not in given)
    return replace(query, golds=query.golds + more)


def _bare(word: str) -> str:
    return word.lower().rstrip(".")
