"""The figures of a job or a sweep, with one panel for each group of jobs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from disrouter.report import bars, lines
from disrouter.report.job import JobGroup
from disrouter.report.recommendations import Recommendation
from disrouter.report.style import PANEL_INCHES, RC, add_legend, badges_of

# Draws on the axes, and returns the height that it needs in inches, without its legend.
Panel = Callable[[Axes], float]
_COLUMNS = 2


@dataclass(frozen=True)
class SavedFigure:
    """A PNG file that holds a grid of `count` equal panels."""

    path: Path
    count: int

    def panels(self) -> Iterator[bytes]:
        """Each as a PNG of its own, so that a page can lay them out for its width."""
        rows, columns = _grid(self.count)
        with Image.open(self.path) as whole:
            width, height = whole.width // columns, whole.height // rows
            for row, column in (divmod(place, columns) for place in range(self.count)):
                left, top = column * width, row * height
                whole.crop((left, top, left + width, top + height)).save(png := BytesIO(), "png")
                yield png.getvalue()


def draw_figures(
    groups: Sequence[JobGroup], folder: Path, recommended: Sequence[Recommendation] | None = None
) -> list[SavedFigure]:
    """Saves the figures in `folder`. A report, which has recommendations, gets PDFs too."""
    folder.mkdir(parents=True, exist_ok=True)
    badges, chosen = badges_of(groups), [own.chosen for own in recommended or []]
    drawings = {
        "frontier": partial(lines.frontier_panel, badges=badges, chosen=chosen),
        "utility": partial(lines.utility_panel),
        "who_answers": partial(bars.who_answers, badges=badges),
    }
    panels: dict[str, list[Panel]] = {}
    if len(groups) > 1:
        panels["pools"] = [partial(lines.pools_panel, groups=groups, badges=badges, chosen=chosen)]
    panels |= {n: [partial(draw, group=group) for group in groups] for n, draw in drawings.items()}
    panels["reliability"] = list(lines.reliability_panels(groups, badges))
    saved = [SavedFigure(folder / f"{name}.png", len(own)) for name, own in panels.items() if own]
    with mpl.rc_context(RC):
        for own in saved:
            figure = _figure(panels[own.path.stem], own.path.stem in ("frontier", "utility"))
            figure.savefig(own.path, dpi=130)
            if recommended is not None:
                figure.savefig(own.path.with_suffix(".pdf"))
    return saved


def _figure(panels: Sequence[Panel], share_y: bool) -> Figure:
    (rows, columns), figure = _grid(len(panels)), Figure(layout="constrained")
    cells = figure.subfigures(rows, columns, squeeze=False, wspace=0, hspace=0).flat
    height, first = 0.0, None
    for draw, cell in zip(panels, cells, strict=False):
        axes = cell.add_subplot(sharey=first if share_y else None)
        height, first = max(height, draw(axes) + add_legend(axes)), first or axes
    figure.set_size_inches(PANEL_INCHES * columns, height * rows)
    return figure


def _grid(count: int) -> tuple[int, int]:
    columns = min(count, _COLUMNS)
    return math.ceil(count / columns), columns
