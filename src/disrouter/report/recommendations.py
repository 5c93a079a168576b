"""One recommendation for each α, budget and keep, chosen on held-out fitting rows."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from disrouter.artifacts.job import FinishedJob
from disrouter.artifacts.score_name import written_name
from disrouter.evaluation.candidates import SINGLE, held_out_figure, merit
from disrouter.report.groups import JobGroup
from disrouter.report.listings import Row, shares_of
from disrouter.support.member_names import split_members

# These know what no deployed router can: the outcomes, or the benchmark.
_TOLD_TOO_MUCH = ("oracle", "best_per_benchmark")
_IDENTITY = ["router", "members", "target", "value"]
_ROUTER_KEYS = ("router.", "rule=", "gamma=", "utility=", "safeguard=", "target_confidence=")


class Goal(NamedTuple):
    """What a choice is made for: a value of `alpha`, `budget` or `keep`."""

    target: str
    value: float

    def __str__(self) -> str:
        return f"{self.target.replace('alpha', 'α')}={self.value:g}"


@dataclass(frozen=True)
class Candidate:
    """A row of the first seed's candidates.csv, and that row with its means over seeds."""

    group: JobGroup
    job: FinishedJob
    row: Row
    means: Row

    @property
    def goal(self) -> Goal:
        return Goal(self.row["target"], self.row["value"])

    @property
    def members(self) -> list[str]:
        return split_members(self.row["members"])

    @property
    def is_subset(self) -> bool:
        return bool(self.row["members"] != self.row["pool"].partition(":")[2])

    @property
    def is_smaller_pool(self) -> bool:
        return self.is_subset and self.row["router"] != SINGLE

    @property
    def is_replay(self) -> bool:
        return bool(self.job.facts["prompt"] == "recorded")

    @property
    def is_assured(self) -> bool:
        return self.row.get("assured") is not False

    @property
    def held_out(self) -> float:
        """Higher is better."""
        return round(held_out_figure(self.means), 9)

    @property
    def rank(self) -> tuple[Any, ...]:
        """Of equals, a single model comes first, and then the fewest members."""
        is_router = self.row["router"] != SINGLE
        if not self.is_assured:
            # The nearest to a target is the cheapest member, or the most accurate one.
            return True, is_router, self.row["cost"]
        return False, -round(merit(self.means), 9), is_router, len(self.members)


@dataclass(frozen=True)
class Recommendation:
    """The candidate to use for a goal. It may be one that was set for a stricter target."""

    chosen: Candidate
    goal: Goal
    # The overrides that find the runs.
    tracking: Sequence[str]

    @property
    def command(self) -> str | None:
        chosen = self.chosen
        cheapest = float(chosen.job.facts["costs"].partition(",")[0])
        if chosen.is_replay or (chosen.goal.target == "budget" and chosen.goal.value < cheapest):
            return None
        words = self._export(chosen.row["router"])
        words.insert(3, f"run={chosen.job.run_id}")
        if chosen.is_subset:
            words.append(f"pool.use=[{','.join(chosen.members)}]")
        return shlex.join([*words, *self.tracking])

    @property
    def to_deploy(self) -> str | None:
        """For a replay, which has no models: a run that has them, and then its export."""
        chosen = self.chosen
        is_one_model = chosen.row["router"] == SINGLE and " and " not in chosen.row["against"]
        if not chosen.is_replay or is_one_model:
            return None
        facts = chosen.job.facts
        pool = split_members(facts["pool"].partition(":")[2])
        costs = dict(zip(pool, facts["costs"].split(", "), strict=False))
        names = {member: f"m{place}" for place, member in enumerate(chosen.members, 1)}
        router = chosen.row["router"] if chosen.row["servable"] else "disrouter_mesh"
        # `export` takes the latest run that has agents.
        trained = "disrouter_calibrated" if router == SINGLE else router
        export = self._export(router)
        run = ["disrouter", "run", "data.file=questions.csv"]
        for member, name in names.items():
            run.append(f'+pool.members.{name}={{model:"{member}",cost:{costs.get(member)}}}')
        run += [f"pool.use=[{','.join(names.values())}]", f"routers=[{trained}]", export[-1]]
        run += [word for word in chosen.job.overrides if word.lstrip("+").startswith(_ROUTER_KEYS)]
        if facts.get("reference") in names:
            run.append(f"reference={names[facts['reference']]}")
        return f"{shlex.join(run)} &&\n{shlex.join(export)}"

    def _export(self, router: str) -> list[str]:
        target, value = self.chosen.goal
        folder = f"cascade-{target}-{value:g}"
        return ["disrouter", "export", f"to={folder}", f"router={router}", f"{target}={value!r}"]

    def as_json(self) -> dict[str, Any]:
        chosen = self.chosen
        row = chosen.row
        score = chosen.job.score_name
        fields = {self.goal.target: self.goal.value, "run": chosen.job.run_id, "pool": row["pool"]}
        if chosen.is_smaller_pool:
            fields["pool"] = f"{row['pool'].partition(':')[0]}:{row['members']}"
        fields |= {"router": row["router"], "members": chosen.members}
        if chosen.goal != self.goal:
            fields["set_for"] = chosen.goal.value
        for name in ("accuracy", "cost", "utility", "assured", "met", "held_out"):
            if not pd.isna(row.get(name, math.nan)):
                fields[written_name(name, score)] = row[name]
        if shares_of(row):
            fields["shares"] = shares_of(row)
        lead = {name: row[name] for name in ("against", "measure", "difference", "low", "high")}
        fields["vs_best_single"] = lead | {"measure": written_name(row["measure"], score)}
        fields["command"] = self.command
        if chosen.is_replay:
            fields["to_deploy"] = self.to_deploy
        return fields


