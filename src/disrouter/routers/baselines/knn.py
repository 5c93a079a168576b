"""The k-nearest-neighbours baseline."""

import numpy as np
from pydantic.dataclasses import dataclass

from disrouter.config import STRICT
from disrouter.routers.baselines.embedding import MINILM
from disrouter.routers.baselines.predictor import Predictor

_NEIGHBOURS = (5, 10, 20, 40, 80, 160, 320)


@dataclass(config=STRICT)
class Knn(Predictor):
    """A router that predicts each model's correctness from the nearest training queries."""

    encoder: str = MINILM

    def variants(self) -> list[dict[str, str]]:
        return [{"neighbours": str(min(count, len(self.train)))} for count in _NEIGHBOURS]

    def predict(self, known: np.ndarray, labels: np.ndarray, asked: np.ndarray) -> np.ndarray:
        from sklearn.neighbors import NearestNeighbors

        most_neighbours = min(_NEIGHBOURS[-1], len(known))
        index = NearestNeighbors(n_neighbors=most_neighbours).fit(known)
        nearest_first = index.kneighbors(asked, return_distance=False)
        means = []
        for count in _NEIGHBOURS:
            neighbours = nearest_first[:, :count]
            means.append([column[neighbours].mean(1) for column in labels.T])
        return np.transpose(means, (0, 2, 1))
