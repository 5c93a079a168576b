"""Reads the tables that users bring: CSV, TSV, JSON Lines and Parquet."""

import csv
import json
import re
from collections.abc import Callable, Collection
from functools import cache
from itertools import islice, product
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from disrouter.errors import InputError, first_line
from disrouter.support import parquet_size
from disrouter.support.progress import log

Wanted = Callable[[str], bool]
_CSV = (".csv", ".tsv")
_JSON_LINES = (".jsonl", ".ndjson")
_SUFFIXES = (*_CSV, *_JSON_LINES, ".parquet")
_SEPARATORS = ",;\t"
_NO_SEPARATOR = "\x1f"
_HEADER_WITHIN_LINES = 10
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def read_table(
    path: Path, required: Collection[str], is_known: Wanted, most_bytes: int
) -> pd.DataFrame:
    """Reads the known columns, among them the required ones, and drops empty rows."""
    table, header = read_columns(path, is_known, most_bytes)
    for name in required:
        if name not in table:
            raise InputError(
                f"{path} has no {name!r} column. Its header must name {', '.join(required)}."
            )
    unused = [name for name in header if name and not is_known(name)]
    if unused:
        log.info("%s: these columns are not used: %s", path, ", ".join(unused))
    return without_empty_rows(table, path)


def read_columns(
    path: Path,
    wanted: Wanted,
    most_bytes: int,
    in_header: Wanted | None = None,
    most_rows: int | None = None,
) -> tuple[pd.DataFrame, list[str]]:
    """The wanted columns, indexed by the row number that an editor shows, and all columns' names.

    Text files keep every value as the text that was written: `007` and `NA` stay as they are.
    A CSV's header is known by having a name that is `in_header`; by default, any wanted one.
    `most_bytes` limits both the file and, if it is compressed, the wanted columns once unpacked.
    """
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > most_bytes:
        raise too_large(path, most_bytes)
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise InputError(
            f"Cannot read {path.name}. Save it as .csv, .tsv, .jsonl or .parquet, and not in an "
            "archive."
        )
    is_wanted = cache(lambda name: wanted(column_name(name)))
    try:
        if suffix in _CSV:
            table, header = _read_csv(path, is_wanted, in_header or wanted, most_rows)
        elif suffix in _JSON_LINES:
            table, header = _read_json_lines(path, is_wanted, most_rows)
        else:
            table, header = _read_parquet(path, is_wanted, most_bytes, most_rows)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 ('CSV UTF-8').") from error
    except (pd.errors.ParserError, pd.errors.EmptyDataError, pa.ArrowException, csv.Error) as error:
        raise InputError(
            f"Cannot read {path} ({first_line(error)}). Check that the file is whole, starts with "
            "its header, and quotes values that hold the separator or start with a quote."
        ) from error
    table.attrs["headers"] = {column_name(name): str(name).strip() for name in header}
    table.columns = pd.Index([column_name(name) for name in table.columns])
    if table.columns.has_duplicates:
        name = table.columns[table.columns.duplicated()][0]
        raise InputError(f"{path} has two {name!r} columns. Remove one.")
    return table, list(dict.fromkeys(map(column_name, header)))


def read_parquet(path: Path, wanted: Wanted, most_bytes: int) -> pa.Table:
    """The wanted columns of a Parquet file, unless they would take over `most_bytes`."""
    columns = [name for name in pq.read_schema(path).names if wanted(name)]
    if not parquet_size.fits(path, columns, most_bytes):
        raise too_large(f"{path}, once unpacked,", most_bytes)
    return pq.read_table(path, columns=columns, partitioning=None)


def too_large(what: object, most_bytes: int) -> InputError:
    return InputError(f"{what} is over the limit of {most_bytes >> 30} GiB. Use a sample of it.")


