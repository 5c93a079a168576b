"""RouteLLM (Ong et al., 2024), its matrix-factorisation router, on the best pair of the pool."""

from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from pydantic.dataclasses import dataclass

from disrouter.config import STRICT, Count
from disrouter.engines.identity import identify
from disrouter.hashing import digest
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Observed, Routes
from disrouter.routers.baselines.embedding import MINILM, EmbeddingRouter
from disrouter.routers.baselines.tuning import FINALISTS, questions, thresholds
from disrouter.store.store import Arrays

_PENALTIES = (1e-2, 1e-3, 1e-4)
_STEPS = 200


class Rule(NamedTuple):
    """A pair of models. The strong one takes a query whose score is above the threshold."""

    weak: int
    strong: int
    direction: np.ndarray
    threshold: float

    def choose(self, vectors: np.ndarray) -> np.ndarray:
        return np.where(vectors @ self.direction > self.threshold, self.strong, self.weak)


@dataclass(config=STRICT)
class RouteLlm(EmbeddingRouter):
    """A router between two models, which takes the strong one above a threshold on its win rate."""

    encoder: str = MINILM
    width: Count = 128

    needs = frozenset({"train", "labels", "calibration", "questions"})

    def route(self, queries: Observed, weights: Weights) -> Routes | np.ndarray:
        if len(queries.models) == 1:
            return np.zeros(len(queries), dtype=int)
        vectors, compute = self.embedded(queries)
        choice = self._best(weights).choose(vectors)
        return Routes.direct(choice, len(queries.models), compute)

    def describe(self, weights: Weights) -> dict[str, str]:
        models = self.calibration.models
        pair = self._best(weights)[:2] if len(models) > 1 else (0,)
        return {"chain": " or ".join(models[index] for index in pair)}

    def _best(self, weights: Weights) -> Rule:
        vectors, rules = self._tuning_vectors, list[tuple[float, Rule]]()
        earnings = self.calibration.row_weights[:, None] * self.levelled(weights)
        for (weak, strong), directions in self._directions.items():
            for direction in directions:
                scores = vectors @ direction
                cuts = np.array([np.inf, -np.inf, *thresholds(scores, 0.0)])
                gains = (scores > cuts[:, None]) @ (earnings[:, strong] - earnings[:, weak])
                earned = (earnings[:, weak].sum() + gains).round(12)
                rules += zip(
                    earned, (Rule(weak, strong, direction, cut) for cut in cuts), strict=True
                )
        ranked = [rule for _, rule in sorted(rules, key=lambda pair: -pair[0])]
        single = next(rule for rule in ranked if np.isinf(rule.threshold))
        finalists = [single, *ranked[:FINALISTS]]
        return max(finalists, key=lambda rule: self.sure_lead(rule.choose(vectors), weights))

    @cached_property
    def _tuning_vectors(self) -> np.ndarray:
        return self.embedded(self.calibration)[0]

    @cached_property
    def _directions(self) -> dict[tuple[int, int], list[np.ndarray]]:
        """For each pair, vectors whose product with a query is the strong model's log-odds.

        One drops ties, as the paper does. That learns nothing where the weak model never wins, so
        the other gives it the ties.
        """
        pairs = combinations(range(len(self.train.models)), 2)
        return {
            pair: [self._fit_pair(list(pair), ties) for ties in (False, True)] for pair in pairs
        }

    def _fit_pair(self, pair: list[int], ties: bool) -> np.ndarray:
        texts, targets = questions(self.train), self.train.targets[:, pair]
        context = self.context

        def compute() -> Arrays:
            vectors, wins = self.embedded(self.train)[0], _wins(targets, ties)
            fits = [_factorise(vectors, wins, self.width, p, context.seed) for p in _PENALTIES]
            return {"directions": np.stack(fits)}

        recipe = [identify(self.encoder).key, self.width, context.seed, context.dtype, ties]
        key = digest("routellm", recipe, texts, targets.tolist())
        directions = context.store.arrays(key, "routellm", compute)["directions"]
        weak, strong = _wins(self.calibration.targets[:, pair], ties)
        odds = directions @ self._tuning_vectors.T
        log_losses = np.logaddexp(0, odds) @ weak + np.logaddexp(0, -odds) @ strong
        return np.asarray(directions[log_losses.argmin()])


def _wins(targets: np.ndarray, ties: bool) -> np.ndarray:
    """For the weak model and then the strong one, the chance that it wins each query."""
    weak, strong = targets.T
    upset = strong * (1 - weak)
    return np.stack([1 - upset if ties else weak * (1 - strong), upset])


def _factorise(
    vectors: np.ndarray, wins: np.ndarray, width: int, penalty: float, seed: int
) -> np.ndarray:
    """score(model, query) = readout · (unit(model) ⊙ projection(query))."""
    import torch

    battles = wins.sum(0)
    if not battles.any():
        return np.zeros(vectors.shape[1], dtype=np.float32)
    torch.manual_seed(seed)
    models = torch.randn(2, width, requires_grad=True)
    projection = torch.zeros(width, vectors.shape[1], requires_grad=True)
    readout = torch.ones(width, requires_grad=True)
    optimiser = torch.optim.Adam([models, projection, readout], lr=1e-2)
    fought = battles > 0
    queries, targets, weights = (
        torch.tensor(x).float()
        for x in (vectors[fought], wins[1, fought] / battles[fought], battles[fought])
    )
    weights /= weights.mean()
    for _ in range(_STEPS):
        weak, strong = torch.nn.functional.normalize(models)
        direction = (readout * (strong - weak)) @ projection
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            queries @ direction, targets, weights
        )
        optimiser.zero_grad()
        (loss + penalty * direction.square().sum()).backward()
        optimiser.step()
    return np.asarray(direction.detach().numpy())
