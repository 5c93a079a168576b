"""A cell of a user's table as text, as a list of options, or as its accepted answers."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from disrouter.grading import LETTERS

_SPREADSHEET_ERROR = re.compile(
    r"#(?:[¡¿]?[A-ZÀ-Ü][A-ZÀ-Ü/0_]{1,12}[!?]|N/[AD]|NV|#{4,})|Err:\d{3}"
)
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
# ['a' 'b'], as NumPy prints it. Python's parser would join the items into one string.
_WITHOUT_COMMAS = re.compile(rf"\[\s*{_QUOTED}(?:\s+{_QUOTED})+\s*\]")
_QUOTED_LIST = re.compile(rf"\[\s*{_QUOTED}(?:\s*,?\s*{_QUOTED})*\s*,?\s*\]|\[\s*\]")
_NUMBER_LIST = re.compile(r"\[\s*-?[\d.]+(?:[\s,]+-?[\d.]+)*\s*\]")


def at(row: Mapping[Any, Any], column: str) -> Any:
    """The row's cell in `column`. A dotted name, such as answers.text, reads a nested field."""
    if column in row:
        return row[column]
    cell: Any = row
    for part in column.split("."):
        cell = _parsed(cell) if isinstance(cell, str) else cell
        try:
            cell = [_field(item, part) for item in cell] if is_list(cell) else _field(cell, part)
        except (AttributeError, KeyError):
            raise ValueError(f"it has no {column}. Check the task's columns.") from None
    return cell


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | np.ndarray)


def text(cell: Any) -> str:
    """The cell as text. Refuses a spreadsheet's error value, such as #REF!."""
    if _SPREADSHEET_ERROR.fullmatch(value := _plain(cell)):
        raise ValueError(f"{value} is a spreadsheet's error. Mend the formula, or type the value.")
    return value


def options(cell: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The options, and the cell's own labels for them, if it has any."""
    labels: Any = ()
    if not (is_list(cell) or isinstance(cell, dict)):
        if not (written := text(cell)):
            return (), ()
        parsed = _parsed(written)
        cell = re.split(r"\||\n", written) if parsed is None else parsed
    if isinstance(cell, dict):
        cell = {key: value for key, value in cell.items() if value is not None}
        if "text" in cell:
            labels, cell = cell.get("label", ()), cell["text"]
        else:
            labels, cell = cell.keys(), cell.values()
    return checked_options([*map(_plain, cell)]), tuple(map(_plain, labels))


def checked_options(choices: list[str]) -> tuple[str, ...]:
    if len(choices) == 1 or len(choices) > len(LETTERS) or not all(choices):
        raise ValueError(
            f"cannot read 2 to {len(LETTERS)} options from {'|'.join(choices)[:60]!r}. Write them "
            'as red|green|blue or as ["red", "green", "blue"], with none empty.'
        )
    return tuple(choices)


def answers(cell: Any, lists_in_text: bool, literal_key: str) -> list[str]:
    """The cell's accepted answers. With `lists_in_text`, as for a CSV, a|b is two answers."""
    if is_list(cell):
        return [*map(_plain, cell)]
    written = text(cell)
    if not lists_in_text:
        return [written]
    if _QUOTED_LIST.fullmatch(written) and isinstance(parsed := _parsed(written), list):
        return [*map(_plain, parsed)]
    if _NUMBER_LIST.fullmatch(written):
        raise ValueError(
            f"the answer {written[:60]!r} may be one answer or a list of accepted ones. Write a "
            f"list as 1|2, or take every answer as it stands with {literal_key}."
        )
    parts = [part.strip() for part in written.split("|")]
    # The bars in |x| and P(A|B) are not separators.
    return parts if all(part and _is_balanced(part) for part in parts) else [written]


def _is_balanced(part: str) -> bool:
    return sum(map(part.count, "([{")) == sum(map(part.count, ")]}"))


def _parsed(written: str) -> Any:
    """The list or mapping that JSON, Python or NumPy wrote; otherwise None."""
    if not written.startswith(("[", "{")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(written, parse_float=str, parse_int=str)
    with suppress(ValueError, SyntaxError, RecursionError, TypeError, MemoryError):
        if _WITHOUT_COMMAS.fullmatch(written):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, written)]
        if isinstance(value := ast.literal_eval(written), list | dict):
            return value
    return None


def _field(cell: Any, name: str) -> Any:
    return {str(key).lower(): value for key, value in cell.items()}[name]


def _plain(cell: Any) -> str:
    if is_list(cell) or isinstance(cell, dict):
        raise ValueError(
            f"expected text, not {str(cell)[:60]!r}. Flatten the value, or name its part in the "
            "task's columns, as in answers.text."
        )
    return "" if pd.isna(cell) else str(cell).replace("\r\n", "\n").strip()
