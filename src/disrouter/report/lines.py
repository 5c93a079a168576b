"""The line charts. Routers often coincide, so equal lines share an entry in the legend, and the
markers of different lines are staggered.
"""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

from disrouter.metrics.curves import Point, aiq, frontier
from disrouter.report.job import JobGroup
from disrouter.report.terminal import FORMULAS

_COLOURS = {
    "disrouter_calibrated": "#d62728",
    "disrouter_mesh": "#7b1fa2",
    "disrouter_probe": "#ad1457",
    "disrouter_early_exit": "#283593",
    "disrouter_logprob": "#827717",
    "disrouter_rl": "#ff7f0e",
    "disrouter_sft": "#c9a800",
    "routellm": "#1f77b4",
    "frugalgpt": "#2ca02c",
    "automix": "#9467bd",
    "forc": "#17becf",
    "graphrouter": "#e377c2",
    "knn": "#00695c",
    "oracle": "#555555",
    "best_single": "#000000",
    "best_per_benchmark": "#607d8b",
    "smallest": "#9db8d2",
    "largest": "#8c564b",
    "random": "#aaaaaa",
}
_DASHES = {"oracle": ":", "best_single": "--"} | dict.fromkeys(
    ["smallest", "largest", "random"], "-."
)
_MARKERS = "os^vPX<>*hp"
_MARKERS_PER_LINE = 5
# Past this ratio between the dearest member and the cheapest, cost is on a log scale.
_LOG_SCALE_RATIO = 25


def title(axes: Axes, group: JobGroup, what: str) -> None:
    label = group.label + (" (synthetic tasks)" if group.facts["synthetic"] else "")
    axes.set_title(f"{what}\n{_wrapped(label, 70)}", loc="left")


def legend(axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    height = sum(label.count("\n") + 1 for label in labels)
    size = 9 if height < 18 else 7
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), fontsize=size)


def _wrapped(label: str, width: int) -> str:
    return textwrap.fill(label.replace("+", "+ "), width, break_on_hyphens=False).replace("+ ", "+")


def _spare_colours(names: Iterable[str]) -> list[str]:
    """The palette's colours that none of these routers has in `_COLOURS`."""
    taken = {_COLOURS.get(name) for name in names}
    palette = [mpl.colormaps["tab10"](step) for step in range(10)]
    palette += [mpl.colormaps["tab20b"](step) for step in range(0, 20, 2)]
    return [colour for colour in map(to_hex, palette) if colour not in taken]


def _draw(axes: Axes, lines: Mapping[str, Sequence[Point]], log: bool = False) -> dict[str, Any]:
    """Draws the lines, equal ones once, and returns each line's colour."""
    alike: dict[bytes, list[str]] = {}
    for name, points in lines.items():
        alike.setdefault(np.round(points, 6).tobytes(), []).append(name)
    colours: dict[str, Any] = {}
    spare = cycle(_spare_colours(lines))
    for place, names in enumerate(alike.values()):
        x, y = np.array(lines[names[0]]).T
        spaced = np.geomspace if log else np.linspace
        fine = spaced(x[0], x[-1], _MARKERS_PER_LINE * len(alike) * 8 + 2)
        marks = fine[1 + 8 * place : -1 : 8 * len(alike)]
        along = np.union1d(fine, x)
        colour = _COLOURS.get(names[0]) or next(spare)
        colours |= dict.fromkeys(names, colour)
        axes.plot(
            along,
            np.interp(along, x, y),
            color=colour,
            linestyle=_DASHES.get(names[0], "-"),
            linewidth=1.3,
            marker=_MARKERS[place % len(_MARKERS)],
            markevery=along.searchsorted(marks).tolist(),
            markersize=5,
            label="\n= ".join(_wrapped(name, 40) for name in names),
        )
    return colours


