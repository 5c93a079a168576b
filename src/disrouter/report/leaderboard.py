"""Compares routers across jobs: queries are paired by id, and seeds are repeats."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from disrouter.metrics.refit_table import RefitTable
from disrouter.metrics.scopes import Difference, Scopes
from disrouter.metrics.utility import Weights
from disrouter.report.groups import JobGroup
from disrouter.support.hashing import digest

_FORMULAS = {"paper": "{score} − α·cost", "blend": "α·{score} + (1−α)·(1−cost)"}
_READ = ["router", "alpha", "benchmark", "query_id", "passage", "correct", "cost"]


class Leaderboard:
    """The routers of one group of jobs, with each one's utility on each query, for paired tests."""

    def __init__(self, group: JobGroup) -> None:
        self.group = group
        self.formula = group.facts["utility"]
        self.formula_text = _FORMULAS[self.formula].format(score=group.score_name)

    @cached_property
    def utilities(self) -> dict[tuple[str, float], dict[int, np.ndarray]]:
        """By router and α, then by seed."""
        found: dict[tuple[str, float], dict[int, np.ndarray]] = {}
        for job in self.group.jobs:
            for key, rows in job.rows("decisions", _READ).groupby(["router", "alpha"], sort=False):
                alpha = float(str(key[1]))
                rows = rows.sort_values(["benchmark", "query_id"])
                earned = Weights.of(self.formula, alpha).utility(rows["correct"], rows["cost"])
                found.setdefault((str(key[0]), alpha), {})[job.facts["seed"]] = earned.to_numpy()
        return found

    @cached_property
    def _queries(self) -> pd.DataFrame:
        rows = self.group.jobs[-1].rows("decisions", _READ)
        _, first = next(iter(rows.groupby(["router", "alpha"], sort=False)))
        return first.sort_values(["benchmark", "query_id"])

    @cached_property
    def scopes(self) -> Scopes:
        queries = self._queries
        listed = self.group.facts.get("out_of_domain")
        if listed is None:  # Format 1 did not record this. Trust the guess where row counts agree.
            listed = ["squad", "hellaswag", "headqa"]
        return Scopes(queries["benchmark"], listed, queries.get("passage", queries["query_id"]))

    @cached_property
    def _trusted_scopes(self) -> set[str]:
        return {
            row["scope"]
            for row in self.group.table("results").to_dict("records")
            if len(self.scopes.rows.get(row["scope"], ())) == row["n"]
        }

    @cached_property
    def refits(self) -> RefitTable:
        return RefitTable(self.group.by_seed("refits"))

    @cached_property
    def scale(self) -> tuple[Any, ...]:
        """A key that is equal for groups with the same queries and the same scale of utility."""
        facts = self.group.facts
        ids = digest(self._queries["query_id"].tolist())
        return self.formula, facts["data.fingerprint.evaluation"], ids, facts.get("cost.unit", 0)

    @cached_property
    def results(self) -> pd.DataFrame:
        """The results table: means over seeds, with intervals over both seeds and rows."""
        table = self.group.table("results")
        if len(self.group.seeds) == 1:
            return table
        bounds = {}
        for (router, alpha), by_seed in self.utilities.items():
            if not _varies(by_seed):
                continue
            utilities = np.stack(list(by_seed.values()))
            spread = self.refits.spread(router, alpha)
            for scope, found in self.scopes.paired(utilities, 0, spread).items():
                # Where all rows score alike under every seed, a job's interval allows for others.
                if found.high - found.low > 1e-9:
                    bounds[router, alpha, scope] = found.low, found.high
        intervals = []
        for row in table.to_dict("records"):
            of_the_jobs = row["utility_low"], row["utility_high"]
            intervals.append(bounds.get((row["router"], row["alpha"], row["scope"]), of_the_jobs))
        low, high = np.transpose(intervals)
        return table.assign(utility_low=low, utility_high=high)

    @cached_property
    def overall(self) -> pd.DataFrame:
        """The results over all benchmarks, with any dollars and any note on what tuning did."""
        keys = ["router", "alpha"]
        table = self.results[self.results["scope"] == "all"]
        leads = self.group.table("comparisons", "all")
        if "note" in leads:
            notes = leads.loc[leads["against"] == "best_single", [*keys, "note"]]
            table = table.merge(notes.astype({"alpha": float}), how="left")
        return table.merge(self.group.table("details", "all").filter([*keys, "cost_usd"]))

    @cached_property
    def unmoved(self) -> list[str]:
        """The routers for which no seed changed any query's utility."""
        moved = set()
        repeated = {}
        for (router, _), by_seed in self.utilities.items():
            if _varies(by_seed):
                moved.add(router)
            if len(by_seed) > 1:
                repeated[router] = True
        return [router for router in repeated if router not in moved]

    def lead(self, router: str, alpha: float, against: str) -> dict[str, Difference]:
        """By scope, `router`'s paired gain in utility over `against`."""
        ours = self.utilities[router, alpha]
        theirs = self.utilities[against, alpha]
        seeds = sorted(set(ours) & set(theirs))
        if seeds:
            differences = np.stack([ours[seed] - theirs[seed] for seed in seeds])
        else:
            differences = np.stack(list(ours.values())) - np.mean(list(theirs.values()), axis=0)
        routers = [name for name, its_alpha in self.utilities if its_alpha == alpha]
        weight = Weights.of(self.formula, alpha).accuracy
        pair = router, against
        found = self.refits.compare(self.scopes, differences, weight, pair, alpha, routers)
        return {scope: lead for scope, lead in found.items() if scope in self._trusted_scopes}

    def over_best_single(self, router: str, alpha: float) -> dict[str, Difference]:
        if len(self.group.jobs) > 1 and ("best_single", alpha) in self.utilities:
            return self.lead(router, alpha, "best_single")
        # A job records this comparison even when best_single is not one of its routers.
        table = self.group.by_seed("comparisons")
        if len(self.group.seeds) > 1 or not len(table):
            return {}
        is_wanted = (table["router"] == router) & (table["alpha"] == alpha)
        rows = table[is_wanted & (table["against"] == "best_single")].set_index("scope")
        return {
            str(scope): Difference(*row[list(Difference._fields)]) for scope, row in rows.iterrows()
        }

    def seed_table(self) -> pd.DataFrame:
        table = self.group.shown.of(self.group.by_seed("results"))
        repeats = table[table["scope"] == "all"].groupby(["router", "alpha"], sort=False)
        columns = {"seeds": repeats.size()}
        for name in ("utility", "accuracy", "cost"):
            columns |= {
                f"{name}_mean": repeats[name].mean(),
                f"{name}_sd": repeats[name].std().round(12),
            }
        pooled = pd.DataFrame(columns).reset_index()
        pooled.insert(0, "pool", self.group.full_label)
        return pooled


def _varies(by_seed: dict[int, np.ndarray]) -> bool:
    first, *others = by_seed.values()
    return any(not np.allclose(first, other, rtol=0, atol=1e-12) for other in others)
