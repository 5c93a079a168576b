"""The figures of a job or a sweep, with one panel for each group of jobs."""

import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image

from disrouter.metrics.curves import Point, frontier
from disrouter.report.groups import JobGroup
from disrouter.report.recommendations import Candidate, Recommendation

# Draws on the axes, and returns the height that it needs in inches, without its legend. A panel is
# narrow, with its legend below, so that a phone can show it.
Panel = Callable[[Axes], float]
_COLUMNS = 2

PANEL_INCHES = 5.4
RC: Any = {
    "text.parse_math": False,
    "font.size": 10.5,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
_TITLE_CHARACTERS = 54
_COLUMN_CHARACTERS = 25
_LINE_INCHES = 0.22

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
# Past this ratio between the most expensive member and the cheapest, cost is on a log scale.
_LOG_SCALE_RATIO = 25

_NAME_CHARACTERS = 24


@dataclass(frozen=True)
class SavedFigure:
    """A PNG file that holds a grid of `count` equal panels."""

    path: Path
    count: int

    def panels(self) -> Iterator[bytes]:
        """Each as a separate PNG, so that a page can lay them out for its width."""
        rows, columns = _grid(self.count)
        with Image.open(self.path) as whole:
            width = whole.width // columns
            height = whole.height // rows
            for place in range(self.count):
                row, column = divmod(place, columns)
                left = column * width
                top = row * height
                png = BytesIO()
                whole.crop((left, top, left + width, top + height)).save(png, "png")
                yield png.getvalue()


def draw_figures(
    groups: Sequence[JobGroup], folder: Path, recommended: Sequence[Recommendation] | None = None
) -> list[SavedFigure]:
    """Saves the figures in `folder`. A report, which has recommendations, gets PDFs too."""
    folder.mkdir(parents=True, exist_ok=True)
    badges = badges_of(groups)
    chosen = [recommendation.chosen for recommendation in recommended or []]
    panels: dict[str, list[Panel]] = {
        "frontier": [partial(frontier_panel, group, badges, chosen) for group in groups],
        "who_answers": [partial(who_answers, group, badges) for group in groups],
        "reliability": list(reliability_panels(groups, badges)),
    }
    saved = []
    with mpl.rc_context(RC):
        for name, of_figure in panels.items():
            if not of_figure:
                continue
            path = folder / f"{name}.png"
            figure = _figure(of_figure, share_y=name == "frontier")
            figure.savefig(path, dpi=130)
            if recommended is not None:
                figure.savefig(path.with_suffix(".pdf"))
            saved.append(SavedFigure(path, len(of_figure)))
    return saved


def _figure(panels: Sequence[Panel], share_y: bool) -> Figure:
    rows, columns = _grid(len(panels))
    figure = Figure(layout="constrained")
    cells = figure.subfigures(rows, columns, squeeze=False, wspace=0, hspace=0).flat
    height = 0.0
    first = None
    for draw, cell in zip(panels, cells, strict=False):
        axes = cell.add_subplot(sharey=first if share_y else None)
        height = max(height, draw(axes) + add_legend(axes))
        first = first or axes
    figure.set_size_inches(PANEL_INCHES * columns, height * rows)
    return figure


def _grid(count: int) -> tuple[int, int]:
    columns = min(count, _COLUMNS)
    return math.ceil(count / columns), columns


class Badge(NamedTuple):
    """A model's number and colour, which are the same in every panel."""

    number: int
    colour: Any
    label: str


def badges_of(groups: Sequence[JobGroup]) -> dict[str, Badge]:
    """By model, cheapest first."""
    models = pd.concat(
        g.table("models", "all").assign(unit=g.facts.get("cost.unit", 1)) for g in groups
    )
    names = models["model"].iloc[(models["cost"] * models["unit"]).argsort(kind="stable")].unique()
    few = len(names) <= 8
    colours = mpl.colormaps["Set2"] if few else mpl.colormaps["turbo"].resampled(len(names) + 4)
    return {
        str(name): Badge(place + 1, colours(place if few else place + 2), f"{place + 1}: {name}")
        for place, name in enumerate(names)
    }


def wrapped(label: str, width: int) -> str:
    return textwrap.fill(label.replace("+", "+ "), width, break_on_hyphens=False).replace("+ ", "+")


def title(axes: Axes, what: str, group: JobGroup | None = None) -> None:
    lines = [what]
    if group:
        lines.append(group.keyed + (" (synthetic tasks)" if group.facts["synthetic"] else ""))
    text = "\n".join(wrapped(line, _TITLE_CHARACTERS) for line in lines)
    axes.figure.suptitle(text, x=0.02, ha="left", fontsize=11)


def add_legend(axes: Axes) -> float:
    """Returns the height that it takes, in inches."""
    handles, labels = axes.get_legend_handles_labels()
    if not labels:
        return 0.0
    lines = [line for label in labels for line in label.split("\n")]
    columns = 2 if max(map(len, lines)) <= _COLUMN_CHARACTERS else 1
    axes.figure.legend(handles, labels, loc="outside lower left", ncols=columns, columnspacing=1)
    return _LINE_INCHES * (len(lines) / columns + 1)


def _spare_colours(names: Iterable[str]) -> list[str]:
    """The palette's colours that none of these routers has in `_COLOURS`."""
    taken = {_COLOURS.get(name) for name in names}
    palette = [mpl.colormaps["tab10"](step) for step in range(10)]
    palette += [mpl.colormaps["tab20b"](step) for step in range(0, 20, 2)]
    return [colour for colour in map(to_hex, palette) if colour not in taken]


def _draw(
    axes: Axes, lines: Mapping[str, Sequence[Point]], measured: Mapping[str, Sequence[Point]]
) -> None:
    """Draws the lines, equal ones once, with their measured points."""
    alike: dict[bytes, list[str]] = {}
    for name, points in lines.items():
        alike.setdefault(np.round(points, 6).tobytes(), []).append(name)
    spare = cycle(_spare_colours(lines))
    for names, marker in zip(alike.values(), cycle(_MARKERS)):
        colour = _COLOURS.get(names[0]) or next(spare)
        line: Any = {"color": colour, "linestyle": _DASHES.get(names[0], "-"), "linewidth": 1.3}
        # Hollow, so that points which coincide can all be seen.
        mark: Any = {"marker": marker, "markersize": 5, "markerfacecolor": "none"}
        x, y = np.array(lines[names[0]]).T
        along = np.union1d(np.linspace(x[0], x[-1], 200), x)  # A mix is curved on a log scale.
        axes.plot(along, np.interp(along, x, y), **line)
        axes.plot(*np.array(measured[names[0]]).T, color=colour, linestyle="", **mark)
        axes.plot([], [], **line, **mark, label="\n= ".join(wrapped(name, 48) for name in names))


def _points(group: JobGroup) -> dict[str, list[Point]]:
    """Each router's cost and accuracy at each α."""
    curves = group.table("curves", "all").sort_values("alpha", kind="stable")
    points = {}
    for router, curve in curves.groupby("router", sort=False):
        points[str(router)] = list(zip(curve["cost"], curve["accuracy"], strict=True))
    return points


def _hulls(group: JobGroup) -> dict[str, list[Point]]:
    """Each router's frontier: the upper convex hull of its (cost, accuracy) points."""
    models = group.table("models", "all").sort_values("cost", kind="stable")
    cheapest = models["cost"].iloc[0], models["accuracy"].iloc[0]
    highest_cost = models["cost"].max()
    return {
        router: frontier(points, cheapest, highest_cost)
        for router, points in _points(group).items()
        if router not in ("smallest", "largest", "random")  # Each is one point.
    }


def _mark_models(axes: Axes, models: pd.DataFrame, badges: Mapping[str, Badge]) -> None:
    """Plots each model alone as a numbered point, since names would overlap."""
    for model, badge in badges.items():
        rows = models[models["model"] == model]
        if len(rows):
            style: Any = {"edgecolor": "black", "linewidth": 0.8, "zorder": 3, "label": badge.label}
            axes.scatter(rows["cost"], rows["accuracy"], s=150, color=badge.colour, **style)
            for point in zip(rows["cost"], rows["accuracy"], strict=True):
                axes.annotate(str(badge.number), point, ha="center", va="center_baseline", zorder=4)
    axes.margins(0.06)
    is_wide = models["cost"].max() > _LOG_SCALE_RATIO * models["cost"].min() > 0
    axes.set_xscale("log" if is_wide else "linear")


def frontier_panel(
    group: JobGroup, badges: Mapping[str, Badge], chosen: Sequence[Candidate], axes: Axes
) -> float:
    points = _points(group)
    _draw(axes, _hulls(group), points)
    if "random" in points:
        axes.plot(*points["random"][0], "x", color=_COLOURS["random"], label="random")
    stars = [(c.row["cost"], c.row["accuracy"]) for c in chosen if c.group is group]
    if stars:
        star: Any = {"marker": "*", "s": 700, "facecolor": "none", "edgecolor": "black"}
        axes.scatter(*np.transpose(stars), linewidth=0.9, zorder=2.5, label="recommended", **star)
    _mark_models(axes, group.table("models", "all"), badges)
    axes.set(xlabel="mean cost of a query", ylabel=group.score_name)
    what = "against cost: a marker for each α, and a line for their upper hull"
    title(axes, f"{group.score_name.capitalize()} {what}", group)
    return 4.4


def reliability_panels(
    groups: Sequence[JobGroup], badges: Mapping[str, Badge]
) -> Iterator[Callable[[Axes], float]]:
    """A reliability diagram (accuracy against confidence) for each model that has an agent."""
    drawn: list[pd.DataFrame] = []
    for group in groups:
        table = group.table("reliability")
        if not len(table):
            continue
        for model, rows in table.groupby("model", sort=False):
            rows = rows.reset_index(drop=True)
            name = badges[str(model)].label
            # An agent is the same in every pool, so it is drawn once.
            if not any(map(rows.equals, drawn)):
                again = any(earlier["model"][0] == model for earlier in drawn)
                drawn.append(rows)
                yield partial(_reliability, rows, f"{name} in {group.keyed}" if again else name)


def _reliability(rows: pd.DataFrame, name: str, axes: Axes) -> float:
    axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=1)
    for agent, bins in rows.groupby("agent", sort=False):
        x = bins["confidence"]
        y = bins["accuracy"]
        main = agent in ("calibrated", "recorded")
        (line,) = axes.plot(x, y, label=agent, linewidth=2.2 if main else 0.7)
        axes.scatter(x, y, s=3 + 150 * bins["n"] / bins["n"].sum(), color=line.get_color())
    axes.set(xlabel="confidence (a dot's area: its queries)", ylabel="share right")
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    title(axes, f"Reliability of {name}")
    return 3.6


def who_answers(group: JobGroup, badges: Mapping[str, Badge], axes: Axes) -> float:
    details = group.table("details", "all")
    varying = details[~details["router"].isin(["smallest", "largest", "random"])]
    details = (varying if len(varying) else details).sort_values("alpha", kind="stable")
    routers = list(details["router"].unique())
    alphas = list(details["alpha"].unique())
    step = 0.84 / len(alphas)
    within_router = details["alpha"].map(alphas.index) * step
    top = (details["router"].map(routers.index) + within_router - 0.42).to_numpy()
    left = np.zeros(len(details))
    bottom = top + 0.9 * step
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
    labels = [wrapped(name, _NAME_CHARACTERS) for name in routers]
    axes.set_yticks(range(len(routers)), labels)
    axes.set_ylim(len(routers) - 0.5, -0.5)
    lines = max(label.count("\n") + 1 for label in labels)
    return 1.8 + len(routers) * max(0.3, 0.07 * len(alphas), 0.19 * lines)
