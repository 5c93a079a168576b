"""Every table that is made from a job's fitted routers."""

from collections.abc import Sequence
from functools import cached_property

import pandas as pd

from disrouter.config import Settings
from disrouter.evaluation.candidates import Candidates
from disrouter.evaluation.curve_tables import curve_tables
from disrouter.evaluation.fitted_routers import MOST_KEPT_ROWS, FittedRouters
from disrouter.evaluation.member_worth import MemberWorth
from disrouter.evaluation.refits import Refitter
from disrouter.evaluation.scores import Scores
from disrouter.evaluation.self_assessment import assessment_tables
from disrouter.evaluation.target_table import TargetTable
from disrouter.evaluation.thresholds import threshold_table
from disrouter.memo import memoised
from disrouter.outcomes.evidence import Evidence
from disrouter.routers import Context


class Analysis:
    """Fitted routers with the tables that do not depend on α. A sweep over α shares one."""

    def __init__(self, fitted: FittedRouters, settings: Settings) -> None:
        self.fitted, self.evidence = fitted, fitted.evidence
        self._worth, self._refitter = MemberWorth(fitted), Refitter(fitted, settings.fit_repeats)
        self._confidence = settings.target_confidence

    def scores(self, alphas: Sequence[float]) -> Scores:
        return Scores(self.fitted, alphas, self.fitted.at(alphas), self._refitter.table(alphas))

    def tables(self, scores: Scores, settings: Settings) -> dict[str, pd.DataFrame]:
        tables = scores.tables() | self._at_any_alpha
        candidates, worth = Candidates(self.fitted, tables), settings.member_worth
        offered = list(candidates.at_alphas(settings.alpha, self._worth if worth else None))
        optional = {
            "refits": scores.refits,
            "thresholds": threshold_table(self.fitted, settings.alpha),
        }
        if settings.targets:
            optional["targets"] = self._targets.table(settings.targets)
            offered += candidates.for_targets(settings.targets, self._targets)
        if worth:
            optional |= self._worth.tables(settings.alpha)
        optional["candidates"] = pd.DataFrame(offered)
        return tables | {name: table for name, table in optional.items() if len(table)}

    @cached_property
    def _at_any_alpha(self) -> dict[str, pd.DataFrame]:
        assessed = assessment_tables(self.evidence.assessments, self.fitted.scopes)
        return curve_tables(self.fitted) | assessed | self.evidence.tables

    @cached_property
    def _targets(self) -> TargetTable:
        return TargetTable(self.fitted, self._confidence)


def analysed(
    routers: Sequence[str], evidence: Evidence, settings: Settings, context: Context
) -> Analysis:
    """Fits the routers, unless an earlier job of the sweep has fitted the same."""

    def fit() -> Analysis:
        return Analysis(FittedRouters(routers, evidence, settings, context), settings)

    if len(evidence.evaluation) > MOST_KEPT_ROWS:
        return fit()
    shared = settings.model_dump(mode="json", exclude={"alpha", "budget", "keep"})
    rows = len(evidence.calibration), list(evidence.calibration.signals)
    store = str(context.store.root)
    return memoised(["analysis", shared, evidence.facts, rows, store], fit)
