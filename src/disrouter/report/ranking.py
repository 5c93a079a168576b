"""The ranked table: for each α or target, every pool's routers in order, with one recommended.

MLflow, the terminal and the report all show these. Their figures are means over seeds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from disrouter.evaluation.candidates import SINGLE
from disrouter.report.groups import JobGroup
from disrouter.report.leaderboard import Leaderboard
from disrouter.report.listings import Listing, Row, listing_of, number, small
from disrouter.report.recommendations import (
    Candidate,
    Goal,
    Recommendation,
    candidates_of,
    recommend,
)

# By target: the figure that ranks, and whether more of it is better.
_RANKED_BY = {"alpha": ("utility", 1), "budget": ("accuracy", 1), "keep": ("cost", -1)}
_MARKS = {"tie": "not significant", "untested": "not tested"}
_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class Entry:
    """A row of the table: one router on one pool. It has a `candidate` if it could be chosen."""

    group: JobGroup
    figures: Row
    candidate: Candidate | None
    # What sets it apart from that router's usual row.
    remark: str = ""

    @property
    def router(self) -> str:
        return str(self.figures["router"])

    @property
    def name(self) -> str:
        remark = "a bound" if self.router == "oracle" else self.remark
        return f"{self.router} ({remark})" if remark else self.router

    def figure(self, name: str) -> float:
        return float(self.figures.get(name, math.nan))

    @property
    def lead(self) -> str:
        """Over its pool's best single model, with one judgement: a mark, or else an interval."""
        if self.router in ("oracle", SINGLE) or math.isnan(self.figure("difference")):
            return ""
        judgement = f"({self.figure('low'):+z.3f}, {self.figure('high'):+z.3f})"
        if "mark" in self.figures:
            mark = str(self.figures["mark"])
            judgement = _MARKS.get(mark, mark)
        return f"{self.figure('difference'):+z.3f} {judgement}"


@dataclass(frozen=True)
class Ranking:
    """The entries for one goal, best first by the evaluation rows."""

    goal: Goal
    entries: list[Entry]
    recommendation: Recommendation | None
    # Whether the sweep has several pools, or several settings of one.
    has_pools: bool

    @property
    def recommended(self) -> Entry | None:
        if self.recommendation is None:
            return None
        return next(e for e in self.entries if e.candidate is self.recommendation.chosen)

    def place(self, entry: Entry) -> tuple[bool, float]:
        """Lower is better. Whatever misses the target comes last."""
        name, sign = _RANKED_BY[self.goal.target]
        return self.misses(entry), round(-sign * entry.figure(name), 9)

    @cached_property
    def most_accurate(self) -> Row:
        """The member to which `keep` refers, with its accuracy."""
        models = pd.concat(entry.group.table("models", "all") for entry in self.entries)
        return dict(max(models.to_dict("records"), key=lambda row: row["accuracy"]))

    def misses(self, entry: Entry) -> bool:
        target, value = self.goal
        if target == "keep":
            least = value * float(self.most_accurate["accuracy"])
            return entry.figure("accuracy") < least - _ROUNDING
        return target == "budget" and entry.figure("cost") > value + _ROUNDING

    def listing(self) -> Listing:
        """Pools on which a router does exactly alike share a row."""
        alike: dict[tuple[tuple[str, str], ...], list[Entry]] = {}
        for entry in self.entries:
            alike.setdefault(tuple(self._cells(entry).items()), []).append(entry)
        rows: list[dict[str, str]] = []
        marked = None
        for cells, entries in alike.items():
            row = dict(cells)
            if self.has_pools:
                row["pool"] = ", ".join(e.group.label.removeprefix("pool ") for e in entries)
            if self.recommended in entries:
                marked = len(rows)
            rows.append(row)
        return replace(listing_of(str(self.goal), rows), marked=marked)

    def _cells(self, entry: Entry) -> dict[str, str]:
        score = self.entries[0].group.score_name
        cells = {
            "router": entry.name,
            "pool": "",
            "utility": number(entry.figure("utility")),
            score: number(entry.figure("accuracy")),
            "cost": small(entry.figure("cost")),
            "$ per 1,000": "",
        }
        if entry.group.facts.get("cost_by") == "dollars":
            cells["$ per 1,000"] = small(1000 * entry.figure("cost_usd"))
        if self.goal.target != "alpha":
            cells["target"] = "missed" if self.misses(entry) else "met"
            ranked_by = score if self.goal.target == "budget" else "cost"
            cells[f"{ranked_by} vs best single"] = entry.lead
            shares = [entry.figure(f"share.{member}") for member in entry.group.members]
            percents = filter(None, (number(100 * share, ".0f") for share in shares))
            return cells | {"% by member": "/".join(percents)}
        bounds = [number(entry.figure(f"utility_{side}")) for side in ("low", "high")]
        cells["spend"] = number(entry.figure("spend"), ".2f")
        cells["utility, 95%"] = "..".join(filter(None, bounds))
        return cells | {"vs best single": entry.lead}


