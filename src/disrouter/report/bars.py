"""The panels that have a row for each router or member. Each returns its height in inches."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from disrouter.report.job import JobGroup
from disrouter.report.listings import loss_parts
from disrouter.report.style import Badge, title, wrapped

_LOSS_COLOURS = ("#e69f00", "#d55e00", "#cc79a7", "#0072b2")
_NAME_CHARACTERS = 24


def members(axes: Axes, group: JobGroup, badges: Mapping[str, Badge]) -> float:
    table = group.table("members")
    alpha, router = _middle_alpha(table["alpha"]), table["router"].iloc[0]
    rows = table[(table["alpha"] == alpha) & (table["router"] == router)]
    places, own = np.arange(len(rows)), [badges[model] for model in rows["model"]]
    axes.axvline(0, color="#bbbbbb", linewidth=1)
    axes.hlines(places, rows["low"], rows["high"], color="black")
    axes.scatter(rows["worth"], places, 70, [b.colour for b in own], edgecolor="black", zorder=3)
    axes.set(xlabel="utility lost without it (95% interval)", ylabel="member")
    title(axes, f"Each member's worth to {router} at α = {alpha:g}", group)
    return _name_rows(axes, [badge.label for badge in own])


def losses(axes: Axes, group: JobGroup) -> float:
    details = group.table("details", "all")
    rows = details[details["alpha"] == (alpha := _middle_alpha(details["alpha"]))]
    before, parts = np.zeros(len(rows)), loss_parts(details)
    colours = [*_LOSS_COLOURS[: len(parts) - 1], "#999999"]
    for (column, label), colour in zip(parts.items(), colours, strict=True):
        lost = rows[column].to_numpy()
        axes.barh(
            range(len(rows)), lost, left=np.where(lost < 0, 0, before), color=colour, label=label
        )
        before = before + lost.clip(0)
    axes.set(xlabel="utility lost", ylabel="router")
    title(axes, f"Utility lost against the oracle at α = {alpha:g}", group)
    return _name_rows(axes, list(rows["router"]))


def who_answers(axes: Axes, group: JobGroup, badges: Mapping[str, Badge]) -> float:
    details = group.table("details", "all")
    varying = details[~details["router"].isin(["smallest", "largest", "random"])]
    details = (varying if len(varying) else details).sort_values("alpha", kind="stable")
    routers, alphas = list(details["router"].unique()), list(details["alpha"].unique())
    step = 0.84 / len(alphas)
    within_router = details["alpha"].map(alphas.index) * step
    top = (details["router"].map(routers.index) + within_router - 0.42).to_numpy()
    left, bottom = np.zeros(len(details)), top + 0.9 * step
    for model, badge in badges.items():
        if f"share.{model}" in details:
            # One patch for all of a member's bars, since a sweep has hundreds.
            right = left + details[f"share.{model}"].to_numpy()
            corners = np.transpose(
                [(left, top), (right, top), (right, bottom), (left, bottom)], (2, 0, 1)
            )
            axes.add_collection(
                PolyCollection(list(corners), facecolor=badge.colour, label=badge.label)
            )
            left = right
    axes.set(xlabel="share of queries", ylabel="router", xlim=(0, 1))
    listed = ", ".join(f"{alpha:g}" for alpha in alphas)
    title(axes, f"Who answers at α = {listed} (top to bottom)", group)
    return _name_rows(axes, routers, max(0.3, 0.07 * len(alphas)))


def benchmarks(axes: Axes, group: JobGroup) -> float:
    results = group.table("results")
    alpha = _middle_alpha(results["alpha"])
    grid = results[results["alpha"] == alpha].pivot_table("utility", "router", "scope", sort=False)
    axes.imshow(grid - grid.median(), cmap="RdBu", vmin=-0.7, vmax=0.7, aspect="auto")
    for (row, column), value in np.ndenumerate(grid.to_numpy()):
        size = min(10.5, 125 / grid.shape[1])
        axes.text(column, row, f"{100 * value:.0f}", ha="center", va="center", fontsize=size)
    axes.set_xticks(range(grid.shape[1]), grid.columns, rotation=90)
    axes.set(xlabel="benchmark or group", ylabel="router")
    title(axes, f"100 × utility at α = {alpha:g}; blue is above the column's median", group)
    return _name_rows(axes, list(grid.index)) + 0.085 * max(map(len, grid.columns))


def _name_rows(axes: Axes, names: list[str], inches: float = 0.3) -> float:
    labels = [wrapped(name, _NAME_CHARACTERS) for name in names]
    axes.set_yticks(range(len(names)), labels)
    axes.set_ylim(len(names) - 0.5, -0.5)
    return 1.6 + len(names) * max(inches, 0.19 * max(label.count("\n") + 1 for label in labels))


def _middle_alpha(alphas: Any) -> float:
    return float(min(alphas, key=lambda value: abs(value - 0.5)))
