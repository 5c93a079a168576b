"""refits.csv: how far each router's utility moves when it is fitted on other rows.

Those are a bootstrap of the fitting rows, which is the same for every router. A router that learns
nothing does not move. One that cannot be refitted has no rows.
"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from disrouter.evaluation.fitted_routers import FittedRouters
from disrouter.metrics.refit_table import COLUMNS
from disrouter.metrics.scopes import Scopes
from disrouter.metrics.utility import Weights
from disrouter.routers import Outcomes
from disrouter.routers.fitted import FittedRouter

# A refit is scored on about this many evaluation rows. Fewer only overstate its spread.
_MOST_ROWS = 4000


def refit_table(fitted: FittedRouters, alphas: Sequence[float]) -> pd.DataFrame:
    evidence = fitted.evidence
    if not fitted.repeats:
        return pd.DataFrame([], columns=COLUMNS)
    sample = _sample(fitted)
    scopes = Scopes(sample.benchmarks, evidence.out_of_domain)
    every_weights = [Weights.of(fitted.formula, alpha) for alpha in alphas]
    count = len(evidence.calibration)
    rows = []
    for name, fit in fitted.fits.items():
        if fit.learns and not fit.router.can_refit:
            continue
        before = _utilities(fit, sample, every_weights) if fit.learns else None
        for repeat in range(fitted.repeats):
            changes = np.zeros((len(alphas), len(sample)))
            if before is not None:
                changes = _utilities(fitted.refit(name, repeat), sample, every_weights) - before
            for alpha, at_alpha in zip(alphas, changes, strict=True):
                for scope, mean in scopes.means(at_alpha).items():
                    rows.append((evidence.pool, name, alpha, scope, repeat, count, mean))
    return pd.DataFrame(rows, columns=COLUMNS)


def _utilities(fit: FittedRouter, rows: Outcomes, every_weights: Sequence[Weights]) -> np.ndarray:
    """Values of α × queries."""
    utilities = []
    for weights in map(fit.guarded, every_weights):
        routes = fit.route(rows, weights)
        utilities.append(rows.score(routes).utility(weights))
    return np.array(utilities)


def _sample(fitted: FittedRouters) -> Outcomes:
    """As many evaluation rows from each benchmark, evenly spaced."""
    rows = fitted.evidence.evaluation
    if len(rows) <= _MOST_ROWS:
        return rows
    by_benchmark = fitted.scopes.benchmarks
    each = math.ceil(_MOST_ROWS / len(by_benchmark))
    chosen = []
    for places in by_benchmark.values():
        step = math.ceil(len(places) / each)
        chosen.append(places[::step])
    return rows.take(np.sort(np.concatenate(chosen)))
