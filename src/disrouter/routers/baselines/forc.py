"""FORC (Šakota et al., 2024): one DistilBERT predicts each model's correctness from the query."""

from functools import cached_property

from pydantic import Field
from pydantic.dataclasses import dataclass

from disrouter.config import STRICT
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Observed, Routes
from disrouter.routers.baselines.scorer import Scorer
from disrouter.routers.baselines.scorer_settings import ScorerSettings
from disrouter.routers.baselines.tuning import LearnedRouter, questions


@dataclass(config=STRICT)
class Forc(LearnedRouter):
    """A router that takes the model with the best predicted utility."""

    scorer: ScorerSettings = Field(default_factory=ScorerSettings)

    needs = frozenset({"train", "labels", "calibration", "questions"})

    def __post_init__(self) -> None:
        self.scorer.check()

    def pretrained_models(self) -> list[str]:
        return [self.scorer.model]

    def route(self, queries: Observed, weights: Weights) -> Routes:
        on_calibration, _ = self._predictor.score(questions(self.calibration))
        tuning = self.tuned(on_calibration, weights)
        predicted, compute = self._predictor.score(questions(queries))
        return Routes.direct(tuning.choose(predicted), len(queries.models), compute)

    @cached_property
    def _predictor(self) -> Scorer:
        return Scorer(self.scorer, self.context, questions(self.train), self.train.targets, "forc")
