"""A user's own questions."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import dropwhile, groupby
from pathlib import Path
from typing import Any

from disrouter.config import Data, Role
from disrouter.errors import InputError
from disrouter.grading import LETTERS
from disrouter.grading.markers import stated_answers
from disrouter.grading.markup import typed
from disrouter.grading.maths import has_words, is_latex
from disrouter.grading.numbers import NUMBER, extract_number
from disrouter.grading.spans import has_sign
from disrouter.progress import log
from disrouter.tables import read_columns, without_empty_rows
from disrouter.tasks import cells, columns
from disrouter.tasks.answer_keys import MEANINGS, Key, possible_readings
from disrouter.tasks.splits import SPLIT_NAMES, stem, topic, unit_hash, with_options
from disrouter.tasks.task import Rows, Task
from disrouter.types import GROUPS, MOST_CHARACTERS, Kind, Query

MOST_BYTES = 1 << 30
EVALUATION_SHARE = 0.25
_LEAST_LATEX_SHARE = 0.05
# An answer of more words than this is a sentence, which a right reply would word differently.
_MOST_EXACT_WORDS, _MOST_SENTENCE_SHARE = 6, 0.2
_UNCLEAR_NUMBER = re.compile(r"-?(?:\d+,\d{1,2}|0,\d+|\d+,\d{4,}|\d{1,3}(?:\.\d{3})+,\d+)")


@dataclass(eq=False)
class _Row:
    """One row of a file, as a query whose golds are not yet converted to option letters."""

    where: str  # The file and row number, for messages.
    query: Query
    labels: tuple[str, ...]  # The row's own names for its options.
    split: str | None


class FileTask(Task):
    """A task whose rows are in a user's CSV, JSON Lines or Parquet files."""

    def read(self, data: Data) -> Rows:
        rows: list[_Row] = []
        for split, path, shown in self._sources(data):
            own = list(self._rows(path, shown, split, len(rows)))
            if self.golds:
                self._golds_to_letters(own)
            rows += own
        self._number_repeated_ids(rows)
        queries = [row.query for row in rows]
        if self.golds:
            self._warn_of_sentences(queries)
        found = Rows(scored_split=self.settings.splits.get("test", "test"))
        for row, query in zip(rows, _with_file_wide_fields(queries), strict=True):
            drawn = (
                unit_hash(topic(query), data.seed, "test") < EVALUATION_SHARE or not self.fitted_on
            )
            getattr(found, row.split or ("test" if drawn else "train")).append(query)
        if not found.test:
            raise InputError(
                f"{shown} has no rows to evaluate. Add rows, or give some the split 'test'."
            )
        return found

    def _sources(self, data: Data) -> list[tuple[str | None, Path, str]]:
        """For each file: its split if the task gives one, its path, and its name in messages."""
        return [
            (None if split == "any" else split, path, str(path))
            for split, paths in self.settings.file.items()
            for path in paths
        ]

    def _rows(self, path: Path, shown: str, split: str | None, first: int) -> Iterator[_Row]:
        given = self.settings.columns
        table, header = read_columns(
            path,
            lambda name: columns.may_be_read(name, given),
            MOST_BYTES,
            lambda name: columns.may_be_question(name, given),
        )
        try:
            roles = columns.assign(header, given, f"task.{self.name}.columns", self.golds)
        except ValueError as error:
            raise InputError(f"{shown} {error}") from None
        if split:
            roles.pop("split", None)
        if guessed := [
            f"{r} from {', '.join(c)}" for r, c in roles.items() if c != [r] and r not in given
        ]:
            log.info("%s: reading the %s", shown, "; the ".join(guessed))
        if unused := columns.unused(header, roles):
            log.warning("%s: these columns are not used: %s", shown, ", ".join(unused))
        in_text = path.suffix.lower() in (".csv", ".tsv") and self.settings.answer_as != "text"
        table = without_empty_rows(table.drop(columns=unused, errors="ignore"), path)
        list_rows, answers = [], [table[c] for c in roles.get("answer", ()) if c in table]
        in_latex = [is_latex(str(cell)) for column in answers for cell in column]
        maths = sum(in_latex) > _LEAST_LATEX_SHARE * len(in_latex)
        for position, (number, record) in enumerate(table.to_dict("index").items(), first):
            with _errors_at(where := f"{shown}, row {number}"):
                by_role = {role: [cells.at(record, c) for c in roles[role]] for role in roles}
                query, labels = self._query(by_role, f"{self.name}/{position}", in_text, maths)
                if in_text and len(query.golds) > len(by_role.get("answer", ())):
                    list_rows.append(number)
                yield _Row(where, query, labels, _split(by_role) if "split" in by_role else split)
        if list_rows:
            log.warning(
                "%s: %d answers, from row %s on, are read as lists of accepted ones. If each is "
                "one answer, add %s.",
                *(shown, len(list_rows), list_rows[0], self._override("answer_as=text")),
            )

    def _query(
        self, by_role: Mapping[Role, list[Any]], usual_id: str, lists_in_text: bool, maths: bool
    ) -> tuple[Query, tuple[str, ...]]:
        def joined(role: Role) -> str:
            return "\n\n".join(filter(None, map(cells.text, by_role.get(role, []))))

        question, context = joined("question"), joined("context")
        choices, labels = _options(by_role)
        # In mathematics or prose, bars and brackets are part of the answer and mark no list.
        kind = self.settings.kind
        lists_in_text &= kind not in ("math", "judge") and not (maths and kind is None)
        answers: tuple[str, ...] = ()
        # Where no golds are wanted, the answers only hint at the kind, and may be anything.
        with nullcontext() if self.golds else suppress(ValueError):
            answers = self._answers(by_role.get("answer", []), lists_in_text, choices)
            if answers and not choices:
                kind = kind or _kind(answers, maths)
        if not self.golds:
            answers = ()
        if not question or (self.golds and not answers):
            raise ValueError(f"the {'answer' if question else 'question'} is empty. Fill it in.")
        if sum(map(len, (question, context, *choices))) > MOST_CHARACTERS:
            raise ValueError(f"the question is over {MOST_CHARACTERS:,} characters. Shorten it.")
        if (benchmark := joined("benchmark") or self.name) in GROUPS:
            raise ValueError(f"{benchmark!r} names a group of benchmarks. Rename that benchmark.")
        kind = kind or ("choice" if choices else "span")
        if choices and kind != "choice":
            fix = self._override("columns.choices=null")
            raise ValueError(f"it has options, but the kind is {kind}. Leave them out with {fix}.")
        if not choices and (check := {"number": _number, "choice": _bare_letter}.get(kind)):
            answers = tuple(map(check, answers))
        query = Query(
            joined("id") or usual_id, benchmark, question, kind, answers, choices, context
        )
        return query if choices else replace(query, normaliser="squad"), labels

    def _answers(
        self, written: Sequence[Any], lists_in_text: bool, choices: Sequence[str]
    ) -> tuple[str, ...]:
        fix, answers = self._override("answer_as=text"), []
        for cell in written:
            answers += cells.answers(cell, lists_in_text and str(cell).strip() not in choices, fix)
        return tuple(filter(None, answers))

    def _golds_to_letters(self, rows: Sequence[_Row]) -> None:
        keys = [
            (row, Key(answer, row.query.choices, row.labels))
            for row in rows
            if row.query.choices
            for answer in row.query.golds
        ]
        ways, position = possible_readings([key for _, key in keys])
        reading = self.settings.answer_as or ways[0]
        if len(ways) > 1 and not self.settings.answer_as:
            row, key = keys[position]
            raise InputError(
                f"{row.where}: the answer {key.answer!r} may be "
                f"{' or '.join(MEANINGS[way] for way in ways)}. Say which, with "
                f"{' or '.join(self._override(f'answer_as={way}') for way in ways)}."
            )
        if reading != "text" and not self.settings.answer_as:
            log.warning("%s: each answer is read as %s", self.name, MEANINGS[reading])
        hint = f" If it has no options, add {self._override('columns.choices=null')}."
        for row, own in groupby(keys, key=lambda pair: pair[0]):
            with _errors_at(row.where, hint):
                row.query = replace(row.query, golds=tuple(key.letter(reading) for _, key in own))
        letters = all(
            len(gold) == 1 and gold in LETTERS for row in rows for gold in row.query.golds
        )
        if letters and not keys and not self.settings.kind:
            log.warning(
                "%s: every answer is a letter, but no options were read. Name them with %s or, if "
                "the questions list them, add %s.",
                *(self.name, self._override("columns.choices=NAME"), self._override("kind=choice")),
            )

    def _number_repeated_ids(self, rows: Sequence[_Row]) -> None:
        """Adds #2, #3 and so on to ids that recur within one split of one benchmark."""
        seen: Counter[tuple[str | None, str, str]] = Counter()
        for row in rows:
            seen[key := (row.split, row.query.benchmark, row.query.id)] += 1
            if seen[key] > 1:
                row.query = replace(row.query, id=f"{row.query.id}#{seen[key]}")
        if repeated := [key[2] for key, count in seen.items() if count > 1]:
            log.warning(
                "%s: ids such as %r recur, so #2 and so on are added.", self.name, repeated[0]
            )

    def _warn_of_sentences(self, queries: Sequence[Query]) -> None:
        words = [min(len(g.split()) for g in q.golds) for q in queries if q.kind == "span"]
        long = sum(count > _MOST_EXACT_WORDS for count in words)
        if long > _MOST_SENTENCE_SHARE * len(words) and not self.settings.grader:
            log.warning(
                "%s: %d answers are whole sentences, and exact match will mark right paraphrases "
                "wrong. Have a model grade them, with %s judge.model=ID.",
                *(self.name, long, self._override("kind=judge")),
            )

    def _override(self, setting: str) -> str:
        return f"+task.{self.name}.{setting}"


