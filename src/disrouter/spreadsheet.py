"""The CSV files that we write, in which no text can run as a spreadsheet's formula."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

# Text that already has such a guard gets another, so that reading can always take one off.
_NEEDS_A_GUARD = re.compile(r"'*[=+\-@\t\r]")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Writes the table, with a ' before any text that a spreadsheet would run."""
    guarded = _with_text(table, lambda text: f"'{text}" if _NEEDS_A_GUARD.match(text) else text)
    guarded.to_csv(path, index=False)


def read_own_csv(path: Path, text_columns: Sequence[str]) -> pd.DataFrame:
    """The table that `write_csv` was given."""
    types = dict.fromkeys(text_columns, "str")
    table = pd.read_csv(path, dtype=types, keep_default_na=False, na_values=[""])
    return _with_text(table, lambda t: t.removeprefix("'") if _NEEDS_A_GUARD.match(t) else t)


def _with_text(table: pd.DataFrame, change: Callable[[str], str]) -> pd.DataFrame:
    def changed(value: Any) -> Any:
        return change(value) if isinstance(value, str) else value

    names = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    return table.assign(
        **{name: table[name].map(changed).astype(table[name].dtype) for name in names}
    )
