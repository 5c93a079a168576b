"""Every table that is made from a job's fitted routers."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from disrouter.config import DEFAULT_KEEP, Settings
from disrouter.evaluation import candidates
from disrouter.evaluation.curve_tables import curve_tables
from disrouter.evaluation.fitted_routers import MOST_KEPT_ROWS, Decisions, FittedRouters, Row
from disrouter.evaluation.member_worth import MemberWorth
from disrouter.evaluation.refits import refit_table
from disrouter.evaluation.scores import score_tables
from disrouter.evaluation.self_assessment import assessment_tables
from disrouter.evaluation.target_table import target_table
from disrouter.evaluation.thresholds import threshold_table
from disrouter.outcomes.evidence import Evidence
from disrouter.routers import Context
from disrouter.routers.agent_router import AgentRouter
from disrouter.support.memo import memoised

# Of two members, each one's worth is only the router's lead over the other.
_FEWEST_TO_ABLATE = 3


class Routed(NamedTuple):
    """Each router's decisions at each α, and how far its utility moves when it is refitted."""

    decisions: list[Decisions]
    refits: pd.DataFrame


class Analysis:
    """Fitted routers with the tables that do not depend on α. A sweep over α shares one."""

    def __init__(self, fitted: FittedRouters) -> None:
        self.fitted = fitted
        self.evidence = fitted.evidence
        self._worth: dict[str, MemberWorth] = {}

    def route(self, alphas: Sequence[float]) -> Routed:
        return Routed(self.fitted.decisions_at(alphas), refit_table(self.fitted, alphas))

    def tables(self, routed: Routed, settings: Settings) -> dict[str, pd.DataFrame]:
        """By the name of each one's file. One that would have no rows may be left out."""
        fitted = self.fitted
        tables = score_tables(fitted, routed.decisions, routed.refits) | self._at_any_alpha
        can_ablate = len(self.evidence.evaluation.models) >= _FEWEST_TO_ABLATE
        offered: list[Row] = []
        members: list[Row] = []
        subsets: list[Row] = []
        for alpha in settings.alpha:
            at_alpha = candidates.at_alpha(fitted, alpha, tables["comparisons"])
            offered += at_alpha
            if settings.member_worth and can_ablate and at_alpha:
                worth = self._worth_under_best_cascade(at_alpha)
                offered += candidates.of_smaller_pool(fitted, alpha, worth)
                members += worth.members(alpha)
                subsets.append(worth.subset(alpha))
        optional = {
            "refits": routed.refits,
            "thresholds": threshold_table(fitted, settings.alpha),
            "members": pd.DataFrame(members),
            "subsets": pd.DataFrame(subsets),
        }
        targets = settings.targets
        if not targets and "reference" in self.evidence.facts:  # A replay of such a run's table.
            targets = [DEFAULT_KEEP]
        if targets:
            optional["targets"] = target_table(fitted, targets)
            offered += candidates.for_targets(fitted, targets)
        optional["candidates"] = pd.DataFrame(offered)
        return tables | {name: table for name, table in optional.items() if len(table)}

    def _worth_under_best_cascade(self, offered: Sequence[Row]) -> MemberWorth:
        """That is the best router of agents that can be refitted, or else the best single model."""
        name = candidates.SINGLE
        for row in sorted(offered, key=candidates.merit, reverse=True):
            fit = self.fitted.fits[row["router"]]
            if isinstance(fit.router, AgentRouter) and fit.learns:
                name = row["router"]
                break
        if name not in self._worth:
            self._worth[name] = MemberWorth(self.fitted, name)
        return self._worth[name]

    @cached_property
    def _at_any_alpha(self) -> dict[str, pd.DataFrame]:
        assessed = assessment_tables(self.evidence.assessments, self.fitted.scopes)
        return curve_tables(self.fitted) | assessed | self.evidence.tables


def fit_or_recall(
    routers: Sequence[str], evidence: Evidence, settings: Settings, context: Context
) -> Analysis:
    """Fits the routers, unless an earlier job of the sweep has fitted the same."""

    def fit() -> Analysis:
        return Analysis(FittedRouters(routers, evidence, settings, context))

    if len(evidence.evaluation) > MOST_KEPT_ROWS:
        return fit()
    shared = settings.model_dump(mode="json", exclude={"alpha", "budget", "keep"})
    rows = len(evidence.calibration), list(evidence.calibration.signals)
    store = str(context.store.root)
    return memoised(["analysis", shared, evidence.facts, rows, store], fit)
