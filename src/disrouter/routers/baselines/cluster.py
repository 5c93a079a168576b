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

    def predict(self, known: np.ndarray, labels: np.ndarray, asked: np.ndarray) -> np.ndarray:
        from sklearn.cluster import KMeans

        distinct_count = len(np.unique(known, axis=0))
        cluster_count = min(self.clusters, distinct_count)
        kmeans = KMeans(cluster_count, random_state=self.context.seed).fit(known)
        cluster_of_row = kmeans.labels_
        occupied = np.unique(cluster_of_row)
        means = np.array([labels[cluster_of_row == cluster].mean(0) for cluster in occupied])
        distances = kmeans.transform(asked)[:, occupied]
        nearest_first = distances.argsort(1)
        return np.array([means[nearest_first[:, :count]].mean(1) for count in _NEAREST])
