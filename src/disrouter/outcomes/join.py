"""Finds a run's queries in a model's log: by id, or else by the question and its set of options."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from disrouter.grading import LETTERS
from disrouter.types import Query

# A question's text, and its options in sorted order.
Key = tuple[str, tuple[str, ...]]
_LABEL = re.compile(
    r"^[ \t]*(?:question|q|passage|context|options|choices|answer):", re.IGNORECASE | re.MULTILINE
)
# The ways to letter an option: at the start of a line, or within one.
_MARKERS = (r"(?:^|\n)[ \t]*\(?{}[.):][ \t]*", r"\s\(?{}\)[ \t]*")
# A prompt may put an instruction or examples before the question, which is in its last lines.
_MOST_LINES = 40


class Logged(NamedTuple):
    """A row of a log. `options` are those of a column of their own, if it has one."""

    id: str
    question: str
    options: tuple[str, ...] = ()


class Match(NamedTuple):
    """A query's row in the log, and its options in the log's order, if the log shows them."""

    row: int
    options: tuple[str, ...] = ()


class OtherQuestion(Exception):
    """A query's id stands for another question in the log."""

    def __init__(self, query: Query, row: int) -> None:
        self.query, self.row = query, row


class _Reading(NamedTuple):
    """One way to take a logged text as a question and its options."""

    question: str
    options: tuple[str, ...]
    # Whether none of the text was set aside.
    is_whole: bool

    @property
    def key(self) -> Key:
        return self.question, tuple(sorted(map(_squeezed, self.options)))


def join(queries: Sequence[Query], log: Sequence[Logged]) -> dict[str, Match]:
    """The matches, by query id. Of rows that ask the same, the first is taken."""
    rows = {logged.id: row for row, logged in enumerate(log)}
    matches = {}
    for query in queries:
        row = rows.get(f"{query.benchmark}/{query.id}", rows.get(query.id))
        if row is not None:
            matches[query.id] = _checked(query, row, log[row])
    if len(matches) == len(queries):
        return matches
    return _by_question(queries, log) | matches


def in_our_order(letter: str, logged: Sequence[str], query: Query) -> str:
    """The query's letter for the option that has this letter in the log."""
    theirs, ours = list(map(_squeezed, logged)), list(map(_squeezed, query.choices))
    if theirs == ours:  # Two options may have one text.
        return letter
    return LETTERS[ours.index(theirs[LETTERS.index(letter)])]


def _checked(query: Query, row: int, logged: Logged) -> Match:
    if not logged.question:
        logged = logged._replace(question=query.question)
    keys = {*_full_keys(query), *_partial_keys(query)}
    for reading in _readings(logged, {len(query.choices)}):
        if reading.key in keys:
            return Match(row, reading.options)
    raise OtherQuestion(query, row)


def _by_question(queries: Sequence[Query], log: Sequence[Logged]) -> dict[str, Match]:
    full, partial = defaultdict[Key, list[Query]](list), defaultdict[Key, list[Query]](list)
    for query in queries:
        for key in _full_keys(query):
            full[key].append(query)
        for key in _partial_keys(query):
            partial[key].append(query)
    option_counts = {len(query.choices) for query in queries}
    whole: dict[str, Match] = {}
    trimmed: dict[str, Match] = {}
    vague = defaultdict[str, dict[int, Match]](dict)
    for row, logged in enumerate(log):
        for reading in _readings(logged, option_counts):
            key, match = reading.key, Match(row, reading.options)
            for query in full.get(key, []):
                (whole if reading.is_whole else trimmed).setdefault(query.id, match)
            if reading.is_whole and key not in full and len(partial.get(key, [])) == 1:
                query = partial[key][0]
                if reading.options or not query.shares_stem:
                    vague[query.id][row] = match
    # A row that lacks a query's passage or options stands for it only if no other row could.
    sure = {name: next(iter(own.values())) for name, own in vague.items() if len(own) == 1}
    return sure | trimmed | whole


def _full_keys(query: Query) -> set[Key]:
    question, passage = _plain(query.question), _plain(query.context)
    options = tuple(sorted(map(_squeezed, query.choices)))
    return {(passage + question, options), (question + passage, options)}


def _partial_keys(query: Query) -> set[Key]:
    """The keys of a row that leaves out the query's passage, its options, or both."""
    full = _full_keys(query)
    without_passage = {(_plain(query.question), options) for _, options in full}
    without_options = {(text, ()) for text, _ in full | without_passage}
    return (without_passage | without_options) - full


def _readings(logged: Logged, option_counts: set[int]) -> Iterator[_Reading]:
    """Those that find options come first, and of each kind the one that sets nothing aside."""
    for before, options, after in _divisions(logged, option_counts):
        lines, rest = list(map(_plain, before.split("\n"))), _plain(after)
        yield _Reading("".join(lines) + rest, options, is_whole=True)
        for start in sorted({0, *range(max(len(lines) - _MOST_LINES, 0), len(lines))}):
            question = "".join(lines[start:])
            if question:
                yield _Reading(question + rest, options, is_whole=False)
                yield _Reading(question, options, is_whole=False)


def _divisions(
    logged: Logged, option_counts: set[int]
) -> Iterator[tuple[str, tuple[str, ...], str]]:
    """The ways to cut a text into what precedes the options, the options, and what follows."""
    text = logged.question.replace("\r\n", "\n").strip()
    for marker in _MARKERS:
        for first in re.finditer(marker.format("A"), text):
            options = _lettered(text[first.end() :], marker)
            if len(options) > 1:
                *others, tail = options
                yield text[: first.start()], tuple(options), ""
                for gap in ("\n", "\n\n"):
                    last, _, after = tail.partition(gap)
                    yield text[: first.start()], (*others, last), after
    if not logged.options:
        lines = text.split("\n")
        for count in option_counts:  # Inspect lists them without letters.
            if 0 < count < len(lines):
                yield "\n".join(lines[:-count]), tuple(lines[-count:]), ""
    yield text, logged.options, ""
    before, _, last_paragraph = text.rpartition("\n\n")
    if before:
        yield before, logged.options, last_paragraph


def _lettered(text: str, marker: str) -> list[str]:
    """The options in a text that starts with the first one, just after its letter."""
    options = []
    for letter in LETTERS[1:]:
        following = re.search(marker.format(letter), text)
        if following is None:
            break
        options.append(text[: following.start()])
        text = text[following.end() :]
    return [*options, text]


def _plain(text: str) -> str:
    return _squeezed(_LABEL.sub("", text))


def _squeezed(text: str) -> str:
    """Without white space. Case stays, since options such as "Bb" and "bb" differ by it alone."""
    return "".join(unicodedata.normalize("NFKC", text).split())
