"""A user's questions, from their files or from any data set on the hub."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import pandas as pd

from disrouter.config import Data, Role
from disrouter.errors import InputError
from disrouter.grading import LETTERS
from disrouter.grading.markup import typed
from disrouter.grading.maths import is_latex
from disrouter.grading.spans import has_sign
from disrouter.support.progress import log
from disrouter.support.tables import read_columns, without_empty_rows
from disrouter.tasks import columns
from disrouter.tasks.answer_keys import MEANINGS, Key, bare_letter, possible_readings
from disrouter.tasks.hub_splits import MOST_BYTES, HubSplit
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


class _File(NamedTuple):
    """One of a task's files."""

    path: Path
    shown: str  # Its name in messages.
    split: str | None  # The split of all its rows, if the task gives one.


class FileTask(Task):
    """A task whose rows are in a user's CSV, JSON Lines or Parquet files."""

    def read(self, data: Data) -> Rows:
        files = self._files_to_read(data)
        rows: list[Row] = []
        unused: list[str] = []
        for file in files:
            file_rows, unused = self._read_file(file, len(rows))
            for benchmark_rows in _by_benchmark(file_rows):
                _keep_initials(benchmark_rows)
            if self.golds:
                self._warn_of_lists(file_rows)
                self._golds_to_letters(file_rows)
            rows += file_rows
        self._number_repeated_ids(rows)

        benchmarks = _by_benchmark(rows)
        for benchmark_rows in benchmarks:
            earlier = [row.earlier for row in benchmark_rows]
            _set_queries(benchmark_rows, with_earlier_turns(_queries(benchmark_rows), earlier))
        is_shuffled = self._shuffle_fixed_options(rows)
        if self.golds:
            for benchmark_rows in benchmarks:
                self._accept_synonyms(benchmark_rows)
                check_benchmark(self, _queries(benchmark_rows), unused)
        _set_queries(rows, _with_file_wide_fields(_queries(rows)))

        found = Rows(scored_split=self.settings.splits.get("test", "test"), shuffled=is_shuffled)
        for row in rows:
            split = row.split or self._drawn_split(row.query, data.seed)
            getattr(found, split).append(row.query)
        if not found.test:
            raise InputError(
                f"{files[-1].shown} has no rows to evaluate. Add rows, or give some the split "
                "'test'."
            )
        return found

    def _drawn_split(self, query: Query, seed: int) -> str:
        """The split of a row that names none."""
        if not self.fitted_on or unit_hash(topic(query), seed, "test") < EVALUATION_SHARE:
            return "test"
        return "train"

    def _files_to_read(self, data: Data) -> list[_File]:
        files = []
        for split, paths in self.settings.file.items():
            given_split = None if split == "any" else split
            for path in paths:
                files.append(_File(path, str(path), given_split))
        return files

    def _may_read(self, column: str) -> bool:
        return columns.may_be_read(column, self.settings.columns)

    def _read_file(self, file: _File, first: int) -> tuple[list[Row], list[str]]:
        """The file's rows, which are numbered from `first`, and its unused columns."""
        key = f"task.{self.name}.columns"
        is_question = partial(columns.may_be_question, given=self.settings.columns)
        table, header = read_columns(file.path, self._may_read, MOST_BYTES, is_question, MOST_ROWS)
        try:
            roles = columns.assign(header, self.settings, key, self.golds)
        except ValueError as error:
            raise InputError(f"{file.shown} {error}") from None
        if file.split:
            roles.pop("split", None)
        self._log_guessed_columns(file, roles)
        unused = columns.unused(header, roles)
        if unused:
            log.warning("%s: these columns are not used: %s", file.shown, ", ".join(unused))
        table = table.drop(columns=unused, errors="ignore")
        table = without_empty_rows(table, file.path)

        is_csv = file.path.suffix.lower() in (".csv", ".tsv")
        reader = RowReader(self, roles, is_csv, _is_maths(table, roles.get("answer", ())))
        rows: list[Row] = []
        for number, *values in table.itertuples(name=None):
            record = dict(zip(table.columns, values, strict=True))
            where = f"{file.shown}, row {number}"
            usual_id = f"{self.name}/{first + len(rows)}"
            try:
                with _errors_at(where):
                    row = reader.read(record, where, usual_id)
            except NoAnswerColumn:
                # If no row had an answer, the whole file is at fault.
                place = where if rows else file.shown
                raise InputError(f"{place} {columns.missing('answer', header, key)}") from None
            row.split = row.split or file.split
            rows.append(row)
        return rows, unused

    def _log_guessed_columns(self, file: _File, roles: Mapping[Role, list[str]]) -> None:
        guessed = []
        for role, names in roles.items():
            if names != [role] and role not in self.settings.columns:
                guessed.append(f"{role} from {', '.join(names)}")
        if guessed:
            log.info("%s: reading the %s", file.shown, "; the ".join(guessed))

    def _warn_of_lists(self, rows: Sequence[Row]) -> None:
        lists = [row for row in rows if row.has_list_in_text]
        if lists:
            log.warning(
                "%s: %d answers, from this one on, are read as lists of accepted ones. If each is "
                "one answer, add %s.",
                lists[0].where,
                len(lists),
                self.override("answer_as=text"),
            )

    def _golds_to_letters(self, rows: Sequence[Row]) -> None:
        """Turns each answer that names an option, in whatever way, into that option's letter."""
        rows = [row for row in rows if row.query.choices and not row.options.right]
        reading = self.settings.answer_as or self._reading_of(rows)
        hint = (
            " If these are only the wrong options, name the answer's column among the choices. If "
            f"it has no options, add {self.override('columns.choices=null')}."
        )
        for row in rows:
            with _errors_at(row.where, hint):
                letters = [Key(answer, row.options).letter(reading) for answer in row.query.golds]
            row.query = replace(row.query, golds=tuple(letters))

    def _reading_of(self, rows: Sequence[Row]) -> str:
        """The one of `MEANINGS` that fits the rows' answers. Refuses them if several do."""
        keys = []
        places = []
        for row in rows:
            for answer in row.query.golds:
                keys.append(Key(answer, row.options))
                places.append(row.where)
        readings, position = possible_readings(keys)
        if len(readings) > 1:
            meanings = " or ".join(MEANINGS[reading] for reading in readings)
            fixes = " or ".join(self.override(f"answer_as={reading}") for reading in readings)
            raise InputError(
                f"{places[position]}: the answer {keys[position].answer!r} may be {meanings}. "
                f"Say which, with {fixes}."
            )
        reading = readings[0]
        if reading != "text":
            log.info("%s: each answer is read as %s", self.name, MEANINGS[reading])
        return reading

    def _shuffle_fixed_options(self, rows: Sequence[Row]) -> bool:
        """Shuffles options wherever always giving one letter would score. Says whether it did."""
        rows = [row for row in rows if row.query.choices]
        groups = [rows]
        groups += _by_benchmark(rows)
        groups += _grouped(rows, lambda row: (row.query.benchmark, row.split))
        fixed = {row for row in rows if row.answer_is_option}
        for group in groups:
            if fixed_place(_queries(group)):
                fixed.update(group)
        for row in fixed:
            row.query = shuffled(row.query)
        if fixed:
            log.info("%s: the right option is always in one place, so they are shuffled", self.name)
        return bool(fixed)

    def _accept_synonyms(self, rows: Sequence[Row]) -> None:
        settings = self.settings
        if settings.kind in (None, "span") and not self.has_user_grader:
            is_reworded = bool(settings.kind or settings.instruction or settings.system)
            _set_queries(rows, with_synonyms(_queries(rows), is_reworded))

    def _number_repeated_ids(self, rows: Sequence[Row]) -> None:
        """Adds #2, #3 and so on to ids that recur within one split of one benchmark."""
        seen: Counter[tuple[str | None, str, str]] = Counter()
        for row in rows:
            key = (row.split, row.query.benchmark, row.query.id)
            seen[key] += 1
            if seen[key] > 1:
                row.query = replace(row.query, id=f"{row.query.id}#{seen[key]}")
        repeated = [query_id for (_, _, query_id), count in seen.items() if count > 1]
        if repeated:
            log.warning(
                "%s: ids such as %r recur, so #2 and so on are added.", self.name, repeated[0]
            )


