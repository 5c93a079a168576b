"""RouteLLM (Ong et al., 2024), its matrix-factorisation router, on the best pair of the pool."""

from functools import cached_property
from itertools import combinations

import numpy as np
from pydantic.dataclasses import dataclass

from disrouter.config import STRICT, Count
from disrouter.engines.identity import identify
from disrouter.hashing import digest
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Observed, Routes
from disrouter.routers.baselines.embedding import MINILM, embed
from disrouter.routers.baselines.tuning import LearnedRouter, questions, thresholds
from disrouter.store.store import Arrays

_PENALTIES = (1e-2, 1e-3, 1e-4)
_STEPS = 200


@dataclass(config=STRICT)
class RouteLlm(LearnedRouter):
    encoder: str = MINILM
    width: Count = 128

    needs = frozenset({"train", "calibration", "questions"})

    def __post_init__(self) -> None:
        identify(self.encoder)

    def pretrained_models(self) -> list[str]:
        return [self.encoder]

    def route(self, queries: Observed, weights: Weights) -> Routes | np.ndarray:
        if len(queries.models) == 1:
            return np.zeros(len(queries), dtype=int)
        weak, strong, direction, threshold = self._best(weights)
        vectors, compute = embed(questions(queries), self.encoder, self.context)
        choice = np.where(vectors @ direction > threshold, strong, weak)
        return Routes.direct(choice, len(queries.models), compute)

    def describe(self, weights: Weights) -> dict[str, str]:
        models = self.calibration.models
        pair = self._best(weights)[:2] if len(models) > 1 else (0,)
        return {"chain": " or ".join(models[index] for index in pair)}

    def _best(self, weights: Weights) -> tuple[int, int, np.ndarray, float]:
        vectors = self._tuning_vectors

        def earns(candidate: tuple[int, int, np.ndarray, float]) -> float:
            weak, strong, direction, threshold = candidate
            choice = np.where(vectors @ direction > threshold, strong, weak)
            return round(self.calibration.mean_utility(choice, weights), 12)

        candidates = [
            (weak, strong, direction, threshold)
            for (weak, strong), direction in self._directions.items()
            for threshold in (np.inf, -np.inf, *thresholds(vectors @ direction))
        ]
        return max(candidates, key=earns)

    @cached_property
    def _tuning_vectors(self) -> np.ndarray:
        return embed(questions(self.calibration), self.encoder, self.context)[0]

    @cached_property
    def _directions(self) -> dict[tuple[int, int], np.ndarray]:
        """For each pair, the vector whose product with a query is the strong model's log-odds."""
        pairs = combinations(range(len(self.train.models)), 2)
        return {pair: self._fit_pair(list(pair)) for pair in pairs}

    def _fit_pair(self, pair: list[int]) -> np.ndarray:
        texts, correct = questions(self.train), self.train.correct[:, pair]

        def compute() -> Arrays:
            vectors, won = _battles(embed(texts, self.encoder, self.context)[0], correct)
            fits = [_factorise(vectors, won, self.width, p, self.context.seed) for p in _PENALTIES]
            return {"directions": np.stack(fits)}

        recipe = [identify(self.encoder).key, self.width, self.context.seed]
        key = digest("routellm", recipe, texts, correct.tolist())
        directions = self.context.store.arrays(key, "routellm", compute)["directions"]
        vectors, won = _battles(self._tuning_vectors, self.calibration.correct[:, pair])
        log_losses = np.logaddexp(0, np.where(won, -1, 1) * (directions @ vectors.T)).sum(1)
        return np.asarray(directions[log_losses.argmin()])


def _battles(vectors: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The queries that just one of the two got right, and whether that was the strong one."""
    decided = correct[:, 0] != correct[:, 1]
    return vectors[decided], correct[decided, 1]


def _factorise(
    vectors: np.ndarray, won: np.ndarray, width: int, penalty: float, seed: int
) -> np.ndarray:
    """score(model, query) = readout · (unit(model) ⊙ projection(query))."""
    import torch

    if not len(won):
        return np.zeros(vectors.shape[1], dtype=np.float32)
    torch.manual_seed(seed)
    models = torch.randn(2, width, requires_grad=True)
    projection = torch.zeros(width, vectors.shape[1], requires_grad=True)
    readout = torch.ones(width, requires_grad=True)
    optimiser = torch.optim.Adam([models, projection, readout], lr=1e-2)
    queries, targets = torch.tensor(vectors), torch.tensor(won).float()
    for _ in range(_STEPS):
        weak, strong = torch.nn.functional.normalize(models)
        direction = (readout * (strong - weak)) @ projection
        loss = torch.nn.functional.binary_cross_entropy_with_logits(queries @ direction, targets)
        optimiser.zero_grad()
        (loss + penalty * direction.square().sum()).backward()
        optimiser.step()
    return np.asarray(direction.detach().numpy())
