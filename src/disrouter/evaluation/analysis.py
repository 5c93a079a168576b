"""Every table that is made from a job's fitted routers."""

from collections.abc import Sequence
from functools import cache, cached_property, partial

import pandas as pd

from disrouter.config import DEFAULT_KEEP, Settings
from disrouter.evaluation.candidates import SINGLE, Candidates, Row, merit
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
from disrouter.routers.agent_router import AgentRouter

# Of two members, each one's worth is only the router's lead over the other.
_FEWEST_TO_ABLATE = 3


class Analysis:
    """Fitted routers with the tables that do not depend on α. A sweep over α shares one."""

    def __init__(self, fitted: FittedRouters, settings: Settings) -> None:
        self.fitted, self.evidence = fitted, fitted.evidence
        self._worth = cache(partial(MemberWorth, fitted))
        self._refitter = Refitter(fitted, settings.fit_repeats)
        self._confidence = settings.target_confidence

    def scores(self, alphas: Sequence[float]) -> Scores:
        return Scores(self.fitted, alphas, self.fitted.at(alphas), self._refitter.table(alphas))

    def tables(self, scores: Scores, settings: Settings) -> dict[str, pd.DataFrame]:
        tables = scores.tables() | self._at_any_alpha
        candidates = Candidates(self.fitted, tables)
        can_ablate = candidates.names and len(self.evidence.evaluation.models) >= _FEWEST_TO_ABLATE
        offered: list[Row] = []
        members: list[Row] = []
        subsets: list[Row] = []
        for alpha in settings.alpha:
            at_alpha = list(candidates.at_alpha(alpha))
            offered += at_alpha
            if settings.member_worth and can_ablate:
                worth = self._worth(self._best_cascade(at_alpha))
                offered += candidates.smaller_pool(alpha, worth)
                members += worth.members(alpha)
                subsets.append(worth.subset(alpha))
        optional = {
            "refits": scores.refits,
            "thresholds": threshold_table(self.fitted, settings.alpha),
            "members": pd.DataFrame(members),
            "subsets": pd.DataFrame(subsets),
        }
        targets = settings.targets
        if not targets and "reference" in self.evidence.facts:  # A replay of such a run's table.
            targets = [DEFAULT_KEEP]
        if targets:
            optional["targets"] = self._targets.table(targets)
            offered += candidates.for_targets(targets, self._targets)
        optional["candidates"] = pd.DataFrame(offered)
        return tables | {name: table for name, table in optional.items() if len(table)}

    def _best_cascade(self, candidates: Sequence[Row]) -> str:
        """Of the routers of agents that can be fitted to other members, the one to recommend."""
        fits = self.fitted.fits
        names = [row["router"] for row in sorted(candidates, key=merit, reverse=True)]
        cascades = [n for n in names if isinstance(fits[n].router, AgentRouter) and fits[n].learns]
        return cascades[0] if cascades else SINGLE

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
