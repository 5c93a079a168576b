"""GraphRouter (Feng et al., 2025): edge prediction on a graph of queries and models."""

from typing import TYPE_CHECKING

import numpy as np
from pydantic.dataclasses import dataclass

from disrouter.config import STRICT, Count
from disrouter.engines.identity import identify
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Observed, Routes
from disrouter.routers.baselines.embedding import MINILM, EmbeddingRouter, embed
from disrouter.routers.baselines.tuning import Tuning, questions
from disrouter.store.store import Arrays
from disrouter.support.hashing import digest

if TYPE_CHECKING:
    from disrouter.routers.baselines.graph_network import GraphNetwork


@dataclass(config=STRICT)
class GraphRouter(EmbeddingRouter):
    """A router that trains a GNN for each α to pick a query's best model."""

    encoder: str = MINILM
    width: Count = 32
    epochs: Count = 300

    needs = frozenset({"train", "labels", "calibration", "questions"})
    refits_cheaply = False

    def route(self, queries: Observed, weights: Weights) -> Routes:
        store = self.context.store
        fit_key = self._fit_key(weights)
        features, compute = self._features(queries)

        def choose() -> Arrays:
            fitted = store.arrays(fit_key, "graphrouter", lambda: self._train(weights))
            scores = self._network().load(fitted).scores(features)
            tuning = Tuning(fitted["trust"].item(), fitted["bonus"])
            return {"model": tuning.choose(scores)}

        choice_key = digest(fit_key, questions(queries), queries.benchmarks.tolist())
        choice = store.arrays(choice_key, "graphrouter", choose)["model"]
        return Routes.direct(choice, len(queries.models), compute)

    def _fit_key(self, weights: Weights) -> str:
        rows = [
            [questions(split), split.benchmarks.tolist(), split.targets.tolist()]
            for split in (self.train, self.calibration)
        ]
        levels = self.levels(weights).tolist()
        encoder = identify(self.encoder).key
        recipe = [encoder, self.width, self.epochs, self.context.seed, self.context.dtype]
        return digest("graphrouter 4", recipe, weights, self._descriptions(), levels, rows)

    def _train(self, weights: Weights) -> Arrays:
        """Keeps the epoch whose choices, tuned or not, gain most surely on the calibration rows."""
        network = self._network()
        features, _ = self._features(self.calibration)
        rewards = weights.utility(self.train.targets, self.train.costs)
        above_worst = rewards - rewards.min(1, keepdims=True)
        best_lead = -np.inf
        best_fit: Arrays = {}
        for _check in network.learn(above_worst, self.epochs):
            scores = network.scores(features)
            # The scores are shares of reward, whose small leads a tuning for accuracies can undo.
            untuned = Tuning(trust=1.0, bonus=np.zeros(scores.shape[1]))
            for tuning in (self.tuned(scores, weights), untuned):
                lead = self.sure_lead(tuning.choose(scores), weights)
                if lead > best_lead:
                    best_lead = lead
                    best_fit = network.weights()
                    best_fit["trust"] = np.array(tuning.trust)
                    best_fit["bonus"] = np.array(tuning.bonus)
        return best_fit

    def _network(self) -> "GraphNetwork":
        from disrouter.routers.baselines.graph_network import GraphNetwork

        rows = self.train
        models, _ = embed(self._descriptions(), self.encoder, self.context)
        queries, _ = self._features(rows)
        costs = np.broadcast_to(rows.costs, rows.correct.shape)
        edges = np.stack([rows.targets, costs], axis=-1)
        return GraphNetwork(queries, models, edges, self.width, self.context.seed)

    def _descriptions(self) -> list[str]:
        priced = zip(self.train.models, self.train.costs, strict=True)
        return [
            f"The language model {name}, which costs {cost:g} a query." for name, cost in priced
        ]

    def _features(self, rows: Observed) -> tuple[np.ndarray, np.ndarray]:
        """Each query's task embedding beside its question's, and the compute that those took."""
        names, task_of_row = np.unique(rows.benchmarks.to_numpy(dtype=str), return_inverse=True)
        descriptions = [f"Questions from {name}." for name in names]
        tasks, _ = embed(descriptions, self.encoder, self.context)
        vectors, compute = self.embedded(rows)
        return np.hstack([tasks[task_of_row], vectors]), compute
