"""Whether a response holds the gold anywhere. If a wrong one does, it may have been misgraded."""

import re

from disrouter.grading.choices import LETTERS, names_option
from disrouter.grading.markup import plain, typed, without_delimiters
from disrouter.grading.numerals import close, normalised, quantities, whole_number
from disrouter.grading.spans import contains
from disrouter.types import Query


def mentions_gold(response: str, query: Query) -> bool:
    text = typed(response)
    if query.kind == "choice":
        # Reasoning goes through every option, so only its last line tells anything.
        closing = plain(text.strip().rpartition("\n")[2])
        letters = [gold for gold in query.golds if gold in LETTERS]
        return any(names_option(closing, letter, query.choices) for letter in letters)
    return any(_holds(text, gold, query) for gold in query.golds)


def _holds(text: str, gold: str, query: Query) -> bool:
    if query.kind in ("number", "math") and (number := whole_number(plain(typed(gold)))):
        return any(close(found.value, number) for found in quantities(normalised(plain(text))))
    if query.kind == "math":
        return re.sub(r"\s", "", without_delimiters(gold)) in re.sub(r"\s", "", text)
    return contains(plain(text), gold, query.normaliser)
