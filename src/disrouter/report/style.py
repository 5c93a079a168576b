"""What all figures share. A panel is narrow, with its legend below, so that a phone can show it."""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes

from disrouter.report.job import JobGroup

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
_TITLE_CHARACTERS, _COLUMN_CHARACTERS = 54, 25
_LINE_INCHES = 0.22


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
