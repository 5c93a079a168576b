"""The CSV files that we write, in which no text can run as a spreadsheet's formula."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

# Text that already has such a guard gets another, so that reading can always take one off.
_NEEDS_A_GUARD = re.compile(r"'*[=+\-@\t\r]")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Writes the table, with a guard, ', before any text that a spreadsheet would run."""
    guarded = _with_text(table, _add_guard)
    guarded.to_csv(path, index=False)


def read_guarded_csv(path: Path, text_columns: Sequence[str]) -> pd.DataFrame:
    """The table that `write_csv` was given."""
    types = dict.fromkeys(text_columns, "str")
    table = pd.read_csv(path, dtype=types, keep_default_na=False, na_values=[""])
    return _with_text(table, _remove_guard)


def _add_guard(text: str) -> str:
    if _NEEDS_A_GUARD.match(text):
        return f"'{text}"
    return text


def _remove_guard(text: str) -> str:
    if _NEEDS_A_GUARD.match(text):
        return text.removeprefix("'")
    return text


def _with_text(table: pd.DataFrame, change: Callable[[str], str]) -> pd.DataFrame:
    """The table with every cell of text changed, and its types as they were."""

    def changed(value: Any) -> Any:
        return change(value) if isinstance(value, str) else value

    columns = {}
    for name in table:
        column = table[name]
        if not pd.api.types.is_numeric_dtype(column):
            columns[name] = column.map(changed).astype(column.dtype)
    return table.assign(**columns)