def _hulls(group: JobGroup) -> dict[str, list[Point]]:
    """Each router's frontier: the upper convex hull of its (cost, accuracy) points."""
    models = group.table("models", "all").sort_values("cost", kind="stable")
    cheapest, dearest = (models["cost"].iloc[0], models["accuracy"].iloc[0]), models["cost"].max()
    return {
        str(router): frontier(list(zip(c["cost"], c["accuracy"], strict=True)), cheapest, dearest)
        for router, c in group.table("curves", "all").groupby("router", sort=False)
        if router not in ("smallest", "largest", "random")  # Each is one point.
    }


def _mark_models(axes: Axes, models: pd.DataFrame) -> None:
    """Plots each model alone as a numbered point, since names would overlap."""
    for place, row in enumerate(models.sort_values("cost").to_dict("records"), 1):
        point = row["cost"], row["accuracy"]
        axes.scatter(*point, s=120, color="white", edgecolor="black", linewidth=0.8, zorder=3)
        axes.annotate(str(place), point, ha="center", va="center_baseline", fontsize=7, zorder=4)
        axes.plot([], [], " ", label=f"{place}: {row['model']}")
    axes.margins(0.06)


def _is_wide(costs: pd.Series) -> bool:
    return bool(costs.max() > _LOG_SCALE_RATIO * costs.min() > 0)


def frontier_panel(axes: Axes, group: JobGroup) -> None:
    models, curves = group.table("models", "all"), group.table("curves", "all")
    colours = _draw(axes, _hulls(group), log := _is_wide(models["cost"]))
    for router, colour in (colours | {"random": _COLOURS["random"]}).items():
        if len(own := curves[curves["router"] == router]):
            label = router if router == "random" else None
            axes.scatter(own["cost"], own["accuracy"], s=7, color=colour, label=label)
    _mark_models(axes, models)
    axes.set(xlabel="mean cost of a query", ylabel="accuracy", xscale="log" if log else "linear")
    title(axes, group, "Accuracy against cost: small dots are values of α, lines their upper hull")
    legend(axes)


def pools_panel(axes: Axes, groups: Sequence[JobGroup]) -> None:
    """Each pool's best frontier. Dollars and compute are unscaled, as pools scale differently."""
    measures = {group.facts.get("cost_by", "fixed") for group in groups}
    measure = measures.pop() if len(measures) == 1 else "fixed"
    lines, singles = {}, []
    for group in groups:
        unit = group.facts["cost.unit"] if measure != "fixed" else 1
        own = group.table("models", "all")
        singles.append(own.assign(cost=unit * own["cost"]))
        if hulls := {name: hull for name, hull in _hulls(group).items() if name != "oracle"}:
            best = max(hulls, key=lambda n: aiq(hulls[n], hulls[n][0], hulls[n][-1][0]))
            lines[f"{group.label}, {best}"] = [(unit * x, y) for x, y in hulls[best]]
    models = pd.concat(singles).round({"accuracy": 6}).drop_duplicates(["model", "accuracy"])
    _draw(axes, lines, log := _is_wide(models["cost"]))
    _mark_models(axes, models)
    names = {"fixed": "mean cost", "compute": "parameters × tokens", "dollars": "dollars"}
    axes.set(xlabel=f"{names[measure]} for a query", ylabel="accuracy")
    axes.set_xscale("log" if log else "linear")
    axes.set_title("Each pool under its router with the highest curve", loc="left")
    legend(axes)


def utility_panel(axes: Axes, group: JobGroup) -> None:
    table = group.table("curves", "all").sort_values("alpha", kind="stable")
    curves = {str(router): curve for router, curve in table.groupby("router", sort=False)}
    points = {n: list(zip(c["alpha"], c["utility"], strict=True)) for n, c in curves.items()}
    for name, colour in _draw(axes, points).items():
        band = (curves[name][column] for column in ("alpha", "utility_low", "utility_high"))
        axes.fill_between(*band, color=colour, alpha=0.06, linewidth=0)
    axes.set(xlabel="α", ylabel=f"utility = {FORMULAS[group.facts['utility']]}")
    title(axes, group, "Utility against α, with 95% bands")
    legend(axes)
