"""The figures of a job or a sweep, with one panel for each group of jobs."""

import math
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from disrouter.metrics.curves import frontier
from disrouter.report.job import JobGroup
from disrouter.report.terminal import FORMULAS

_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_COLOURS = {
    "disrouter_calibrated": "#d62728",
    "disrouter_rl": "#ff7f0e",
    "disrouter_sft": "#c9a800",
    "routellm": "#1f77b4",
    "frugalgpt": "#2ca02c",
    "automix": "#9467bd",
    "forc": "#17becf",
    "graphrouter": "#e377c2",
    "oracle": "#555555",
    "best_single": "#000000",
    "smallest": "#9db8d2",
    "largest": "#8c564b",
    "random": "#aaaaaa",
}
_REFERENCES = {
    "oracle": ":",
    "best_single": "--",
    "smallest": "-.",
    "largest": "-.",
    "random": "-.",
}


def draw_figures(groups: Sequence[JobGroup], folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    panels: dict[str, tuple[Callable[[Axes, JobGroup], None], float, float]] = {
        "frontier": (_frontier, 7.5, 4.5),
        "utility": (_utility, 7.5, 4.5),
        "who_answers": (_who_answers, 7.5, 4.5),
        "benchmarks": (_benchmarks, 8.5, 5.5),
    }
    figures = {}
    with mpl.rc_context(_STYLE):
        for name, (draw, width, height) in panels.items():
            figures[name], axes = _grid(len(groups), width, height, 2)
            for panel, group in zip(axes, groups, strict=True):
                draw(panel, group)
        if diagrams := _reliability(groups):
            figures["reliability"] = diagrams
        for name, figure in figures.items():
            figure.savefig(folder / f"{name}.png", dpi=110)
    return [folder / f"{name}.png" for name in figures]


def _grid(count: int, width: float, height: float, most_columns: int) -> tuple[Figure, list[Axes]]:
    columns = min(count, most_columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _title(axes: Axes, group: JobGroup, what: str) -> None:
    label = group.label + (" (synthetic tasks)" if group.facts["synthetic"] else "")
    axes.set_title(f"{what}\n{textwrap.fill(label, 70)}", loc="left")


def _line(router: str, index: int) -> dict[str, Any]:
    return {
        "color": _COLOURS.get(router, mpl.colormaps["Dark2"](index % 8)),
        "linestyle": _REFERENCES.get(router, "-"),
        "linewidth": 2.0 if router == "disrouter_calibrated" else 1.2,
    }


def _legend(axes: Axes) -> None:
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _frontier(axes: Axes, group: JobGroup) -> None:
    models = group.table("models", "all")
    singles = list(zip(models["cost"], models["accuracy"], strict=True))
    for index, (router, curve) in enumerate(
        group.table("curves", "all").groupby("router", sort=False)
    ):
        style = _line(str(router), index)
        points = list(zip(curve["cost"], curve["accuracy"], strict=True))
        if router in ("smallest", "largest"):
            continue  # They are the single models.
        if router != "random":
            axes.plot(
                *zip(*frontier(points, singles[0], singles[-1][0]), strict=True),
                label=router,
                **style,
            )
        axes.scatter(
            curve["cost"],
            curve["accuracy"],
            s=14,
            color=style["color"],
            label=router if router == "random" else None,
        )
    axes.scatter(
        models["cost"],
        models["accuracy"],
        marker="D",
        s=45,
        color="white",
        edgecolor="black",
        zorder=3,
        label="single models",
    )
    for name, point in zip(models["model"], singles, strict=True):
        axes.annotate(name, point, xytext=(4, -13), textcoords="offset points")
    axes.margins(0.08)
    axes.set(xlabel="mean cost of a query", ylabel="accuracy")
    _title(axes, group, "Accuracy against cost over α: points and their upper hull")
    _legend(axes)


def _utility(axes: Axes, group: JobGroup) -> None:
    curves = group.table("curves", "all")
    for index, (router, curve) in enumerate(curves.groupby("router", sort=False)):
        style, curve = _line(str(router), index), curve.sort_values("alpha")
        axes.plot(curve["alpha"], curve["utility"], marker=".", label=router, **style)
        axes.fill_between(
            curve["alpha"],
            curve["utility_low"],
            curve["utility_high"],
            color=style["color"],
            alpha=0.08,
            linewidth=0,
        )
    axes.set(xlabel="α", ylabel=f"utility = {FORMULAS[group.facts['utility']]}")
    _title(axes, group, "Utility against α, with 95% bands")
    _legend(axes)


def _who_answers(axes: Axes, group: JobGroup) -> None:
    details = group.table("details", "all")
    varying = details[~details["router"].isin(["smallest", "largest", "random"])]
    details = (varying if len(varying) else details).sort_values("alpha", kind="stable")
    routers, alphas = list(details["router"].unique()), list(details["alpha"].unique())
    step = 0.84 / len(alphas)
    places = (
        details["router"].map(routers.index)
        + (details["alpha"].map(alphas.index) + 0.5) * step
        - 0.42
    )
    shares = [str(column) for column in details if str(column).startswith("share.")]
    below = np.zeros(len(details))
    for share, shade in zip(shares, np.linspace(0.85, 0.1, len(shares)), strict=True):
        label, colour = share.removeprefix("share."), mpl.colormaps["viridis"](shade)
        axes.bar(places, details[share], 0.9 * step, bottom=below, color=colour, label=label)
        below = below + details[share].to_numpy()
    axes.set_xticks(range(len(routers)), routers, rotation=30, ha="right")
    axes.set(ylabel="share of queries", ylim=(0, 1))
    _title(
        axes,
        group,
        textwrap.fill(
            f"Who answers at α = {', '.join(f'{a:g}' for a in alphas)} (left to right)", 70
        ),
    )
    _legend(axes)


def _benchmarks(axes: Axes, group: JobGroup) -> None:
    results = group.table("results")
    alpha = min(results["alpha"], key=lambda value: abs(value - 0.5))
    grid = results[results["alpha"] == alpha].pivot_table("utility", "scope", "router", sort=False)
    axes.imshow(
        grid.sub(grid.median(axis=1), axis=0), cmap="RdBu", vmin=-0.7, vmax=0.7, aspect="auto"
    )
    for (row, column), value in np.ndenumerate(grid.to_numpy()):
        axes.text(column, row, f"{value:.2f}", ha="center", va="center", fontsize=8)
    axes.set_xticks(range(grid.shape[1]), grid.columns, rotation=30, ha="right")
    axes.set_yticks(range(grid.shape[0]), grid.index)
    _title(axes, group, f"Utility at α = {alpha:g}; blue is above the row's median")


def _reliability(groups: Sequence[JobGroup]) -> Figure | None:
    agents: list[tuple[str, Any]] = []
    for group in groups:
        table = group.table("reliability")
        for model, rows in table.groupby("model", sort=False) if len(table) else []:
            rows = rows.reset_index(drop=True)
            # An agent is the same in every pool, so it is drawn once.
            if not any(rows.equals(drawn) for _, drawn in agents):
                again = any(title == model for title, _ in agents)
                agents.append((f"{model} in {group.label}" if again else str(model), rows))
    if not agents:
        return None
    figure, panels = _grid(len(agents), 5.6, 3.8, 2)
    for axes, (title, rows) in zip(panels, agents, strict=True):
        axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=1)
        for agent, bins in rows.groupby("agent", sort=False):
            main = agent in ("calibrated", "recorded")
            (line,) = axes.plot(
                bins["confidence"], bins["accuracy"], label=agent, linewidth=2.2 if main else 0.7
            )
            axes.scatter(
                bins["confidence"],
                bins["accuracy"],
                s=3 + 150 * bins["n"] / bins["n"].sum(),
                color=line.get_color(),
            )
        axes.set(
            xlabel="confidence (a dot's area: its queries)",
            ylabel="share right",
            xlim=(-0.03, 1.03),
            ylim=(-0.03, 1.03),
        )
        axes.set_title(textwrap.fill(f"Reliability of {title}", 45), loc="left")
        _legend(axes)
    return figure
