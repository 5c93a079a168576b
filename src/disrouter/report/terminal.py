"""The tables that a job prints."""

from collections.abc import Iterable, Sequence

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from disrouter.report.job import Job

FORMULAS = {"paper": "accuracy − α·cost", "blend": "α·accuracy + (1−α)·(1−cost)"}
_ASSESSMENT = {
    "auroc": "AUROC",
    "auroc_within": "within",
    "f1": "F1",
    "calibration_error": "cal. error",
    "answer_rate": "answers",
    "accuracy_when_answering": "then right",
    "forced_accuracy_change": "forced Δ",
}


def show(
    title: str, headers: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1
) -> None:
    """Prints plain text as a table. The first `labels` columns are aligned to the left."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for index, header in enumerate(headers):
        table.add_column(
            Text(header), justify="left" if index < labels else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 160
    console.print(Text(f"\n{title}", style="bold"), table)


def number(value: float, form: str = ".3f") -> str:
    return "" if pd.isna(value) else format(value, form)


def show_results(job: Job) -> None:
    results, details, comparisons = (job.table(n) for n in ("results", "details", "comparisons"))
    shares = [column for column in details if str(column).startswith("share.")]
    against = comparisons[comparisons["against"] == "best_single"]
    keys = ["router", "alpha", "scope"]
    rows = results.merge(details, on=keys).merge(against, on=keys, how="left")
    rows = rows[rows["scope"] == "all"]
    synthetic = ", synthetic tasks" if job.facts["synthetic"] else ""
    print(
        f"\n{job.facts['pool']}: {rows['n'].iloc[0]} queries{synthetic}; "
        f"utility = {FORMULAS[job.facts['utility']]}"
    )
    print(f"'answered by' is the % for {' / '.join(str(s).removeprefix('share.') for s in shares)}")
    for alpha, group in rows.groupby("alpha"):
        show(
            f"α = {alpha:g}",
            [
                "router",
                "utility",
                "95% interval",
                "vs best single",
                "accuracy",
                "cost",
                "spend",
                "answered by",
            ],
            [
                [
                    row["router"],
                    number(row["utility"]),
                    f"{row['utility_low']:.3f}..{row['utility_high']:.3f}",
                    ""
                    if pd.isna(row["outcome"])
                    else f"{row['difference']:+.3f} {row['outcome']:6}",
                    number(row["accuracy"]),
                    number(row["cost"]),
                    number(row["spend"], ".2f"),
                    "/".join(f"{100 * row[share]:.0f}" for share in shares),
                ]
                for row in group.sort_values("utility", ascending=False, kind="stable").to_dict(
                    "records"
                )
            ],
        )


def show_assessment(table: pd.DataFrame, title: str = "Self-assessment") -> None:
    if len(table):
        rows = table[table["scope"] == "all"].to_dict("records")
        cells = [
            [row["model"], row["agent"], *(number(row[c]) for c in _ASSESSMENT)] for row in rows
        ]
        show(title, ["model", "agent", *_ASSESSMENT.values()], cells, labels=2)
