"""A user's own questions."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

from disrouter.config import Data
from disrouter.errors import InputError
from disrouter.grading import LETTERS
from disrouter.grading.markup import typed
from disrouter.grading.maths import is_latex
from disrouter.grading.spans import has_sign
from disrouter.progress import log
from disrouter.tables import read_columns, without_empty_rows
from disrouter.tasks import columns
from disrouter.tasks.answer_keys import MEANINGS, Key, bare_letter, possible_readings
from disrouter.tasks.hub_splits import MOST_BYTES
from disrouter.tasks.messages import with_earlier_turns
from disrouter.tasks.options import are_lettered
from disrouter.tasks.positions import fixed_place, shuffled
from disrouter.tasks.rows import NoAnswerColumn, Row, RowReader
from disrouter.tasks.scoring_checks import check_benchmark
from disrouter.tasks.splits import stem, topic, unit_hash, with_options
from disrouter.tasks.task import Rows, Task
from disrouter.tasks.yes_or_no import with_synonyms
from disrouter.types import Query

# A short row takes far more memory than its text.
MOST_ROWS = 2_000_000
EVALUATION_SHARE = 0.25
_LEAST_LATEX_SHARE = 0.05


class FileTask(Task):
    """A task whose rows are in a user's CSV, JSON Lines or Parquet files."""

    def read(self, data: Data) -> Rows:
        rows: list[Row] = []
        unused: list[str] = []
        for split, path, shown in self._sources(data):
            own, unused = self._read_file(path, shown, split, len(rows))
            for benchmark in _grouped(own, lambda row: row.query.benchmark):
                _keep_initials(benchmark)
            if self.golds:
                self._warn_of_lists(own)
                self._golds_to_letters(own)
            rows += own
        self._number_repeated_ids(rows)
        benchmarks = _grouped(rows, lambda row: row.query.benchmark)
        for own in benchmarks:
            _update(own, partial(with_earlier_turns, earlier=[row.earlier for row in own]))
        is_shuffled = self._shuffle_fixed_options(rows)
        for own in benchmarks if self.golds else ():
            self._accept_synonyms(own)
            check_benchmark(self, [row.query for row in own], unused)
        _update(rows, _with_file_wide_fields)
        found = Rows(scored_split=self.settings.splits.get("test", "test"), shuffled=is_shuffled)
        for row in rows:
            drawn = unit_hash(topic(row.query), data.seed, "test") < EVALUATION_SHARE
            split = row.split or ("test" if drawn or not self.fitted_on else "train")
            getattr(found, split).append(row.query)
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

    def _may_read(self, column: str) -> bool:
        return columns.may_be_read(column, self.settings.columns)

    def _read_file(
        self, path: Path, shown: str, split: str | None, first: int
    ) -> tuple[list[Row], list[str]]:
        """The file's rows, which are numbered from `first`, and its unused columns."""
        given, key = self.settings.columns, f"task.{self.name}.columns"
        is_question = partial(columns.may_be_question, given=given)
        table, header = read_columns(path, self._may_read, MOST_BYTES, is_question, MOST_ROWS)
        try:
            roles = columns.assign(header, self.settings, key, self.golds)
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
        table = without_empty_rows(table.drop(columns=unused, errors="ignore"), path)
        answers = [table[column] for column in roles.get("answer", ()) if column in table]
        in_latex = [is_latex(str(cell)) for column in answers for cell in column]
        is_maths = sum(in_latex) > _LEAST_LATEX_SHARE * len(in_latex)
        reader = RowReader(self, roles, path.suffix.lower() in (".csv", ".tsv"), is_maths)
        rows: list[Row] = []
        for position, (number, *values) in enumerate(table.itertuples(name=None), first):
            record = dict(zip(table.columns, values, strict=True))
            try:
                with _errors_at(where := f"{shown}, row {number}"):
                    rows.append(row := reader.read(record, where, f"{self.name}/{position}"))
            except NoAnswerColumn:
                problem = columns.missing("answer", header, key)
                raise InputError(f"{where if rows else shown} {problem}") from None
            row.split = row.split or split
        return rows, unused

    def _warn_of_lists(self, rows: Sequence[Row]) -> None:
        if lists := [row for row in rows if row.has_list_in_text]:
            log.warning(
                "%s: %d answers, from this one on, are read as lists of accepted ones. If each is "
                "one answer, add %s.",
                *(lists[0].where, len(lists), self.override("answer_as=text")),
            )

    def _golds_to_letters(self, rows: Sequence[Row]) -> None:
        keys = [
            (row, Key(answer, row.options))
            for row in rows
            if row.query.choices and not row.options.right
            for answer in row.query.golds
        ]
        ways, position = possible_readings([key for _, key in keys])
        reading = self.settings.answer_as or ways[0]
        if len(ways) > 1 and not self.settings.answer_as:
            row, key = keys[position]
            raise InputError(
                f"{row.where}: the answer {key.answer!r} may be "
                f"{' or '.join(MEANINGS[way] for way in ways)}. Say which, with "
                f"{' or '.join(self.override(f'answer_as={way}') for way in ways)}."
            )
        if reading != "text" and not self.settings.answer_as:
            log.info("%s: each answer is read as %s", self.name, MEANINGS[reading])
        hint = (
            " If these are only the wrong options, name the answer's column among the choices. If "
            f"it has no options, add {self.override('columns.choices=null')}."
        )
        for row, own in groupby(keys, key=lambda pair: pair[0]):
            with _errors_at(row.where, hint):
                row.query = replace(row.query, golds=tuple(key.letter(reading) for _, key in own))

    def _shuffle_fixed_options(self, rows: Sequence[Row]) -> bool:
        """Shuffles options wherever always giving one letter would score. Says whether it did."""
        rows = [row for row in rows if row.query.choices]
        groups = [
            rows,
            *_grouped(rows, lambda row: row.query.benchmark),
            *_grouped(rows, lambda row: (row.query.benchmark, row.split)),
        ]
        fixed = {row for row in rows if row.answer_is_option}
        fixed.update(*(own for own in groups if fixed_place([row.query for row in own])))
        for row in fixed:
            row.query = shuffled(row.query)
        if fixed:
            log.info("%s: the right option is always in one place, so they are shuffled", self.name)
        return bool(fixed)

    def _accept_synonyms(self, rows: Sequence[Row]) -> None:
        own = self.settings
        if own.kind in (None, "span") and not self.has_own_grader:
            asks_own_way = bool(own.kind or own.instruction or own.system)
            _update(rows, partial(with_synonyms, asks_own_way=asks_own_way))

    def _number_repeated_ids(self, rows: Sequence[Row]) -> None:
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


def _keep_initials(rows: Sequence[Row]) -> None:
    """Gives options such as "C. difficile" their letters back, unless those letter the options."""
    offered = [row.options for row in rows]
    if are_lettered(offered):
        return
    may_be_shuffled = are_lettered(offered, in_order=False)
    for row in rows:
        for letter in map(bare_letter, row.query.golds):
            initials = row.options.initials
            is_moved = letter in initials and initials.index(letter) != LETTERS.index(letter)
            if may_be_shuffled and is_moved and not row.options.right:
                raise InputError(
                    f"{row.where}: the answer {letter} may be the option in that place, or "
                    f"{row.options.written[initials.index(letter)][:60]!r}. Give the option's "
                    "text as the answer, or letter the options as A), B) and so on."
                )
        if row.options.initials:
            row.options = row.options.with_initials()
            row.query = replace(row.query, choices=row.options.texts)


def _grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return [*groups.values()]


def _update(rows: Sequence[Row], change: Callable[[list[Query]], list[Query]]) -> None:
    """Applies a change that must see all of the rows' queries at once."""
    for row, query in zip(rows, change([row.query for row in rows]), strict=True):
        row.query = query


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
