"""FORC (Šakota et al., 2024): one DistilBERT predicts each model's correctness from the query."""

from functools import cached_property

from pydantic import Field
from pydantic.dataclasses import dataclass

from disrouter.config import STRICT
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Observed, Routes
from disrouter.routers.baselines.scorer import Scorer
from disrouter.routers.baselines.scorer_settings import ScorerSettings
from disrouter.routers.baselines.tuning import LearnedRouter, questions, tuned_price


@dataclass(config=STRICT)
class Forc(LearnedRouter):
    scorer: ScorerSettings = Field(default_factory=ScorerSettings)

    needs = frozenset({"train", "calibration", "questions"})

    def __post_init__(self) -> None:
        self.scorer.check()

    def pretrained_models(self) -> list[str]:
        return [self.scorer.model]

    def route(self, queries: Observed, weights: Weights) -> Routes:
        tuning, _ = self._predictor.score(questions(self.calibration))
        price = tuned_price(weights.accuracy * tuning, self.calibration, weights)
        predicted, compute = self._predictor.score(questions(queries))
        models = len(queries.models)
        return Routes.direct(
            (weights.accuracy * predicted - price).argmax(1), models, compute * models
        )

    @cached_property
    def _predictor(self) -> Scorer:
        return Scorer(self.scorer, self.context, questions(self.train), self.train.correct, "forc")
