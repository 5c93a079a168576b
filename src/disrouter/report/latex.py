"""One LaTeX table for each pool, ready for a paper. It needs only booktabs."""

from collections.abc import Sequence

import pandas as pd

from disrouter.report.leaderboard import Leaderboard
from disrouter.report.paper_table import Cell, Cells

DOCUMENT = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs}
\begin{document}
\input{table}
\end{document}
"""
# In the order of a table's rows. Any other router comes after the baselines, under its own name.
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


def as_latex(pools: Sequence[tuple[Leaderboard, Cells]]) -> str:
    tables = []
    for number, (leaderboard, cells) in enumerate(pools, 1):
        label = f"tab:routing-{number}" if len(pools) > 1 else "tab:routing"
        tables.append(_table(leaderboard, cells, label))
    # LaTeX fails on too many floats at once.
    return "% Needs \\usepackage{booktabs}.\n" + "\\clearpage\n".join(tables)


def columns_of(leaderboard: Leaderboard) -> list[tuple[str, float]]:
    """The scope and α of each column."""
    results = leaderboard.results
    scopes = list(_DOMAINS) if set(_DOMAINS) <= set(results["scope"]) else ["all"]
    return [(scope, alpha) for scope in scopes for alpha in sorted(results["alpha"].unique())]


def _table(leaderboard: Leaderboard, cells: Cells, label: str) -> str:
    columns = columns_of(leaderboard)
    routers = leaderboard.group.shown.routers or sorted(
        set(leaderboard.results["router"]), key=_place
    )
    routers = [router for router in routers if router in set(leaderboard.results["router"])]
    frame = pd.DataFrame(
        [[cells.get((router, alpha, scope)) for scope, alpha in columns] for router in routers],
        index=[_escaped(_published_name(router)) for router in routers],
        columns=pd.MultiIndex.from_tuples(
            (_DOMAINS.get(scope, ""), rf"$\alpha = {alpha:g}$") for scope, alpha in columns
        ),
    )
    if columns[0][0] == "all":
        frame = frame.droplevel(0, axis="columns")
    styler = frame.style.format(_written, na_rep="")
    styler.set_table_styles([{"selector": "small", "props": ":"}])
    return str(
        styler.to_latex(
            column_format="l" + "c" * len(columns),
            position="htbp",
            position_float="centering",
            hrules=True,
            multicol_align="c",
            caption=_escaped(_caption(leaderboard, cells, [scope for scope, _ in columns])),
            label=label,
        )
    )


def _published_name(router: str) -> str:
    if (kind := router.removeprefix("disrouter_")) != router:
        return f"DiSRouter ({_AGENTS.get(kind, kind.replace('_', ' '))})"
    return _PUBLISHED_NAMES.get(router, router)


def _place(router: str) -> tuple[bool, int, str]:
    known = [*_PUBLISHED_NAMES, "disrouter_sft", "disrouter_rl"]
    return (
        router.startswith("disrouter_"),
        known.index(router) if router in known else len(known),
        router,
    )


def _written(cell: Cell) -> str:
    utility = rf"\mathbf{{{cell.utility:.3f}}}" if cell.leading else f"{cell.utility:.3f}"
    interval = rf"\scriptsize $({cell.low:.3f}, {cell.high:.3f})$"
    lines = rf"${utility}${_escaped(cell.mark)}\\[-2pt]{interval}"
    return rf"\begin{{tabular}}{{@{{}}c@{{}}}}{lines}\end{{tabular}}"


def _caption(leaderboard: Leaderboard, cells: Cells, scopes: Sequence[str]) -> str:
    group, sizes = leaderboard.group, leaderboard.results.groupby("scope")["n"].first()
    counts = [
        f"{sizes[s]:,.0f} {_DOMAINS.get(s, '').lower()}".strip() for s in dict.fromkeys(scopes)
    ]
    facts = [f"queries: {', '.join(counts)}"]
    if group.facts["synthetic"]:
        facts.append("synthetic tasks")
    if len(group.seeds) > 1:
        facts.append(f"mean of {len(group.seeds)} seeds")
    if reference := group.facts.get("reference"):
        facts.append(f"agreement is with {reference}")
    return " ".join(
        [
            f"Utility ({leaderboard.formula_text}) with its 95% interval,",
            f"on {group.full_label} ({'; '.join(facts)}).",
            "Bold: the best router but the oracle, and those not significantly below it.",
            "▲ and ▼: significantly above and below the best single model.",
            *(["?: not tested."] if any("?" in cell.mark for cell in cells.values()) else []),
            *group.notes,
        ]
    )


def _escaped(text: str) -> str:
    """The text escaped for LaTeX. A character that pdflatex lacks is written as its code point."""
    return "".join(
        _ESCAPES.get(c, c if " " <= c <= "~" or c in _ACCENTED else f"(U{ord(c):04X})")
        for c in text
    )
