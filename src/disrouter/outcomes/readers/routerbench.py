"""RouterBench's wide table: a row for each query, and three columns for each model.

sample_id | prompt | eval_name | NAME | NAME|model_response | NAME|total_cost
"""

import ast
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from disrouter.errors import InputError
from disrouter.outcomes.readers.recording import MOST_BYTES, Recording
from disrouter.support.progress import log
from disrouter.support.tables import as_text, read_columns, without_empty_rows

_OF_A_QUERY = {
    "sample_id": "query_id",
    "prompt": "question",
    "eval_name": "subject",
    "split": "split",
}
_OF_A_MODEL = {"|model_response": "response", "|total_cost": "cost_usd"}
_ORACLE = "oracle_model_to_route_to"
# RouterBench's evaluation takes these as one benchmark each, with all of their subjects.
_GROUPED = r"^(mmlu|mtbench)[-_].*"
# With what `astype(str)` makes of a missing value.
_BLANKS = ("", "nan", "None", "<NA>")


def recognises(header: list[str]) -> bool:
    has_models = any(name.endswith(tuple(_OF_A_MODEL)) for name in header)
    return has_models or ({"sample_id", "eval_name"} <= set(header) and "model" not in header)


def read(path: Path, header: list[str]) -> Recording:
    models = _models(header)
    wanted = _wanted_columns(path, header, models)
    wide, _ = read_columns(path, wanted.__contains__, MOST_BYTES)
    as_written = wide.attrs.pop("headers")
    wide = without_empty_rows(wide, path)
    for name in wide:
        if name == "prompt" or str(name).endswith("|model_response"):
            wide[name] = wide[name].map(_joined, na_action="ignore").astype("str")
    wide["sample_id"] = _query_ids(wide)
    _fill_from_other_rows(wide, [name for name in wide if name not in models])

    queries = {ours: wide[theirs] for theirs, ours in _OF_A_QUERY.items() if theirs in wide}
    if "eval_name" in wide:
        queries["benchmark"] = as_text(wide["eval_name"]).str.replace(_GROUPED, r"\1", regex=True)
    parts = []
    for model in models:
        columns = dict(queries)
        columns["model"] = as_written[model]
        columns["origin"] = f"{path}, model {as_written[model]!r}"
        columns["correct"] = wide[model].astype("str")
        for suffix, ours in _OF_A_MODEL.items():
            if model + suffix in wide:
                columns[ours] = wide[model + suffix]
        has_score = ~_is_blank(wide[model])
        parts.append(pd.DataFrame(columns)[has_score])
    table = pd.concat(parts)
    if table.empty:
        raise InputError(f"{path} has no scores. Fill in each model's column.")
    return Recording(table, [path], may_have_gaps=True)


def _wanted_columns(path: Path, header: list[str], models: list[str]) -> set[str]:
    """The columns to read. It refuses a header that lacks the ids or the scores."""
    for name in ("sample_id", *models):
        if name not in header:
            raise InputError(
                f"{path} has no {name!r} column. RouterBench's layout needs sample_id, and each "
                "model's scores under its name."
            )
    if not models:
        raise InputError(f"{path} has no scores. Add a column for each model, under its name.")
    wanted = set(_OF_A_QUERY)
    for model in models:
        wanted.add(model)
        wanted.update(model + suffix for suffix in _OF_A_MODEL)
    unused = [name for name in header if name and name not in wanted and name != _ORACLE]
    if unused:
        log.info("%s: these columns are not used: %s", path, ", ".join(unused))
    return wanted


def _query_ids(wide: pd.DataFrame) -> pd.Series:
    """Ids that recur across subjects become SUBJECT/ID."""
    ids = as_text(wide["sample_id"])
    if "eval_name" not in wide:
        return ids
    subjects = as_text(wide["eval_name"])
    is_named = ~_is_blank(subjects)
    subjects_per_id = subjects[is_named].groupby(ids[is_named]).nunique()
    if (subjects_per_id > 1).any():
        return (subjects + "/" + ids).where(ids != "", "")
    return ids


def _fill_from_other_rows(wide: pd.DataFrame, names: list[str]) -> None:
    """Some queries have two rows, each with part of the cells. Each row gets the other's."""
    is_repeated = wide["sample_id"].duplicated(keep=False)
    ids = wide.loc[is_repeated, "sample_id"]
    for name in names:
        cells = wide.loc[is_repeated, name]
        cells = cells.mask(_is_blank(cells))
        filled = cells.fillna(cells.groupby(ids).transform("first")).dropna()
        wide.loc[filled.index, name] = filled


def _is_blank(cells: pd.Series) -> pd.Series:
    return as_text(cells).isin(_BLANKS)


def _models(header: list[str]) -> list[str]:
    """Those with a response or a cost or, in a table of scores alone, every other column."""
    models = []
    for name in header:
        for suffix in _OF_A_MODEL:
            if name.endswith(suffix):
                models.append(name.removesuffix(suffix))
    if models:
        return list(dict.fromkeys(models))
    not_models = {"", _ORACLE} | set(_OF_A_QUERY)
    return [name for name in header if name not in not_models and "unnamed:" not in name]


def _joined(cell: Any) -> str:
    """A prompt or response is a list of turns, which may be written out as Python prints it."""
    turns = cell
    if isinstance(cell, str) and cell.startswith(("['", '["')):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            turns = ast.literal_eval(cell)
    if not isinstance(turns, list | np.ndarray):
        return str(cell)
    return "\n".join(map(str, turns)).encode(errors="replace").decode()
