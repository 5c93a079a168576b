"""Small tables as text, which the terminal and the report both show."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from disrouter.tasks.catalogue import BENCHMARKS
from disrouter.types import CAUSES, LOSSES

Row = Mapping[Any, Any]

# The utilities that the paper reports (arXiv:2510.19208), to set beside a run of its setting.
_COSTS = {"0.5B": 0.1, "1.5B": 0.2, "3B": 0.4, "7B": 0.7, "14B": 0.9}
_IN_DOMAIN = {
    "oracle": (0.87, 0.79, 0.70),
    "disrouter_rl": (0.73, 0.61, 0.52),
    "disrouter_sft": (0.72, 0.57, 0.43),
    "graphrouter": (0.68, 0.53, 0.45),
    "frugalgpt": (0.64, 0.52, 0.43),
    "forc": (0.65, 0.47, 0.37),
    "automix": (0.63, 0.29, 0.18),
    "routellm": (0.41, 0.36, 0.31),
    "random": (0.58, 0.44, 0.30),
    "largest": (0.67, 0.40, 0.13),
    "smallest": (0.36, 0.33, 0.30),
}
_OUT_OF_DOMAIN = {"oracle": 0.72, "disrouter_rl": 0.48, "frugalgpt": 0.42, "graphrouter": 0.39}
# By the sizes in the pool, and then by scope, α and router.
PUBLISHED: dict[tuple[str, ...], dict[tuple[str, float, str], float]] = {
    tuple(_COSTS): {
        ("in_domain", alpha, router): utilities[place]
        for place, alpha in enumerate((0.2, 0.5, 0.8))
        for router, utilities in _IN_DOMAIN.items()
    }
    | {("out_of_domain", 0.5, router): utility for router, utility in _OUT_OF_DOMAIN.items()},
    ("1.5B", "3B", "14B"): {("in_domain", 0.5, "disrouter_rl"): 0.60},
}


@dataclass(frozen=True)
class Listing:
    """A small table whose cells are already text. Its first column names its rows."""

    title: str
    headers: list[str]
    rows: list[list[str]]
    marked: int | None = None  # The row that is recommended.

    def is_words(self, column: int) -> bool:
        return not column or any(sign.isalpha() for row in self.rows for sign in row[column])


def listing_of(title: str, rows: Sequence[Mapping[str, str]]) -> Listing:
    """Each row has its cells by header. An empty column is left out."""
    if not rows:
        return Listing(title, [], [])
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    return Listing(title, headers, [[row[header] for header in headers] for row in rows])


def number(value: float, form: str = ".3f") -> str:
    return "" if pd.isna(value) else format(value, form)


def small(value: float) -> str:
    """Real prices span a thousandfold, so a low cost keeps its digits."""
    return number(value, ".3f" if value >= 0.01 or not value else "#.3g")


def bounded(row: Row, name: str, sign: str = "") -> str:
    """A column's value, with the interval in its `_low` and `_high` columns."""
    low = row.get(f"{name}_low", math.nan)
    high = row.get(f"{name}_high", math.nan)
    interval = "" if pd.isna(low) else f" ({low:{sign}.2f}, {high:{sign}.2f})"
    return number(row.get(name, math.nan), f"{sign}.3f") + interval


def shares_of(row: Row) -> dict[str, float]:
    """Each member's share of the queries. Empty for a job from before these were recorded."""
    columns = [name for name in row if str(name).startswith("share.") and not pd.isna(row[name])]
    return {name.removeprefix("share."): row[name] for name in columns}


def in_shares(row: Row) -> str:
    shares = shares_of(row).items()
    return ", ".join(f"{member} {share:.0%}" for member, share in shares if share)


def _setting(row: Row) -> dict[str, str]:
    return {"router": row["router"], "α": f"{row['alpha']:g}"}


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


def assessment(table: pd.DataFrame, score: str | None = None) -> Listing:
    """Given the score's name, it has the columns about that and about calibration too."""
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
        if score:
            cells |= {
                "AUROC of length": bounded(row, "auroc_length"),
                "calibration error": number(row["calibration_error"]),
                f"{score} when answering": number(row["accuracy_when_answering"]),
                f"change in {score}": number(row["forced_accuracy_change"], "+.3f"),
            }
        rows.append(cells | {"note": note})
    title = "How well each agent knows itself. An AUROC of 0.5 is guessing; control is untrained"
    return listing_of(title, rows)


def losses(details: pd.DataFrame, results: pd.DataFrame) -> Listing:
    """For the routers whose parts add up to their gap from the oracle."""
    first, wrong, last = (f"lost.{name}" for name in LOSSES)
    if first not in details:  # Older jobs have fewer parts, or none.
        details = details[:0]
    causes = [f"wrong.{name}" for name in CAUSES]
    parts = [first, *causes, last] if causes[0] in details else [first, wrong, last]
    utilities = results.set_index(["router", "alpha"])["utility"].to_dict()
    rows = []
    for row in details.to_dict("records"):
        router = row["router"]
        alpha = row["alpha"]
        gap = utilities.get(("oracle", alpha), math.nan) - utilities[router, alpha]
        if router != "oracle" and abs(gap - sum(row[part] for part in parts)) < 1e-6:
            cells = {part.partition(".")[2].replace("_", " "): number(row[part]) for part in parts}
            rows.append(_setting(row) | {"gap": number(gap)} | cells)
    title = (
        "Each router's gap in utility from the oracle, much of which is the oracle's luck. Agents "
        "that write their own answers are left out, since the oracle has the untuned models'"
    )
    return listing_of(title, rows)


def beside_published(facts: Mapping[str, Any], results: pd.DataFrame) -> Listing:
    """Our utilities beside the paper's. Empty unless the pool, tasks and utility are the same."""
    ours = {(r["scope"], r["alpha"], r["router"]): r for r in results.to_dict("records")}
    rows = []
    for (scope, alpha, router), theirs in _published_for(facts).items():
        row = ours.get((scope, alpha, router))
        if row is None:
            continue
        utility = f"{row['utility']:.3f} ({row['utility_low']:.3f}, {row['utility_high']:.3f})"
        difference = f"{row['utility'] - theirs:+.2f}"
        benchmarks = scope.replace("_", " ")
        rows.append([router, f"{alpha:g}", benchmarks, utility, f"{theirs:.2f}", difference])
    title = "Our utility, with its 95% interval, and the paper's, whose prompts and rows differ"
    headers = ["router", "α", "benchmarks", "ours", "published", "difference"]
    return Listing(title, headers, rows)


def _published_for(facts: Mapping[str, Any]) -> dict[tuple[str, float, str], float]:
    def under(prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): v for k, v in facts.items() if k.startswith(prefix)}

    setting = facts["utility"], facts.get("cost_by", "fixed"), facts.get("prompt")
    if setting != ("paper", "fixed", "cot") or "reference" in facts:
        return {}
    held_out = sorted(name for name, benchmark in BENCHMARKS.items() if not benchmark.train_splits)
    if set(under("scored_split.")) != set(BENCHMARKS) or facts.get("out_of_domain") != held_out:
        return {}
    # Each value is the model's name, then @, then its revision and precision.
    models = [fact.partition("@")[0] for fact in under("model.").values()]
    for sizes, figures in PUBLISHED.items():
        names = [f"Qwen/Qwen2.5-{size}-Instruct" for size in sizes]
        if models == names and facts["costs"] == ", ".join(f"{_COSTS[size]:g}" for size in sizes):
            return figures
    return {}
