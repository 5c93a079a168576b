"""The paper's tables: each router's utility with its interval."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import pandas as pd

from disrouter.metrics.scopes import outcome
from disrouter.report.leaderboard import Leaderboard
from disrouter.report.terminal import FORMULAS
from disrouter.types import GROUPS

LEGEND = (
    "Utility with its 95% interval, and in square brackets its spend, where known. Bold: the "
    "best router but the oracle, and those tied with it by a paired test. ▲ and ▼: significantly "
    "above and below best_single, corrected for the number of routers. ?: not tested, since it "
    "was fitted only once."
)


@dataclass(frozen=True)
class Cell:
    """One router's result at one α and scope."""

    utility: float
    low: float
    high: float
    leading: bool  # Whether it is the best, or tied with the best.
    against_best_single: str  # A `Difference.outcome`, or "" if they were not compared.
    spend: float

    @property
    def mark(self) -> str:
        return {"better": " ▲", "worse": " ▼", "untested": " ?"}.get(self.against_best_single, "")

    @property
    def spent(self) -> str:
        return "" if pd.isna(self.spend) else f" [{self.spend:.2f}]"


@dataclass(frozen=True)
class PaperTable:
    """A table with a row for each router, and a column for each α or each benchmark."""

    title: str
    columns: list[str]
    rows: dict[str, list[Cell | None]]
    # What a brief label in the title stands for, where the table is shown on its own.
    note: str = ""


def paper_tables(leaderboard: Leaderboard) -> tuple[list[PaperTable], list[PaperTable]]:
    """The overall tables (all, in and out of domain), and a table by benchmark for each α."""
    results, group = leaderboard.results, leaderboard.group
    cells = cells_of(leaderboard)
    alphas, scopes = sorted(results["alpha"].unique()), list(results["scope"].unique())
    notes = ", synthetic" if group.facts["synthetic"] else ""
    if len(group.seeds) > 1:
        notes += f", {len(group.seeds)} seeds"
    remarks = [note.removesuffix(".") for note in group.notes]

    def table(scope: str, name: str, across: dict[str, tuple[float, str]]) -> PaperTable:
        scored = results[results["scope"] == scope]
        means = scored.groupby("router")["utility"].mean()
        routers = map(str, means.sort_values(ascending=False, kind="stable").index)
        title = f"{leaderboard.label}, {name} ({scored['n'].iloc[0]:.0f} queries{notes})"
        formula = group.measure.word(FORMULAS[leaderboard.formula])
        title = ". ".join([f"{title}; utility = {formula}", *remarks])
        rows = {r: [cells.get((r, *place)) for place in across.values()] for r in routers}
        is_brief = group.label != group.full_label
        note = f"Here {group.label} stands for {group.full_label}" if is_brief else ""
        return PaperTable(title, list(across), rows, note)

    shown = ("all", "in_domain", "out_of_domain") if set(GROUPS) <= set(scopes) else ("all",)
    benchmarks = [scope for scope in scopes if scope not in GROUPS]
    return [table(s, s, {f"α = {a:g}": (a, s) for a in alphas}) for s in shown], [
        table("all", f"by benchmark at α = {a:g}", {name: (a, name) for name in benchmarks})
        for a in (alphas if len(benchmarks) > 1 else [])
    ]


def cells_of(leaderboard: Leaderboard) -> dict[tuple[str, float, str], Cell]:
    """By router, α and scope."""
    cells = {}
    lead, over = cache(leaderboard.lead), cache(leaderboard.over_best_single)
    for _, table in leaderboard.results.groupby(["alpha", "scope"]):
        rows = table.sort_values("router").to_dict("records")
        real = [row for row in rows if row["router"] != "oracle"]
        leader = max(real or rows, key=lambda row: row["utility"])["router"]
        for row in rows:
            router, alpha, scope = row["router"], row["alpha"], row["scope"]
            behind, gain = lead(leader, alpha, router).get(scope), over(router, alpha).get(scope)
            tied = router == leader or (
                behind is not None and outcome(behind.low, behind.high) == "tie"
            )
            cells[router, alpha, scope] = Cell(
                row["utility"],
                row["utility_low"],
                row["utility_high"],
                tied and router != "oracle",
                gain.outcome if gain else "",
                row["spend"],
            )
    return cells


def as_markdown(tables: Sequence[PaperTable]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*\[\]<>|&]|(?<!\w)_)", r"\\\1", text)

    def write(cell: Cell) -> str:
        value = f"**{cell.utility:.3f}**" if cell.leading else f"{cell.utility:.3f}"
        return f"{value} ({cell.low:.3f}, {cell.high:.3f}){cell.mark}{cell.spent}"

    lines = [LEGEND]
    for table in tables:
        lines += ["", f"### {escape(table.title)}", ""]
        lines += [f"{escape(table.note)}.", ""] if table.note else []
        lines.append(f"| router | {' | '.join(map(escape, table.columns))} |")
        lines.append("|---" * (len(table.columns) + 1) + "|")
        for router, cells in table.rows.items():
            written = " | ".join(write(cell) if cell else "" for cell in cells)
            lines.append(f"| {escape(router)} | {written} |")
    return "\n".join(lines) + "\n"
