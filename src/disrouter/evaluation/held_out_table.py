"""Each router's utility on held-out fitting rows. Choices are made by this table alone."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from disrouter.evaluation.fitted_routers import FittedRouters
from disrouter.metrics.resampling import standard_error
from disrouter.metrics.scopes import scored_weights

_COLUMNS = ["pool", "router", "alpha", "n", "utility", "lead", "lead_error"]


def held_out_table(fitted: FittedRouters, alphas: Sequence[float]) -> pd.DataFrame:
    """`lead` is over the best single model, with its standard error."""
    names = [n for n in fitted.names if fitted.has_calibration(n) and fitted.fits[n].is_held_out]
    return pd.DataFrame([_row(fitted, n, a) for a in alphas for n in names], columns=_COLUMNS)


def _row(fitted: FittedRouters, name: str, alpha: float) -> tuple[Any, ...]:
    evidence, weights = fitted.evidence, fitted.weights(name, alpha)
    every, rows = evidence.calibration, fitted.fits[name].held_out_rows
    best, shares = every.best_single(weights), scored_weights(rows.benchmarks, evidence.unscored)
    leads = fitted.fits[name].held_out(weights).utility(weights) - rows.utilities(weights)[:, best]
    # A router may have only some of the rows, so its utility is found from its paired lead.
    level = scored_weights(every.benchmarks, evidence.unscored) @ every.utilities(weights)[:, best]
    lead, error = round(shares @ leads, 12), standard_error(leads, shares, rows.groups)
    return evidence.pool, name, alpha, len(rows), round(level + lead, 12), lead, error