@contextmanager
def _errors_at(where: str, more: str = "") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"{where}: {error}{more}") from None


def _with_file_wide_fields(queries: list[Query]) -> list[Query]:
    """Sets `normaliser` and `shares_stem`, which depend on the task's other rows."""
    options = defaultdict(set)
    for query in queries:
        if query.choices and not query.context:
            options[stem(query)].add(with_options(query))
    # If any gold has a sign, as "C++" does, all rows keep signs: "C++" must not match a gold "C".
    signs = any(has_sign(typed(gold)) for q in queries if q.kind == "span" for gold in q.golds)
    return [
        replace(
            query,
            normaliser="signs" if signs else query.normaliser,
            shares_stem=bool(query.choices) and len(options.get(stem(query), ())) > 1,
        )
        for query in queries
    ]


def _options(by_role: Mapping[Role, list[Any]]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if len(given := by_role.get("choices", [None])) == 1:
        return cells.options(given[0])
    # Rows with fewer options leave the last columns empty.
    choices = [*dropwhile(lambda choice: not choice, map(cells.text, reversed(given)))][::-1]
    return cells.checked_options(choices), ()


def _split(by_role: Mapping[Role, list[Any]]) -> str:
    if (given := cells.text(by_role["split"][0])).lower() not in SPLIT_NAMES:
        raise ValueError(f"the split is {given!r}. Use train, calibration or test.")
    return SPLIT_NAMES[given.lower()]


def _kind(answers: tuple[str, ...], maths: bool) -> Kind:
    """Infers the kind. In a file of mathematics, plain answers such as 5 are `math` too."""
    if any(map(is_latex, answers)) or (maths and not any(map(has_words, answers))):
        return "math"
    # A leading zero marks a code, such as 007, which 7 does not match.
    numeric = [_is_number(a) and not re.match(r"0\d", a) for a in answers]
    return "number" if all(numeric) else "span"


def _is_number(answer: str) -> bool:
    digits = _unambiguous(typed(answer)).strip().removesuffix("%").strip()
    return NUMBER.fullmatch(digits) is not None


def _unambiguous(answer: str) -> str:
    if _UNCLEAR_NUMBER.fullmatch(answer):
        raise ValueError(
            f"the answer {answer!r} may be a decimal or a list. Write decimals with a point, "
            "and lists with a space after each comma."
        )
    return answer


def _number(answer: str) -> str:
    """The gold as a number. A worked solution is accepted if it marks its result."""
    if _is_number(answer):
        return answer
    number = extract_number(typed(answer))
    if number is None or not (stated_answers(answer) or len(NUMBER.findall(answer)) == 1):
        raise ValueError(f"the answer {answer[:60]!r} is not one number. Mend it, or the `kind`.")
    return number


def _bare_letter(answer: str) -> str:
    if (letter := answer.strip("().").upper()) not in tuple("ABCDEFGH"):
        raise ValueError(f"it has no options, and the answer {answer[:60]!r} is not from A to H.")
    return letter
