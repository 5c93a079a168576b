"""A question's options, in the forms that data sets give them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from disrouter.grading import LETTERS
from disrouter.support.tables import column_name
from disrouter.tasks import cells
from disrouter.tasks.columns import OPTION

_TEXT_FIELDS = ("text", "choices", "options")
_FLAG_FIELDS = ("labels", "correct", "is_correct")
_ORDINALS = {"first", "second", "third", "fourth", "fifth", "i", "ii", "iii", "iv", "v"}
_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_SCORE = re.compile(r"-?\d*\.?\d+(?:e-?\d+)?|true|false")
# "A) red", "(a) red" and "A.red", but not "A.D.", "a:b" or "(a) and (b)".
_LETTERED = re.compile(
    r"(?:Option )?(?:[(\[\uff08]?([A-Za-z]) ?(?:[)\]\uff09]\.?|\.(?![A-Za-z]\.)|:\s|[\uff0e\u3001])"
    r"|([A-Z]) [-\u2013] )\s*+(?!(?:and|or) \(?[A-Za-z]\b\)|only$)(.+)",
    re.DOTALL,
)
_INITIAL = re.compile(r"[A-Z]\.")
# A few rows of a data set may be lettered in another way.
_NEARLY_ALL = 0.9
_NUMBERED = re.compile(r"\(?(\d{1,2})[).]\s+(.+)", re.DOTALL)
_LISTED = re.compile(r"\(?([A-Z])[).] +(.+)")
_LIST_HEADING = re.compile(r"\n(?:options|choices):$", re.IGNORECASE)
_ANSWER_CUE = re.compile(r"\s+answer:\s*$", re.IGNORECASE)
_LETTER_IN_TEXT = re.compile(r"(?<!\S)\(?([A-Za-z])(?:\)|(?<=[A-Z])[.:](?=\s))")


@dataclass(frozen=True)
class Options:
    """One row's options, and what its cells say of them."""

    texts: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # The names that the row gives them.
    right: tuple[str, ...] = ()  # The letters of those that the cells mark as right.
    written: tuple[str, ...] = ()  # The texts with the row's letters or numbers, if they had any.

    @property
    def initials(self) -> tuple[str, ...]:
        """The letters that were taken off the texts, if they may be initials: "C. difficile"."""
        if all(map(_INITIAL.match, self.written)):
            return tuple(text[0] for text in self.written)
        return ()

    def with_initials(self) -> "Options":
        """The options with those letters back in their texts."""
        if not self.initials:
            return self
        labels = () if self.labels == self.initials else self.labels
        return Options(self.written, labels, self.right)


def are_lettered(rows: Sequence[Options], in_order: bool = True) -> bool:
    """Whether nearly all of a data set's rows have "A.", "B." and so on before their options.

    One row cannot tell such letters from initials, but initials do not run so on every row.
    """
    lettered = [row.initials for row in rows if row.initials]
    if in_order:
        lettered = [letters for letters in lettered if LETTERS.startswith("".join(letters))]
    # Rows with letters of another form say nothing either way.
    plain = [row for row in rows if row.texts and (row.initials or not row.written)]
    return len(lettered) >= _NEARLY_ALL * len(plain)


def in_cell(cell: Any, column: str) -> Options:
    """The options in one cell: a list, or a mapping from labels or to scores."""
    cell = _listed_or_mapped(cell)
    if isinstance(cell, list):
        return _checked(cell)
    lists = {name: values for name, values in cell.items() if cells.is_list(values)}
    for field in _TEXT_FIELDS:
        if field in lists:
            return _in_parallel_lists(lists, field)
    mapping = {cells.plain(key): cells.plain(value) for key, value in cell.items()}
    return _mapped(mapping, column)


def _in_parallel_lists(lists: Mapping[str, Any], text_field: str) -> Options:
    """The options in one list, with their labels or flags in others."""
    options = _checked(lists[text_field])
    labels = tuple(cells.plain_items(lists.get("label", ())))
    flag_fields = list(_FLAG_FIELDS)
    # As the `label`s of just two options, 0 and 1 are their numbers.
    if len(labels) > 2:
        flag_fields.append("label")
    for field in flag_fields:
        flags = cells.plain_items(lists.get(field, ()))
        if are_flags(flags):
            return replace(options, right=flagged(flags, options))
    return replace(options, labels=labels or options.labels)


def in_columns(row: Sequence[Any]) -> Options:
    """The options in one column each. Rows with fewer leave the last columns empty."""
    texts = []
    for cell in row:
        texts += _texts(cell)
    while texts and not texts[-1]:
        texts.pop()
    return _checked(texts)


def around_answer(row: Sequence[Any], columns: Sequence[str], answer: str) -> Options:
    """The options, where the column `answer` has the right one and the others have wrong ones."""
    by_column = {}
    for name, cell in zip(columns, row, strict=True):
        # A plural name, such as `distractors`, holds a list.
        if name.endswith("s") and name != answer:
            cell = _listed_or_mapped(cell)
        by_column[name] = _texts(cell)
    texts = []
    for column_texts in by_column.values():
        texts += [text for text in column_texts if text]
    right = [place for place, text in enumerate(texts) if text in by_column[answer]]
    if len(texts) == len(right):  # With no wrong option, it is an open question.
        return Options()
    return replace(_checked(texts), right=tuple(LETTERS[place] for place in right))


