"""Small tables as text, which the terminal and the report both show. Each is None if empty."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from disrouter.measure import Measure
from disrouter.member_names import split_members
from disrouter.types import CAUSES, LOSSES

Row = Mapping[Any, Any]


@dataclass(frozen=True)
class Listing:
    """A small table whose cells are already text."""

    title: str
    headers: list[str]
    rows: list[list[str]]
    # This many columns, from the left, are names and not numbers.
    labels: int

    def worded(self, measure: Measure) -> "Listing":
        headers = list(map(measure.word, self.headers))
        return replace(self, title=measure.word(self.title), headers=headers)


def number(value: float, form: str = ".3f") -> str:
    return "" if pd.isna(value) else format(value, form)


def small(value: float) -> str:
    """Real prices span a thousandfold, so a low cost keeps its digits."""
    return number(value, ".3f" if value >= 0.1 or not value else "#.3g")


def _listing(
    title: str, table: pd.DataFrame, labels: int, columns: Mapping[str, Callable[[Row], str]]
) -> Listing | None:
    rows = [[write(row) for write in columns.values()] for row in table.to_dict("records")]
    filled = [place for place in range(len(columns)) if any(row[place] for row in rows)]
    headers = [list(columns)[place] for place in filled]
    rows = [[row[place] for place in filled] for row in rows]
    return Listing(title, headers, rows, labels) if rows else None


def _yes(share: float) -> str:
    return f"{share:.0%} of seeds" if 0 < share < 1 else "yes" if share else "no"


def _lead(row: Row, name: str) -> str:
    return f"{row[name]:+.3f} ({row['low']:+.3f}, {row['high']:+.3f})"


_SETTING: dict[str, Callable[[Row], str]] = {
    "α": lambda row: f"{row['alpha']:g}",
    "router": lambda row: row["router"],
}


def _assured(row: Row) -> str:
    """Whether the calibration rows showed that the target holds, at `target_confidence`."""
    if not pd.isna(needed := row.get("rows_needed", math.nan)):
        return f"needs about {needed:,.0f} rows"
    return "" if pd.isna(assured := row.get("assured", math.nan)) else _yes(assured)


def shares_of(row: Row) -> dict[str, float]:
    """Each member's share of the queries. Empty for a job from before these were recorded."""
    columns = [name for name in row if str(name).startswith("share.") and not pd.isna(row[name])]
    return {name.removeprefix("share."): row[name] for name in columns}


def in_shares(row: Row) -> str:
    return ", ".join(f"{member} {share:.0%}" for member, share in shares_of(row).items())


def targets(table: pd.DataFrame) -> Listing | None:
    def bounded(row: Row, name: str) -> str:
        return f"{small(row[name])} ({small(row[f'{name}_low'])}, {small(row[f'{name}_high'])})"

    return _listing(
        "Chosen on the calibration rows, and scored on the evaluation rows with 95% intervals",
        table,
        2,
        {
            "target": lambda row: f"{row['target']} {row['value']:g}",
            "router": lambda row: row["router"],
            "accuracy": lambda row: bounded(row, "accuracy"),
            "of the best": lambda row: f"{row['kept']:.1%}",
            "cost": lambda row: bounded(row, "cost"),
            "$ per 1,000": lambda row: small(1000 * row["cost_usd"]),
            "answered by": in_shares,
            "assured": _assured,
            "met": lambda row: _yes(row["met"]),
        },
    )


def seeds(table: pd.DataFrame) -> Listing | None:
    def spread(name: str) -> Callable[[Row], str]:
        return lambda row: f"{row[f'{name}_mean']:.3f} ± {row[f'{name}_sd']:.3f}"

    measures = {name: spread(name) for name in ("utility", "accuracy", "cost")}
    return _listing(
        "Mean ± standard deviation over seeds",
        table[table["seeds"] > 1].sort_values("alpha", kind="stable"),
        2,
        _SETTING | {"seeds": lambda row: str(row["seeds"])} | measures,
    )


def dollars(details: pd.DataFrame) -> Listing | None:
    if "cost_usd" not in details or details[["cost_usd", "tokens_in"]].isna().all(axis=None):
        return None
    return _listing(
        "Means for a query, rejections included",
        details,
        2,
        _SETTING
        | {
            "tokens read": lambda row: number(row["tokens_in"], ",.0f"),
            "tokens written": lambda row: number(row["tokens_out"], ",.1f"),
            "$ per 1,000 queries": lambda row: small(1000 * row["cost_usd"]),
        },
    )


def members(table: pd.DataFrame) -> Listing | None:
    return _listing(
        "The utility that the pool loses without each member, with its 95% interval",
        table,
        3,
        _SETTING
        | {
            "member": lambda row: row["model"],
            "worth": lambda row: _lead(row, "worth"),
            "keep": lambda row: _yes(row["kept"]),
        },
    )


def subsets(table: pd.DataFrame) -> Listing | None:
    return _listing(
        "The best subset by the calibration rows, scored on the evaluation rows",
        table.drop_duplicates([name for name in table if name != "seed"]) if len(table) else table,
        3,
        _SETTING
        | {
            "members": lambda row: ", ".join(split_members(row["members"])),
            "utility": lambda row: number(row["utility"]),
            "vs the whole pool": lambda row: _lead(row, "difference"),
        },
    )


def bounded(row: Row, name: str) -> str:
    """A column's value, with the interval in its `_low` and `_high` columns."""
    low, high = (row.get(f"{name}_{side}", math.nan) for side in ("low", "high"))
    interval = "" if pd.isna(low) else f" ({low:.2f}, {high:.2f})"
    return number(row.get(name, math.nan)) + interval


def assessment(table: pd.DataFrame) -> Listing | None:
    def plain(name: str) -> Callable[[Row], str]:
        return lambda row: number(row[name])

    return _listing(
        "How well each confidence predicts a right answer; control is the untrained verdict",
        table[table["scope"] == "all"] if len(table) else table,
        2,
        {
            "model": lambda row: row["model"],
            "agent": lambda row: row["agent"],
            "AUROC": plain("auroc"),
            "AUROC within benchmarks": lambda row: bounded(row, "auroc_within"),
            "AUROC of length alone": lambda row: bounded(row, "auroc_length"),
            "F1": plain("f1"),
            "calibration error": plain("calibration_error"),
            "answer rate": plain("answer_rate"),
            "accuracy when answering": plain("accuracy_when_answering"),
            "follows format": lambda row: number(row.get("follows_format", math.nan), ".1%"),
            "change in accuracy": plain("forced_accuracy_change"),
            "note": lambda row: "" if pd.isna(row.get("note")) else row["note"],
        },
    )


def losses(details: pd.DataFrame) -> Listing | None:
    def part(column: str) -> Callable[[Row], str]:
        return lambda row: number(row[column])

    if not (parts := loss_parts(details)):
        return None
    return _listing(
        "Utility lost against the oracle, much of which is the oracle's luck",
        details[details["router"] != "oracle"],
        2,
        _SETTING | {shown: part(column) for column, shown in parts.items()},
    )


def loss_parts(details: pd.DataFrame) -> dict[str, str]:
    """The columns that add up to the loss, with their names. Older jobs have fewer, or none."""
    first, wrong, last = (f"lost.{name}" for name in LOSSES)
    causes = [f"wrong.{name}" for name in CAUSES]
    columns = [first, *(causes if causes[0] in details else [wrong]), last]
    return {name: name.partition(".")[2].replace("_", " ") for name in columns if name in details}
