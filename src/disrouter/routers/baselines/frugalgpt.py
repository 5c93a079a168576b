"""FrugalGPT (Chen et al., 2023): a chain of models, each answer checked by that model's scorer."""

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from disrouter.config import STRICT
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Observed, Routes, Signal
from disrouter.routers.baselines.scorer import Scorer
from disrouter.routers.baselines.scorer_settings import ScorerSettings
from disrouter.routers.baselines.tuning import FINALISTS, LearnedRouter, questions, thresholds
from disrouter.routers.chain import Chain, at_least

_LONGEST_CHAIN = 3
# The end of a response holds its answer.
_RESPONSE_CHARACTERS = 300


class _Candidate(NamedTuple):
    """A chain, with its accuracy and cost on the calibration rows."""

    chain: Chain
    accuracy: float
    cost: float


@dataclass(config=STRICT)
class FrugalGpt(LearnedRouter):
    """A cascade whose chain and thresholds are searched on the calibration rows."""

    scorer: ScorerSettings = Field(default_factory=ScorerSettings)

    needs = frozenset({"train", "calibration", "questions", "responses"})

    def __post_init__(self) -> None:
        self.scorer.check()

    def pretrained_models(self) -> list[str]:
        return [self.scorer.model]

    def route(self, queries: Observed, weights: Weights) -> Routes:
        return self._best(weights).route(self._scores(queries))

    def describe(self, weights: Weights) -> dict[str, str]:
        return {"chain": self._best(weights).label(self.calibration.models)}

    def _best(self, weights: Weights) -> Chain:
        """Of the best single model and the chains with the best means, the surest to gain."""
        rows = self.calibration

        def utility(candidate: _Candidate) -> float:
            return float(round(weights.utility(candidate.accuracy, candidate.cost), 12))

        def sure_lead(chain: Chain) -> float:
            routes = chain.route(self._tuning_scores)
            discarded_cost = routes.cost(rows.costs) - rows.costs[routes.model]
            return round(self.sure_lead(routes.model, weights, discarded_cost), 12)

        best_first = sorted(self._candidates, key=lambda candidate: -utility(candidate))
        chains = [candidate.chain for candidate in best_first]
        single = next(chain for chain in chains if not chain.gates)
        return max([single, *chains[:FINALISTS]], key=sure_lead)

    @cached_property
    def _tuning_scores(self) -> Signal:
        return self._scores(self.calibration)

    @cached_property
    def _candidates(self) -> list[_Candidate]:
        """Every chain, shortest first."""
        rows = self.calibration
        signal = self._tuning_scores
        # Each model's level comes from all the rows that `best_single` has.
        correct = self.levelled(Weights(accuracy=1.0, cost=0.0))
        every_row = np.arange(len(rows))
        candidates = []
        for chain in _chains(signal.values):
            routes = chain.route(signal)
            accuracy = rows.row_weights @ correct[every_row, routes.model]
            cost = rows.row_weights @ routes.charged @ rows.costs
            candidates.append(_Candidate(chain, accuracy, cost))
        return candidates

    def _scores(self, rows: Observed) -> Signal:
        values = np.zeros((len(rows), len(rows.models)))
        compute = np.zeros_like(values)
        for index, scorer in enumerate(self._scorers):
            probability, used = scorer.score(_with_answers(rows, index))
            values[:, index] = probability[:, 0]
            compute[:, index] = used
        return Signal(values, charge=1.0, compute=compute)

    @cached_property
    def _scorers(self) -> list[Scorer]:
        """The most expensive model ends any chain that holds it, so it needs no scorer."""
        scorers = []
        for index, model in enumerate(self.train.models[:-1]):
            texts = _with_answers(self.train, index)
            correct = self.train.correct[:, [index]]
            scorers.append(Scorer(self.scorer, self.context, texts, correct, f"frugalgpt/{model}"))
        return scorers


def _chains(scores: np.ndarray) -> Iterator[Chain]:
    """Every short chain of the models, with every choice of thresholds."""
    grids = [thresholds(column, 0.5) for column in scores.T]
    for length in range(1, _LONGEST_CHAIN + 1):
        for members in combinations(range(len(grids)), length):
            gated = members[:-1]
            gated_grids = [grids[index] for index in gated]
            for cuts in product(*gated_grids):
                gates = zip(gated, map(at_least, cuts), strict=True)
                yield Chain(tuple(gates), final=members[-1])


def _with_answers(rows: Observed, index: int) -> list[str]:
    responses = [] if rows.responses is None else rows.responses.iloc[:, index]
    return [
        f"Answer: {response[-_RESPONSE_CHARACTERS:]} Question: {question}"
        for response, question in zip(responses, questions(rows), strict=True)
    ]
