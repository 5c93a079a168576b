"""A sweep's jobs in groups, each of which is one measurement and is reported as one pool."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from disrouter.artifacts.job import NAME_COLUMNS, FinishedJob
from disrouter.invocation import key_of
from disrouter.support.member_names import split_members

# Jobs that differ only in these are parts, or repeats, of one measurement.
_WITHIN_A_GROUP = ("alpha", "routers", "pool.use", "seed", "budget", "keep")


@dataclass(frozen=True)
class Selection:
    """The routers and the values of α that a report shows. Empty means all."""

    routers: Sequence[str] = ()
    alphas: Sequence[float] = ()

    def of(self, table: pd.DataFrame) -> pd.DataFrame:
        if self.routers and "router" in table:
            table = table[table["router"].isin(self.routers)]
        if self.alphas and "alpha" in table:
            table = table[table["alpha"].isin(self.alphas)]
        return table


@dataclass
class JobGroup:
    """The jobs of a sweep that differ only in α, their routers, their targets or their seed."""

    # The pool with the overrides that set this group apart; and, as one of several, its number.
    full_label: str
    jobs: list[FinishedJob]
    label: str = ""
    shown: Selection = Selection()
    _tables: dict[str, pd.DataFrame] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self.label = self.label or self.full_label

    @property
    def keyed(self) -> str:
        """Its number, if it has one, with what that stands for."""
        if self.label == self.full_label:
            return self.label
        return f"{self.label} = {self.full_label}"

    @property
    def facts(self) -> dict[str, Any]:
        return self.jobs[0].facts

    @property
    def score_name(self) -> str:
        return self.jobs[0].score_name

    @property
    def members(self) -> list[str]:
        return split_members(self.facts["pool"].partition(":")[2])

    @property
    def seeds(self) -> list[int]:
        return sorted({job.facts["seed"] for job in self.jobs})

    @property
    def notes(self) -> list[str]:
        """A sentence for each training that was skipped, or that is worse than its control."""
        notes = [note for job in self.jobs for note in job.facts.get("notes", [])]
        return list(dict.fromkeys(notes))

    def by_seed(self, name: str) -> pd.DataFrame:
        """The jobs' tables as one, with a seed column. Of duplicate rows, the later is kept."""
        if name not in self._tables:
            tables = [job.table(name).assign(seed=job.facts["seed"]) for job in self.jobs]
            with_rows = [table for table in tables if len(table)]
            joined = pd.concat(with_rows or tables, ignore_index=True)
            keys = None if name == "reliability" else [*_keys_of(joined), "seed"]
            self._tables[name] = joined.drop_duplicates(keys, keep="last")
        return self._tables[name]

    def table(self, name: str, scope: str | None = None) -> pd.DataFrame:
        """The jobs' tables as one, in which each number is the mean over seeds."""
        # A curve runs over values of α that are not the job's.
        shown = Selection(self.shown.routers) if name == "curves" else self.shown
        table = shown.of(self.by_seed(name))
        if scope and len(table):
            table = table[table["scope"] == scope]
        if name == "reliability" or not len(table) or len(self.seeds) == 1:
            return table[table["seed"] == self.seeds[0]].drop(columns="seed")
        repeats = table.drop(columns="seed").groupby(_keys_of(table), sort=False)
        means = repeats.mean(numeric_only=True).to_dict("series")
        return repeats.first().assign(**means).reset_index()


def group_jobs(jobs: Sequence[FinishedJob], shown: Selection | None = None) -> list[JobGroup]:
    shared = set.intersection(*(set(job.overrides) for job in jobs))
    alike: dict[tuple[str, str], list[FinishedJob]] = {}
    for job in jobs:
        words = [job.facts["pool"]]
        for override in job.overrides:
            if override not in shared and key_of(override) not in _WITHIN_A_GROUP:
                words.append(override)
        key = " ".join(words), job.facts["data.fingerprint"]
        alike.setdefault(key, []).append(job)

    labels = [label for label, _ in alike]
    groups = []
    for number, (label, fingerprint) in enumerate(alike, 1):
        full_label = f"{label} on {fingerprint}" if labels.count(label) > 1 else label
        short_label = f"pool {number}" if len(alike) > 1 else ""
        group = JobGroup(full_label, alike[label, fingerprint], short_label, shown or Selection())
        groups.append(group)
    return groups


def score_name_of(groups: Sequence[JobGroup]) -> str:
    """For text that is about all of these groups."""
    return " or ".join(sorted({group.score_name for group in groups}))


def _keys_of(table: pd.DataFrame) -> list[str]:
    return [name for name in (*NAME_COLUMNS, "alpha", "value", "repeat") if name in table]
