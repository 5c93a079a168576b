"""Every table that is made from a job's fitted routers."""

from functools import cached_property

import pandas as pd

from disrouter.config import Settings
from disrouter.evaluation.curve_tables import curve_tables
from disrouter.evaluation.fitted_routers import MOST_KEPT_ROWS, FittedRouters
from disrouter.evaluation.member_worth import MemberWorth
from disrouter.evaluation.scores import Scores
from disrouter.evaluation.self_assessment import assessment_tables
from disrouter.evaluation.target_table import TargetTable
from disrouter.memo import memoised
from disrouter.pool.evidence import Evidence
from disrouter.routers import Context, Router
from disrouter.routers.factory import build_router


class Analysis:
    """Fitted routers with the tables that do not depend on α. A sweep over α shares one."""

    def __init__(self, fitted: FittedRouters, settings: Settings) -> None:
        self.fitted, self.evidence = fitted, fitted.evidence
        self._worth = MemberWorth(
            fitted, lambda n: build_router(n, settings.router_spec(n), settings.agent)
        )

    def tables(self, scores: Scores, settings: Settings) -> dict[str, pd.DataFrame]:
        tables = scores.tables() | self._at_any_alpha
        if settings.targets and len(reached := self._targets.table(settings.targets)):
            tables["targets"] = reached
        return tables | (self._worth.tables(settings.alpha) if settings.member_worth else {})

    @cached_property
    def _at_any_alpha(self) -> dict[str, pd.DataFrame]:
        assessed = assessment_tables(self.evidence.assessments, self.fitted.scopes)
        return curve_tables(self.fitted) | assessed | self.evidence.tables

    @cached_property
    def _targets(self) -> TargetTable:
        return TargetTable(self.fitted)


def analysed(
    routers: dict[str, Router], evidence: Evidence, settings: Settings, context: Context
) -> Analysis:
    """Fits the routers, unless an earlier job of the sweep has fitted the same."""

    def fit() -> Analysis:
        return Analysis(FittedRouters(routers, evidence, settings.utility, context), settings)

    if len(evidence.evaluation) > MOST_KEPT_ROWS:
        return fit()
    shared = settings.model_dump(mode="json", exclude={"alpha", "budget", "keep"})
    rows, store = len(evidence.calibration), str(context.store.root)
    return memoised(["analysis", shared, evidence.facts, rows, store], fit)
