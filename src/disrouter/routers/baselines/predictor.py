"""The base of the baselines that predict every model's correctness from frozen features."""

from abc import abstractmethod
from dataclasses import asdict
from functools import cached_property
from typing import Any, cast

import numpy as np

from disrouter.engines.identity import identify
from disrouter.hashing import digest
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Observed, Routes
from disrouter.routers.baselines.embedding import EmbeddingRouter
from disrouter.routers.baselines.tuning import questions
from disrouter.store.store import Arrays


class Predictor(EmbeddingRouter):
    """A router that takes the best predicted utility, by the best of its `variants`.

    Where answers have their own costs, it predicts those in the same way.
    """

    needs = frozenset({"train", "labels", "calibration", "questions"})

    @property
    def can_refit(self) -> bool:
        return self.refits_cheaply

    @abstractmethod
    def variants(self) -> list[dict[str, str]]:
        """Its hyperparameters, for each variant that `predict` gives."""

    @abstractmethod
    def predict(self, known: np.ndarray, targets: np.ndarray, asked: np.ndarray) -> np.ndarray:
        """Variants × queries × targets, from the features of the training rows and the queries."""

    def route(self, queries: Observed, weights: Weights) -> Routes:
        variant, on_calibration = self._best_variant
        found, count = self._predicted(queries), len(queries.models)
        predicted = found["means"][variant]
        tuning = self.tuned(on_calibration, weights)
        if self.train.real_costs is not None:
            above_usual = predicted[:, count:] - self.train.row_weights @ self.train.real_costs
            tuning = tuning._replace(bonus=tuning.bonus - weights.cost * above_usual)
        return Routes.direct(tuning.choose(predicted[:, :count]), count, found["compute"])

    def describe(self, weights: Weights) -> dict[str, str]:
        return self.variants()[self._best_variant[0]]

    @cached_property
    def _best_variant(self) -> tuple[int, np.ndarray]:
        """The one with the least Brier score on the calibration rows, and its predictions."""
        rows = self.calibration
        means = self._predicted(rows)["means"][..., : len(rows.models)]
        variant = int((((means - rows.correct) ** 2).sum(2) @ rows.row_weights).argmin())
        return variant, means[variant]

    def _predicted(self, rows: Observed) -> Arrays:
        """Stored, and kept in memory for the next α."""
        texts = questions(rows)
        if self._latest.get("texts") != texts:
            vectors, work = self.embedded(rows)

            def compute() -> Arrays:
                return {"means": self.predict(self.embedded(self.train)[0], self._targets, vectors)}

            stored = self.context.store.arrays(digest(self._key, texts), self._name, compute)
            self._latest.update(texts=texts, found=stored | {"compute": work})
        return cast(Arrays, self._latest["found"])

    @cached_property
    def _latest(self) -> dict[str, Any]:
        return {}

    @property
    def _name(self) -> str:
        return type(self).__name__.lower()

    @cached_property
    def _targets(self) -> np.ndarray:
        rows = self.train
        return np.hstack([rows.targets, *([] if rows.real_costs is None else [rows.real_costs])])

    @cached_property
    def _key(self) -> str:
        recipe = asdict(cast(Any, self)) | {"encoder": identify(self.encoder).key}
        context = self.context.dtype, self.context.seed
        return digest(self._name, recipe, context, questions(self.train), self._targets.tolist())
