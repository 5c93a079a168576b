"""The line charts, in which every marker is a measurement. Each panel returns its height."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

from disrouter.metrics.curves import Point, aiq, frontier
from disrouter.report.job import JobGroup, measure_of
from disrouter.report.leaderboard import FORMULAS
from disrouter.report.recommendations import Candidate
from disrouter.report.style import Badge, title, wrapped

_COLOURS = {
    "disrouter_calibrated": "#d62728",
    "disrouter_mesh": "#7b1fa2",
    "disrouter_relay": "#6d4c41",
    "disrouter_probe": "#ad1457",
    "disrouter_peek": "#0097a7",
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
_INCHES = 4.4
# Past this ratio between the dearest member and the cheapest, cost is on a log scale.
_LOG_SCALE_RATIO = 25


def _spare_colours(names: Iterable[str]) -> list[str]:
    """The palette's colours that none of these routers has in `_COLOURS`."""
    taken = {_COLOURS.get(name) for name in names}
    palette = [mpl.colormaps["tab10"](step) for step in range(10)]
    palette += [mpl.colormaps["tab20b"](step) for step in range(0, 20, 2)]
    return [colour for colour in map(to_hex, palette) if colour not in taken]


def _draw(
    axes: Axes, lines: Mapping[str, Sequence[Point]], measured: Mapping[str, Sequence[Point]]
) -> dict[str, Any]:
    """Draws the lines, equal ones once, with their measured points. Returns each line's colour."""
    alike: dict[bytes, list[str]] = {}
    for name, points in lines.items():
        alike.setdefault(np.round(points, 6).tobytes(), []).append(name)
    colours: dict[str, Any] = {}
    spare = cycle(_spare_colours(lines))
    for names, marker in zip(alike.values(), cycle(_MARKERS)):
        colour = _COLOURS.get(names[0]) or next(spare)
        colours |= dict.fromkeys(names, colour)
        line: Any = {"color": colour, "linestyle": _DASHES.get(names[0], "-"), "linewidth": 1.3}
        # Hollow, so that points which coincide can all be seen.
        mark: Any = {"marker": marker, "markersize": 5, "markerfacecolor": "none"}
        x, y = np.array(lines[names[0]]).T
        along = np.union1d(np.linspace(x[0], x[-1], 200), x)  # A mix is curved on a log scale.
        axes.plot(along, np.interp(along, x, y), **line)
        axes.plot(*np.array(measured[names[0]]).T, color=colour, linestyle="", **mark)
        axes.plot([], [], **line, **mark, label="\n= ".join(wrapped(name, 48) for name in names))
    return colours


def _points(group: JobGroup, x: str, y: str) -> dict[str, list[Point]]:
    curves = group.table("curves", "all").sort_values("alpha", kind="stable")
    routers = curves.groupby("router", sort=False)
    return {str(router): list(zip(own[x], own[y], strict=True)) for router, own in routers}


def _hulls(group: JobGroup) -> dict[str, list[Point]]:
    """Each router's frontier: the upper convex hull of its (cost, accuracy) points."""
    models = group.table("models", "all").sort_values("cost", kind="stable")
    cheapest, dearest = (models["cost"].iloc[0], models["accuracy"].iloc[0]), models["cost"].max()
    return {
        router: frontier(points, cheapest, dearest)
        for router, points in _points(group, "cost", "accuracy").items()
        if router not in ("smallest", "largest", "random")  # Each is one point.
    }


def _mark_models(axes: Axes, models: pd.DataFrame, badges: Mapping[str, Badge]) -> None:
    """Plots each model alone as a numbered point, since names would overlap."""
    for model, badge in badges.items():
        if len(own := models[models["model"] == model]):
            style: Any = {"edgecolor": "black", "linewidth": 0.8, "zorder": 3, "label": badge.label}
            axes.scatter(own["cost"], own["accuracy"], s=150, color=badge.colour, **style)
            for point in zip(own["cost"], own["accuracy"], strict=True):
                axes.annotate(str(badge.number), point, ha="center", va="center_baseline", zorder=4)
    axes.margins(0.06)
    is_wide = models["cost"].max() > _LOG_SCALE_RATIO * models["cost"].min() > 0
    axes.set_xscale("log" if is_wide else "linear")


def _mark_chosen(axes: Axes, points: Sequence[Point]) -> None:
    if points:
        star: Any = {
            "marker": "*",
            "s": 700,
            "facecolor": "none",
            "edgecolor": "black",
            "zorder": 2.5,
        }
        axes.scatter(*np.transpose(points), linewidth=0.9, label="recommended", **star)


