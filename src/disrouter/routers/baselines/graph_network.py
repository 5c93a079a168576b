"""GraphRouter's network: two rounds of messages between training queries and models."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import torch
from torch.nn import Linear, ModuleList

from disrouter.store.store import Arrays

_ROUNDS = 2
_EPOCHS_PER_CHECK = 10


class GraphNetwork(torch.nn.Module):
    """A GNN on training queries and models, whose `edges` hold accuracy and cost."""

    def __init__(
        self, queries: np.ndarray, models: np.ndarray, edges: np.ndarray, width: int, seed: int
    ) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.queries = torch.tensor(queries)
        self.edges = torch.tensor(edges).float()
        self.centre = self.queries.mean(0)
        self.spread = (self.queries - self.centre).norm(dim=1).mean() + 1e-6
        # Descriptions differ in a word or two, so only their differences tell the models apart.
        self.models = torch.nn.functional.normalize(torch.tensor(models - models.mean(0)))
        # Stored fits have these layers' names, and the seed fills them in this order.
        self.query_in = Linear(queries.shape[1], width)
        self.model_in = Linear(models.shape[1], width)
        self.edge = _layer_for_each_round(edges.shape[2], width)
        self.to_model = _layer_for_each_round(width, width)
        self.to_query = _layer_for_each_round(width, width)
        # The self-loops: what a node takes from its last state.
        self.own_model = _layer_for_each_round(width, width)
        self.own_query = _layer_for_each_round(width, width)
        self.query_out = Linear(width, width)

    def forward(self, new: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        """Scores models for `new` queries, which have no edges, given the `visible` ones."""
        known = self._embed(self.queries[visible])
        models = self.model_in(self.models)
        new = self._embed(new)
        for layer in range(_ROUNDS):
            edge = self.edge[layer](self.edges[visible])
            from_queries = (self.to_model[layer](known)[:, None] + edge).relu().mean(0)
            from_models = (self.to_query[layer](models)[None] + edge).relu().mean(1)
            models = models + (self.own_model[layer](models) + from_queries).relu()
            known = known + (self.own_query[layer](known) + from_models).relu()
            new = new + self.own_query[layer](new).relu()
        scores: torch.Tensor = self.query_out(new) @ models.T
        return scores

    def _embed(self, queries: torch.Tensor) -> torch.Tensor:
        embedded: torch.Tensor = self.query_in((queries - self.centre) / self.spread)
        return embedded

    def learn(self, rewards: np.ndarray, epochs: int) -> Iterator[None]:
        """Hides half the edges and learns the best model for their queries. Pauses for checks.

        Each model is weighted by what it earned above the query's worst. The single best would be
        the cheapest that is right, at every α, and is not the best in expectation.
        """
        optimiser = torch.optim.AdamW(self.parameters(), lr=3e-3, weight_decay=0.01)
        labels = torch.tensor(rewards).float()
        for epoch in range(1, epochs + 1):
            order = torch.randperm(len(labels))
            hidden = order[: (len(order) + 1) // 2]
            visible = order[len(order) // 2 :]
            optimiser.zero_grad()
            scores = self(self.queries[hidden], visible)
            loss = torch.nn.functional.cross_entropy(scores, labels[hidden])
            loss.backward()
            optimiser.step()
            if epoch % _EPOCHS_PER_CHECK == 0 or epoch == epochs:
                yield

    @torch.no_grad()
    def scores(self, queries: np.ndarray) -> np.ndarray:
        """Each model's share of the reward that is expected for each query."""
        all_visible = torch.arange(len(self.queries))
        logits = self(torch.tensor(queries), all_visible)
        return np.asarray(logits.softmax(1).numpy())

    def weights(self) -> Arrays:
        return {name: value.numpy().copy() for name, value in self.state_dict().items()}

    def load(self, weights: Arrays) -> Self:
        self.load_state_dict({name: torch.tensor(weights[name]) for name in self.state_dict()})
        return self


def _layer_for_each_round(inputs: int, outputs: int) -> ModuleList:
    return ModuleList(Linear(inputs, outputs) for _ in range(_ROUNDS))
