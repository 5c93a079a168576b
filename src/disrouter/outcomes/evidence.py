"""The data between the model work and the routing. Nothing after this calls a pool model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from disrouter.routers import Outcomes, Routes
from disrouter.routers.base import RouteScores

# A larger change in an agent's accuracy is told beside its router's lead.
_NOTABLE_CHANGE = 0.02


@dataclass
class Answers:
    """The graded answers of one source: a frame for each model, with a row for each query."""

    frames: list[pd.DataFrame]
    _matrices: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    def matrix(self, column: str) -> np.ndarray:
        """Queries × models; NaN where the column was not recorded."""
        if column not in self.frames[0]:
            return np.broadcast_to(np.nan, (len(self.frames[0]), len(self.frames)))
        if column not in self._matrices:
            columns = [frame[column].to_numpy(dtype=float) for frame in self.frames]
            self._matrices[column] = np.stack(columns, axis=1)
        return self._matrices[column]

    def chosen(self, column: str, model: np.ndarray) -> np.ndarray:
        return np.asarray(self.matrix(column)[np.arange(len(model)), model])

    def chosen_text(self, column: str, model: np.ndarray) -> pa.Array:
        if column not in self.frames[0]:
            return pa.nulls(len(model), pa.large_string())
        by_model = [pa.array(frame[column], pa.large_string()) for frame in self.frames]
        return pc.choose(model, *by_model)


@dataclass(frozen=True)
class SelfAssessment:
    """One agent's confidence on each evaluation query, beside whether it was right.

    With `forced`, `correct` is known only on those rows, a sample, and where the agent answers.
    `base_correct` is None where the answers are the base model's, so that nothing can have changed.
    `lengths` are the questions', which are a control.
    """

    model: str
    agent: str
    confidence: np.ndarray
    correct: np.ndarray
    base_correct: np.ndarray | None = None
    forced: np.ndarray | None = None
    lengths: np.ndarray | None = None
    # What a reader of its figures must know, such as that its training was skipped.
    note: str = ""
    # The share of its unforced replies that answer or reject; NaN if it has none.
    follows_format: float = np.nan

    def accuracy_change(self, rows: np.ndarray | slice = slice(None)) -> float:
        """How much more often it is right than its base model, where it is made to answer."""
        if self.base_correct is None:
            return np.nan
        gains = self.correct[rows].astype(float) - self.base_correct[rows]
        if self.forced is not None:
            gains = gains[self.forced[rows]]
        return float(gains.mean())


@dataclass
class Evidence:
    """A pool's outcomes on its three splits: all that routing and scoring depend on."""

    pool: str
    train: Outcomes
    calibration: Outcomes
    evaluation: Outcomes
    query_ids: pd.Series
    # Under "base", and under the signal of each agent that writes answers, such as "sft/balance".
    answers: dict[str, Answers]
    out_of_domain: set[str]
    facts: dict[str, Any]
    assessments: list[SelfAssessment] = field(default_factory=list)
    # Tables on how a run's replies were graded, by the name of each one's file.
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    # Queries with one value here share a passage. Unset, none do.
    passages: pd.Series | None = None
    # Unless costs are fixed: the column that they come from, and what it is divided by on the
    # evaluation rows and on the calibration rows.
    measure: str | None = None
    unit: float = 1.0
    calibration_unit: float = 1.0

    @property
    def unscored(self) -> list[str]:
        """The benchmarks that are only fitted on."""
        fitted = set(self.calibration.benchmarks.unique())
        scored = set(self.evaluation.benchmarks.unique())
        return sorted(fitted - scored)

    def tuning_note(self, routes: Routes, members: Sequence[str] = ()) -> str:
        """Says where training changed the answers that a router takes, as its lead includes that.

        `members` are those that the routes are among, if not the whole pool.
        """
        names = members or self.evaluation.models
        answering = {names[index] for index in np.unique(routes.model)}
        moved = []
        for assessment in self.assessments:
            if assessment.agent == routes.source and assessment.model in answering:
                change = assessment.accuracy_change()
                if round(abs(change), 9) > _NOTABLE_CHANGE:
                    moved.append(f"{assessment.model}'s accuracy by {100 * change:+.1f} points")
        if not moved:
            return ""
        return f"tuning moved {' and '.join(moved)}"

    def used(self, routes: Routes, measure: str) -> np.ndarray:
        """Each query's compute, tokens or dollars, over its answers and its confidences."""
        answers = self.answers[routes.source]
        if measure not in answers.frames[0]:
            return np.full(len(routes.model), np.nan)
        return routes.used(measure, answers.matrix(measure))

    def score(self, routes: Routes) -> RouteScores:
        """Whether each evaluation query was answered rightly, and what it cost."""
        correct = self.answers[routes.source].chosen("correct", routes.model)
        if self.measure:
            cost = self.used(routes, self.measure) / self.unit
        else:
            cost = routes.cost(self.evaluation.costs)
        return RouteScores(correct, cost)

    def only(self, members: Sequence[int]) -> "Evidence":
        """For scoring a smaller pool, whose costs stay as they are."""
        last_members_answers = self.answers["base"].frames[members[-1]]
        kept = {}
        for source, answers in self.answers.items():
            frames = [answers.frames[index] for index in members[:-1]]
            frames.append(last_members_answers)
            kept[source] = Answers(frames)
        return replace(self, evaluation=self.evaluation.only(members), answers=kept)