def without_empty_rows(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    empty = pd.Series(True, index=table.index)
    for name in table:
        if empty.any():
            empty[empty] = as_text(table.loc[empty, name]) == ""
    if empty.all():
        raise InputError(f"{path} has no rows. Add some under the header.")
    if empty.any():
        return table[~empty]
    return table


def as_text(column: pd.Series) -> pd.Series:
    return column.astype("str").fillna("").str.strip()


def column_name(header: Any) -> str:
    return "_".join(str(header).lower().split())


def _check_rows(rows: int, most_rows: int | None, path: Path) -> None:
    if most_rows is not None and rows > most_rows:
        raise InputError(f"{path} is over the limit of {most_rows:,} rows. Use a sample of it.")


def _read_csv(
    path: Path, wanted: Wanted, in_header: Wanted, most_rows: int | None
) -> tuple[pd.DataFrame, list[str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(islice(file, _HEADER_WITHIN_LINES)) or [""]
    skipped, separator = _find_header([line[:10_000] for line in lines], wanted, in_header)
    rows_to_read = most_rows
    if most_rows:
        rows_to_read = most_rows + 2  # With the header, and one row too many.
    table = pd.read_csv(
        path,
        sep=separator,
        encoding="utf-8-sig",
        header=None,
        skiprows=skipped,
        dtype="str",
        keep_default_na=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        nrows=rows_to_read,
    )
    _check_rows(len(table) - 1, most_rows, path)
    table.index += skipped + 1
    header = list(table.iloc[0])
    table = table.iloc[1:]
    if len(header) > 1:
        _refuse_merged_rows(table, path, separator, spaced=f"{separator} " in lines[skipped])
    kept = [wanted(name) for name in header]
    return table.set_axis(header, axis="columns").loc[:, kept], header


class _Reading(NamedTuple):
    """A CSV file's first rows, if its header is on the line `start` and it has this separator."""

    start: int
    separator: str
    rows: list[list[str]]

    @property
    def header(self) -> list[str]:
        return self.rows[0]

    def starts_table(self) -> bool:
        """Whether the header has several names, and is as wide as most rows below it."""
        widths = [len(row) for row in self.rows[1:] if row] or [len(self.header)]
        names = [name for name in self.header if name]
        return len(names) > 1 and len(self.header) == mode(widths)


def _find_header(lines: list[str], wanted: Wanted, in_header: Wanted) -> tuple[int, str]:
    """The number of lines above the header, such as a title, and the separator."""
    readings = []
    for start, separator in product(range(len(lines)), _SEPARATORS):
        rows = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
        readings.append(_Reading(start, separator, list(rows)))

    def known_names(reading: _Reading) -> int:
        names = set(reading.header)
        if not any(in_header(column_name(name)) for name in names):
            return 0
        return sum(map(wanted, names))

    best = max(readings, key=known_names)
    if known_names(best) < 2:
        candidates = readings
        if known_names(best) == 1:
            # That name may be a cell of a row, below a header whose names are all unknown.
            candidates = [reading for reading in readings if reading.start < best.start]
        best = next((reading for reading in candidates if reading.starts_table()), best)
    if len(best.header) > 1:
        return best.start, best.separator
    # In a file of one column, commas are part of the text.
    return best.start, _NO_SEPARATOR


def _refuse_merged_rows(table: pd.DataFrame, path: Path, separator: str, spaced: bool) -> None:
    """Refuses a CSV file in which a stray quote has merged several rows into one cell.

    In such a cell, unlike a real one of several lines, each line has a whole row's separators.
    A comma with a space or an indented line after it is taken for prose.
    """
    if spaced or separator == "\t":
        divider = re.compile(separator)
    else:
        divider = re.compile(f"{separator}(?!\r?\n? )")
    by_column = [table[name].str.contains("\n", regex=False) for name in table]
    has_line_break = np.any(by_column, axis=0)
    for number, *row in table[has_line_break].fillna("").itertuples():
        # The row as it was written, with \0 for each separator.
        written = "\0".join(divider.sub("\0", cell) for cell in row)
        widths = [line.count("\0") + 1 for line in written.splitlines() if line.strip()]
        earlier = widths[:-1]
        if set(earlier) == {len(row)} and widths[-1] >= len(row):
            raise InputError(
                f"{path}, row {number}: a cell that starts with a quote runs over {len(earlier)} "
                'more rows. To keep a quote as text, write "5"" wide" for 5" wide. If the cell '
                "does hold those lines, save the file as JSON Lines."
            )


def _read_json_lines(
    path: Path, wanted: Wanted, most_rows: int | None
) -> tuple[pd.DataFrame, list[str]]:
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=_json_constant)
    numbers = []
    records = []
    header: dict[str, Any] = {}
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                fields = decoder.decode(line).items()
            except (json.JSONDecodeError, AttributeError, RecursionError) as error:
                raise InputError(
                    f"{path}, row {number}: not a JSON object. Write one object on each line."
                ) from error
            header.update(fields)
            named = [(column_name(key), value) for key, value in fields if wanted(key)]
            record = dict(named)
            if len(record) < len(named):
                name = mode(name for name, _ in named)
                raise InputError(f"{path}, row {number}: two keys mean {name!r}. Remove one.")
            if "\\u" in line and _LONE_SURROGATE.search(json.dumps(record, ensure_ascii=False)):
                raise InputError(
                    f"{path}, row {number}: a \\u escape is half of a character, as where an emoji "
                    "was cut. Remove it."
                )
            numbers.append(number)
            records.append(record)
            _check_rows(len(records), most_rows, path)
    return pd.DataFrame(records, index=numbers), list(header)


def _json_constant(word: str) -> str | None:
    """Python writes a missing value from pandas as a bare NaN."""
    if word == "NaN":
        return None
    return word


def _read_parquet(
    path: Path, wanted: Wanted, most_bytes: int, most_rows: int | None
) -> tuple[pd.DataFrame, list[str]]:
    header = pq.read_schema(path).names
    _check_rows(pq.read_metadata(path).num_rows, most_rows, path)
    table: pd.DataFrame = read_parquet(path, wanted, most_bytes).to_pandas(
        ignore_metadata=True, integer_object_nulls=True
    )
    table.index += 1
    return table, [name for name in header if not name.startswith("__index_level_")]