def at_end_of(question: str) -> tuple[str, tuple[str, ...]]:
    """The question, and the options in any lettered lines that end it."""
    lines = _ANSWER_CUE.sub("", question).splitlines()
    letters = ""
    texts: list[str] = []
    while len(lines) > 1:
        option = _LISTED.fullmatch(lines[-1].strip())
        if not option:
            break
        letters = option[1] + letters
        texts.insert(0, option[2])
        lines.pop()
    if len(texts) < 2 or not LETTERS.startswith(letters):
        return question, ()
    rest = "\n".join(lines).strip()
    return _LIST_HEADING.sub("", rest).strip(), tuple(texts)


def letters_within(text: str) -> str:
    """The letters of the options that a text lists, as in "Pick: (a) tin (b) gold"."""
    found = ""
    for letter in _LETTER_IN_TEXT.findall(text):
        if LETTERS.startswith(found + letter.upper()):
            found += letter.upper()
    if len(found) < 2:
        return ""
    return found


def are_flags(values: Sequence[str]) -> bool:
    """Whether there are several values, and each is 0, 1, true or false."""
    return len(values) > 1 and all(value.lower() in _FLAGS for value in values)


def flagged(flags: Sequence[str], options: Options) -> tuple[str, ...]:
    """The letters of the options whose flag is 1."""
    if len(flags) != len(options.texts):
        raise ValueError(
            f"the answer has {len(flags)} flags for {len(options.texts)} options. Give one 0 or 1 "
            "for each option."
        )
    return _best([float(_FLAGS[flag.lower()]) for flag in flags])


def _best(scores: Sequence[float]) -> tuple[str, ...]:
    """The letters of the options that have the highest score, if that is above 0."""
    top = max(scores)
    return tuple(LETTERS[place] for place, score in enumerate(scores) if score == top and score > 0)


def _listed_or_mapped(cell: Any) -> list[Any] | dict[Any, Any]:
    """The cell as a list of options, or as a mapping that holds them."""
    value = cells.structure(cell)
    if isinstance(value, dict):
        # Parquet gives every row the keys of all rows.
        filled = {key: item for key, item in value.items() if item is not None}
        return filled or []
    if isinstance(value, list):
        if not value or not isinstance(value[0], dict) or "text" not in value[0]:
            return value
        # A record for each option becomes a list for each field.
        records = [dict(item) for item in value]
        return {name: [record.get(name) for record in records] for name in records[0]}
    written = cells.text(value)
    if not written:
        return []
    if re.match(r"""[\[{]["'].*[\n|]""", written, re.DOTALL):
        raise ValueError(f"cannot read the options {written[:60]!r}. Write them as JSON.")
    return re.split(r"\||\n", written)


def _mapped(cell: Mapping[str, str], column: str) -> Options:
    """The options in a mapping, either from labels to options or from options to scores."""
    keys = list(cell)
    values = [value.lower() for value in cell.values()]
    repeats_flags = are_flags(values) and len(set(values)) < len(values)
    are_labels = _are_labels(keys) and not repeats_flags and "score" not in column
    unscored = [key for key in keys if not _SCORE.fullmatch(cell[key].lower())]
    if are_labels or len(unscored) > len(keys) / 2:
        return replace(_checked(cell.values()), labels=tuple(keys))
    if unscored:
        raise ValueError(
            f"the option {unscored[0]!r} has no score, though others do. Give it a number, or "
            "write the options as a list."
        )
    scores = [float(_FLAGS.get(value, value)) for value in values]
    if "score" not in column and not all(0 <= score <= 1 for score in scores):
        raise ValueError(
            f"the options may be {keys[0]!r} and the other keys, or {values[0]} and the other "
            "numbers. Write them as a list, or give each a score from 0 to 1."
        )
    return replace(_checked(keys), right=_best(scores))


def _are_labels(keys: Sequence[str]) -> bool:
    """Whether the keys only name places, as A, B, C or option_1, option_2 do."""
    names = [column_name(key).rstrip(".") for key in keys]
    matches = _full_matches(OPTION, names)
    if len(matches) < len(names):
        return set(names) <= _ORDINALS
    marks = [match[2] for match in matches]
    return all(mark.isalpha() or int(mark) <= len(marks) for mark in marks)


def _texts(cell: Any) -> list[str]:
    if cells.is_list(cell):
        return cells.plain_items(cell)
    return [cells.text(cell)]


def _full_matches(pattern: re.Pattern[str], texts: Iterable[str]) -> list[re.Match[str]]:
    matches = [pattern.fullmatch(text) for text in texts]
    return [match for match in matches if match]


def _checked(values: Iterable[Any]) -> Options:
    """The options without the row's letters or numbers, since the prompt gives them letters."""
    written = tuple(cells.plain_items(values))
    if not written:
        return Options()
    if len(written) == 1 or len(written) > len(LETTERS) or not all(written):
        raise ValueError(
            f"cannot read 2 to {len(LETTERS)} options from {'|'.join(written)[:60]!r}. Write them "
            'as red|green|blue or as ["red", "green", "blue"], with none empty.'
        )
    lettered = _full_matches(_LETTERED, written)
    letters = tuple((match[1] or match[2]).upper() for match in lettered)
    if sorted(letters) == list(LETTERS[: len(written)]):
        return Options(tuple(match[3] for match in lettered), letters, written=written)
    numbered = _full_matches(_NUMBERED, written)
    numbers = [int(match[1]) for match in numbered]
    if numbers == list(range(1, len(written) + 1)):
        return Options(tuple(match[2] for match in numbered), written=written)
    return Options(written)
