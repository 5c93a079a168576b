"""All that routing and scoring depend on. Nothing after this point calls a pool model."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from disrouter.routers import Outcomes


@dataclass
class Answers:
    """One frame for each model, with a row for each evaluation query."""

    frames: list[pd.DataFrame]

    def matrix(self, column: str) -> np.ndarray:
        """Queries × models; NaN where the column was not recorded."""
        if column not in self.frames[0]:
            return np.broadcast_to(np.nan, (len(self.frames[0]), len(self.frames)))
        return np.stack([frame[column].to_numpy(dtype=float) for frame in self.frames], axis=1)

    def chosen(self, column: str, model: np.ndarray) -> np.ndarray:
        return np.asarray(self.matrix(column)[np.arange(len(model)), model])

    def chosen_text(self, column: str, model: np.ndarray, rows: np.ndarray) -> pa.Array:
        if column not in self.frames[0]:
            return pa.nulls(len(rows), pa.large_string())
        columns = [pa.array(frame[column].iloc[rows], pa.large_string()) for frame in self.frames]
        return pc.choose(model[rows], *columns)


@dataclass(frozen=True)
class SelfAssessment:
    """One agent's confidence on each evaluation query, beside whether it was right.

    With `checked`, `correct` is known only on those rows, a sample, and where the agent answers.
    `base_correct` is None where the answers are the base model's, so that nothing can have changed.
    """

    model: str
    agent: str
    confidence: np.ndarray
    correct: np.ndarray
    base_correct: np.ndarray | None = None
    checked: np.ndarray | None = None


@dataclass
class Evidence:
    pool: str
    train: Outcomes
    calibration: Outcomes
    evaluation: Outcomes
    query_ids: pd.Series
    # Under "base", and under the signal of each agent that writes its own, such as "sft/balance".
    answers: dict[str, Answers]
    out_of_domain: set[str]
    facts: dict[str, Any]
    assessments: list[SelfAssessment] = field(default_factory=list)
    # On the grading of a run's own replies, by the name of each one's file.
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
