"""An exported cascade as MLflow loads it."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import pandas as pd

from disrouter.errors import InputError
from disrouter.serving.cascade import Cascade

_FIELDS = ("question", "choices", "context", "kind", "task", "alpha", "budget", "keep")


class CascadeModel:
    """A cascade behind MLflow's `predict`."""

    def __init__(self, cascade: Cascade) -> None:
        self.cascade = cascade

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """Takes questions, or rows with a `question` and any of `Cascade.ask`'s other fields."""
        rows = model_input
        if isinstance(rows, Mapping):
            is_columns = isinstance(_plain(rows.get("question")), list)
            rows = (
                pd.DataFrame({name: list(own) for name, own in rows.items()})
                if is_columns
                else [rows]
            )
        if isinstance(rows, pd.DataFrame):
            named = rows.set_axis(["question"], axis="columns") if rows.shape[1] == 1 else rows
            rows = named.to_dict("records")
        answers = []
        for row in [rows] if isinstance(rows, str) else rows:
            given = row if isinstance(row, Mapping) else {"question": row}
            fields = {
                name: _plain(value) for name, value in given.items() if pd.isna(value) is not True
            }
            if "question" not in fields or set(fields) - set(_FIELDS):
                raise InputError(f"Give each row a question, and only these: {', '.join(_FIELDS)}.")
            # MLflow fills in the default, which is NaN for an export with a budget or keep.
            alpha = (params or {}).get("alpha")
            if not pd.isna(alpha) and not {"alpha", "budget", "keep"} & set(fields):
                fields["alpha"] = alpha
            answers.append(asdict(self.cascade.ask(**fields)))
        return pd.DataFrame(answers)


def _plain(value: Any) -> Any:
    """MLflow's server hands JSON over as NumPy arrays."""
    return value.tolist() if hasattr(value, "tolist") else value


def _load_pyfunc(path: str) -> CascadeModel:
    return CascadeModel(Cascade.from_folder(path))
