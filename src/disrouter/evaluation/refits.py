"""How far each router's utility moves when it is fitted on other rows."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from disrouter.evaluation.fitted_routers import MOST_KEPT_ROWS, FittedRouters
from disrouter.metrics.refit_table import COLUMNS
from disrouter.metrics.scopes import Scopes
from disrouter.metrics.utility import Weights
from disrouter.routers import Outcomes
from disrouter.routers.fitted import FittedRouter

# A refit is scored on about this many evaluation rows. Fewer only overstate its spread.
_MOST_ROWS = 4000


class Refitter:
    """The maker of refits.csv: a bootstrap of the fitting rows, which is the same for every router.

    A router that learns nothing does not move. One that cannot be refitted has no rows.
    """

    def __init__(self, fitted: FittedRouters, repeats: int) -> None:
        self.fitted, self.repeats = fitted, repeats
        small = len(fitted.evidence.calibration) + len(fitted.evidence.train) <= 2 * MOST_KEPT_ROWS
        self._refit = lru_cache(None if small else 0)(FittedRouter.refit)

    def table(self, alphas: Sequence[float]) -> pd.DataFrame:
        rows, pool, n = [], self.fitted.evidence.pool, len(self.fitted.evidence.calibration)
        for name, fit in self.fitted.fits.items():
            if not self.repeats or (fit.learns and not fit.router.can_refit):
                continue
            before = self._utilities(fit, alphas) if fit.learns else None
            for repeat in range(self.repeats):
                changes = np.zeros((len(alphas), len(self._sample)))
                if before is not None:
                    changes = self._utilities(self._refit(fit, repeat), alphas) - before
                for alpha, own in zip(alphas, changes, strict=True):
                    by_scope = self._scopes.means(own).items()
                    rows += [(pool, name, alpha, s, repeat, n, mean) for s, mean in by_scope]
        return pd.DataFrame(rows, columns=COLUMNS)

    def _utilities(self, fit: FittedRouter, alphas: Sequence[float]) -> np.ndarray:
        each = [fit.guarded(Weights.of(self.fitted.formula, alpha)) for alpha in alphas]
        rows = self._sample
        return np.array([rows.score(fit.route(rows, own)).utility(own) for own in each])

    @cached_property
    def _sample(self) -> Outcomes:
        """As many rows from each benchmark, evenly spaced."""
        rows, by_benchmark = self.fitted.evidence.evaluation, self.fitted.scopes.benchmarks
        if len(rows) <= _MOST_ROWS:
            return rows
        each = -(-_MOST_ROWS // len(by_benchmark))
        chosen = [own[:: -(-len(own) // each)] for own in by_benchmark.values()]
        return rows.take(np.sort(np.concatenate(chosen)))

    @cached_property
    def _scopes(self) -> Scopes:
        return Scopes(self._sample.benchmarks, self.fitted.evidence.out_of_domain)