def rank(leaderboards: Sequence[Leaderboard], tracking: Sequence[str] = ()) -> list[Ranking]:
    """Pools share a table only where they have the same queries and the same scale of utility."""
    has_pools = len(leaderboards) > 1
    by_scale: dict[Any, list[Leaderboard]] = {}
    for leaderboard in leaderboards:
        by_scale.setdefault(has_pools and leaderboard.scale, []).append(leaderboard)
    rankings = []
    for rivals in by_scale.values():
        candidates = candidates_of([leaderboard.group for leaderboard in rivals])
        recommended = recommend(candidates, tracking)
        by_goal: dict[Goal, list[Entry]] = {}
        for leaderboard in rivals:
            for goal, entry in _entries(leaderboard, candidates):
                by_goal.setdefault(goal, []).append(entry)
        for goal, entries in by_goal.items():
            rankings.append(_ranked(goal, entries, recommended.get(goal), has_pools))
    order = list(_RANKED_BY)
    return sorted(rankings, key=lambda r: (not r.recommendation, order.index(r.goal[0]), r.goal))


def _ranked(
    goal: Goal, entries: list[Entry], recommendation: Recommendation | None, has_pools: bool
) -> Ranking:
    chosen = recommendation.chosen if recommendation else None
    if chosen and chosen.goal != goal:
        # Its lead is over the stricter target's single model, so it is not shown here.
        figures = {**chosen.means, "difference": math.nan}
        entries.append(Entry(chosen.group, figures, chosen, f"at {chosen.goal}"))
    elif chosen and chosen.is_smaller_pool:
        entries.append(Entry(chosen.group, chosen.means, chosen, "subset"))
    # Of equals, the bound comes first, then the choice, then the line to beat.
    entries.sort(
        key=lambda e: (e.router != "oracle", e.candidate is not chosen, e.router != SINGLE)
    )
    ranking = Ranking(goal, entries, recommendation, has_pools)
    return replace(ranking, entries=sorted(entries, key=ranking.place))


def _entries(leaderboard: Leaderboard, candidates: Sequence[Candidate]) -> list[tuple[Goal, Entry]]:
    """A pool's routers at each goal. Its best single model is there even if it was not named."""
    group = leaderboard.group
    offered = {
        (candidate.goal, candidate.row["router"]): candidate
        for candidate in candidates
        if candidate.group is group and not candidate.is_smaller_pool
    }
    figures = {key: dict(candidate.means) for key, candidate in offered.items()}
    offered_goals = {goal for goal, _ in offered}
    for row in group.table("targets").to_dict("records"):
        goal = Goal(row["target"], row["value"])
        if goal in offered_goals or not candidates:
            figures.setdefault((goal, row["router"]), {}).update(row)
    for row in leaderboard.overall.to_dict("records"):
        lead = leaderboard.over_best_single(row["router"], row["alpha"]).get("all")
        if lead:
            row |= {"difference": lead.difference, "mark": lead.outcome}
        figures.setdefault((Goal("alpha", row["alpha"]), row["router"]), {}).update(row)
    return [(key[0], Entry(group, row, offered.get(key))) for key, row in figures.items()]
