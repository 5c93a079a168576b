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
            self._rows = row["n"]

    def is_untested(self, router: str, alpha: float) -> bool:
        """Whether other routers were refitted, and this one could not be."""
        return bool(self._changes) and (router, alpha) not in self._changes

    def spread(self, router: str, alpha: float) -> FitSpread | None:
        """That of the router's own utility."""
        if (own := self._changes.get((router, alpha))) is None:
            return None
        variances = {scope: _by_side(np.array(changes)) for scope, changes in own.items()}
        return FitSpread(variances, len(own["all"]))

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
            found = scopes.paired(differences, accuracy_weight, may_differ=may_differ)
            return {scope: lead._replace(outcome="untested") for scope, lead in found.items()}
        spread = self._spread_of_lead(pair, alpha, accuracy_weight) if self._changes else None
        count = len(set(routers) - {"oracle", "best_single"}) if pair[1] == "best_single" else 1
        return scopes.paired(differences, accuracy_weight, spread, count, may_differ)

    def _spread_of_lead(self, pair: tuple[str, str], alpha: float, answer: float) -> FitSpread:
        ours, theirs = (self._changes[router, alpha] for router in pair)
        repeats = min(len(ours["all"]), len(theirs["all"]))
        # A few refits may all miss a rare change of mind, so one fitting row's worth is added.
        least = (answer / self._rows) ** 2 if self._rows else 0.0
        moves = {s: np.subtract(ours[s][:repeats], theirs[s][:repeats]) for s in ours}
        return FitSpread({s: _by_side(own) + least for s, own in moves.items()}, repeats)


def _by_side(changes: np.ndarray) -> np.ndarray:
    """Twice each semivariance, up to the whole. A rise in a lead does not lower its bound."""
    squares = changes**2
    sides = np.array([(squares * (changes < 0)).mean(), (squares * (changes > 0)).mean()])
    return np.asarray(np.minimum(2 * sides, squares.mean()))
