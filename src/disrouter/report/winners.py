"""The report's choices. They are made on held-out fitting rows, and only scored on the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from disrouter.metrics.scopes import Difference
from disrouter.report.leaderboard import Leaderboard

# Routers that have nothing to fit or serve, in the order in which equals are named.
SIMPLE = ("best_single", "smallest", "largest", "best_per_benchmark", "random")


@dataclass(frozen=True)
class Winner:
    """A pool and a router at one α, with its rows of results.csv and held_out.csv."""

    leaderboard: Leaderboard
    row: dict[Any, Any]
    held_out: dict[Any, Any]

    @property
    def lead(self) -> Difference | None:
        """Over its pool's best single model, on the evaluation rows."""
        if self.row["router"] == "best_single":
            return None
        return self.leaderboard.over_best_single(self.row["router"], self.row["alpha"]).get("all")

    @property
    def rank(self) -> tuple[float, ...]:
        """The one-standard-error rule, and then the simplest router and the smallest pool."""
        assured = self.held_out["utility"] - self.held_out["lead_error"]
        return -round(assured, 9), _complexity(self.row["router"]), self.row["pool"].count("+")


def winners(every: Sequence[Leaderboard]) -> Iterator[Winner]:
    """A winner for each α, among groups with the same `scale`. The oracle is left out."""
    comparable: dict[tuple[Any, ...], list[Winner]] = {}
    for leaderboard in every:
        overall = leaderboard.results.query("scope == 'all'").to_dict("records")
        scored = {(row["router"], row["alpha"]): row for row in overall}
        for row in leaderboard.group.table("held_out").to_dict("records"):
            if row["router"] != "oracle":
                entry = Winner(leaderboard, scored[row["router"], row["alpha"]], row)
                comparable.setdefault((*leaderboard.scale, row["alpha"]), []).append(entry)
    for _, entries in sorted(comparable.items()):
        yield min(entries, key=lambda entry: entry.rank)


def target_winner(rows: pd.DataFrame) -> dict[Any, Any] | None:
    """Of one target's rows of targets.csv, the best that is assured to meet it."""

    def rank(row: dict[Any, Any]) -> tuple[float, ...]:
        accuracy, cost = round(row["held_out_accuracy"], 9), round(row["held_out_cost"], 9)
        aims = (-accuracy, cost) if row["target"] == "budget" else (cost, -accuracy)
        return *aims, _complexity(row["router"])

    able = rows[(rows["assured"] == 1) & rows["held_out_cost"].notna()]
    return min(able.to_dict("records"), key=rank, default=None)


def _complexity(router: str) -> int:
    return SIMPLE.index(router) if router in SIMPLE else len(SIMPLE)
