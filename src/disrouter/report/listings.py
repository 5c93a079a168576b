"""Small tables as text, which the terminal and the report both show."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from disrouter.measure import Measure
from disrouter.types import CAUSES, LOSSES

Row = Mapping[Any, Any]


@dataclass(frozen=True)
class Listing:
    """A small table whose cells are already text. Its first column names its rows."""

    title: str
    headers: list[str]
    rows: list[list[str]]
    marked: int | None = None  # The row that is recommended.

    def worded(self, measure: Measure) -> "Listing":
        headers = list(map(measure.word, self.headers))
        return replace(self, title=measure.word(self.title), headers=headers)

    def is_words(self, column: int) -> bool:
        return not column or any(sign.isalpha() for row in self.rows for sign in row[column])


def listing_of(title: str, rows: Sequence[Mapping[str, str]]) -> Listing:
    """Each row has its cells by header. An empty column is left out."""
    headers = [header for header in rows[0] if any(row[header] for row in rows)] if rows else []
    return Listing(title, headers, [[row[header] for header in headers] for row in rows])


def number(value: float, form: str = ".3f") -> str:
    return "" if pd.isna(value) else format(value, form)


def small(value: float) -> str:
    """Real prices span a thousandfold, so a low cost keeps its digits."""
    return number(value, ".3f" if value >= 0.01 or not value else "#.3g")


def bounded(row: Row, name: str) -> str:
    """A column's value, with the interval in its `_low` and `_high` columns."""
    low, high = (row.get(f"{name}_{side}", math.nan) for side in ("low", "high"))
    interval = "" if pd.isna(low) else f" ({low:.2f}, {high:.2f})"
    return number(row.get(name, math.nan)) + interval


def shares_of(row: Row) -> dict[str, float]:
    """Each member's share of the queries. Empty for a job from before these were recorded."""
    columns = [name for name in row if str(name).startswith("share.") and not pd.isna(row[name])]
    return {name.removeprefix("share."): row[name] for name in columns}


def in_shares(row: Row) -> str:
    shares = shares_of(row).items()
    return ", ".join(f"{member} {share:.0%}" for member, share in shares if share)


def _setting(row: Row) -> dict[str, str]:
    return {"router": row["router"], "α": f"{row['alpha']:g}"}


def seeds(table: pd.DataFrame) -> Listing:
    names = ["utility", "accuracy", "cost"]
    varies = (table[[f"{name}_sd" for name in names]] > 0).any(axis="columns")
    rows = []
    for row in table[varies].sort_values("alpha", kind="stable").to_dict("records"):
        spreads = {n: f"{row[f'{n}_mean']:.3f} ± {row[f'{n}_sd']:.3f}" for n in names}
        rows.append(_setting(row) | spreads)
    return listing_of("Mean ± standard deviation over seeds, where a seed changes anything", rows)


def dollars(details: pd.DataFrame) -> Listing:
    rows = [
        _setting(row)
        | {
            "$ per 1,000 queries": small(1000 * row["cost_usd"]),
            "tokens read": number(row["tokens_in"], ",.0f"),
            "tokens written": number(row["tokens_out"], ",.1f"),
        }
        for row in details.to_dict("records")
        if not pd.isna(row.get("cost_usd"))
    ]
    return listing_of("Tokens are means for a query. Both include members that passed it on", rows)


def members(table: Sequence[Row]) -> Listing:
    rows = [
        {"member": row["model"]}
        | _setting(row)
        | {
            "worth": f"{row['worth']:+.3f} ({row['low']:+.3f}, {row['high']:+.3f})",
            "in the best subset": "yes" if row["kept"] >= 0.5 else "no",
        }
        for row in table
    ]
    title = (
        "A member's worth is the utility that the recommended router loses without it, with a "
        "95% interval. The best subset is chosen on the calibration rows"
    )
    return listing_of(title, rows)


def assessment(table: pd.DataFrame, in_full: bool = False) -> Listing:
    rows = []
    for row in table.to_dict("records"):
        if row["scope"] != "all":
            continue
        cells = {
            "agent": f"{row['model']}: {row['agent']}",
            "answer rate": number(row["answer_rate"], ".0%"),
            "AUROC": bounded(row, "auroc_within") or number(row["auroc"]),
            "follows format": number(row.get("follows_format", math.nan), ".1%"),
        }
        note = "" if pd.isna(row.get("note")) else row["note"]
        if in_full:
            cells |= {
                "AUROC of length": bounded(row, "auroc_length"),
                "calibration error": number(row["calibration_error"]),
                "accuracy when answering": number(row["accuracy_when_answering"]),
                "change in accuracy": number(row["forced_accuracy_change"], "+.3f"),
            }
        rows.append(cells | {"note": note})
    title = "How well each agent knows itself. An AUROC of 0.5 is guessing; control is untrained"
    return listing_of(title, rows)


def losses(details: pd.DataFrame, results: pd.DataFrame) -> Listing:
    """For the routers whose parts add up to their gap from the oracle."""
    first, wrong, last = (f"lost.{name}" for name in LOSSES)
    causes = [f"wrong.{name}" for name in CAUSES]
    # Older jobs have fewer parts, or none.
    parts = [first, *(causes if causes[0] in details else [wrong]), last]
    utilities = results.set_index(["router", "alpha"])["utility"].to_dict()
    rows = []
    for row in details.to_dict("records") if first in details else []:
        router, alpha = row["router"], row["alpha"]
        gap = utilities.get(("oracle", alpha), math.nan) - utilities[router, alpha]
        if router != "oracle" and abs(gap - sum(row[part] for part in parts)) < 1e-6:
            cells = {part.partition(".")[2].replace("_", " "): number(row[part]) for part in parts}
            rows.append(_setting(row) | {"gap": number(gap)} | cells)
    title = (
        "Each router's gap in utility from the oracle, much of which is the oracle's luck. Agents "
        "that write their own answers are left out, since the oracle has the untuned models'"
    )
    return listing_of(title, rows)
