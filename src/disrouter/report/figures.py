"""The figures of a job or a sweep, with one panel for each group of jobs."""

import math
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from disrouter.report import lines
from disrouter.report.job import JobGroup
from disrouter.report.lines import legend, title
from disrouter.types import LOSSES

_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}


def draw_figures(groups: Sequence[JobGroup], folder: Path, as_pdf: bool = False) -> list[Path]:
    """Saves the figures in `folder`, and returns the PNG files."""
    folder.mkdir(parents=True, exist_ok=True)
    panels: dict[str, tuple[Callable[[Axes, JobGroup], None], float]] = {
        "frontier": (lines.frontier_panel, 5.2),
        "utility": (lines.utility_panel, 4.8),
        "who_answers": (_who_answers, 4.5),
        "benchmarks": (_benchmarks, 5.5),
    }
    # Format 1 recorded neither members' worth nor losses.
    if as_pdf and all(len(group.table("members")) for group in groups):
        panels["members"] = _members, 4.0
    if as_pdf and all(f"lost.{LOSSES[0]}" in group.table("details") for group in groups):
        panels["losses"] = _losses, 4.5
    figures = {}
    with mpl.rc_context(_STYLE):
        if len(groups) > 1:
            figures["pools"], (panel,) = _grid(1, 10, 5.5, 1)
            lines.pools_panel(panel, groups)
        for name, (draw, height) in panels.items():
            figures[name], axes = _grid(len(groups), 9, height, 2)
            for panel, group in zip(axes, groups, strict=True):
                if name in ("frontier", "utility") and panel is not axes[0]:
                    panel.sharey(axes[0])
                draw(panel, group)
        if diagrams := _reliability(groups):
            figures["reliability"] = diagrams
        for name, figure in figures.items():
            figure.savefig(folder / f"{name}.png", dpi=110)
            if as_pdf:
                figure.savefig(folder / f"{name}.pdf")
    return [folder / f"{name}.png" for name in figures]


