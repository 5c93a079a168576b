"""The paper's tables, as Markdown and LaTeX: each router's utility by α and scope."""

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

LATEX_DOCUMENT = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs}
\begin{document}
\input{table}
\end{document}
"""
# In the order of a table's rows. Any other router comes after the baselines, under its name.
_PUBLISHED_NAMES = {
    "oracle": "Oracle",
    "smallest": "Smallest model",
    "largest": "Largest model",
    "random": "Random",
    "best_single": "Best single model",
    "best_per_benchmark": "Best model per benchmark",
    "routellm": "RouteLLM",
    "frugalgpt": "FrugalGPT",
    "automix": "AutoMix",
    "automix_free_check": "AutoMix (free check)",
    "forc": "FORC",
    "graphrouter": "GraphRouter",
    "knn": "kNN",
    "cluster": "Avengers-Pro",
    "prefill": "Prefill router",
}
_AGENTS = {"sft": "SFT", "rl": "RL", "logprob": "log-probability", "local": "local threshold"}
_DOMAINS = {"in_domain": "In domain", "out_of_domain": "Out of domain"}
# The columns of figures that fit across a page.
MOST_COLUMNS = 6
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
            router = row["router"]
            alpha = row["alpha"]
            scope = row["scope"]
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
            rows = []
            for router in means.sort_values(ascending=False, kind="stable").index:
                figures = [_written(cells.get((router, alpha, scope))) for alpha in alphas]
                rows.append([markdown.escaped(router), *figures])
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


def as_latex(pools: Sequence[tuple[Leaderboard, Cells]]) -> str:
    tables = []
    for number, (leaderboard, cells) in enumerate(pools, 1):
        label = f"tab:routing-{number}" if len(pools) > 1 else "tab:routing"
        tables.append(_latex_table(leaderboard, cells, label))
    # LaTeX fails on too many floats at once.
    return "% Needs \\usepackage{booktabs}.\n" + "\\clearpage\n".join(tables)


def columns_of(leaderboard: Leaderboard) -> list[tuple[str, float]]:
    """The scope and α of each column."""
    results = leaderboard.results
    scopes = list(_DOMAINS) if set(_DOMAINS) <= set(results["scope"]) else ["all"]
    return [(scope, alpha) for scope in scopes for alpha in sorted(results["alpha"].unique())]


def _latex_table(leaderboard: Leaderboard, cells: Cells, label: str) -> str:
    columns = columns_of(leaderboard)
    routers = leaderboard.group.shown.routers or sorted(
        set(leaderboard.results["router"]), key=_place
    )
    routers = [router for router in routers if router in set(leaderboard.results["router"])]
    rows = [[cells.get((router, alpha, scope)) for scope, alpha in columns] for router in routers]
    names = [_for_latex(_published_name(router)) for router in routers]
    headers = [(_DOMAINS.get(scope, ""), rf"$\alpha = {alpha:g}$") for scope, alpha in columns]
    frame = pd.DataFrame(rows, index=names, columns=pd.MultiIndex.from_tuples(headers))
    if columns[0][0] == "all":
        frame = frame.droplevel(0, axis="columns")
    styler = frame.style.format(_latex_cell, na_rep="")
    styler.set_table_styles([{"selector": "small", "props": ":"}])
    return str(
        styler.to_latex(
            column_format="l" + "c" * len(columns),
            position="htbp",
            position_float="centering",
            hrules=True,
            multicol_align="c",
            caption=_for_latex(_caption(leaderboard, cells, [scope for scope, _ in columns])),
            label=label,
        )
    )


def _published_name(router: str) -> str:
    if router.startswith("disrouter_"):
        kind = router.removeprefix("disrouter_")
        return f"DiSRouter ({_AGENTS.get(kind, kind.replace('_', ' '))})"
    return _PUBLISHED_NAMES.get(router, router)


def _place(router: str) -> tuple[bool, int, str]:
    known = [*_PUBLISHED_NAMES, "disrouter_sft", "disrouter_rl"]
    return (
        router.startswith("disrouter_"),
        known.index(router) if router in known else len(known),
        router,
    )


def _latex_cell(cell: Cell) -> str:
    utility = rf"\mathbf{{{cell.utility:.3f}}}" if cell.leading else f"{cell.utility:.3f}"
    interval = rf"\scriptsize $({cell.low:.3f}, {cell.high:.3f})$"
    lines = rf"${utility}${_for_latex(cell.mark)}\\[-2pt]{interval}"
    return rf"\begin{{tabular}}{{@{{}}c@{{}}}}{lines}\end{{tabular}}"


def _caption(leaderboard: Leaderboard, cells: Cells, scopes: Sequence[str]) -> str:
    group = leaderboard.group
    sizes = leaderboard.results.groupby("scope")["n"].first()
    counts = [
        f"{sizes[s]:,.0f} {_DOMAINS.get(s, '').lower()}".strip() for s in dict.fromkeys(scopes)
    ]
    facts = [f"queries: {', '.join(counts)}"]
    if group.facts["synthetic"]:
        facts.append("synthetic tasks")
    if len(group.seeds) > 1:
        facts.append(f"mean of {len(group.seeds)} seeds")
    if group.facts.get("reference"):
        facts.append(f"agreement is with {group.facts['reference']}")
    sentences = [
        f"Utility ({leaderboard.formula_text}) with its 95% interval,",
        f"on {group.full_label} ({'; '.join(facts)}).",
        "Bold: the best router but the oracle, and those not significantly below it.",
        "▲ and ▼: significantly above and below the best single model.",
    ]
    if any("?" in cell.mark for cell in cells.values()):
        sentences.append("?: not tested.")
    return " ".join(sentences + group.notes)


def _for_latex(text: str) -> str:
    """The text escaped for LaTeX. A character that pdflatex lacks is written as its code point."""
    return "".join(
        _ESCAPES.get(c, c if " " <= c <= "~" or c in _ACCENTED else f"(U{ord(c):04X})")
        for c in text
    )
