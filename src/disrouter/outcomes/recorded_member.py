"""A pool member whose answers are read from a log of its past replies, and never asked for."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from disrouter.config import Member
from disrouter.errors import InputError
from disrouter.grading import Grade, Grader, extract_answer, grade_all
from disrouter.outcomes.answers import answer_frame
from disrouter.outcomes.join import Logged, Match, OtherQuestion, in_our_order, join
from disrouter.outcomes.readers.layouts import read_log
from disrouter.outcomes.table import OutcomeTable
from disrouter.routers.costs import usage_of
from disrouter.support.hashing import digest_files
from disrouter.support.tables import as_text
from disrouter.tasks.options import Options, are_lettered, in_cell
from disrouter.tasks.splits import Splits
from disrouter.types import Finish, Query, Reply


class RecordedMember:
    """One model's rows of a log, joined to a run's queries.

    With `use_logged_grades`, the log's `correct` column counts where it has one. Otherwise each
    row's `answer` is graded or, failing that, its response.
    """

    def __init__(
        self,
        name: str,
        config: Member,
        splits: Splits,
        use_logged_grades: bool,
        filters: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.config = config
        self.path = Path(str(config.recorded)).expanduser()
        recording = read_log(self.path, filters)
        self.has_ids = "query_id" in recording.table
        if not self.has_ids:
            numbered = recording.table.assign(query_id=np.arange(len(recording.table)))
            recording = replace(recording, table=numbered)
        self.table = OutcomeTable(self.path, recording, {config.model: config.cost})
        self.identity = f"{config.model}@{digest_files(recording.files)[:12]} (recorded)"
        self._shuffled = splits.shuffled
        queries = splits.train + splits.calibration + splits.evaluation
        self._matches = self._join(queries)
        self._grades = None
        if use_logged_grades and any(self._texts("correct")):
            self._grades = self.table.correct[:, 0]
        else:
            self._check_readable(self.among(queries))

    @property
    def is_graded_here(self) -> bool:
        return self._grades is None

    def among(self, queries: Sequence[Query]) -> list[Query]:
        """Those that the log has."""
        return [query for query in queries if query.id in self._matches]

    def replies(self, queries: Sequence[Query]) -> list[Reply]:
        """What to grade for each query: the logged answer, with the letter that it has here."""
        return [Reply(self._stated(query), Finish.END, 0, 0) for query in queries]

    def answers(self, queries: Sequence[Query], grade: Grader = grade_all) -> pd.DataFrame:
        """Its graded answers, in the form that a live member's have."""
        rows = [self._matches[query.id].row for query in queries]
        if self._grades is None:
            replies = self.replies(queries)
            grades = grade([reply.text for reply in replies], queries)
            frame = answer_frame(queries, replies, grades)
        else:
            blank = [Reply("", Finish.END, 0, 0)] * len(queries)
            logged_grades = [self._logged_grade(query) for query in queries]
            frame = answer_frame(queries, blank, logged_grades)
            frame = frame.assign(correct=self._grades[rows], unreadable=False)
        written = [self._responses[row] or self._answers[row] for row in rows]
        return frame.assign(response=pd.Series(written, dtype="str"), **self.usage(queries))

    def usage(self, queries: Sequence[Query]) -> dict[str, np.ndarray]:
        """Tokens, dollars and compute. A `price` comes before the dollars that the log has."""
        rows = [self._matches[query.id].row for query in queries]
        read = self.table.numbers("tokens_in")[rows, 0]
        written = self.table.numbers("tokens_out")[rows, 0]
        usage = usage_of(read, written, self.config.parameters or math.nan, self.config.price)
        logged_dollars = self.table.numbers("cost_usd")[rows, 0]
        usage["cost_usd"] = np.where(np.isnan(usage["cost_usd"]), logged_dollars, usage["cost_usd"])
        return usage

    def _join(self, queries: Sequence[Query]) -> dict[str, Match]:
        if not self.has_ids and "question" not in self.table:
            raise InputError(f"{self.path} needs a query_id or a question column to be joined by.")
        ids = [""] * len(self.table.ids)
        if self.has_ids:
            ids = list(self.table.ids)
        log = list(map(Logged, ids, self._texts("question"), self._options()))
        try:
            return join(queries, log)
        except OtherQuestion as clash:
            raise InputError(
                f"{self._place(clash.row)}: the id {clash.query.id!r} is the question "
                f"{log[clash.row].question[:80]!r}, but here it is {clash.query.question[:80]!r}, "
                "or has other options. If the ids are unrelated, remove the log's query_id column, "
                "and it is joined by question."
            ) from None

    def _options(self) -> list[tuple[str, ...]]:
        options = [Options()] * len(self.table.ids)
        for row, text in enumerate(self._texts("choices")):
            if not text:
                continue
            cell = self.table.rows["choices"].iloc[self.table.at[row, 0]]
            try:
                options[row] = in_cell(cell, "choices")
            except ValueError as error:
                raise InputError(f"{self._place(row)}: {error}") from None
        if are_lettered(options):
            return [row.texts for row in options]
        return [row.with_initials().texts for row in options]

    def _stated(self, query: Query) -> str:
        """The logged answer as a reply to grade, with the letter that its option has here."""
        match = self._matches[query.id]
        answer = self._answers[match.row]
        response = self._responses[match.row]
        if query.grader and not query.choices:  # A task's custom grader may read any of the reply.
            return response or answer
        text = f"Answer: {answer}" if answer else response
        if not query.choices:
            return text
        logged_options = match.options or query.choices
        letter = extract_answer(text, "choice", logged_options)
        if letter is None:
            return ""
        return f"Answer: ({in_our_order(letter, logged_options, query)})"

    def _logged_grade(self, query: Query) -> Grade:
        row = self._matches[query.id].row
        answer = None
        if self._answers[row] and self._knows_order(query):
            answer = extract_answer(self._stated(query), query.kind, query.choices)
        return answer, bool(self.table.correct[row, 0] == 1)

    def _knows_order(self, query: Query) -> bool:
        """Whether it is known which of the query's options each of the log's letters means."""
        if query.choices and self._shuffled:
            return bool(self._matches[query.id].options)
        return True

    def _check_readable(self, queries: Sequence[Query]) -> None:
        if not all(map(self._knows_order, queries)):
            raise InputError(
                f"{self.path} does not show its options, and this run has shuffled them, so its "
                "letters cannot be read. Add a choices column, or put the options in its questions."
            )
        for benchmark in dict.fromkeys(query.benchmark for query in queries):
            asked = [query for query in queries if query.benchmark == benchmark]
            unread = sum(not self._is_readable(query) for query in asked)
            if 2 * unread > len(asked):
                raise InputError(
                    f"No answer can be read in {unread:,} of {self.config.model}'s {len(asked):,} "
                    f"replies to {benchmark} in {self.path}. Add an `answer` column with each "
                    "reply's final answer or, unless the run has a reference, a `correct` column."
                )

    def _is_readable(self, query: Query) -> bool:
        stated = self._stated(query)
        if query.grader:
            return bool(stated)
        return extract_answer(stated, query.kind, query.choices) is not None

    @cached_property
    def _answers(self) -> list[str]:
        return self._texts("answer")

    @cached_property
    def _responses(self) -> list[str]:
        return self._texts("response")

    def _texts(self, column: str) -> list[str]:
        return list(as_text(self.table.text(column, 0)))

    def _place(self, row: int) -> str:
        return self.table.place(self.table.at[row, 0])
