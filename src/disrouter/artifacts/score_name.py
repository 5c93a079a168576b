"""What a job's share of right answers is called in its files, its tables and MLflow.

It is `accuracy`, or `agreement` where a `reference` member's answers stood in for golds. The code
says accuracy throughout, and each writer takes the name from here.
"""

from collections.abc import Mapping
from typing import Any

import pandas as pd

# Every column, field and setting that is named after the score.
_NAMES = (
    "accuracy",
    "accuracy_low",
    "accuracy_high",
    "accuracy_mean",
    "accuracy_sd",
    "accuracy_when_answering",
    "forced_accuracy",
    "forced_accuracy_change",
    "held_out_best_accuracy",
    "labels.accuracy",
)


def score_name(reference: str | None) -> str:
    return "agreement" if reference else "accuracy"


def written_name(name: str, score: str) -> str:
    """What a column or field is called in a file. A user's name is never changed."""
    return name.replace("accuracy", score) if name in _NAMES else name


def as_written(table: pd.DataFrame, score: str) -> pd.DataFrame:
    table = table.rename(columns={name: written_name(name, score) for name in _NAMES})
    return table.replace({"measure": {"accuracy": score}})


def as_read(table: pd.DataFrame, score: str) -> pd.DataFrame:
    """The table that `as_written` was given."""
    table = table.rename(columns={written_name(name, score): name for name in _NAMES})
    return table.replace({"measure": {score: "accuracy"}})


def written_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A training's settings, for its model card and its MLflow run."""
    score = score_name(settings.get("reference"))
    return {written_name(name, score): value for name, value in settings.items()}
