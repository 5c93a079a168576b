"""Checks a table of outcomes, and lines up its models' rows query by query."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from disrouter.errors import InputError
from disrouter.outcomes.readers.recording import Recording, listed
from disrouter.support.progress import log
from disrouter.support.tables import as_text
from disrouter.types import GROUPS

_TRUTH = {"true": "1", "false": "0"}
# A comma that cannot be one between thousands, as it might in 1,234.
_DECIMAL_COMMA = re.compile(r"(?![1-9]\d{0,2},\d{3}$)-?\d*,\d+(?:e[-+]?\d+)?", re.IGNORECASE)
# As some countries write 1,200.
_GROUPED_BY_POINTS = re.compile(r"[1-9]\d{0,2}\.\d{3}")


class OutcomeTable:
    """A table with one row for each query and model. `at[query, model]` is that row's position."""

    def __init__(
        self,
        path: Path,
        recording: Recording,
        costs: Mapping[str, float] | None,
        use: list[str] | None = None,
    ) -> None:
        """With no `costs`, the pool is `use` or else all of the table's models."""
        self.path = path
        self.recording = recording
        self.rows = recording.table
        self.notes = list(recording.notes)
        self._numbers: dict[str, np.ndarray] = {}

        cost_of = costs or dict.fromkeys(use or self._all_models(), 0.0)
        self.models = tuple(sorted(use or cost_of, key=lambda name: cost_of.get(name, 0)))
        for name in self.models:
            if name not in cost_of:
                raise InputError(f"Model {name!r} has no cost. Add it to costs.")
        self.costs = np.array([cost_of[name] for name in self.models])

        self.at = self._align()
        self.ids = self._first_models_values("query_id")
        if "benchmark" in self.rows:
            self.benchmarks = self._per_query("benchmark")
        else:
            self.benchmarks = pd.Series("table", self.ids.index)
        reserved = set(GROUPS) & set(self.benchmarks.unique())
        if reserved:
            raise InputError(
                f"{path}: {min(reserved)!r} names a group of benchmarks. Rename that benchmark."
            )

    def __contains__(self, column: str) -> bool:
        return column in self.rows

    @property
    def columns(self) -> list[str]:
        return list(self.rows.columns)

    @cached_property
    def questions(self) -> pd.Series | None:
        """Each query's text, as routers read it."""
        if "question" not in self:
            return None
        return self.text("question", 0).fillna("")

    def _all_models(self) -> list[str]:
        _, names = self._factorised("model")
        return names

    def _align(self) -> np.ndarray:
        """Queries × models: each row's position. It refuses a repeated or missing row."""
        model_of_row, names = self._factorised("model")
        member_of_row = self._places_in_pool(names)[model_of_row]
        query_of_row = self._queries(model_of_row)

        # From here on, only the rows of the pool's members.
        positions = np.flatnonzero(member_of_row >= 0)
        members = member_of_row[positions]
        queries, _ = pd.factorize(query_of_row[positions])
        at = np.full((queries.max() + 1, len(self.models)), -1)
        at[queries, members] = positions

        overwritten = positions[at[queries, members] != positions]
        if len(overwritten):
            row = self.rows.iloc[overwritten[0]]
            raise InputError(
                f"{self.place(overwritten[0])}: query {str(row['query_id'])!r} has two rows for "
                f"model {str(row['model'])!r}. Remove one, or tell them apart by a benchmark "
                "column."
            )
        if not (at < 0).any():
            return at
        if self.recording.may_have_gaps:
            return self._without_gaps(at)
        query, member = np.argwhere(at < 0)[0]
        query_id = self.rows["query_id"].iloc[at[query].max()]
        raise InputError(
            f"{self.path}: query {str(query_id)!r} has no row for model {self.models[member]!r}. "
            "Add the row, or drop the query."
        )

    def _places_in_pool(self, names: list[str]) -> np.ndarray:
        """For each of the table's models, its place in the pool, or −1."""
        for name in self.models:
            if name not in names:
                raise InputError(
                    f"{self.path} has no rows for {name!r}. Its models: {listed(names, 40)}."
                )
        ignored = [name for name in names if name not in self.models]
        if ignored:
            log.info("Not in the pool: %s", ", ".join(ignored))
        return np.array([-1 if name in ignored else self.models.index(name) for name in names])

    def _queries(self, model: np.ndarray) -> np.ndarray:
        """Each row's query, as a number. Ids that recur across benchmarks become BENCHMARK/ID."""
        query, ids = pd.factorize(as_text(self.rows["query_id"]))
        pairs = query * (model.max() + 1) + model
        if "benchmark" not in self.rows or not pd.Series(pairs).duplicated().any():
            return np.asarray(query)
        benchmark, names = self._factorised("benchmark")
        with_benchmark = query * len(names) + benchmark
        if len(np.unique(with_benchmark)) == len(ids):  # No id is in two benchmarks.
            return np.asarray(query)
        self.refuse((ids == "")[query], np.arange(len(query)), "query_id", "a value")
        qualified = pd.Index(names)[benchmark] + "/" + ids[query]
        self.rows = self.rows.assign(query_id=qualified)
        query, _ = pd.factorize(qualified)
        return np.asarray(query)

    def _without_gaps(self, at: np.ndarray) -> np.ndarray:
        """The queries that every member has. A router may choose any member, so it needs them."""
        is_complete = (at >= 0).all(1)
        if not is_complete.any():
            raise InputError(
                f"{self.path} has no query with an outcome for every one of "
                f"{listed(list(self.models))}. Name models that ran the same benchmarks, in "
                "costs or pool.use."
            )
        gaps = (at < 0).sum(0)
        most_gaps_first = np.argsort(-gaps, kind="stable")
        lacking = [self.models[member] for member in most_gaps_first if gaps[member]]
        note = (
            f"Left out for every member: {(~is_complete).sum():,} of {len(at):,} queries, which "
            f"have no outcome for {listed(lacking, 3)}."
        )
        if "benchmark" in self.rows:
            benchmarks = as_text(self.rows["benchmark"].iloc[at.max(1)])
            gone = sorted(set(benchmarks) - set(benchmarks[is_complete]))
            if gone:
                note += f" That is all of {listed(gone)}."
        self.notes.append(note)
        return np.asarray(at[is_complete])

    @cached_property
    def correct(self) -> np.ndarray:
        """Queries × models. Booleans, unless some answer is partly right."""
        codes, values = pd.factorize(self.rows["correct"], use_na_sentinel=False)
        words = as_text(pd.Series(values)).str.lower()
        scores = _as_numbers(words.replace(_TRUTH))[codes[self.at]]
        # A sum of partial credits can leave the range by rounding.
        is_valid = (scores > -1e-6) & (scores < 1 + 1e-6)
        self.refuse(~is_valid, self.at, "correct", "a score from 0 to 1")
        scores = scores.clip(0, 1)
        if np.isin(scores, (0, 1)).all():
            scores = scores.astype(bool)
        return np.asarray(scores)

    def _factorised(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Codes and trimmed values, for a column with few values."""
        raw_codes, raw_values = pd.factorize(self.rows[name], use_na_sentinel=False)
        code_of_raw, values = pd.factorize(as_text(pd.Series(raw_values)))
        codes = code_of_raw[raw_codes]
        self.refuse((values == "")[codes], np.arange(len(codes)), name, "a value")
        return codes, list(values)

    def coded(self, name: str, meanings: Mapping[str, object], expected: str) -> np.ndarray:
        """The meaning of each row's word in this column. It refuses any other word."""
        codes, values = self._factorised(name)
        known = np.array([value.lower() in meanings for value in values])
        self.refuse(~known[codes], np.arange(len(codes)), name, expected)
        meaning_of_code = np.array([meanings[value.lower()] for value in values])
        return np.asarray(meaning_of_code[codes])

    def text(self, name: str, model: int, rows: np.ndarray | slice = slice(None)) -> pd.Series:
        """One model's cells for these queries. They are missing where the column is."""
        positions = self.at[rows, model]
        if name not in self.rows:
            return pd.Series(index=range(len(positions)), dtype="str")
        return self.rows[name].iloc[positions].astype("str").reset_index(drop=True)

    def _first_models_values(self, name: str) -> pd.Series:
        """Each query's value in this column, which may not be blank."""
        values = as_text(self.text(name, 0))
        self.refuse((values == "").to_numpy(), self.at[:, 0], name, "a value")
        return values

    def _per_query(self, name: str) -> pd.Series:
        """The same, for a column on which all of a query's rows must agree."""
        values = self._first_models_values(name)
        for model in range(1, len(self.models)):
            differs = (as_text(self.text(name, model)) != values).to_numpy()
            self.refuse(differs, self.at[:, model], name, "the same on all of the query's rows")
        return values

    def refuse(self, bad: np.ndarray, positions: np.ndarray, name: str, expected: str) -> None:
        """Raises for the first `bad` cell of this column. `positions` has each one's row."""
        if bad.any():
            position = positions[bad][0]
            cell = str(self.rows[name].iloc[position])
            raise InputError(
                f"{self.place(position)}: {name} is {cell[:40]!r}. It must be {expected}."
            )

    def place(self, position: int) -> str:
        """Where a row is in the user's files."""
        row = self.rows.iloc[position]
        return f"{row.get('origin', self.path)}, row {row.name}"

    def numbers(self, name: str, low: float = 0, high: float = np.inf) -> np.ndarray:
        """Queries × models; NaN for a blank cell, and where the column is missing."""
        if name not in self._numbers:
            self._numbers[name] = self._read_numbers(name, low, high)
        return self._numbers[name]

    def put_numbers(self, name: str, values: np.ndarray) -> None:
        """Adds or replaces a column, given as queries × models."""
        column = np.full(len(self.rows), np.nan)
        column[self.at] = values
        self.rows = self.rows.assign(**{name: column})
        self._numbers[name] = values

    def reorder(self, order: np.ndarray) -> None:
        """Puts the models in another order."""
        self.correct = self.correct[:, order]
        self.models = tuple(self.models[index] for index in order)
        self.costs = self.costs[order]
        self.at = self.at[:, order]
        self._numbers.clear()

    def _read_numbers(self, name: str, low: float, high: float) -> np.ndarray:
        if name not in self.rows:
            return np.broadcast_to(np.nan, self.at.shape)
        column = self.rows[name]
        values = _as_numbers(column)[self.at]
        # Recorded log-probabilities can exceed 0 by rounding.
        bad = (values < low) | (values > high + 1e-4)
        if not pd.api.types.is_numeric_dtype(column):
            bad |= np.isnan(values) & (as_text(column) != "").to_numpy()[self.at]
            if name.endswith(("tokens_in", "tokens_out")):
                grouped = as_text(column).str.fullmatch(_GROUPED_BY_POINTS).to_numpy(bool)
                self.refuse(grouped[self.at], self.at, name, "a count with no separator in it")
        bad |= values == np.inf
        within = f"from {low} to {high}" if high < np.inf else f"of at least {low}"
        self.refuse(bad, self.at, name, f"a number {within}, with a decimal point")
        return np.asarray(np.minimum(values, high))


def _as_numbers(column: pd.Series) -> np.ndarray:
    """NaN where a cell holds no number."""
    numbers = pd.to_numeric(column, errors="coerce").to_numpy(float, copy=True, na_value=np.nan)
    if not pd.api.types.is_numeric_dtype(column):
        unread = np.flatnonzero(np.isnan(numbers))
        texts = as_text(column.iloc[unread])
        has_comma = texts.str.fullmatch(_DECIMAL_COMMA).to_numpy(bool)
        numbers[unread[has_comma]] = texts[has_comma].str.replace(",", ".").astype(float)
    return np.asarray(numbers)
