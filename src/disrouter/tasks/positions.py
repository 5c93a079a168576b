"""Finds options whose right one is always in one place, and shuffles them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from scipy.stats import binom

from disrouter.grading import LETTERS
from disrouter.hashing import digest
from disrouter.tasks.options import letters_within
from disrouter.types import Query

_LEAST_SHARE = 0.9
# How often fairly placed options may look fixed, and so be shuffled for nothing.
_BY_CHANCE = 1e-4
_USUAL_OPTIONS = 4
_CITES_EARLIER = re.compile(r"\b(?:above|preceding|previous)\W*$", re.IGNORECASE)
_CITES_LATER = re.compile(r"\bbelow\W*$", re.IGNORECASE)
_CITES_LETTERS = re.compile(r"\b[A-H]\)?,? (?:and|or|nor|&) \(?[A-H]\b", re.IGNORECASE)


def fixed_place(queries: Sequence[Query]) -> str | None:
    """The letter, or "the last", that is right on all rows or nearly, beyond chance; else None."""
    queries = [*{(q.context, q.question, q.choices): q for q in queries}.values()]  # No repeats.
    counts = Counter(gold for query in queries for gold in set(query.golds))
    counts["the last"] = sum(LETTERS[len(q.choices) - 1] in q.golds for q in queries)
    place, hits = counts.most_common(1)[0]
    if not hits or hits < _LEAST_SHARE * len(queries):
        return None
    # Where the options are classes, such as Yes and No, one may just be far more common.
    if hits < len(queries) and len({query.choices for query in queries}) == 1:
        return None
    chance = fmean(
        len(set(q.golds)) / (len(q.choices or letters_within(q.question)) or _USUAL_OPTIONS)
        for q in queries
    )
    return place if binom.sf(hits - 1, len(queries), min(chance, 1)) < _BY_CHANCE else None


def shuffled(query: Query) -> Query:
    """The query with its options in an order that depends only on its own words.

    "All of the above" goes last. A row that relies on its letters is left as it is.
    """
    options = query.choices
    if (
        len(letters_within(query.question)) >= len(options)
        or any(map(_CITES_LETTERS.search, options))
        or "".join(options).upper() == LETTERS[: len(options)]
    ):
        return query

    def rank(place: int) -> tuple[bool, bool, str]:
        text = options[place]
        is_last, is_first = bool(_CITES_EARLIER.search(text)), bool(_CITES_LATER.search(text))
        return is_last, not is_first, digest(query.context, query.question, text)

    order = sorted(range(len(options)), key=rank)
    return replace(
        query,
        choices=tuple(options[place] for place in order),
        golds=tuple(LETTERS[order.index(LETTERS.index(gold))] for gold in query.golds),
    )
