"""Refuses a user's rows on which right replies would be marked wrong, or wrong ones right."""

import re
from collections import Counter
from collections.abc import Sequence

from disrouter.errors import InputError
from disrouter.grading import answer_kind
from disrouter.tasks.answer_keys import bare_letter
from disrouter.tasks.positions import fixed_place
from disrouter.tasks.task import Task
from disrouter.types import Query

# An answer of more words than this is a sentence, which a right reply would word differently.
_MOST_EXACT_WORDS = 6
_SHORT_SENTENCE = re.compile(r"[A-Z]\S*(?: \S+){2,} [a-z]+[.!]|.{12,}\u3002")
# The shares of the spans, and of all rows, that may be sentences.
_MOST_SENTENCES_IN_SPANS = 0.2
_MOST_SENTENCES_IN_ROWS = 0.01
_OPTION_LETTERS = frozenset("ABCDEFGHIJ")
_SAYS_OPTIONS = re.compile(r"(?<![a-z])(?:choice|option|ending|candidate|alternative)")
_ENDS_IN_MARK = re.compile(r"(?:\d|_[a-h])$")


def check_benchmark(task: Task, queries: Sequence[Query], unused: Sequence[str]) -> None:
    """Checks one benchmark's queries. `unused` are the columns that were not read."""
    name = queries[0].benchmark
    with_options = [query for query in queries if answer_kind(query.kind).has_options]
    place = fixed_place(with_options)
    if place:
        raise InputError(
            f"{name}: {place} is nearly always the right option, so always saying it would score "
            "well. The options cannot be shuffled, since their letters are in the text. Give them "
            "a column without letters, or reorder them in the file."
        )
    if not task.settings.grader:
        _refuse_sentences(task, queries)
    if not (task.settings.kind or task.has_user_grader):
        _refuse_unread_options(task, queries, unused)


def sentences_among(queries: Sequence[Query]) -> list[Query]:
    """The queries whose golds are sentences under exact match, if there are more than a few."""
    spans = [query for query in queries if query.kind == "span"]
    found = [query for query in spans if all(_is_sentence(gold, query) for gold in query.golds)]
    few = max(_MOST_SENTENCES_IN_SPANS * len(spans), _MOST_SENTENCES_IN_ROWS * len(queries))
    if len(found) <= few:
        return []
    return found


def _refuse_sentences(task: Task, queries: Sequence[Query]) -> None:
    found = sentences_among(queries)
    if found:
        raise InputError(
            f"{found[0].benchmark}: {len(found)} of the answers are whole sentences, such as "
            f"{found[0].golds[0][:50]!r}, and exact match would mark a right paraphrase wrong. "
            f"Have a model grade them, with {task.override('kind=judge')} judge.model=ID. For "
            f"worked solutions add {task.override('kind=number')}; to match the very words, "
            f"{task.override('grader=squad')}."
        )


def _is_sentence(gold: str, query: Query) -> bool:
    """Whether it is one that a reply must word for itself, and cannot copy from the passage."""
    is_long = len(gold.split()) > _MOST_EXACT_WORDS or bool(_SHORT_SENTENCE.fullmatch(gold))
    return is_long and gold not in query.context


def _refuse_unread_options(task: Task, queries: Sequence[Query], unused: Sequence[str]) -> None:
    name = queries[0].benchmark
    golds = [query.golds[0] for query in queries if not answer_kind(query.kind).has_options]
    fix = (
        f"but no options were read. Name their column with {task.override('columns.choices=NAME')}"
        ", or several as [FIRST,SECOND]."
    )
    letters = [gold for gold in golds if bare_letter(gold) in _OPTION_LETTERS]
    if 2 * len(letters) > len(queries):
        raise InputError(
            f"{name}: the answers are letters, {fix} If the questions list them, add "
            f"{task.override('kind=choice')}; if they have none, {task.override('kind=span')}."
        )
    if len(golds) < len(queries) or "choices" in task.settings.columns:
        return
    indexed = _columns_indexed_by(golds, unused)
    if indexed:
        raise InputError(
            f"{name}: the answers may be indices into {', '.join(indexed)}, {fix} If there are "
            f"none, add {task.override('kind=number')}."
        )


def _columns_indexed_by(golds: Sequence[str], unused: Sequence[str]) -> list[str]:
    """The columns that the golds could count in: one named for options, or a run as sol1, sol2."""
    if not all(gold.isdecimal() and len(gold) < 3 for gold in golds):
        return []
    highest = max(map(int, golds))
    runs = Counter(name[:-1] for name in unused if _ENDS_IN_MARK.search(name))
    indexed = []
    for name in unused:
        is_in_a_run = runs[name[:-1]] >= max(2, highest)
        is_named_for_options = _SAYS_OPTIONS.search(name) and highest <= len(_OPTION_LETTERS)
        if is_in_a_run or is_named_for_options:
            indexed.append(name)
    return indexed