def candidates_of(groups: Sequence[JobGroup]) -> list[Candidate]:
    """Those that compete, among groups with the same queries and the same scale of utility."""
    found = [candidate for group in groups for candidate in _candidates(group)]
    most = max((candidate.row["held_out_best_accuracy"] for candidate in found), default=0)
    # A pool without the most accurate member has an easier accuracy to keep.
    return [c for c in found if c.goal.target != "keep" or c.row["held_out_best_accuracy"] == most]


def recommend(
    candidates: Sequence[Candidate], tracking: Sequence[str] = ()
) -> dict[Goal, Recommendation]:
    """What meets a strict target meets a looser one, so a looser one never gets a worse choice."""
    # Agreement flatters the reference, and α would trade against that.
    offered = [c for c in candidates if c.goal.target != "alpha" or "reference" not in c.job.facts]
    offered = [c for c in offered if c.row["servable"] or c.is_replay]
    goals = {candidate.goal for candidate in offered}
    recommended = {}
    stricter: dict[str, Candidate] = {}
    for goal in sorted(goals, key=lambda g: -g.value if g.target == "keep" else g.value):
        chosen = min((c for c in offered if c.goal == goal), key=lambda c: c.rank)
        if goal.target in stricter and stricter[goal.target].held_out > chosen.held_out:
            chosen = stricter[goal.target]
        if goal.target != "alpha" and chosen.is_assured:
            stricter[goal.target] = chosen
        recommended[goal] = Recommendation(chosen, goal, tracking)
    return recommended


def _candidates(group: JobGroup) -> list[Candidate]:
    repeats: dict[tuple[Any, ...], list[tuple[FinishedJob, Row]]] = {}
    for job in sorted(group.jobs, key=lambda job: job.facts["seed"]):
        for row in job.table("candidates").to_dict("records"):
            # The single model always competes.
            is_shown = row["router"] in (SINGLE, *(group.shown.routers or [row["router"]]))
            if row["target"] == "alpha" and group.shown.alphas:
                is_shown &= row["value"] in group.shown.alphas
            if is_shown and row["router"] not in _TOLD_TOO_MUCH:
                repeats.setdefault(tuple(row[name] for name in _IDENTITY), []).append((job, row))
    found = []
    for seeds in repeats.values():
        job, first = seeds[0]
        means = pd.DataFrame([row for _, row in seeds]).mean(numeric_only=True)
        found.append(Candidate(group, job, first, {**first, **means.to_dict()}))
    return found
