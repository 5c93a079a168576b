"""Summaries of a router's trade-off between accuracy and cost over α."""

from collections.abc import Iterable

import numpy as np

Point = tuple[float, float]


def frontier(points: list[Point], cheapest: Point, dearest_cost: float) -> list[Point]:
    """The non-decreasing upper hull of (cost, accuracy), from the cheapest model, ending flat."""
    inside = [point for point in points if point[0] > cheapest[0] + 1e-12]
    start = max([cheapest[1], *(y for x, y in points if x <= cheapest[0] + 1e-12)])
    hull = [(cheapest[0], start)]
    for point in sorted(inside, key=lambda point: (point[0], -point[1])):
        if point[1] <= hull[-1][1]:
            continue
        while len(hull) > 1 and _below(hull[-2], hull[-1], point):
            hull.pop()
        hull.append(point)
    costs, accuracies = zip(*hull, strict=True)
    end = (dearest_cost, float(np.interp(dearest_cost, costs, accuracies)))
    return [*(point for point in hull if point[0] < dearest_cost), end]


def _below(left: Point, middle: Point, right: Point) -> bool:
    return (middle[1] - left[1]) * (right[0] - left[0]) <= (right[1] - left[1]) * (
        middle[0] - left[0]
    )


def aiq(points: list[Point], cheapest: Point, dearest_cost: float) -> float:
    """The frontier's mean height."""
    costs, accuracies = zip(*frontier(points, cheapest, dearest_cost), strict=True)
    width = dearest_cost - cheapest[0]
    return float(np.trapezoid(accuracies, costs) / width) if width > 0 else accuracies[0]


def gap_curve(points: Iterable[Point], weak: float, strong: float) -> list[Point]:
    """(share of strong calls, PGR) from (share, accuracy), between the two models' own points."""
    best = {0.0: 0.0, 1.0: 1.0}
    for share, accuracy in points:
        share = round(share, 9)
        best[share] = max(best.get(share, -np.inf), (accuracy - weak) / (strong - weak))
    return sorted(best.items())


def apgr(curve: list[Point]) -> float:
    shares, gaps = zip(*curve, strict=True)
    return float(np.trapezoid(gaps, shares))


def cpt(curve: list[Point], target: float) -> float:
    """The smallest share of strong calls that reaches PGR `target`, mixing neighbouring points."""
    index = next(index for index, (_, gap) in enumerate(curve) if gap >= target)
    if index == 0:
        return 0.0
    (share_a, gap_a), (share_b, gap_b) = curve[index - 1], curve[index]
    return share_a + (share_b - share_a) * (target - gap_a) / (gap_b - gap_a)
