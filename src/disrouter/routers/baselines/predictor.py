"""The base of the baselines that predict every model's correctness from frozen features."""

from abc import abstractmethod
from dataclasses import asdict
from functools import cached_property
from typing import Any, cast

import numpy as np

from disrouter.engines.identity import identify
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Observed, Routes
from disrouter.routers.baselines.embedding import EmbeddingRouter
from disrouter.routers.baselines.tuning import questions
from disrouter.store.store import Arrays
from disrouter.support.hashing import digest


class Predictor(EmbeddingRouter):
    """A router that takes the best predicted utility, by the best of its `variants`.

    Where an answer's cost varies with the query, it predicts that in the same way.
    """

    needs = frozenset({"train", "labels", "calibration", "questions"})

    @property
    def can_refit(self) -> bool:
        return self.refits_cheaply

    @abstractmethod
    def variants(self) -> list[dict[str, str]]:
        """Its hyperparameters, for each variant that `predict` gives."""

    @abstractmethod
    def predict(self, known: np.ndarray, labels: np.ndarray, asked: np.ndarray) -> np.ndarray:
        """Variants × queries × labels, from the features of the training rows and the queries."""

    def route(self, queries: Observed, weights: Weights) -> Routes:
        model_count = len(queries.models)
        variant, on_calibration = self._best_variant
        predictions = self._predicted(queries)
        predicted = predictions["means"][variant]
        tuning = self.tuned(on_calibration, weights)
        if self.train.real_costs is not None:
            mean_costs = self.train.row_weights @ self.train.real_costs
            extra_costs = predicted[:, model_count:] - mean_costs
            tuning = tuning._replace(bonus=tuning.bonus - weights.cost * extra_costs)
        choice = tuning.choose(predicted[:, :model_count])
        return Routes.direct(choice, model_count, predictions["compute"])

    def describe(self, weights: Weights) -> dict[str, str]:
        variant, _ = self._best_variant
        return self.variants()[variant]

    @cached_property
    def _best_variant(self) -> tuple[int, np.ndarray]:
        """The one with the least Brier score on the calibration rows, and its predictions."""
        rows = self.calibration
        means = self._predicted(rows)["means"][..., : len(rows.models)]
        squared_errors = ((means - rows.correct) ** 2).sum(2)
        brier_scores = squared_errors @ rows.row_weights
        variant = int(brier_scores.argmin())
        return variant, means[variant]

    def _predicted(self, rows: Observed) -> Arrays:
        """The `means` from `predict`, which are stored, and the `compute` that encoding took."""
        texts = questions(rows)
        if self._latest.get("texts") != texts:
            vectors, compute = self.embedded(rows)

            def predict() -> Arrays:
                known, _ = self.embedded(self.train)
                return {"means": self.predict(known, self._labels, vectors)}

            stored = self.context.store.arrays(digest(self._key, texts), self._name, predict)
            self._latest["texts"] = texts
            self._latest["predictions"] = stored | {"compute": compute}
        return cast(Arrays, self._latest["predictions"])

    @cached_property
    def _latest(self) -> dict[str, Any]:
        """The last texts and their predictions, kept for the next α."""
        return {}

    @property
    def _name(self) -> str:
        return type(self).__name__.lower()

    @cached_property
    def _labels(self) -> np.ndarray:
        """What it learns to predict: each model's correctness and then, if known, its cost."""
        columns = [self.train.targets]
        if self.train.real_costs is not None:
            columns.append(self.train.real_costs)
        return np.hstack(columns)

    @cached_property
    def _key(self) -> str:
        recipe = asdict(cast(Any, self)) | {"encoder": identify(self.encoder).key}
        context = (self.context.dtype, self.context.seed)
        return digest(self._name, recipe, context, questions(self.train), self._labels.tolist())
