"""FrugalGPT (Chen et al., 2023): a chain of models, each answer checked by that model's scorer."""

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations, product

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
        rows, signal = self.calibration, self._tuning_scores

        def sure_lead(chain: Chain) -> float:
            routes = chain.route(signal)
            discarded = routes.cost(rows.costs) - rows.costs[routes.model]
            return round(self.sure_lead(routes.model, weights, discarded), 12)

        ranked = sorted(self._candidates, key=lambda c: -round(weights.utility(c[1], c[2]), 12))
        single = next(chain for chain, *_ in ranked if not chain.gates)
        return max([single, *(chain for chain, *_ in ranked[:FINALISTS])], key=sure_lead)

    @cached_property
    def _tuning_scores(self) -> Signal:
        return self._scores(self.calibration)

    @cached_property
    def _candidates(self) -> list[tuple[Chain, float, float]]:
        """Every chain, shortest first, with its accuracy and cost on the calibration rows."""
        rows = self.calibration
        signal, everyone = self._tuning_scores, np.arange(len(rows))
        # Each model's level comes from all the rows that `best_single` has.
        correct, measured = self.levelled(Weights(1.0, 0.0)), []
        for chain in _chains(signal.values):
            routes = chain.route(signal)
            accuracy = rows.row_weights @ correct[everyone, routes.model]
            measured.append((chain, accuracy, rows.row_weights @ routes.charged @ rows.costs))
        return measured

    def _scores(self, rows: Observed) -> Signal:
        values, compute = np.zeros((2, len(rows), len(rows.models)))
        for index, scorer in enumerate(self._scorers):
            probability, compute[:, index] = scorer.score(_with_answers(rows, index))
            values[:, index] = probability[:, 0]
        return Signal(values, charge=1.0, compute=compute)

    @cached_property
    def _scorers(self) -> list[Scorer]:
        """The dearest model ends any chain that holds it, so it needs no scorer."""
        rows = self.train
        return [
            Scorer(
                self.scorer,
                self.context,
                _with_answers(rows, i),
                rows.correct[:, [i]],
                f"frugalgpt/{name}",
            )
            for i, name in enumerate(rows.models[:-1])
        ]


def _chains(scores: np.ndarray) -> Iterator[Chain]:
    grids = [thresholds(column, 0.5) for column in scores.T]
    for length in range(1, _LONGEST_CHAIN + 1):
        for *gated, final in combinations(range(len(grids)), length):
            for cuts in product(*(grids[index] for index in gated)):
                yield Chain(tuple(zip(gated, map(at_least, cuts), strict=True)), final)


def _with_answers(rows: Observed, index: int) -> list[str]:
    responses = [] if rows.responses is None else rows.responses.iloc[:, index]
    return [
        f"Answer: {response[-_RESPONSE_CHARACTERS:]} Question: {question}"
        for response, question in zip(responses, questions(rows), strict=True)
    ]
