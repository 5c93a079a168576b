"""One recommendation for each α, budget and keep, chosen on held-out fitting rows."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from disrouter.member_names import split_members
from disrouter.report.job import Job, JobGroup, Selection
from disrouter.report.leaderboard import Leaderboard
from disrouter.report.listings import shares_of

Row = dict[Any, Any]
SINGLE = "best_single"
# A router's held-out figure counts for this many standard errors less than it is.
_STANDARD_ERRORS = 2.0
# These know what no deployed router can: the outcomes, or the benchmark.
_TOLD_TOO_MUCH = ("oracle", "best_per_benchmark")
_IDENTITY = ["router", "members", "target", "value"]
_ROUTER_KEYS = ("router.", "rule=", "gamma=", "utility=", "safeguard=", "target_confidence=")
_TARGETS = ("alpha", "budget", "keep")


@dataclass(frozen=True)
class Candidate:
    """A row of a job's candidates.csv. `merit` is a mean over seeds, and `job` is the first."""

    group: JobGroup
    job: Job
    row: Row
    merit: float

    @property
    def members(self) -> list[str]:
        return split_members(self.row["members"])

    @property
    def is_subset(self) -> bool:
        return bool(self.row["members"] != self.row["pool"].partition(":")[2])

    @property
    def is_replay(self) -> bool:
        return bool(self.job.facts["prompt"] == "recorded")

    @property
    def rank(self) -> tuple[Any, ...]:
        """Of equals, a single model comes first, and then the fewest members."""
        simplicity = self.row["router"] != SINGLE, len(self.members)
        return self.row.get("assured") is False, -round(self.merit, 9), *simplicity


@dataclass(frozen=True)
class Recommendation:
    """The best candidate that can be served, and a better one that cannot, if there is one."""

    chosen: Candidate
    unservable: Candidate | None
    # The overrides that find the runs.
    tracking: Sequence[str]

    @property
    def command(self) -> str | None:
        row, chosen = self.chosen.row, self.chosen
        cheapest = float(chosen.job.facts["costs"].partition(",")[0])
        if chosen.is_replay or (row["target"] == "budget" and row["value"] < cheapest):
            return None
        words = [f"to=cascade-{row['target']}-{row['value']:g}", f"run={chosen.job.run_id}"]
        words += [f"router={row['router']}", f"{row['target']}={row['value']!r}"]
        if chosen.is_subset:
            words.append(f"pool.use=[{','.join(chosen.members)}]")
        return shlex.join(["disrouter", "export", *words, *self.tracking])

    @property
    def to_deploy(self) -> str | None:
        """For a replay, which has no models: the run that would have them."""
        chosen, row = self.chosen, self.chosen.row
        if not chosen.is_replay:
            return None
        every = split_members(row["pool"].partition(":")[2])
        costs = dict(zip(every, chosen.job.facts["costs"].split(", "), strict=False))
        names = {member: f"m{place}" for place, member in enumerate(chosen.members, 1)}
        words = [
            "data.file=QUESTIONS",
            *(f'+pool.members.{n}={{model:"{m}",cost:{costs.get(m)}}}' for m, n in names.items()),
            f"pool.use=[{','.join(names.values())}]",
            f"routers=[{row['router'] if row['servable'] else 'disrouter_mesh'}]",
            f"{row['target']}={row['value']!r}",
        ]
        words += [own for own in chosen.job.overrides if own.lstrip("+").startswith(_ROUTER_KEYS)]
        nearest = "" if row["servable"] else f"{row['router']} cannot be served; the mesh can. "
        return (
            f"{nearest}A replay has no models to export. With your questions, and each model's id "
            f"or folder, this run would: {shlex.join(['disrouter', 'run', *words])}"
        )

    def as_json(self) -> Row:
        chosen, row = self.chosen, self.chosen.row
        is_smaller_pool = chosen.is_subset and row["router"] != SINGLE
        pool = (
            f"{row['pool'].partition(':')[0]}:{row['members']}" if is_smaller_pool else row["pool"]
        )
        figures = ("accuracy", "cost", "utility", "assured", "met", "held_out")
        lead = {name: row[name] for name in ("against", "measure", "difference", "low", "high")}
        word = chosen.job.measure.word
        return (
            {row["target"]: row["value"], "run": chosen.job.run_id, "pool": pool}
            | {"router": row["router"], "members": chosen.members}
            | {word(n): row[n] for n in figures if not pd.isna(row.get(n, math.nan))}
            | ({"shares": shares_of(row)} if shares_of(row) else {})
            | {"vs_best_single": lead | {"measure": word(row["measure"])}, "command": self.command}
            | ({"to_deploy": self.to_deploy} if chosen.is_replay else {})
        )


def recommend(every: Sequence[Leaderboard], tracking: Sequence[str] = ()) -> list[Recommendation]:
    """Groups compete only where they have the same queries and the same scale of utility."""
    contests: dict[tuple[Any, ...], list[Candidate]] = {}
    for leaderboard in every:
        for own in _candidates(leaderboard.group):
            goal = _TARGETS.index(own.row["target"]), own.row["value"]
            contests.setdefault((*goal, *leaderboard.scale), []).append(own)
    found = []
    for _, rivals in sorted(contests.items()):
        if rivals[0].row["target"] == "keep":
            # A pool without the most accurate member has an easier target.
            most = max(own.row["held_out_best_accuracy"] for own in rivals)
            rivals = [own for own in rivals if own.row["held_out_best_accuracy"] == most]
        ranked = sorted(rivals, key=lambda own: own.rank)
        chosen = next(own for own in ranked if own.row["servable"] or own.is_replay)
        found.append(Recommendation(chosen, None if chosen is ranked[0] else ranked[0], tracking))
    return found


def _candidates(group: JobGroup) -> Iterator[Candidate]:
    repeats: dict[tuple[Any, ...], list[tuple[Job, Row]]] = {}
    for job in sorted(group.jobs, key=lambda job: job.facts["seed"]):
        for row in job.table("candidates").to_dict("records"):
            if row["router"] not in _TOLD_TOO_MUCH and _is_shown(row, group.shown):
                repeats.setdefault(tuple(row[name] for name in _IDENTITY), []).append((job, row))
    for own in repeats.values():
        yield Candidate(group, *own[0], sum(_merit(row) for _, row in own) / len(own))


def _is_shown(row: Row, shown: Selection) -> bool:
    """The single model always competes, and a target has no α."""
    router = not shown.routers or row["router"] in (SINGLE, *shown.routers)
    return router and (not shown.alphas or row["target"] != "alpha" or row["value"] in shown.alphas)


def _merit(row: Row) -> float:
    """Higher is better. The best single model has no error, so a router must clearly beat it."""
    figure = -row["held_out"] if row["target"] == "keep" else row["held_out"]
    return float(figure - _STANDARD_ERRORS * row["held_out_error"])
