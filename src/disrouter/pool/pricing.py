"""Costs from compute or dollars. Routers see each member's mean, and pay what a query came to."""

from dataclasses import replace

import numpy as np

from disrouter.config import Settings
from disrouter.errors import InputError
from disrouter.metrics.scopes import scored_weights
from disrouter.outcomes.evidence import Evidence
from disrouter.routers import Outcomes, Signal
from disrouter.routers.costs import MEASURES
from disrouter.types import CostBy


def check_priced(settings: Settings) -> None:
    for name, member in settings.pool.chosen.items():
        if member.recorded:  # Its log may have the amounts, and is checked once it is read.
            continue
        key = f"+pool.members.{name}"
        if settings.cost_by == "dollars" and member.price is None:
            raise InputError(
                f"{name} has no price. Give it in dollars for a million tokens: "
                f"'{key}.price={{input:0.1,output:0.4}}'."
            )
        if settings.cost_by == "compute" and member.server and not member.parameters:
            raise InputError(f"{name} is served, so its size is unknown. Give {key}.parameters.")


def priced(evidence: Evidence, cost_by: CostBy) -> Evidence:
    """Turns the amounts in `real_costs` into costs, of which the dearest member's mean is 1."""
    if (measure := MEASURES.get(cost_by)) is None:
        return evidence
    fitted, scored = evidence.calibration, evidence.evaluation
    shares = scored_weights(fitted.benchmarks, evidence.unscored)
    means, scored_means = shares @ fitted.paid, scored.row_weights @ scored.paid
    for name, mean in zip(fitted.models, means + scored_means, strict=True):
        if np.isnan(mean):
            raise InputError(f"{name}'s server reports no token counts. Use cost_by=fixed.")
    dearest = int(means.argmax())
    calibration_unit, unit = float(means[dearest]), float(scored_means[dearest])
    if not (calibration_unit and unit):
        raise InputError(f"By {cost_by}, no member costs anything. Check the prices.")

    def repriced(name: str, signal: Signal) -> Signal:
        if (seen := fitted.signals.get(name)) is None or len(means) == 1:
            return signal
        if (amounts := seen.amounts(measure)) is None:
            return signal
        answers = np.maximum(means, 1e-300)
        fees = np.nan_to_num(shares @ amounts) / answers
        branch_fees = np.nan_to_num(shares @ seen.on_a_branch(measure)) / answers
        return signal.priced(fees, branch_fees)

    def scaled(rows: Outcomes, by: float) -> Outcomes:
        signals = {name: repriced(name, signal) for name, signal in rows.signals.items()}
        # A benchmark that is not scored teaches who is right, but not what an answer costs.
        paid = np.where(
            rows.benchmarks.isin(evidence.unscored).to_numpy()[:, None], means, rows.paid
        )
        return replace(rows, costs=means / calibration_unit, real_costs=paid / by, signals=signals)

    calibration = scaled(fitted, calibration_unit)
    return replace(
        evidence,
        train=calibration if evidence.train is fitted else scaled(evidence.train, calibration_unit),
        calibration=calibration,
        evaluation=scaled(scored, unit),
        facts=evidence.facts | {"cost.unit": unit},
        measure=measure,
        unit=unit,
        calibration_unit=calibration_unit,
    )
