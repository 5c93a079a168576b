"""Avengers-Pro (Zhang et al., 2025): each model's record in each cluster of queries."""

import numpy as np
from pydantic.dataclasses import dataclass

from disrouter.config import STRICT, Count
from disrouter.routers.baselines.embedding import MINILM
from disrouter.routers.baselines.predictor import Predictor

_NEAREST = (1, 2, 3)


@dataclass(config=STRICT)
class Cluster(Predictor):
    """A router that runs k-means on embeddings, and goes by a query's nearest clusters."""

    encoder: str = MINILM
    clusters: Count = 25

    def variants(self) -> list[dict[str, str]]:
        return [{"nearest_clusters": str(count)} for count in _NEAREST]

    def predict(self, known: np.ndarray, targets: np.ndarray, asked: np.ndarray) -> np.ndarray:
        from sklearn.cluster import KMeans

        count = min(self.clusters, len(np.unique(known, axis=0)))
        fit = KMeans(count, random_state=self.context.seed).fit(known)
        filled = np.unique(fit.labels_)
        means = np.array([targets[fit.labels_ == label].mean(0) for label in filled])
        near = fit.transform(asked)[:, filled].argsort(1)
        return np.array([means[near[:, :nearest]].mean(1) for nearest in _NEAREST])
