"""The paper-style table: routers down, α across."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from disrouter.report.job import JobGroup
from disrouter.report.terminal import FORMULAS
from disrouter.types import GROUPS

LEGEND = (
    "Utility with its 95% bootstrap interval. Bold: the best router but the oracle, and those tied "
    "with it by a paired bootstrap. ▲ and ▼: significantly above and below best_single."
)
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "α": r"$\alpha$",
    "−": "$-$",
    "·": r"$\cdot$",
    "<": "$<$",
    ">": "$>$",
}


@dataclass(frozen=True)
class Cell:
    utility: float
    low: float
    high: float
    leading: bool
    against_best_single: str

    @property
    def mark(self) -> str:
        return {"better": " ▲", "worse": " ▼"}.get(self.against_best_single, "")


@dataclass(frozen=True)
class PaperTable:
    title: str
    alphas: list[float]
    rows: dict[str, list[Cell | None]]


def paper_tables(groups: Sequence[JobGroup]) -> Iterator[PaperTable]:
    for group in groups:
        results, comparisons = group.table("results"), group.table("comparisons")
        split = set(GROUPS) <= set(results["scope"])
        for scope in ("all", "in_domain", "out_of_domain") if split else ("all",):
            scored, paired = (table[table["scope"] == scope] for table in (results, comparisons))
            columns = {
                a: _column(rows, paired[paired["alpha"] == a])
                for a, rows in scored.groupby("alpha")
            }
            order = (
                scored.groupby("router", sort=False)["utility"]
                .mean()
                .sort_values(ascending=False, kind="stable")
            )
            synthetic = ", synthetic" if group.facts["synthetic"] else ""
            yield PaperTable(
                f"{group.label}, {scope} ({scored['n'].iloc[0]} queries{synthetic}); "
                f"utility = {FORMULAS[group.facts['utility']]}",
                sorted(scored["alpha"].unique()),
                {
                    router: [column.get(router) for column in columns.values()]
                    for router in order.index
                },
            )


def _column(rows: pd.DataFrame, paired: pd.DataFrame) -> dict[str, Cell]:
    outcomes = dict(
        zip(zip(paired["router"], paired["against"], strict=True), paired["outcome"], strict=True)
    )
    real = rows[rows["router"] != "oracle"].sort_values("utility", ascending=False, kind="stable")
    leader = next(iter(real["router"]), None)

    def leads(router: str) -> bool:
        tied = "tie" in (outcomes.get((router, leader)), outcomes.get((leader, router)))
        return router != "oracle" and (router == leader or tied)

    return {
        row["router"]: Cell(
            row["utility"],
            row["utility_low"],
            row["utility_high"],
            leads(row["router"]),
            outcomes.get((row["router"], "best_single"), ""),
        )
        for row in rows.to_dict("records")
    }


def as_markdown(tables: Sequence[PaperTable]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*\[\]<>|&]|(?<!\w)_)", r"\\\1", text)

    def write(cell: Cell) -> str:
        value = f"**{cell.utility:.3f}**" if cell.leading else f"{cell.utility:.3f}"
        return f"{value} ({cell.low:.3f}, {cell.high:.3f}){cell.mark}"

    lines = [LEGEND]
    for table in tables:
        lines += ["", f"### {escape(table.title)}", ""]
        lines.append(f"| router | {' | '.join(f'α = {alpha:g}' for alpha in table.alphas)} |")
        lines.append("|---" * (len(table.alphas) + 1) + "|")
        for router, cells in table.rows.items():
            lines.append(
                f"| {escape(router)} | {' | '.join(write(c) if c else '' for c in cells)} |"
            )
    return "\n".join(lines) + "\n"


def as_latex(tables: Sequence[PaperTable]) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX_ESCAPES.get(c, f"\\{c}" if c in "&%$#_{}" else c) for c in text)

    marks = {"better": r"$\uparrow$", "worse": r"$\downarrow$"}

    def write(cell: Cell) -> str:
        value = rf"\mathbf{{{cell.utility:.3f}}}" if cell.leading else f"{cell.utility:.3f}"
        mark = marks.get(cell.against_best_single, "")
        return rf"${value}$ {{\scriptsize $({cell.low:.3f}, {cell.high:.3f})$}}{mark}"

    legend = escape(LEGEND).replace("▲", marks["better"]).replace("▼", marks["worse"])
    lines = [r"% Needs \usepackage{booktabs}."]
    for table in tables:
        lines += [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escape(table.title)}. {legend}}}",
            rf"\begin{{tabular}}{{{'l' * (len(table.alphas) + 1)}}}",
            r"\toprule",
            " & ".join(["Router", *(rf"$\alpha={alpha:g}$" for alpha in table.alphas)]) + r" \\",
            r"\midrule",
            *(
                " & ".join([escape(router), *(write(c) if c else "" for c in cells)]) + r" \\"
                for router, cells in table.rows.items()
            ),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"
