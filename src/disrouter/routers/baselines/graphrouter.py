"""GraphRouter (Feng et al., 2025): edge prediction on a graph of queries and models."""

from typing import TYPE_CHECKING

import numpy as np
from pydantic.dataclasses import dataclass

from disrouter.config import STRICT, Count
from disrouter.engines.identity import identify
from disrouter.hashing import digest
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Observed, Routes
from disrouter.routers.baselines.embedding import MINILM, EmbeddingRouter, embed
from disrouter.routers.baselines.tuning import Tuning, questions
from disrouter.store.store import Arrays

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
        rows = [
            [questions(split), split.benchmarks.tolist(), split.targets.tolist()]
            for split in (self.train, self.calibration)
        ]
        context, level = self.context, self.levels(weights).tolist()
        recipe = [identify(self.encoder).key, self.width, self.epochs, context.seed, context.dtype]
        key = digest("graphrouter 4", recipe, weights, self._descriptions(), level, rows)
        features, compute = self._features(queries)
        store = self.context.store

        def choose() -> Arrays:
            fitted = store.arrays(key, "graphrouter", lambda: self._train(weights))
            scores = self._network().load(fitted).scores(features)
            return {"model": Tuning(fitted["trust"].item(), fitted["bonus"]).choose(scores)}

        asked = digest(key, questions(queries), queries.benchmarks.tolist())
        return Routes.direct(
            store.arrays(asked, "graphrouter", choose)["model"], len(queries.models), compute
        )

    def _train(self, weights: Weights) -> Arrays:
        """Keeps the epoch whose choices, tuned or not, gain most surely on the calibration rows."""
        network, features = self._network(), self._features(self.calibration)[0]
        rewards = weights.utility(self.train.targets, self.train.costs)
        kept: tuple[float, Arrays] = (-np.inf, {})
        for _ in network.learn(rewards - rewards.min(1, keepdims=True), self.epochs):
            scores = network.scores(features)
            # The scores are shares of reward, whose small leads a tuning for accuracies can undo.
            as_it_is = Tuning(1.0, np.zeros(scores.shape[1]))
            for tuning in (self.tuned(scores, weights), as_it_is):
                earned = self.sure_lead(tuning.choose(scores), weights)
                if earned > kept[0]:
                    chosen = {name: np.array(value) for name, value in tuning._asdict().items()}
                    kept = (earned, network.weights() | chosen)
        return kept[1]

    def _network(self) -> "GraphNetwork":
        from disrouter.routers.baselines.graph_network import GraphNetwork

        models = embed(self._descriptions(), self.encoder, self.context)[0]
        rows = self.train
        edges = np.stack([rows.targets, np.broadcast_to(rows.costs, rows.correct.shape)], axis=-1)
        return GraphNetwork(self._features(rows)[0], models, edges, self.width, self.context.seed)

    def _descriptions(self) -> list[str]:
        priced = zip(self.train.models, self.train.costs, strict=True)
        return [
            f"The language model {name}, which costs {cost:g} a query." for name, cost in priced
        ]

    def _features(self, rows: Observed) -> tuple[np.ndarray, np.ndarray]:
        names, task = np.unique(rows.benchmarks.to_numpy(dtype=str), return_inverse=True)
        tasks = embed([f"Questions from {name}." for name in names], self.encoder, self.context)[0]
        vectors, compute = self.embedded(rows)
        return np.hstack([tasks[task], vectors]), compute
