"""candidates.csv: all that a job could recommend, with the held-out figures to choose by.

A candidate is a router on some of the members, for one α, budget or keep. Its `held_out` figure is
its utility, its accuracy within a budget, or its cost for an accuracy. `held_out_gain` is how much
better that is than the best single model's. The other figures are from the evaluation rows.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from disrouter.evaluation.fitted_routers import FittedRouters
from disrouter.evaluation.member_worth import MemberWorth
from disrouter.evaluation.target_table import TargetTable
from disrouter.member_names import join_members
from disrouter.metrics.resampling import standard_error
from disrouter.metrics.scopes import scored_weights
from disrouter.metrics.utility import Weights
from disrouter.outcomes.evidence import Evidence
from disrouter.routers import Outcomes, Routes
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.base import RouteScores

Row = dict[str, Any]
SINGLE = "best_single"
_BY_TARGET = {"budget": "accuracy", "keep": "cost"}
# A router's held-out figure counts for this many standard errors less than it is.
_STANDARD_ERRORS = 2.0


def held_out_figure(row: Mapping[str, Any]) -> float:
    """Higher is better."""
    return float(-row["held_out"] if row["target"] == "keep" else row["held_out"])


def merit(row: Mapping[str, Any]) -> float:
    """What a choice goes by. The best single model has no error, so a router must clearly lead."""
    return held_out_figure(row) - _STANDARD_ERRORS * float(row["held_out_error"])


class Candidates:
    """The maker of candidates.csv. `tables` has the job's results and comparisons."""

    def __init__(self, fitted: FittedRouters, tables: dict[str, pd.DataFrame]) -> None:
        self.fitted, self.evidence = fitted, fitted.evidence
        self.names = [
            name
            for name in dict.fromkeys([*fitted.names, SINGLE])
            if name in fitted.fits
            and fitted.has_calibration(name)
            and fitted.fits[name].is_held_out
        ]
        leads = tables["comparisons"].query("scope == 'all' and against == 'best_single'")
        self._leads = {(row["router"], row["alpha"]): row for row in leads.to_dict("records")}

    def at_alpha(self, alpha: float) -> Iterator[Row]:
        rows = self.evidence.calibration
        weights = Weights.of(self.fitted.formula, alpha)
        for name in self.names:
            fit = self.fitted.fits[name]
            decided = self.fitted.route(name, alpha)
            held_out = fit.held_out(fit.guarded(weights))
            members = [rows.models[rows.best_single(weights)]] if name == SINGLE else rows.models
            row = self._at_alpha(
                name, members, alpha, fit.held_out_rows, held_out, decided.measured
            )
            # The job's own comparison covers the refits too.
            lead = self._leads.get((name, alpha), row)
            row |= {column: lead[column] for column in ("low", "high", "outcome")}
            yield row | self._about_routes(rows.models, decided.routes, self.evidence)

    def smaller_pool(self, alpha: float, worth: MemberWorth) -> Iterator[Row]:
        weights = Weights.of(self.fitted.formula, alpha)
        smaller = worth.smaller_pool(weights)
        if smaller:
            fit, routes, scored = smaller
            held_out = fit.held_out(fit.guarded(weights))
            members = fit.calibration.models
            rows = self.evidence.calibration
            row = self._at_alpha(worth.name, members, alpha, rows, held_out, scored)
            places = [rows.models.index(member) for member in members]
            yield row | self._about_routes(members, routes, self.evidence.only(places))

    def for_targets(
        self, targets: Sequence[tuple[str, float]], table: TargetTable
    ) -> Iterator[Row]:
        models = self.evidence.calibration.models
        for target, value in targets if self.names else []:
            single, measure = table.reach(SINGLE, target, value), _BY_TARGET[target]
            place, sign = (0, 1) if measure == "accuracy" else (1, -1)
            against = " and ".join(member for member, share in single.shares.items() if share)
            for name in self.names:
                own, rows = table.reach(name, target, value), self.fitted.fits[name].held_out_rows
                yield (
                    self._head(name, models, target, value, own.scored)
                    | self._held_out(rows, own.held_out[place], single.held_out[place], sign)
                    | {"assured": own.mix.holds, "met": own.met, "against": against}
                    | self._paired(measure, own.scored[place] - single.scored[place], 1.0)
                    | {f"share.{member}": share for member, share in own.shares.items()}
                    | {"note": own.note, "spend": self.fitted.spend(own.compute)["all"]}
                )

    def _at_alpha(
        self,
        name: str,
        members: Sequence[str],
        alpha: float,
        rows: Outcomes,
        held_out: RouteScores,
        scored: RouteScores,
    ) -> Row:
        every, weights = self.evidence.calibration, Weights.of(self.fitted.formula, alpha)
        best, utility = every.best_single(weights), scored.utility(weights)
        lead = utility - self.fitted.route(SINGLE, alpha).utility
        return (
            self._head(name, members, "alpha", alpha, scored)
            | self._held_out(rows, held_out.utility(weights), every.utilities(weights)[:, best], 1)
            | {"utility": self.fitted.scopes.means(utility)["all"], "against": every.models[best]}
            | self._paired("utility", lead, weights.accuracy)
        )

    def _head(
        self, name: str, members: Sequence[str], target: str, value: float, scored: RouteScores
    ) -> Row:
        router, every = self.fitted.routers[name], self.evidence.calibration
        shares = scored_weights(every.benchmarks, self.evidence.unscored)
        accuracy, cost = (self.fitted.scopes.means(own)["all"] for own in scored)
        return {
            "pool": self.evidence.pool,
            "router": name,
            "members": join_members(members),
            "target": target,
            "value": value,
            "servable": name == SINGLE or (isinstance(router, AgentRouter) and router.runs_live),
            "accuracy": accuracy,
            "cost": cost,
            # That of the member to which `keep` refers.
            "held_out_best_accuracy": round((shares @ every.correct).max(), 12),
        }

    def _about_routes(self, members: Sequence[str], routes: Routes, evidence: Evidence) -> Row:
        """`evidence` is that of the `members` alone."""
        shares = self.evidence.evaluation.shares(routes.model)
        row: Row = {f"share.{member}": shares[place] for place, member in enumerate(members)}
        row["note"] = self.evidence.tuning_note(routes, members)
        row["spend"] = self.fitted.spend(evidence.used(routes, "compute"))["all"]
        return row

    def _held_out(self, rows: Outcomes, own: np.ndarray, single: np.ndarray, sign: int) -> Row:
        """A router may have only some of the `rows`, so its figure comes from its paired lead."""
        every, unscored = self.evidence.calibration, self.evidence.unscored
        shares = scored_weights(rows.benchmarks, unscored)
        leads = own - single[rows.numbered().calibration_rows]
        level, lead = scored_weights(every.benchmarks, unscored) @ single, shares @ leads
        return {
            "held_out": round(level + lead, 12),
            "held_out_gain": round(sign * lead, 12) + 0.0,
            "held_out_error": standard_error(leads, shares, rows.groups, unseen=1),
        }

    def _paired(self, measure: str, differences: np.ndarray, accuracy_weight: float) -> Row:
        lead = self.fitted.scopes.paired(differences, accuracy_weight)["all"]
        return {"measure": measure, **lead._replace(outcome="untested")._asdict()}
