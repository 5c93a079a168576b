"""The mesh's view of a question's text."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from disrouter.hashing import digest
from disrouter.routers.base import Observed, Outcomes
from disrouter.store.store import Arrays, Store
from disrouter.training.text_features import fit_text_features, no_text_features, text_features


class QuestionReader:
    """A model of text features, fitted once for a job and shared by the mesh's refits.

    A calibration row gets its cross-fitted features, so that no refit is flattered by them.
    """

    def __init__(self, model: Arrays | None = None) -> None:
        self.model, self.is_fitted = model or {}, False
        self._latest: tuple[pd.Series, np.ndarray] | None = None

    def fit(self, rows: Outcomes, sample: np.ndarray, store: Store) -> None:
        """Learns from a `sample` of the calibration rows, unless it was given a model."""
        if rows.questions is not None and not self.model:
            own, texts = rows.take(sample), rows.questions.iloc[sample].tolist()
            given = (
                texts,
                own.benchmarks.tolist(),
                own.correct.mean(1).tolist(),
                own.groups.tolist(),
            )
            key = digest("text features", *given)
            self.model = store.arrays(key, "mesh", lambda: fit_text_features(*given))
        if len(sample) == len(rows) and self.model:
            self._of_calibration = self.model["held_out"]
        else:
            self._of_calibration = self._of_new(rows).copy()
            self._of_calibration[sample] = self.model.get("held_out", no_text_features(len(sample)))
        self.is_fitted = True

    def of(self, rows: Observed) -> np.ndarray:
        """Queries × features."""
        if rows.calibration_rows is None:
            return self._of_new(rows)
        return np.asarray(self._of_calibration[rows.calibration_rows])

    def of_texts(self, texts: Sequence[str]) -> np.ndarray:
        return text_features(self.model, texts) if self.model else no_text_features(len(texts))

    def _of_new(self, rows: Observed) -> np.ndarray:
        if not self.model:
            return no_text_features(len(rows))
        if rows.questions is None:
            return np.tile(self.model["held_out"].mean(0), (len(rows), 1))
        if self._latest is None or not self._latest[0].equals(rows.questions):
            self._latest = rows.questions, self.of_texts(rows.questions.tolist())
        return self._latest[1]
