"""An exported cascade as MLflow loads it."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import pandas as pd

from disrouter.errors import InputError
from disrouter.serving.cascade import Cascade

_AIMS = ("alpha", "budget", "keep")
_FIELDS = ("question", "choices", "context", "kind", "task", *_AIMS)


class CascadeModel:
    """A cascade behind MLflow's `predict`."""

    def __init__(self, cascade: Cascade) -> None:
        self.cascade = cascade

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """Takes questions, or rows with a `question` and any of `Cascade.ask`'s other fields."""
        # MLflow fills in the default, which is NaN for an export with a budget or keep.
        alpha = (params or {}).get("alpha")
        answers = []
        for row in _rows(model_input):
            fields = _fields(row)
            if not pd.isna(alpha) and fields.keys().isdisjoint(_AIMS):
                fields["alpha"] = alpha
            answers.append(asdict(self.cascade.ask(**fields)))
        return pd.DataFrame(answers)


def _rows(model_input: Any) -> Any:
    """The input as a sequence of questions or of mappings, whichever form MLflow gave it."""
    if isinstance(model_input, str):
        return [model_input]
    if isinstance(model_input, Mapping):
        has_columns = isinstance(_plain(model_input.get("question")), list)
        if not has_columns:
            return [model_input]
        model_input = pd.DataFrame({name: list(column) for name, column in model_input.items()})
    if not isinstance(model_input, pd.DataFrame):
        return model_input
    if len(model_input.columns) == 1:
        model_input = model_input.set_axis(["question"], axis="columns")
    return model_input.to_dict("records")


def _fields(row: Any) -> dict[str, Any]:
    """One row as `Cascade.ask`'s arguments, without its empty cells."""
    if not isinstance(row, Mapping):
        row = {"question": row}
    fields = {name: _plain(value) for name, value in row.items() if pd.isna(value) is not True}
    if "question" not in fields or set(fields) - set(_FIELDS):
        raise InputError(f"Give each row a question, and only these: {', '.join(_FIELDS)}.")
    return fields


def _plain(value: Any) -> Any:
    """MLflow's server hands JSON over as NumPy arrays."""
    return value.tolist() if hasattr(value, "tolist") else value


def _load_pyfunc(path: str) -> CascadeModel:
    return CascadeModel(Cascade.from_folder(path))
