"""Fitted routers and all the tables made from them. The jobs of a sweep over α share one."""

from functools import cached_property

import pandas as pd

from disrouter.config import Settings
from disrouter.evaluation.contest import MOST_KEPT_ROWS, Contest
from disrouter.evaluation.curve_tables import curve_tables
from disrouter.evaluation.scores import Scores
from disrouter.evaluation.self_assessment import assessment_tables
from disrouter.evaluation.targets import Targets
from disrouter.evaluation.worth import Worth
from disrouter.memo import memoised
from disrouter.pool.evidence import Evidence
from disrouter.routers import Context, Router
from disrouter.routers.build import build_router


class Analysis:
    def __init__(self, contest: Contest, settings: Settings) -> None:
        self.contest, self.evidence = contest, contest.evidence
        self._worth = Worth(
            contest, lambda n: build_router(n, settings.router_spec(n), settings.agent)
        )

    def tables(self, scores: Scores, settings: Settings) -> dict[str, pd.DataFrame]:
        tables = scores.tables() | self._at_any_alpha
        if settings.targets and len(reached := self._targets.table(settings.targets)):
            tables["targets"] = reached
        return tables | (self._worth.tables(settings.alpha) if settings.member_worth else {})

    @cached_property
    def _at_any_alpha(self) -> dict[str, pd.DataFrame]:
        assessed = assessment_tables(self.evidence.assessments, self.contest.scopes)
        return curve_tables(self.contest) | assessed | self.evidence.tables

    @cached_property
    def _targets(self) -> Targets:
        return Targets(self.contest)


def analysed(
    routers: dict[str, Router], evidence: Evidence, settings: Settings, context: Context
) -> Analysis:
    """Fits the routers, unless an earlier job of the sweep has fitted the same."""

    def fit() -> Analysis:
        return Analysis(Contest(routers, evidence, settings.utility, context), settings)

    if len(evidence.evaluation) > MOST_KEPT_ROWS:
        return fit()
    shared = settings.model_dump(mode="json", exclude={"alpha", "budget", "keep"})
    rows, store = len(evidence.calibration), str(context.store.root)
    return memoised(["analysis", shared, evidence.facts, rows, store], fit)
