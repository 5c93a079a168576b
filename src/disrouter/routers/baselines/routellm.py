"""RouteLLM (Ong et al., 2024), its matrix-factorisation router, on the best pair of the pool."""

from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from pydantic.dataclasses import dataclass

from disrouter.config import STRICT, Count
from disrouter.engines.identity import identify
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Observed, Routes
from disrouter.routers.baselines.embedding import MINILM, EmbeddingRouter
from disrouter.routers.baselines.tuning import FINALISTS, questions, thresholds
from disrouter.store.store import Arrays
from disrouter.support.hashing import digest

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
        if len(models) == 1:
            return {"chain": models[0]}
        rule = self._best(weights)
        return {"chain": f"{models[rule.weak]} or {models[rule.strong]}"}

    def _best(self, weights: Weights) -> Rule:
        """Of the best single model and the rules with the best means, the surest to gain."""
        vectors = self._tuning_vectors
        ranked = self._ranked_rules(weights)
        single = next(rule for rule in ranked if np.isinf(rule.threshold))
        finalists = [single, *ranked[:FINALISTS]]
        return max(finalists, key=lambda rule: self.sure_lead(rule.choose(vectors), weights))

    def _ranked_rules(self, weights: Weights) -> list[Rule]:
        """Every pair, direction and threshold, by mean utility on the calibration rows."""
        earnings = self.calibration.row_weights[:, None] * self.levelled(weights)
        rules = []
        for (weak, strong), directions in self._directions.items():
            for direction in directions:
                scores = self._tuning_vectors @ direction
                # An infinite threshold sends every query to one model.
                cuts = np.array([np.inf, -np.inf, *thresholds(scores, 0.0)])
                goes_to_strong = scores > cuts[:, None]
                gains = goes_to_strong @ (earnings[:, strong] - earnings[:, weak])
                utilities = (earnings[:, weak].sum() + gains).round(12)
                for utility, cut in zip(utilities, cuts, strict=True):
                    rules.append((utility, Rule(weak, strong, direction, cut)))
        rules.sort(key=lambda pair: -pair[0])
        return [rule for _, rule in rules]

    @cached_property
    def _tuning_vectors(self) -> np.ndarray:
        vectors, _ = self.embedded(self.calibration)
        return vectors

    @cached_property
    def _directions(self) -> dict[tuple[int, int], list[np.ndarray]]:
        """For each pair, vectors whose product with a query is the strong model's log-odds.

        One drops ties, as the paper does. That learns nothing where the weak model never wins, so
        the other gives it the ties.
        """
        directions = {}
        for pair in combinations(range(len(self.train.models)), 2):
            directions[pair] = [self._fit_pair(list(pair), ties) for ties in (False, True)]
        return directions

    def _fit_pair(self, pair: list[int], ties: bool) -> np.ndarray:
        """The pair's direction, under the penalty with the least loss on the calibration rows."""
        texts = questions(self.train)
        labels = self.train.targets[:, pair]
        context = self.context

        def compute() -> Arrays:
            vectors, _ = self.embedded(self.train)
            wins = _wins(labels, ties)
            fits = [
                _factorise(vectors, wins, self.width, penalty, context.seed)
                for penalty in _PENALTIES
            ]
            return {"directions": np.stack(fits)}

        recipe = [identify(self.encoder).key, self.width, context.seed, context.dtype, ties]
        key = digest("routellm", recipe, texts, labels.tolist())
        directions = context.store.arrays(key, "routellm", compute)["directions"]
        weak, strong = _wins(self.calibration.targets[:, pair], ties)
        odds = directions @ self._tuning_vectors.T
        log_losses = np.logaddexp(0, odds) @ weak + np.logaddexp(0, -odds) @ strong
        return np.asarray(directions[log_losses.argmin()])


def _wins(labels: np.ndarray, ties: bool) -> np.ndarray:
    """For the weak model and then the strong one, the chance that it wins each query."""
    weak, strong = labels.T
    strong_wins = strong * (1 - weak)
    if ties:
        return np.stack([1 - strong_wins, strong_wins])
    weak_wins = weak * (1 - strong)
    return np.stack([weak_wins, strong_wins])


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
    queries = torch.tensor(vectors[fought]).float()
    strong_win_rates = torch.tensor(wins[1, fought] / battles[fought]).float()
    weights = torch.tensor(battles[fought]).float()
    weights /= weights.mean()
    for _ in range(_STEPS):
        weak, strong = torch.nn.functional.normalize(models)
        direction = (readout * (strong - weak)) @ projection
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            queries @ direction, strong_win_rates, weights
        )
        optimiser.zero_grad()
        penalised = loss + penalty * direction.square().sum()
        penalised.backward()
        optimiser.step()
    return np.asarray(direction.detach().numpy())