def frontier_panel(
    axes: Axes, group: JobGroup, badges: Mapping[str, Badge], chosen: Sequence[Candidate]
) -> float:
    points = _points(group, "cost", "accuracy")
    _draw(axes, _hulls(group), points)
    if "random" in points:
        axes.plot(*points["random"][0], "x", color=_COLOURS["random"], label="random")
    _mark_chosen(axes, [(c.row["cost"], c.row["accuracy"]) for c in chosen if c.group is group])
    _mark_models(axes, group.table("models", "all"), badges)
    axes.set(xlabel="mean cost of a query", ylabel=group.measure.name)
    title(
        axes,
        group.measure.word(
            "Accuracy against cost: a marker for each α, and a line for their upper hull"
        ),
        group,
    )
    return _INCHES


def pools_panel(
    axes: Axes, groups: Sequence[JobGroup], badges: Mapping[str, Badge], chosen: Sequence[Candidate]
) -> float:
    """Each pool's best frontier. Dollars and compute are unscaled, as pools scale differently."""
    measures = {group.facts.get("cost_by", "fixed") for group in groups}
    measure = measures.pop() if len(measures) == 1 else "fixed"
    lines, points, singles, stars = {}, {}, [], []
    for group in groups:
        unit = group.facts["cost.unit"] if measure != "fixed" else 1
        own = group.table("models", "all")
        singles.append(own.assign(cost=unit * own["cost"]))
        stars += [(unit * c.row["cost"], c.row["accuracy"]) for c in chosen if c.group is group]
        if hulls := {name: hull for name, hull in _hulls(group).items() if name != "oracle"}:
            best = max(hulls, key=lambda n: aiq(hulls[n], hulls[n][0], hulls[n][-1][0]))
            name, measured = f"{best} on {group.keyed}", _points(group, "cost", "accuracy")[best]
            lines[name] = [(unit * x, y) for x, y in hulls[best]]
            points[name] = [(unit * x, y) for x, y in measured]
    _draw(axes, lines, points)
    _mark_chosen(axes, stars)
    models = pd.concat(singles).round({"accuracy": 6}).drop_duplicates(["model", "accuracy"])
    _mark_models(axes, models, badges)
    names = {"fixed": "mean cost", "compute": "parameters × tokens", "dollars": "dollars"}
    axes.set(xlabel=f"{names[measure]} for a query", ylabel=measure_of(groups).name)
    title(axes, "Each pool under its router with the highest curve")
    return _INCHES


def utility_panel(axes: Axes, group: JobGroup) -> float:
    points = _points(group, "alpha", "utility")
    low, high = (_points(group, "alpha", f"utility_{side}") for side in ("low", "high"))
    for name, colour in _draw(axes, points, points).items():
        (alphas, below), (_, above) = np.transpose(low[name]), np.transpose(high[name])
        axes.fill_between(alphas, below, above, color=colour, alpha=0.06, linewidth=0)
    axes.set(xlabel="α", ylabel=f"utility = {group.measure.word(FORMULAS[group.facts['utility']])}")
    title(axes, "Utility against α, with 95% bands", group)
    return _INCHES


def reliability_panels(
    groups: Sequence[JobGroup], badges: Mapping[str, Badge]
) -> Iterator[Callable[[Axes], float]]:
    """A reliability diagram (accuracy against confidence) for each model that has an agent."""
    drawn: list[pd.DataFrame] = []
    for group in groups:
        table = group.table("reliability")
        for model, rows in table.groupby("model", sort=False) if len(table) else []:
            rows, name = rows.reset_index(drop=True), badges[str(model)].label
            # An agent is the same in every pool, so it is drawn once.
            if not any(map(rows.equals, drawn)):
                again = any(own["model"][0] == model for own in drawn)
                drawn.append(rows)
                yield partial(_reliability, rows, f"{name} in {group.keyed}" if again else name)


def _reliability(rows: pd.DataFrame, name: str, axes: Axes) -> float:
    axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=1)
    for agent, bins in rows.groupby("agent", sort=False):
        x, y, main = bins["confidence"], bins["accuracy"], agent in ("calibrated", "recorded")
        (line,) = axes.plot(x, y, label=agent, linewidth=2.2 if main else 0.7)
        axes.scatter(x, y, s=3 + 150 * bins["n"] / bins["n"].sum(), color=line.get_color())
    axes.set(xlabel="confidence (a dot's area: its queries)", ylabel="share right")
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    title(axes, f"Reliability of {name}")
    return 3.6
