"""Checks a recorded table, and lines up its models' rows query by query."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from disrouter.errors import InputError
from disrouter.progress import log
from disrouter.recorded.layouts import read_recording
from disrouter.recorded.recording import listed
from disrouter.tables import as_text
from disrouter.types import GROUPS, MOST_CHARACTERS

_TRUTH = {"true": "1", "false": "0"}
# A comma that cannot be one between thousands, as it might in 1,234.
_DECIMAL_COMMA = re.compile(r"(?![1-9]\d{0,2},\d{3}$)-?\d*,\d+(?:e[-+]?\d+)?", re.IGNORECASE)


class AlignedTable:
    """A table with one row for each query and model. `at[query, model]` is that row's position."""

    def __init__(
        self, path: Path, costs: Mapping[str, float] | None, use: list[str] | None = None
    ) -> None:
        """With no `costs`, the pool is `use` or else all of the table's models."""
        self.path, self.recording = path, read_recording(path)
        self.table, self.notes = self.recording.table, list(self.recording.notes)
        self.has_costs = bool(costs)
        known = costs or dict.fromkeys(use or self._factorised("model")[1], 0.0)
        self.models = tuple(sorted(use or known, key=lambda name: known.get(name, 0)))
        if unpriced := [name for name in self.models if name not in known]:
            raise InputError(f"Model {unpriced[0]!r} has no cost. Add it to costs.")
        self.costs = np.array([known[name] for name in self.models])
        self.at = self._align()
        self.ids = self._per_query("query_id")
        self.benchmarks = (
            self._per_query("benchmark")
            if "benchmark" in self.table
            else pd.Series("table", self.ids.index)
        )
        if reserved := set(GROUPS) & set(self.benchmarks.unique()):
            raise InputError(
                f"{path}: {min(reserved)!r} names a group of benchmarks. Rename that benchmark."
            )
        self.correct = self._scores()
        self.questions = None
        if "question" in self.table:
            self.questions = self._column("question", 0).fillna("")
            self._refuse(
                self.questions.str.len().to_numpy() > MOST_CHARACTERS,
                self.at[:, 0],
                "question",
                f"at most {MOST_CHARACTERS:,} characters",
            )

    def _align(self) -> np.ndarray:
        model, names = self._factorised("model")
        if absent := [name for name in self.models if name not in names]:
            raise InputError(
                f"{self.path} has no rows for {absent[0]!r}. Its models: {listed(names, 40)}."
            )
        if ignored := [name for name in names if name not in self.models]:
            log.info("Not in the pool: %s", ", ".join(ignored))
        column = np.array([self.models.index(n) if n in self.models else -1 for n in names])[model]
        query = self._queries(model)
        positions = np.flatnonzero(column >= 0)
        query = pd.factorize(query[positions])[0]
        at = np.full((query.max() + 1, len(self.models)), -1)
        at[query, column[positions]] = positions
        if len(twice := positions[at[query, column[positions]] != positions]):
            row = self.table.iloc[twice[0]]
            raise InputError(
                f"{self._place(row)}: query {str(row['query_id'])!r} has two rows for model "
                f"{str(row['model'])!r}. Remove one, or tell them apart by a benchmark column."
            )
        if self.recording.may_have_gaps and (at < 0).any():
            at = self._without_gaps(at)
        for query_index, model_index in np.argwhere(at < 0)[:1]:
            query_id = self.table["query_id"].iloc[at[query_index].max()]
            raise InputError(
                f"{self.path}: query {str(query_id)!r} has no row for model "
                f"{self.models[model_index]!r}. "
                "Add the row, or drop the query."
            )
        return at

    def _queries(self, model: np.ndarray) -> np.ndarray:
        """Each row's query, as a number. Ids that recur across benchmarks become BENCHMARK/ID."""
        query, ids = pd.factorize(as_text(self.table["query_id"]))
        pairs = query * (model.max() + 1) + model
        if "benchmark" not in self.table or not pd.Series(pairs).duplicated().any():
            return np.asarray(query)
        benchmark, names = self._factorised("benchmark")
        if len(np.unique(query * len(names) + benchmark)) == len(ids):
            return np.asarray(query)
        self._refuse((ids == "")[query], np.arange(len(query)), "query_id", "a value")
        qualified = pd.Index(names)[benchmark] + "/" + ids[query]
        self.table = self.table.assign(query_id=qualified)
        return np.asarray(pd.factorize(qualified)[0])

    def _without_gaps(self, at: np.ndarray) -> np.ndarray:
        """The queries that every member has. A router may choose any member, so it needs them."""
        whole, gaps = (at >= 0).all(1), (at < 0).sum(0)
        lacking = listed([self.models[i] for i in np.argsort(-gaps, kind="stable") if gaps[i]], 3)
        if not whole.any():
            raise InputError(
                f"{self.path} has no query with an outcome for every one of "
                f"{listed([*self.models])}. Name models that ran the same benchmarks, in "
                "costs or pool.use."
            )
        benchmarks = self.table["benchmark"].iloc[at.max(1)]
        gone = sorted(set(benchmarks) - set(benchmarks[whole]))
        self.notes.append(
            f"Left out for every member: {(~whole).sum():,} of {len(at):,} queries, which have no "
            f"outcome for {lacking}." + (f" That is all of {listed(gone)}." if gone else "")
        )
        return np.asarray(at[whole])

    def _scores(self) -> np.ndarray:
        """Queries × models. Booleans, unless some answer is partly right."""
        codes, values = pd.factorize(self.table["correct"], use_na_sentinel=False)
        words = as_text(pd.Series(values)).str.lower()
        scores = _as_numbers(words.replace(_TRUTH))[codes[self.at]]
        # A sum of partial credits can leave the range by rounding.
        is_valid = (scores > -1e-6) & (scores < 1 + 1e-6)
        self._refuse(~is_valid, self.at, "correct", "a score from 0 to 1")
        scores = scores.clip(0, 1)
        return np.asarray(scores.astype(bool) if np.isin(scores, (0, 1)).all() else scores)

    def _factorised(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Codes and trimmed values, for a column with few values."""
        codes, raw = pd.factorize(self.table[name], use_na_sentinel=False)
        merged, values = pd.factorize(as_text(pd.Series(raw)))
        self._refuse((values == "")[merged[codes]], np.arange(len(codes)), name, "a value")
        return merged[codes], list(values)

    def _coded(self, name: str, meanings: Mapping[str, object], expected: str) -> np.ndarray:
        codes, values = self._factorised(name)
        known = np.array([value.lower() in meanings for value in values])
        self._refuse(~known[codes], np.arange(len(codes)), name, expected)
        return np.asarray(np.array([meanings[value.lower()] for value in values])[codes])

    def _column(self, name: str, model: int, rows: np.ndarray | slice = slice(None)) -> pd.Series:
        return self.table[name].iloc[self.at[rows, model]].astype("str").reset_index(drop=True)

    def _per_query(self, name: str) -> pd.Series:
        values = as_text(self._column(name, 0))
        self._refuse((values == "").to_numpy(), self.at[:, 0], name, "a value")
        for model in range(1, len(self.models) if name != "query_id" else 0):
            differs = (as_text(self._column(name, model)) != values).to_numpy()
            self._refuse(differs, self.at[:, model], name, "the same on all of the query's rows")
        return values

    def _refuse(self, bad: np.ndarray, positions: np.ndarray, name: str, expected: str) -> None:
        if bad.any():
            row = self.table.iloc[positions[bad][0]]
            raise InputError(
                f"{self._place(row)}: {name} is {str(row[name])[:40]!r}. It must be {expected}."
            )

    def _place(self, row: pd.Series) -> str:
        return f"{row.get('source', self.path)}, row {row.name}"

    def _numbers(self, name: str, low: float, high: float) -> np.ndarray:
        column = self.table[name]
        values = _as_numbers(column)[self.at]
        # Recorded log-probabilities can exceed 0 by rounding.
        bad = (values < low) | (values > high + 1e-4)
        if not pd.api.types.is_numeric_dtype(column):
            bad |= np.isnan(values) & (as_text(column) != "").to_numpy()[self.at]
        within = f"from {low} to {high}" if high < np.inf else f"of at least {low}"
        self._refuse(
            bad | (values == np.inf), self.at, name, f"a number {within}, with a decimal point"
        )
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
