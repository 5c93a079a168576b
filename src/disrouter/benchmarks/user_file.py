"""A user's own questions."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from disrouter.benchmarks.splits import SPLIT_NAMES, place, topic
from disrouter.errors import InputError
from disrouter.grading import LETTERS
from disrouter.grading.numbers import NUMBER
from disrouter.grading.spans import has_sign
from disrouter.tables import read_table
from disrouter.types import MOST_CHARACTERS, Kind, Query

MOST_BYTES = 1 << 30
EVALUATION_SHARE = 0.25
_LETTER = re.compile(r"\(?([A-Za-z])[).]?")
_LABELLED = re.compile(r"\(?([A-Za-z])[).:]\s+(.+)", re.DOTALL)
_UNCLEAR_NUMBER = re.compile(r"-?(?:\d+,\d{1,2}|0,\d+|\d+,\d{4,}|\d{1,3}(?:\.\d{3})+,\d+)")


def read_questions(path: Path, name: str, seed: int) -> dict[str, list[Query]]:
    """The file's queries under `train`, `calibration` and `test`."""
    table = read_table(path, ["question", "answer"], ["choices", "context", "split"], MOST_BYTES)
    splits: dict[str, list[Query]] = {"train": [], "calibration": [], "test": []}
    for number, row in zip(table.index, table.to_dict("records"), strict=True):
        try:
            query = _query(row, f"{name}/{sum(map(len, splits.values()))}", name)
            splits[_split(row, query, seed)].append(query)
        except ValueError as error:
            raise InputError(f"{path}, row {number}: {error}") from None
    if not splits["test"]:
        raise InputError(
            f"{path} has no rows to evaluate. Add rows, or give some the split 'test'."
        )
    # Once one answer is C++, another that is C must not match it either.
    spans = (query for rows in splits.values() for query in rows if query.kind == "span")
    if any(has_sign(gold) for query in spans for gold in query.golds):
        return {n: [replace(q, normaliser="signs") for q in rows] for n, rows in splits.items()}
    return splits


def _split(row: Mapping[Any, Any], query: Query, seed: int) -> str:
    if "split" not in row:
        return "test" if place(topic(query), seed, "test") < EVALUATION_SHARE else "train"
    given = _text(row["split"])
    if given.lower() not in SPLIT_NAMES:
        raise ValueError(f"the split is {given!r}. Use train, calibration or test.")
    return SPLIT_NAMES[given.lower()]


def _query(row: Mapping[Any, Any], query_id: str, benchmark: str) -> Query:
    question, context = _text(row["question"]), _text(row.get("context"))
    given = row["answer"] if _is_list(row["answer"]) else [row["answer"]]
    answers = tuple(answer for answer in map(_text, given) if answer)
    if not question or not answers:
        raise ValueError(f"the {'answer' if question else 'question'} is empty. Fill it in.")
    choices = _choices(row.get("choices"))
    if sum(map(len, (question, context, *choices))) > MOST_CHARACTERS:
        raise ValueError(f"the question is over {MOST_CHARACTERS:,} characters. Shorten it.")
    if choices:
        letters = tuple(_letter(answer, choices) for answer in answers)
        return Query(query_id, benchmark, question, "choice", letters, choices, context)
    return Query(query_id, benchmark, question, _kind(answers), answers, (), context, "squad")


def _kind(answers: tuple[str, ...]) -> Kind:
    for answer in answers:
        if _UNCLEAR_NUMBER.fullmatch(answer):
            raise ValueError(
                f"the answer {answer!r} may be a decimal or a list. Write decimals with a point, "
                "and lists with a space after each comma."
            )
    # A leading zero marks a code, such as 007, which 7 does not match.
    numeric = all(NUMBER.fullmatch(a) and not re.match(r"0\d", a) for a in answers)
    return "number" if numeric else "span"


def _choices(cell: Any) -> tuple[str, ...]:
    options = cell
    if not _is_list(cell):
        text = _text(cell)
        if not text:
            return ()
        options = _parse_list(text) if text.startswith("[") else re.split(r"\||\n", text)
    choices = tuple(map(_text, options))
    if len(choices) == 1 or len(choices) > len(LETTERS) or not all(choices):
        raise ValueError(
            f"cannot read 2 to {len(LETTERS)} options from {str(cell)[:60]!r}. Write them as "
            'red|green|blue or as ["red", "green", "blue"].'
        )
    return choices


def _parse_list(text: str) -> list[Any]:
    with suppress(ValueError, RecursionError):
        return list(json.loads(text, parse_float=str, parse_int=str))
    # pandas writes lists in Python's notation, and arrays without commas, which would be joined.
    if not re.search(r"['\"]\s+['\"]", text):
        with suppress(ValueError, SyntaxError, RecursionError, TypeError, MemoryError):
            return list(ast.literal_eval(text))
    return text.split("|")


def _letter(answer: str, choices: tuple[str, ...]) -> str:
    options = dict(zip(LETTERS, choices, strict=False))
    by_text = [letter for letter, option in options.items() if option == answer] or [
        letter for letter, option in options.items() if option.casefold() == answer.casefold()
    ]
    readings = set(by_text)
    if (alone := _LETTER.fullmatch(answer)) and alone.group(1).upper() in options:
        readings.add(alone.group(1).upper())
    if (both := _LABELLED.fullmatch(answer)) and options.get(both[1].upper()) == both[2]:
        readings.add(both[1].upper())
    if len(readings) > 1:
        raise ValueError(
            f"the answer {answer!r} could be option {' or '.join(sorted(readings))}. Put its "
            f"letter in brackets, as in ({min(readings)})."
        )
    if not readings:
        raise ValueError(
            f"the answer {answer!r} is no option. Give an option's letter or its text."
        )
    return readings.pop()


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | np.ndarray)


def _text(cell: Any) -> str:
    if _is_list(cell) or isinstance(cell, dict):
        raise ValueError(f"expected text, not {str(cell)[:60]!r}. Flatten the value.")
    return "" if pd.isna(cell) else str(cell).replace("\r\n", "\n").strip()
