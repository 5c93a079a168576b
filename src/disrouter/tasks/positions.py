"""Finds options whose right one is always in one place, and shuffles them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from scipy.stats import binom

from disrouter.grading import LETTERS
from disrouter.support.hashing import digest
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
    distinct = {(query.context, query.question, query.choices): query for query in queries}
    queries = list(distinct.values())
    counts = Counter(gold for query in queries for gold in set(query.golds))
    counts["the last"] = sum(LETTERS[len(query.choices) - 1] in query.golds for query in queries)
    place, hits = counts.most_common(1)[0]
    if not hits or hits < _LEAST_SHARE * len(queries):
        return None
    # Where the options are classes, such as Yes and No, one may just be far more common.
    if hits < len(queries) and len({query.choices for query in queries}) == 1:
        return None
    chance = fmean(_chance_of_a_guess(query) for query in queries)
    p_value = binom.sf(hits - 1, len(queries), min(chance, 1))
    if p_value < _BY_CHANCE:
        return place
    return None


def _chance_of_a_guess(query: Query) -> float:
    options = len(query.choices) or len(letters_within(query.question)) or _USUAL_OPTIONS
    return len(set(query.golds)) / options


def shuffled(query: Query) -> Query:
    """The query with its options in an order that depends only on its words.

    "All of the above" goes last. A row that relies on its letters is left as it is.
    """
    options = query.choices
    question_lists_them = len(letters_within(query.question)) >= len(options)
    cite_each_other = any(_CITES_LETTERS.search(option) for option in options)
    are_bare_letters = "".join(options).upper() == LETTERS[: len(options)]
    if question_lists_them or cite_each_other or are_bare_letters:
        return query

    def rank(place: int) -> tuple[bool, bool, str]:
        text = options[place]
        is_last = bool(_CITES_EARLIER.search(text))
        is_first = bool(_CITES_LATER.search(text))
        return is_last, not is_first, digest(query.context, query.question, text)

    order = sorted(range(len(options)), key=rank)
    golds = []
    for gold in query.golds:
        new_place = order.index(LETTERS.index(gold))
        golds.append(LETTERS[new_place])
    choices = tuple(options[place] for place in order)
    return replace(query, choices=choices, golds=tuple(golds))
