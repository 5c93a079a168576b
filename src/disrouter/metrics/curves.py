"""Summaries of a router's trade-off between accuracy and cost over α."""

from collections.abc import Iterable

import numpy as np

Point = tuple[float, float]


def frontier(points: list[Point], cheapest: Point, highest_cost: float) -> list[Point]:
    """The non-decreasing upper hull of (cost, accuracy), from the cheapest model, ending flat."""
    least_cost, first_accuracy = cheapest
    more_expensive = []
    for cost, accuracy in points:
        if cost > least_cost + 1e-12:
            more_expensive.append((cost, accuracy))
        elif cost <= least_cost + 1e-12:  # A NaN is neither.
            first_accuracy = max(first_accuracy, accuracy)

    hull = [(least_cost, first_accuracy)]
    for cost, accuracy in sorted(more_expensive, key=lambda point: (point[0], -point[1])):
        _, best_accuracy = hull[-1]
        if accuracy <= best_accuracy:
            continue
        while len(hull) > 1 and _is_below_line(hull[-2], hull[-1], (cost, accuracy)):
            hull.pop()
        hull.append((cost, accuracy))

    costs, accuracies = zip(*hull, strict=True)
    last_accuracy = float(np.interp(highest_cost, costs, accuracies))
    curve = [(cost, accuracy) for cost, accuracy in hull if cost < highest_cost]
    curve.append((highest_cost, last_accuracy))
    return curve


def _is_below_line(left: Point, middle: Point, right: Point) -> bool:
    """Whether the middle point is on or under the line between the other two."""
    middle_run = middle[0] - left[0]
    middle_rise = middle[1] - left[1]
    right_run = right[0] - left[0]
    right_rise = right[1] - left[1]
    return middle_rise * right_run <= right_rise * middle_run


def aiq(points: list[Point], cheapest: Point, highest_cost: float) -> float:
    """AIQ: the frontier's mean height."""
    curve = frontier(points, cheapest, highest_cost)
    costs, accuracies = zip(*curve, strict=True)
    width = highest_cost - cheapest[0]
    if width > 0:
        return float(np.trapezoid(accuracies, costs) / width)
    return float(accuracies[0])


def gap_curve(points: Iterable[Point], weak: float, strong: float) -> list[Point]:
    """(share of strong calls, PGR) from (share, accuracy), with each model alone at one end.

    PGR is the share of the gap between the two models' accuracies that the router recovers.
    """
    best_pgr = {0.0: 0.0, 1.0: 1.0}
    for share, accuracy in points:
        share = round(share, 9)
        pgr = (accuracy - weak) / (strong - weak)
        best_pgr[share] = max(best_pgr.get(share, -np.inf), pgr)
    return sorted(best_pgr.items())


def apgr(curve: list[Point]) -> float:
    """APGR: the area under a `gap_curve`."""
    shares, pgrs = zip(*curve, strict=True)
    return float(np.trapezoid(pgrs, shares))


def cpt(curve: list[Point], wanted_pgr: float) -> float:
    """CPT: the smallest share of strong calls that reaches this PGR, mixing neighbouring points."""
    index = next(index for index, (_, pgr) in enumerate(curve) if pgr >= wanted_pgr)
    if index == 0:
        return 0.0
    low_share, low_pgr = curve[index - 1]
    high_share, high_pgr = curve[index]
    return low_share + (high_share - low_share) * (wanted_pgr - low_pgr) / (high_pgr - low_pgr)
