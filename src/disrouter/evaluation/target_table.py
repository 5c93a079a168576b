"""What each router reaches on the evaluation rows, for a budget or for an accuracy to keep."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from disrouter.evaluation.fitted_routers import FittedRouters
from disrouter.progress import log
from disrouter.routers.tradeoff import Tradeoff, at_price

_ROUNDING = 1e-9
_BOUNDS = ("accuracy_low", "accuracy_high", "cost_low", "cost_high")


class TargetTable:
    """The maker of targets.csv. A setting is chosen on calibration rows, and scored on the rest."""

    def __init__(self, fitted: FittedRouters, confidence: float) -> None:
        self.fitted = fitted
        future_rows, unscored = len(fitted.evidence.evaluation), fitted.evidence.unscored
        self.tradeoffs: dict[str, Tradeoff] = {}
        for name in fitted.names:
            if fitted.has_calibration(name):
                self.tradeoffs[name] = Tradeoff(
                    fitted.fits[name], confidence, future_rows, unscored
                )
            else:
                log.warning("%s has no calibration rows, so it gets no budget or keep.", name)

    def table(self, targets: Sequence[tuple[str, float]]) -> pd.DataFrame:
        return pd.DataFrame([self._row(name, *goal) for goal in targets for name in self.tradeoffs])

    def _row(self, name: str, target: str, value: float) -> dict[str, Any]:
        """A mix is scored by its expectation, so no figure depends on the luck of a draw."""
        evidence, scopes, tradeoff = self.fitted.evidence, self.fitted.scopes, self.tradeoffs[name]
        fit, mix = self.fitted.fits[name], tradeoff.mix(target, value)
        if mix.rows_needed:
            log.warning("%s: %s", name, mix.warning(target, value, len(tradeoff.rows)))
        held_out = tradeoff.expected(mix) if fit.is_held_out else (np.nan,) * 2
        pair = [self.fitted.decide(name, at_price(fit, p), p) for p in (mix.cheaper, mix.dearer)]
        correct, cost = (mix.of(*(getattr(d, n) for d in pair)) for n in ("correct", "cost"))
        dollars = mix.of(*(evidence.used(decided.routes, "cost_usd") for decided in pair))
        weights = evidence.evaluation.row_weights
        accuracy, mean_cost = (scopes.means(values)["all"] for values in (correct, cost))
        kept = accuracy / max((weights @ evidence.evaluation.correct).max(), _ROUNDING)
        met = mean_cost <= value + _ROUNDING if target == "budget" else kept >= value - _ROUNDING
        bounds = [bound for own in scopes.intervals_of([correct, cost]) for bound in own["all"]]
        return (
            {"pool": evidence.pool, "router": name, "target": target, "value": value}
            | {"accuracy": accuracy, "cost": mean_cost, "met": bool(met)}
            | dict(zip(_BOUNDS, bounds, strict=True))
            | {"kept": kept, "cost_usd": weights @ dollars}
            | {"cheaper_alpha": mix.cheaper, "dearer_alpha": mix.dearer, "dearer_share": mix.share}
            | {"assured": mix.holds, "rows_needed": mix.rows_needed or np.nan}
            | {"held_out_accuracy": held_out[0], "held_out_cost": held_out[1]}
        )
