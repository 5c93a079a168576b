"""Reads and checks a recorded table."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from disrouter.errors import InputError
from disrouter.progress import log
from disrouter.routers.costs import USAGE
from disrouter.tables import as_text, read_table
from disrouter.types import GROUPS, MOST_CHARACTERS

MOST_BYTES = 8 << 30
_REQUIRED = ["query_id", "model", "correct"]
_OPTIONAL = [
    "benchmark",
    "split",
    "question",
    "gold",
    "response",
    "answer",
    "logprob",
    "confidence",
    "passage",
    "soft_label",
    *USAGE,
    *(f"confidence_{name}" for name in USAGE),
]
_TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


class AlignedTable:
    """A table with one row for each query and model. `at[query, model]` is that row's position."""

    def __init__(
        self, path: Path, costs: Mapping[str, float] | None, use: list[str] | None = None
    ) -> None:
        """With no `costs`, the pool is `use` or else all of the table's models."""
        self.path = path
        self.table = read_table(path, _REQUIRED, _OPTIONAL, MOST_BYTES)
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
        self.correct = self._coded("correct", _TRUTH, "1 or 0")[self.at].astype(bool)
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
                f"{self.path} has no rows for {absent[0]!r}. Its models: {', '.join(names[:20])}."
            )
        if ignored := [name for name in names if name not in self.models]:
            log.info("Not in the pool: %s", ", ".join(ignored))
        column = np.array([self.models.index(n) if n in self.models else -1 for n in names])[model]
        query, _ = pd.factorize(as_text(self.table["query_id"]))
        positions = np.flatnonzero(column >= 0)
        query = pd.factorize(query[positions])[0]
        at = np.full((query.max() + 1, len(self.models)), -1)
        at[query, column[positions]] = positions
        if len(twice := positions[at[query, column[positions]] != positions]):
            row = self.table.iloc[twice[0]]
            raise InputError(
                f"{self.path}, row {row.name}: "
                f"query {str(row['query_id'])!r} has two rows for model "
                f"{str(row['model'])!r}. Remove one, or make the ids unique across benchmarks."
            )
        for query_index, model_index in np.argwhere(at < 0)[:1]:
            query_id = self.table["query_id"].iloc[at[query_index].max()]
            raise InputError(
                f"{self.path}: query {str(query_id)!r} has no row for model "
                f"{self.models[model_index]!r}. "
                "Add the row, or drop the query."
            )
        return at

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
                f"{self.path}, row {row.name}: {name} is {str(row[name])[:40]!r}. "
                f"It must be {expected}."
            )

    def _numbers(self, name: str, low: float, high: float) -> np.ndarray:
        column = self.table[name]
        values = pd.to_numeric(column, errors="coerce").to_numpy(dtype=float, na_value=np.nan)[
            self.at
        ]
        # Recorded log-probabilities can exceed 0 by rounding.
        bad = (values < low) | (values > high + 1e-4)
        if not pd.api.types.is_numeric_dtype(column):
            bad |= np.isnan(values) & (as_text(column) != "").to_numpy()[self.at]
        within = f"from {low} to {high}" if high < np.inf else f"of at least {low}"
        self._refuse(
            bad | (values == np.inf), self.at, name, f"a number {within}, with a decimal point"
        )
        return np.asarray(np.minimum(values, high))
