"""The k-nearest-neighbours baseline."""

from functools import cached_property

import numpy as np
from pydantic.dataclasses import dataclass

from disrouter.config import STRICT
from disrouter.engines.identity import identify
from disrouter.hashing import digest
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Observed, Routes
from disrouter.routers.baselines.embedding import MINILM, embed
from disrouter.routers.baselines.tuning import LearnedRouter, questions
from disrouter.store.store import Arrays

_NEIGHBOURS = (5, 10, 20, 40, 80, 160, 320)


@dataclass(config=STRICT)
class Knn(LearnedRouter):
    """A router that predicts each model's correctness from the nearest training queries."""

    encoder: str = MINILM

    needs = frozenset({"train", "labels", "calibration", "questions"})

    def __post_init__(self) -> None:
        identify(self.encoder)

    def pretrained_models(self) -> list[str]:
        return [self.encoder]

    def route(self, queries: Observed, weights: Weights) -> Routes:
        size, tuning = self._tuning
        found = self._predicted(queries)
        choice = self.tuned(tuning, weights).choose(found["means"][size])
        return Routes.direct(choice, len(queries.models), found["compute"])

    def describe(self, weights: Weights) -> dict[str, str]:
        return {"neighbours": str(min(_NEIGHBOURS[self._tuning[0]], len(self.train)))}

    @cached_property
    def _tuning(self) -> tuple[int, np.ndarray]:
        """The size that predicts the calibration rows best, and its predictions."""
        rows, means = self.calibration, self._predicted(self.calibration)["means"]
        size = int((((means - rows.correct) ** 2).sum(2) @ rows.row_weights).argmin())
        return size, means[size]

    def _predicted(self, rows: Observed) -> Arrays:
        """`means` is sizes × queries × models."""
        known, targets = questions(self.train), self.train.targets

        def compute() -> Arrays:
            from sklearn.neighbors import NearestNeighbors

            index = NearestNeighbors(n_neighbors=min(_NEIGHBOURS[-1], len(known)))
            index.fit(embed(known, self.encoder, self.context)[0])
            vectors, work = embed(questions(rows), self.encoder, self.context)
            near = index.kneighbors(vectors, return_distance=False)
            means = [[column[near[:, :k]].mean(1) for column in targets.T] for k in _NEIGHBOURS]
            return {"means": np.transpose(means, (0, 2, 1)), "compute": work}

        recipe = identify(self.encoder).key, self.context.dtype
        key = digest("knn", recipe, known, targets.tolist(), questions(rows))
        return self.context.store.arrays(key, "knn", compute)
