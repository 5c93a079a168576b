"""The paper's tables: each router's utility with its interval, by α and scope."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import pandas as pd

from disrouter.metrics.scopes import significance_mark
from disrouter.report import markdown
from disrouter.report.leaderboard import Leaderboard
from disrouter.report.listings import Listing, listing_of
from disrouter.types import GROUPS

_MARKS = "▲ and ▼: significantly above and below best_single. ?: not tested"
_LEGEND = (
    "Utility with its 95% interval, and in square brackets its spend, where known. Bold: the "
    f"best router but the oracle, and those not significantly below it. {_MARKS}."
)


@dataclass(frozen=True)
class Cell:
    """One router's result at one α and scope."""

    utility: float
    low: float
    high: float
    leading: bool  # Whether it is the best, or tied with the best.
    mark: str  # Against best_single.
    spend: float


# By router, α and scope.
Cells = dict[tuple[str, float, str], Cell]


def cells_of(leaderboard: Leaderboard) -> Cells:
    cells = {}
    lead = cache(leaderboard.lead)
    over_best_single = cache(leaderboard.over_best_single)
    marks = {"better": " ▲", "worse": " ▼", "untested": " ?"}
    for _, table in leaderboard.results.groupby(["alpha", "scope"]):
        rows = table.sort_values("router").to_dict("records")
        real = [row for row in rows if row["router"] != "oracle"]
        leader = max(real or rows, key=lambda row: row["utility"])["router"]
        for row in rows:
            router, alpha, scope = row["router"], row["alpha"], row["scope"]
            behind = lead(leader, alpha, router).get(scope)
            gain = over_best_single(router, alpha).get(scope)
            tied = router == leader or (
                behind is not None and significance_mark(behind.low, behind.high) == "tie"
            )
            cells[router, alpha, scope] = Cell(
                row["utility"],
                row["utility_low"],
                row["utility_high"],
                tied and router != "oracle",
                marks.get(gain.outcome, "") if gain else "",
                row["spend"],
            )
    return cells


def by_benchmark(leaderboard: Leaderboard, cells: Cells) -> Listing:
    """Empty where there is one benchmark, since that would repeat the ranked table."""
    scopes = [scope for scope in leaderboard.results["scope"].unique() if scope != "all"]
    if not set(GROUPS) <= {*scopes, "all"}:
        scopes = [scope for scope in scopes if scope not in GROUPS]
    ranked = leaderboard.overall.sort_values(["alpha", "utility"], ascending=[True, False])
    rows = []
    for router, alpha in ranked[["router", "alpha"]].to_numpy() if len(scopes) > 1 else []:
        row = {"router": router, "α": f"{alpha:g}"}
        for scope in scopes:
            cell = cells[router, alpha, scope]
            row[f"{scope} "] = f"{cell.utility:.3f}{cell.mark}"  # Apart from the two above.
        rows.append(row)
    return listing_of(f"Utility on each benchmark. {_MARKS}", rows)


def as_markdown(tables: Sequence[tuple[Leaderboard, Cells]]) -> str:
    """For each pool, a table over all benchmarks, and one each in and out of domain."""
    blocks = [_LEGEND]
    for leaderboard, cells in tables:
        results = leaderboard.results
        group = leaderboard.group
        alphas = sorted(results["alpha"].unique())
        notes = ", synthetic" if group.facts["synthetic"] else ""
        if len(group.seeds) > 1:
            notes += f", {len(group.seeds)} seeds"
        has_domains = set(GROUPS) <= set(results["scope"])
        for scope in ("all", "in_domain", "out_of_domain") if has_domains else ("all",):
            scored = results[results["scope"] == scope]
            means = scored.groupby("router")["utility"].mean()
            rows = [
                [
                    markdown.escaped(router),
                    *(_written(cells.get((router, a, scope))) for a in alphas),
                ]
                for router in means.sort_values(ascending=False, kind="stable").index
            ]
            title = f"{group.full_label}, {scope} ({scored['n'].iloc[0]:.0f} queries{notes})"
            blocks.append(
                "### " + markdown.escaped(f"{title}; utility = {leaderboard.formula_text}")
            )
            blocks.append(markdown.table(["router", *(f"α = {a:g}" for a in alphas)], rows))
        blocks += map(markdown.escaped, group.notes)
    return "\n\n".join(blocks) + "\n"


def _written(cell: Cell | None) -> str:
    if cell is None:
        return ""
    value = f"**{cell.utility:.3f}**" if cell.leading else f"{cell.utility:.3f}"
    spend = "" if pd.isna(cell.spend) else f" [{cell.spend:.2f}]"
    return f"{value} ({cell.low:.3f}, {cell.high:.3f}){cell.mark}{spend}"
