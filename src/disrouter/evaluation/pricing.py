"""Costs from compute or dollars. Routers see each member's mean, and pay what a query came to."""

from dataclasses import replace

import numpy as np

from disrouter.errors import InputError
from disrouter.metrics.scopes import scored_weights
from disrouter.outcomes.evidence import Evidence
from disrouter.routers import Outcomes, Signal
from disrouter.routers.costs import MEASURES
from disrouter.types import CostBy


def priced(evidence: Evidence, cost_by: CostBy) -> Evidence:
    """Turns the amounts in `real_costs` into costs. The most expensive member's mean is then 1."""
    measure = MEASURES.get(cost_by)
    if measure is None:
        return evidence
    fitted = evidence.calibration
    scored = evidence.evaluation
    shares = scored_weights(fitted.benchmarks, evidence.unscored)
    means = shares @ fitted.paid
    scored_means = scored.row_weights @ scored.paid
    for name, mean in zip(fitted.models, means + scored_means, strict=True):
        if np.isnan(mean):
            raise InputError(f"{name}'s server reports no token counts. Use cost_by=fixed.")
    most_expensive = int(means.argmax())
    calibration_unit = float(means[most_expensive])
    unit = float(scored_means[most_expensive])
    if not (calibration_unit and unit):
        raise InputError(f"By {cost_by}, no member costs anything. Check the prices.")

    def repriced(name: str, signal: Signal) -> Signal:
        seen = fitted.signals.get(name)
        if seen is None or len(means) == 1:
            return signal
        amounts = seen.amounts(measure)
        if amounts is None:
            return signal
        answers = np.maximum(means, 1e-300)
        fees = np.nan_to_num(shares @ amounts) / answers
        branch_fees = np.nan_to_num(shares @ seen.on_a_branch(measure)) / answers
        return signal.priced(fees, branch_fees)

    def scaled(rows: Outcomes, by: float) -> Outcomes:
        signals = {name: repriced(name, signal) for name, signal in rows.signals.items()}
        # A benchmark that is not scored teaches who is right, but not what an answer costs.
        is_unscored = rows.benchmarks.isin(evidence.unscored).to_numpy()
        paid = np.where(is_unscored[:, None], means, rows.paid)
        return replace(rows, costs=means / calibration_unit, real_costs=paid / by, signals=signals)

    calibration = scaled(fitted, calibration_unit)
    train = calibration if evidence.train is fitted else scaled(evidence.train, calibration_unit)
    return replace(
        evidence,
        train=train,
        calibration=calibration,
        evaluation=scaled(scored, unit),
        facts=evidence.facts | {"cost.unit": unit},
        measure=measure,
        unit=unit,
        calibration_unit=calibration_unit,
    )
