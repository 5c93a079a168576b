"""A cell of a user's table as text, as a list or mapping, or as its accepted answers."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

_SPREADSHEET_ERROR = re.compile(
    r"#(?:[¡¿]?[A-ZÀ-Ü][A-ZÀ-Ü/0_]{1,12}[!?]|N/[AD]|NV|#{4,})|Err:\d{3}"
)
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
# ['a' 'b'], as NumPy prints it. Python's parser would join the items into one string.
_WITHOUT_COMMAS = re.compile(rf"\[\s*{_QUOTED}(?:\s+{_QUOTED})+\s*\]")
_QUOTED_LIST = re.compile(rf"\[\s*{_QUOTED}(?:\s*,?\s*{_QUOTED})*\s*,?\s*\]|\[\s*\]")
# These two match quoted text first, so that it is passed over.
_ARRAY_CALL = re.compile(rf"(?P<text>{_QUOTED})|array\(|(?:,\s*dtype=[^)]*)?\)")
_BETWEEN_MAPPINGS = re.compile(rf"(?P<text>{_QUOTED})|\}}\s+\{{")
_NUMBER_LIST = re.compile(r"\[\s*-?[\d.]+(?:[\s,]+-?[\d.]+)*\s*\]")


def at(row: Mapping[Any, Any], column: str) -> Any:
    """The row's cell in `column`. A dotted name, such as answers.text, reads a nested field."""
    if column in row:
        return row[column]
    cell: Any = row
    for part in column.split("."):
        if isinstance(cell, str):
            cell = _parsed(cell)
        try:
            cell = [_field(item, part) for item in cell] if is_list(cell) else _field(cell, part)
        except (AttributeError, KeyError):
            raise ValueError(f"it has no {column}. Check the task's columns.") from None
    return cell


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | np.ndarray)


def text(cell: Any) -> str:
    """The cell as text. Refuses a spreadsheet's error value, such as #REF!."""
    value = plain(cell)
    if _SPREADSHEET_ERROR.fullmatch(value):
        raise ValueError(f"{value} is a spreadsheet's error. Fix the formula, or type the value.")
    return value


def structure(cell: Any) -> Any:
    """The cell as a list or dict if it is one, or is one written out as text; else as it is."""
    if isinstance(cell, str):
        parsed = _parsed(cell.strip())
        return cell if parsed is None else parsed
    if not is_list(cell):
        return cell
    # Parquet gives a mapping as pairs.
    if len(cell) and all(isinstance(item, tuple) and len(item) == 2 for item in cell):
        return dict(cell)
    return list(cell)


def answers(cell: Any, lists_in_text: bool, literal_key: str) -> list[str]:
    """The cell's accepted answers. With `lists_in_text`, as for a CSV, a|b is two answers."""
    if is_list(cell):
        return plain_items(cell)
    written = text(cell)
    if not lists_in_text:
        return [written]
    if _QUOTED_LIST.fullmatch(written):
        parsed = _parsed(written)
        if isinstance(parsed, list):
            return plain_items(parsed)
    if _NUMBER_LIST.fullmatch(written):
        raise ValueError(
            f"the answer {written[:60]!r} may be one answer or a list of accepted ones. Write a "
            f"list as 1|2, or take every answer as it stands with {literal_key}."
        )
    parts = [part.strip() for part in written.split("|")]
    # The bars in |x| and P(A|B) are not separators.
    if all(part and _is_balanced(part) for part in parts):
        return parts
    return [written]


def _is_balanced(part: str) -> bool:
    opened = sum(part.count(bracket) for bracket in "([{")
    closed = sum(part.count(bracket) for bracket in ")]}")
    return opened == closed


def _parsed(written: str) -> Any:
    """The list or mapping that JSON, Python or NumPy wrote; otherwise None."""
    if not written.startswith(("[", "{")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(written, parse_float=str, parse_int=str, strict=False)
    with suppress(ValueError, SyntaxError, RecursionError, TypeError, MemoryError):
        if _WITHOUT_COMMAS.fullmatch(written):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, written)]
        value = ast.literal_eval(_as_python(written))
        if isinstance(value, list | dict):
            return value
    return None


def _as_python(written: str) -> str:
    """Fixes what NumPy prints: array(…) around a list, and no comma between two mappings."""
    if "array(" in written:
        written = _ARRAY_CALL.sub(lambda found: found["text"] or "", written)
    return _BETWEEN_MAPPINGS.sub(lambda found: found["text"] or "}, {", written)


def _field(cell: Any, name: str) -> Any:
    return {str(key).lower(): value for key, value in cell.items()}[name]


def plain(cell: Any) -> str:
    """A single value as text; "" for an empty cell."""
    if is_list(cell) or isinstance(cell, dict):
        raise ValueError(
            f"expected text, not {str(cell)[:60]!r}. Flatten the value, or name its part in the "
            "task's columns, as in answers.text."
        )
    if pd.isna(cell):
        return ""
    return str(cell).replace("\r\n", "\n").strip()


def plain_items(items: Iterable[Any]) -> list[str]:
    return [plain(item) for item in items]
