"""The paper's tables as LaTeX that needs only booktabs."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count

from disrouter.report.paper_table import LEGEND, Cell, PaperTable

DOCUMENT = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs}
\begin{document}
\input{table}
\end{document}
"""
_ESCAPES = {
    **{sign: rf"\{sign}" for sign in "&%$#_{}"},
    **{sign: f"${sign}$" for sign in "<>|"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "[": "{[}",
    "+": r"+\allowbreak{}",
    "α": r"$\alpha$",
    "−": "$-$",
    "·": r"$\cdot$",
    "▲": r"$\uparrow$",
    "▼": r"$\downarrow$",
}
_ACCENTED = "àáâãäåçèéêëìíîïñòóôõöøùúûüýßÀÁÂÃÄÅÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜ"
# The columns that fit across a page; the floats between page breaks, as LaTeX fails on too many.
_COLUMNS, _FLOATS = 3, 12


def as_latex(overall: Sequence[PaperTable], by_benchmark: Sequence[PaperTable]) -> str:
    floats: list[str] = []
    for table in overall:
        floats += _floats(table, LEGEND, [""], _with_interval)
    for table in (*overall, *by_benchmark):
        floats += _floats(table, "", ["Acc.", "Cost", "Utility"], _side_by_side)
    breaks = (r"\clearpage" + "\n" if place % _FLOATS == 0 else "" for place in count(1))
    return "% Needs \\usepackage{booktabs}.\n" + "".join(map(str.__add__, floats, breaks))


def _floats(
    table: PaperTable, legend: str, parts: list[str], write: Callable[[Cell], list[str]]
) -> Iterator[str]:
    for start in range(0, len(table.columns), _COLUMNS):
        shown = slice(start, start + _COLUMNS)
        names, width = table.columns[shown], len(parts)
        heads = [rf"\multicolumn{{{width}}}{{c}}{{{_escaped(name)}}}" for name in names]
        lines = [
            r"\begin{table}[htbp]",
            r"\centering\small",
            rf"\caption{{{_escaped(f'{table.caption}. {legend}'.strip())}}}",
            rf"\begin{{tabular}}{{l{('r' if width > 1 else 'l') * width * len(names)}}}",
            r"\toprule",
            _row("Router", heads),
        ]
        if width > 1:
            lines.append(_row("", parts * len(names)))
        lines.append(r"\midrule")
        for router, cells in table.rows.items():
            written = [write(cell) if cell else [""] * width for cell in cells[shown]]
            lines.append(_row(router, list(chain.from_iterable(written))))
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
        yield "\n".join(lines) + "\n"


def _row(name: str, cells: Sequence[str]) -> str:
    return " & ".join([_escaped(name), *cells]) + r" \\"


def _utility(cell: Cell) -> str:
    return rf"$\mathbf{{{cell.utility:.3f}}}$" if cell.leading else f"${cell.utility:.3f}$"


def _with_interval(cell: Cell) -> list[str]:
    small = f"$({cell.low:.3f}, {cell.high:.3f})${_escaped(cell.mark + cell.spent)}"
    return [rf"{_utility(cell)} {{\scriptsize {small}}}"]


def _side_by_side(cell: Cell) -> list[str]:
    return [f"{cell.accuracy:.3f}", f"{cell.cost:.3f}", _utility(cell)]


def _escaped(text: str) -> str:
    """The text escaped for LaTeX. A character that pdflatex lacks is written as its code point."""
    return "".join(
        _ESCAPES.get(c, c if " " <= c <= "~" or c in _ACCENTED else f"(U{ord(c):04X})")
        for c in text
    )
