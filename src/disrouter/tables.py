"""Reads the tables that users bring, and writes the ones that they open in a spreadsheet."""

import csv
import json
import re
from collections.abc import Collection
from itertools import islice, product
from pathlib import Path
from statistics import mode
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from disrouter.errors import InputError, first_line

_SEPARATORS = ",;\t"
_HEADER_WITHIN_LINES = 10
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_table(
    path: Path, required: Collection[str], optional: Collection[str], most_bytes: int
) -> pd.DataFrame:
    """The known columns, without empty rows, indexed by the row number that an editor shows.

    Text files keep every value as the text that was written: `007` and `NA` stay as they are.
    """
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > most_bytes:
        raise InputError(f"{path} is over the limit of {most_bytes >> 30} GiB. Use a sample of it.")
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"Cannot read {path.name}. Save it as .csv, .tsv, .jsonl or .parquet.")
    known = {*required, *optional}
    try:
        table = reader(path, known)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 ('CSV UTF-8').") from error
    except (pd.errors.ParserError, pd.errors.EmptyDataError, pa.ArrowException, csv.Error) as error:
        raise InputError(
            f"Cannot read {path} ({first_line(error)}). Check that the file is whole, starts with "
            "its header, and quotes values that hold the separator."
        ) from error
    table.columns = pd.Index([_column_name(name) for name in table.columns])
    if missing := [name for name in required if name not in table]:
        raise InputError(
            f"{path} has no {missing[0]!r} column. Its header must name {', '.join(required)}."
        )
    table = table.loc[:, table.columns.isin(known)]
    if table.columns.has_duplicates:
        name = table.columns[table.columns.duplicated()][0]
        raise InputError(f"{path} has two {name!r} columns. Remove one.")
    empty = pd.Series(True, index=table.index)
    for name in table:
        if empty.any():
            empty[empty] = as_text(table.loc[empty, name]) == ""
    if empty.all():
        raise InputError(f"{path} has no rows. Add some under the header.")
    return table[~empty] if empty.any() else table


def as_text(column: pd.Series) -> pd.Series:
    return column.astype("str").fillna("").str.strip()


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Prefixes an apostrophe to text that a spreadsheet would run as a formula."""

    def inert(value: Any) -> Any:
        return (
            f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
        )

    text_columns = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    table.assign(**{name: table[name].map(inert) for name in text_columns}).to_csv(
        path, index=False
    )


def _column_name(header: Any) -> str:
    return "_".join(str(header).lower().split())


def _read_csv(path: Path, known: set[str]) -> pd.DataFrame:
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(islice(file, _HEADER_WITHIN_LINES)) or [""]

    def recognised(reading: tuple[int, str]) -> int:
        line, separator = lines[reading[0]][:10_000], reading[1]
        names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        return len(known & set(map(_column_name, names)))

    # The header is the first line that names most columns; a title may stand above it.
    skipped, separator = max(product(range(len(lines)), _SEPARATORS), key=recognised)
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
    )
    table.index += skipped + 1
    return table.iloc[1:].set_axis(list(table.iloc[0]), axis="columns")


def _read_json_lines(path: Path, known: set[str]) -> pd.DataFrame:
    # Python writes a missing value from pandas as a bare NaN.
    decoder = json.JSONDecoder(
        parse_float=str, parse_int=str, parse_constant=lambda word: None if word == "NaN" else word
    )
    numbers, records = [], []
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
            named = [(n, value) for key, value in fields if (n := _column_name(key)) in known]
            if len(record := dict(named)) < len(named):
                name = mode(name for name, _ in named)
                raise InputError(f"{path}, row {number}: two keys mean {name!r}. Remove one.")
            if "\\u" in line and _HALF_A_CHARACTER.search(json.dumps(record, ensure_ascii=False)):
                raise InputError(
                    f"{path}, row {number}: a \\u escape is half of a character, as where an emoji "
                    "was cut. Remove it."
                )
            numbers.append(number)
            records.append(record)
    return pd.DataFrame(records, index=numbers)


def _read_parquet(path: Path, known: set[str]) -> pd.DataFrame:
    wanted = [name for name in pq.read_schema(path).names if _column_name(name) in known]
    table: pd.DataFrame = pq.read_table(path, columns=wanted).to_pandas(
        ignore_metadata=True, integer_object_nulls=True
    )
    table.index += 1
    return table


_READERS = {
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".parquet": _read_parquet,
}