def _grid(count: int, width: float, height: float, most_columns: int) -> tuple[Figure, list[Axes]]:
    columns = min(count, most_columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _middle_alpha(alphas: Any) -> float:
    return float(min(alphas, key=lambda value: abs(value - 0.5)))


def _members(axes: Axes, group: JobGroup) -> None:
    table = group.table("members")
    alpha, router = _middle_alpha(table["alpha"]), table["router"].iloc[0]
    rows = table[(table["alpha"] == alpha) & (table["router"] == router)]
    places = np.arange(len(rows))
    axes.axvline(0, color="#bbbbbb", linewidth=1)
    axes.hlines(places, rows["low"], rows["high"], color="black")
    for label, colour, kept in (
        ("in the best subset", "#d62728", True),
        ("left out", "white", False),
    ):
        own = (rows["kept"] >= 0.5) == kept
        axes.scatter(
            rows["worth"][own], places[own], c=colour, edgecolor="black", zorder=3, label=label
        )
    axes.set_yticks(places, rows["model"])
    axes.set(xlabel="utility lost without it, with its 95% interval", ylim=(len(rows) - 0.5, -0.5))
    title(axes, group, f"Each member's worth to {router} at α = {alpha:g}")
    legend(axes)


def _losses(axes: Axes, group: JobGroup) -> None:
    details = group.table("details", "all")
    rows = details[details["alpha"] == (alpha := _middle_alpha(details["alpha"]))]
    before = np.zeros(len(rows))
    for name, colour in zip(LOSSES, ("#e69f00", "#d55e00", "#999999"), strict=True):
        lost = rows[f"lost.{name}"].to_numpy()
        left = np.where(lost < 0, 0, before)
        axes.barh(rows["router"], lost, left=left, color=colour, label=name.replace("_", " "))
        before = before + lost.clip(0)
    axes.invert_yaxis()
    title(axes, group, f"Utility lost against the oracle at α = {alpha:g}")
    legend(axes)


def _who_answers(axes: Axes, group: JobGroup) -> None:
    details = group.table("details", "all")
    varying = details[~details["router"].isin(["smallest", "largest", "random"])]
    details = (varying if len(varying) else details).sort_values("alpha", kind="stable")
    routers, alphas = list(details["router"].unique()), list(details["alpha"].unique())
    step = 0.84 / len(alphas)
    within_router = (details["alpha"].map(alphas.index) + 0.5) * step
    places = details["router"].map(routers.index) + within_router - 0.42
    shares = [str(column) for column in details if str(column).startswith("share.")]
    below = np.zeros(len(details))
    for share, shade in zip(shares, np.linspace(0.85, 0.1, len(shares)), strict=True):
        shades = "viridis" if len(shares) < 7 else "turbo"
        label, colour = share.removeprefix("share."), mpl.colormaps[shades](shade)
        # One patch for all of a member's bars, since a sweep has hundreds.
        left, top = places.to_numpy() - 0.45 * step, below + details[share].to_numpy()
        corners = [(left, below), (left, top), (left + 0.9 * step, top), (left + 0.9 * step, below)]
        bars = PolyCollection(list(np.transpose(corners, (2, 0, 1))), facecolor=colour, label=label)
        axes.add_collection(bars)
        below = top
    axes.set_xticks(range(len(routers)), routers, rotation=30, ha="right")
    axes.set(ylabel="share of queries", ylim=(0, 1), xlim=(-0.6, len(routers) - 0.4))
    listed = ", ".join(f"{alpha:g}" for alpha in alphas)
    title(axes, group, textwrap.fill(f"Who answers at α = {listed} (left to right)", 70))
    legend(axes)


def _benchmarks(axes: Axes, group: JobGroup) -> None:
    results = group.table("results")
    alpha = _middle_alpha(results["alpha"])
    grid = results[results["alpha"] == alpha].pivot_table("utility", "scope", "router", sort=False)
    above_median = grid.sub(grid.median(axis=1), axis=0)
    axes.imshow(above_median, cmap="RdBu", vmin=-0.7, vmax=0.7, aspect="auto")
    for (row, column), value in np.ndenumerate(grid.to_numpy()):
        axes.text(column, row, f"{value:.2f}", ha="center", va="center", fontsize=8)
    axes.set_xticks(range(grid.shape[1]), grid.columns, rotation=30, ha="right")
    axes.set_yticks(range(grid.shape[0]), grid.index)
    title(axes, group, f"Utility at α = {alpha:g}; blue is above the row's median")


def _reliability(groups: Sequence[JobGroup]) -> Figure | None:
    """A reliability diagram (accuracy against confidence) for each model that has an agent."""
    agents: list[tuple[str, Any]] = []
    for group in groups:
        table = group.table("reliability")
        for model, rows in table.groupby("model", sort=False) if len(table) else []:
            rows = rows.reset_index(drop=True)
            # An agent is the same in every pool, so it is drawn once.
            if not any(rows.equals(drawn) for _, drawn in agents):
                again = any(name == model for name, _ in agents)
                agents.append((f"{model} in {group.label}" if again else str(model), rows))
    if not agents:
        return None
    figure, panels = _grid(len(agents), 5.6, 3.8, 2 if len(agents) < 5 else 3)
    for axes, (name, rows) in zip(panels, agents, strict=True):
        axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=1)
        for agent, bins in rows.groupby("agent", sort=False):
            main = agent in ("calibrated", "recorded")
            x, y = bins["confidence"], bins["accuracy"]
            (line,) = axes.plot(x, y, label=agent, linewidth=2.2 if main else 0.7)
            axes.scatter(x, y, s=3 + 150 * bins["n"] / bins["n"].sum(), color=line.get_color())
        axes.set(
            xlabel="confidence (a dot's area: its queries)",
            ylabel="share right",
            xlim=(-0.03, 1.03),
            ylim=(-0.03, 1.03),
        )
        axes.set_title(textwrap.fill(f"Reliability of {name}", 45), loc="left")
        legend(axes)
    return figure