class HubTask(FileTask):
    """A task whose rows are a data set on the Hugging Face hub, read as a user's files are."""

    def _downloads(self) -> list[HubSplit]:
        return list(self._hub_splits().values())

    def _files_to_read(self, data: Data) -> list[_File]:
        hub_splits = self._hub_splits()
        # With no test split, the training split is divided at random, as a single file is.
        is_divided = set(hub_splits) == {"train"}
        files = []
        for split, hub_split in hub_splits.items():
            path = hub_split.locate(data.root)
            shown = f"{hub_split.hub_id} ({hub_split.split})"
            files.append(_File(path, shown, None if is_divided else split))
        return files

    def _hub_splits(self) -> dict[str, HubSplit]:
        """The hub's split for each of the task's."""
        settings = self.settings
        names = settings.splits or {"train": "train", "test": "test"}
        if not self.fitted_on and "test" in names:
            names = {"test": names["test"]}
        subset = quote(settings.subset or "default", safe="")
        revision = quote(settings.revision or "main", safe="")
        hub_splits: dict[str, HubSplit] = {}
        for split, name in names.items():
            hub_splits[split] = HubSplit(
                task=self.name,
                hub_id=str(settings.hub),
                config=settings.subset,
                split=name,
                revision=settings.revision,
                place=f"hub/{settings.hub}/{subset}@{revision}/{quote(name, safe='')}.parquet",
                is_read=self._may_read,
            )
        return hub_splits


