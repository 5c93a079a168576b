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
    """A row of a log. `options` are those in its choices column, if it has one."""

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
        self.query = query
        self.row = row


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
    theirs = [_squeezed(option) for option in logged]
    ours = [_squeezed(option) for option in query.choices]
    if theirs == ours:  # Two options may have one text.
        return letter
    option = theirs[LETTERS.index(letter)]
    return LETTERS[ours.index(option)]


def _checked(query: Query, row: int, logged: Logged) -> Match:
    """The match with the row that has the query's id, unless that row asks something else."""
    if not logged.question:
        logged = logged._replace(question=query.question)
    keys = _full_keys(query) | _partial_keys(query)
    for reading in _readings(logged, {len(query.choices)}):
        if reading.key in keys:
            return Match(row, reading.options)
    raise OtherQuestion(query, row)


def _by_question(queries: Sequence[Query], log: Sequence[Logged]) -> dict[str, Match]:
    """The matches by text. One with a row's whole text is best, and a partial one is worst."""
    by_full_key: dict[Key, list[Query]] = defaultdict(list)
    by_partial_key: dict[Key, list[Query]] = defaultdict(list)
    for query in queries:
        for key in _full_keys(query):
            by_full_key[key].append(query)
        for key in _partial_keys(query):
            by_partial_key[key].append(query)

    option_counts = {len(query.choices) for query in queries}
    whole: dict[str, Match] = {}
    trimmed: dict[str, Match] = {}
    partial: dict[str, dict[int, Match]] = defaultdict(dict)
    for row, logged in enumerate(log):
        for reading in _readings(logged, option_counts):
            key = reading.key
            match = Match(row, reading.options)
            for query in by_full_key.get(key, []):
                if reading.is_whole:
                    whole.setdefault(query.id, match)
                else:
                    trimmed.setdefault(query.id, match)
            candidates = by_partial_key.get(key, [])
            if reading.is_whole and key not in by_full_key and len(candidates) == 1:
                query = candidates[0]
                if reading.options or not query.shares_stem:
                    partial[query.id][row] = match

    # A row that lacks a query's passage or options stands for it only if no other row could.
    unambiguous = {}
    for query_id, by_row in partial.items():
        if len(by_row) == 1:
            unambiguous[query_id] = next(iter(by_row.values()))
    return unambiguous | trimmed | whole


def _full_keys(query: Query) -> set[Key]:
    question = _plain(query.question)
    passage = _plain(query.context)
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
        lines = [_plain(line) for line in before.split("\n")]
        rest = _plain(after)
        yield _Reading("".join(lines) + rest, options, is_whole=True)
        last_lines = range(len(lines))[-_MOST_LINES:]
        for start in sorted({0, *last_lines}):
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
                question = text[: first.start()]
                yield question, tuple(options), ""
                # The last option may be followed by an instruction.
                for gap in ("\n", "\n\n"):
                    last_option, _, after = options[-1].partition(gap)
                    yield question, (*options[:-1], last_option), after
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
    options.append(text)
    return options


def _plain(text: str) -> str:
    return _squeezed(_LABEL.sub("", text))


def _squeezed(text: str) -> str:
    """Without white space. Case stays, since options such as "Bb" and "bb" differ by it alone."""
    return "".join(unicodedata.normalize("NFKC", text).split())
