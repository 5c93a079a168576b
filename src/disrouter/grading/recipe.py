"""The benchmark's published scoring recipe."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from disrouter.errors import InputError
from disrouter.grading.maths import is_latex, same_math
from disrouter.grading.numbers import NUMBER, same_number
from disrouter.grading.spans import same_span
from disrouter.metrics.utility import Weights


class Metrics(NamedTuple):
    """Means over queries."""

    accuracy: float
    cost: float
    utility: float


def compute_metrics(
    predictions: Sequence[str | None],
    routing_decisions: Sequence[Any],
    golds: Sequence[str | Sequence[str]],
    model_costs: Mapping[Any, float] | Sequence[float],
    alpha: float,
    utility: str = "blend",
) -> Metrics:
    """`accuracy`, `cost` and `utility`, as plain means over queries.

    `predictions` are extracted answers (None for no answer), `routing_decisions` name the model
    that answered each query, and a gold is one answer or a list of accepted ones.

    The default here is the blend, α·accuracy + (1−α)·(1−cost). Runs default to the paper's
    formula, accuracy − α·cost, which `utility="paper"` selects. Runs also average per benchmark
    first, and charge for answers that were passed over.
    """
    weights = Weights.of(utility, alpha)
    lengths = {len(predictions), len(routing_decisions), len(golds)}
    if len(lengths) > 1 or 0 in lengths:
        raise InputError("predictions, routing_decisions and golds need the same non-zero length.")
    if hasattr(model_costs, "items"):
        costs = dict(model_costs.items())
    else:
        costs = dict(enumerate(model_costs))
    for model in routing_decisions:
        if model not in costs:
            raise InputError(f"Model {model!r} has no cost. Add it to model_costs.")
    accuracy = fmean(map(_matches, predictions, golds))
    cost = fmean(costs[model] for model in routing_decisions)
    return Metrics(accuracy, cost, weights.utility(accuracy, cost))


def _matches(prediction: str | None, gold: Any) -> bool:
    if prediction is None:
        return False
    answer = str(prediction).strip()
    if isinstance(gold, str) or not hasattr(gold, "__iter__"):
        return _same(answer, str(gold))
    return any(_same(answer, str(accepted)) for accepted in gold)


def _same(answer: str, gold: str) -> bool:
    if is_latex(answer) or is_latex(gold):
        return same_math(answer, gold)
    if NUMBER.fullmatch(answer) and NUMBER.fullmatch(gold):
        return same_number(answer, gold)
    return same_span(answer, gold)