def _is_maths(table: pd.DataFrame, answer_columns: Sequence[str]) -> bool:
    """Whether more than a few of the table's answers are LaTeX."""
    in_latex = []
    for column in answer_columns:
        if column in table:
            in_latex += [is_latex(str(cell)) for cell in table[column]]
    return sum(in_latex) > _LEAST_LATEX_SHARE * len(in_latex)


def _keep_initials(rows: Sequence[Row]) -> None:
    """Gives options such as "C. difficile" their letters back, unless those letter the options."""
    offered = [row.options for row in rows]
    if are_lettered(offered):
        return
    may_be_shuffled = are_lettered(offered, in_order=False)
    for row in rows:
        if may_be_shuffled and not row.options.right:
            _refuse_moved_letter(row)
        if row.options.initials:
            row.options = row.options.with_initials()
            row.query = replace(row.query, choices=row.options.texts)


def _refuse_moved_letter(row: Row) -> None:
    """Refuses an answer such as C where the option that starts with "C." is not the third."""
    initials = row.options.initials
    for gold in row.query.golds:
        letter = bare_letter(gold)
        if letter in initials and initials.index(letter) != LETTERS.index(letter):
            option = row.options.written[initials.index(letter)]
            raise InputError(
                f"{row.where}: the answer {letter} may be the option in that place, or "
                f"{option[:60]!r}. Give the option's text as the answer, or letter the options as "
                "A), B) and so on."
            )


def _grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def _by_benchmark(rows: Iterable[Row]) -> list[list[Row]]:
    return _grouped(rows, lambda row: row.query.benchmark)


def _queries(rows: Sequence[Row]) -> list[Query]:
    return [row.query for row in rows]


def _set_queries(rows: Sequence[Row], queries: Sequence[Query]) -> None:
    for row, query in zip(rows, queries, strict=True):
        row.query = query


@contextmanager
def _errors_at(where: str, more: str = "") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"{where}: {error}{more}") from None


def _with_file_wide_fields(queries: list[Query]) -> list[Query]:
    """Sets `normaliser` and `shares_stem`, which depend on the task's other rows."""
    versions_of_stem = defaultdict(set)
    for query in queries:
        if query.choices and not query.context:
            versions_of_stem[stem(query)].add(with_options(query))
    # If any gold has a sign, as "C++" does, all rows keep signs: "C++" must not match a gold "C".
    keep_signs = any(_has_signed_gold(query) for query in queries)
    changed = []
    for query in queries:
        normaliser = "signs" if keep_signs else query.normaliser
        shares_stem = bool(query.choices) and len(versions_of_stem.get(stem(query), ())) > 1
        changed.append(replace(query, normaliser=normaliser, shares_stem=shares_stem))
    return changed


def _has_signed_gold(query: Query) -> bool:
    return query.kind == "span" and any(has_sign(typed(gold)) for gold in query.golds)
