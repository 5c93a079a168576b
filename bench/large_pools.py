"""Replays the baselines on five pools of real models, on the tables' own splits.

    large_pools.py FOLDER [overrides]

FOLDER holds options_twelve_models.parquet and nine_models.parquet; docs/results.md gives their
sources. It prints each router's gain over the best single model.
"""

import sys
from pathlib import Path

import pandas as pd
from recorded_pools import FIVE, costs_of

from disrouter.artifacts.job import find_jobs
from disrouter.cli import main

ROUTERS = "disrouter_mesh,automix,routellm,graphrouter,knn,cluster,forc,best_single"


def shared_forc(name, table):
    members = dict.fromkeys(m for own, pool in FIVE.values() if own == name for m in pool.split())
    return [
        "router.forc._target_=shared_forc.SharedForc",
        f"+router.forc.table={table}",
        f"+router.forc.members=[{','.join(members)}]",
    ]


def leads(folder, overrides):
    for pool, (name, members) in FIVE.items():
        table = folder / f"{name}.parquet"
        costs = ",".join(f"{member}:{cost}" for member, cost in costs_of(members).items())
        own = [f"table={table}", f"costs={{{costs}}}", f"routers=[{ROUTERS}]", "member_worth=false"]
        main(["replay", *own, *shared_forc(name, table), f"launch={pool}", *overrides])
        (job,) = find_jobs(Path("outputs", pool))
        yield job.table("comparisons").query("against == 'best_single' and scope == 'all'")


if __name__ == "__main__":
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    cells = pd.concat(leads(Path(sys.argv[1]), sys.argv[2:])).groupby("router")
    summary = cells["difference"].agg(["mean", "min"]).round(4)
    print(summary.join(cells["outcome"].value_counts().unstack(fill_value=0)).to_string())
