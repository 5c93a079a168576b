"""Paired tests that cover the choice of fitting rows, for a job and for the report alike."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from disrouter.metrics.scopes import Difference, FitSpread, Scopes

COLUMNS = ["pool", "router", "alpha", "scope", "repeat", "n", "change"]


class RefitTable:
    """refits.csv: how each utility changed when `n` fitting rows were resampled.

    It is empty where a job made no refits. Repeats of several seeds follow one another.
    """

    def __init__(self, table: pd.DataFrame) -> None:
        self._changes: dict[tuple[str, float], dict[str, list[float]]] = {}
        for row in table.to_dict("records"):
            by_scope = self._changes.setdefault((row["router"], row["alpha"]), {})
            by_scope.setdefault(row["scope"], []).append(row["change"])
            self._fitting_rows = row["n"]

    def is_untested(self, router: str, alpha: float) -> bool:
        """Whether other routers were refitted, and this one could not be."""
        return bool(self._changes) and (router, alpha) not in self._changes

    def spread(self, router: str, alpha: float) -> FitSpread | None:
        """The spread of the router's utility over its refits; None if it had none."""
        by_scope = self._changes.get((router, alpha))
        if by_scope is None:
            return None
        variances = {scope: _by_side(np.array(changes)) for scope, changes in by_scope.items()}
        return FitSpread(variances, repeats=len(by_scope["all"]))

    def compare(
        self,
        scopes: Scopes,
        differences: np.ndarray,
        accuracy_weight: float,
        pair: tuple[str, str],
        alpha: float,
        routers: Iterable[str],
    ) -> dict[str, Difference]:
        """By scope, the lead of one of a `pair` over the other, in a table of these `routers`."""
        may_differ = pair[0] != pair[1]
        if any(self.is_untested(router, alpha) for router in pair):
            leads = scopes.paired(differences, accuracy_weight, may_differ=may_differ)
            return {scope: lead._replace(outcome="untested") for scope, lead in leads.items()}
        spread = None
        if self._changes:
            spread = self._spread_of_lead(pair, alpha, accuracy_weight)
        comparisons = 1
        if pair[1] == "best_single":  # Every router in the table is compared with that one.
            comparisons = len(set(routers) - {"oracle", "best_single"})
        return scopes.paired(differences, accuracy_weight, spread, comparisons, may_differ)

    def _spread_of_lead(
        self, pair: tuple[str, str], alpha: float, accuracy_weight: float
    ) -> FitSpread:
        first = self._changes[pair[0], alpha]
        second = self._changes[pair[1], alpha]
        repeats = min(len(first["all"]), len(second["all"]))
        # A few refits may all miss a rare change of mind, so one fitting row's worth is added.
        one_row = 0.0
        if self._fitting_rows:
            one_row = (accuracy_weight / self._fitting_rows) ** 2
        variances = {}
        for scope in first:
            changes_in_lead = np.subtract(first[scope][:repeats], second[scope][:repeats])
            variances[scope] = _by_side(changes_in_lead) + one_row
        return FitSpread(variances, repeats)


def _by_side(changes: np.ndarray) -> np.ndarray:
    """A variance for an interval's lower side, from the falls, and for its upper, from the rises.

    Each is twice the semivariance, but at most the mean square of all the changes. So a refit that
    raises a lead does not lower its bound.
    """
    squares = changes**2
    falls = (squares * (changes < 0)).mean()
    rises = (squares * (changes > 0)).mean()
    return np.asarray(np.minimum(2 * np.array([falls, rises]), squares.mean()))
