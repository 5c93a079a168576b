"""What each router reaches on the evaluation rows, for a budget or for an accuracy to keep."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from disrouter.evaluation.fitted_routers import FittedRouters
from disrouter.progress import log
from disrouter.routers.tradeoff import Mix, Tradeoff, at_price

_ROUNDING = 1e-9
_BOUNDS = ("accuracy_low", "accuracy_high", "cost_low", "cost_high")


class TargetTable:
    """The maker of targets.csv. A setting is chosen on calibration rows, and scored on the rest."""

    def __init__(self, fitted: FittedRouters) -> None:
        self.fitted = fitted
        self.tradeoffs: dict[str, Tradeoff] = {}
        unscored = fitted.evidence.unscored
        for name in fitted.names:
            if (rows := fitted.calibration_of(name)) is None:
                log.warning("%s has no calibration rows, so it gets no budget or keep.", name)
            else:
                self.tradeoffs[name] = Tradeoff(fitted.routers[name], rows, unscored)

    def table(self, targets: Sequence[tuple[str, float]]) -> pd.DataFrame:
        return pd.DataFrame([self._row(name, *goal) for goal in targets for name in self.tradeoffs])

    def _row(self, name: str, target: str, value: float) -> dict[str, Any]:
        """A mix is scored by its expectation, so no figure depends on the luck of a draw."""
        evidence, scopes = self.fitted.evidence, self.fitted.scopes
        mix = self.tradeoffs[name].mix(target, value)
        pair = [self.fitted.decide(name, at_price(p), p) for p in (mix.cheaper, mix.dearer)]
        correct, cost = (_mixed(mix, [getattr(d, n) for d in pair]) for n in ("correct", "cost"))
        dollars = _mixed(mix, [evidence.used(decided.routes, "cost_usd") for decided in pair])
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
        )


def _mixed(mix: Mix, pair: Sequence[np.ndarray]) -> np.ndarray:
    return np.asarray(pair[0] + mix.share * (pair[1] - pair[0]))
