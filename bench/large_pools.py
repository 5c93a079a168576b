"""Replays routers on five pools of real models, and gives their gains over the best single model.

    large_pools.py FOLDER [overrides]

FOLDER holds options_twelve_models.parquet and nine_models.parquet; docs/results.md gives their
sources. Each pool is replayed twice: as recorded, with every consulted model charged, and with the
same confidence as if it had come before the answer.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from disrouter.cli import main
from disrouter.report.job import JobGroup, find_jobs
from disrouter.report.leaderboard import Leaderboard

COSTS = {2: [0.1, 0.9], 3: [0.1, 0.4, 0.9], 4: [0.1, 0.3, 0.6, 0.9], 5: [0.1, 0.2, 0.4, 0.7, 0.9]}
POOLS = [
    ("options_twelve_models", "yi-6b solar-10.7b yi-34b mixtral-8x7b gpt-4-turbo"),
    ("options_twelve_models", "llama2-7b llama2-13b yi-34b gpt-4-turbo"),
    ("options_twelve_models", "llama2-7b llama2-13b llama2-70b"),
    ("options_twelve_models", "yi-6b yi-34b"),
    ("nine_models", "llama3.2-1b llama3.2-3b llama3.1-8b llama3.1-70b llama3.1-405b"),
]
AGENTS = "disrouter_mesh,disrouter_calibrated,disrouter_local,best_single"
OTHERS = "automix,routellm,graphrouter,knn,forc,best_per_benchmark,smallest,largest,random,oracle"
ROUTERS = {"charged": f"{AGENTS},{OTHERS}", "free": AGENTS}
ALPHAS = (0.2, 0.5, 0.8)


def shared_forc(name, table):
    members = dict.fromkeys(m for own, pool in POOLS if own == name for m in pool.split())
    return [
        "router.forc._target_=shared_forc.SharedForc",
        f"+router.forc.table={table}",
        f"+router.forc.members=[{','.join(members)}]",
    ]


def replayed(folder, rule, overrides):
    for place, (name, members) in enumerate(POOLS):
        table, members, launch = folder / f"{name}.parquet", members.split(), f"{rule}{place}"
        if rule == "free":
            rows, table = pd.read_parquet(table), Path("outputs", table.name)
            rows.assign(confidence=np.exp(rows.pop("logprob"))).to_parquet(table)
        costs = ",".join(map("{}:{}".format, members, COSTS[len(members)]))
        own = [f"table={table}", f"costs={{{costs}}}", f"routers=[{ROUTERS[rule]}]"]
        own += shared_forc(name, table)
        given = [o for o in overrides if rule == "charged" or not o.startswith("routers=")]
        main(["replay", *own, "member_worth=false", f"launch={launch}", *given])
        yield name, Leaderboard(JobGroup(name, find_jobs(Path("outputs", launch))))


def mean_lead(pools, router, against):
    """Over all cells. Pools of one table share their queries, so they are tested together."""
    mean = variance = 0.0
    for name in dict(pools):
        own = [leaderboard for table, leaderboard in pools if table == name]
        cells = [
            s.utilities[router, a][0] - s.utilities[against, a][0] for s in own for a in ALPHAS
        ]
        found, share = own[0].scopes.paired(np.mean(cells, axis=0), 0)["all"], len(own) / len(pools)
        mean += share * found.difference
        variance += (share * (found.high - found.difference)) ** 2
    return f"{mean:+.4f} ± {variance**0.5:.4f}"


def summary(pools):
    rows = {}
    for router in dict.fromkeys(router for router, _ in pools[0][1].utilities):
        leads = [s.over_best_single(router, a)["all"] for _, s in pools for a in ALPHAS]
        gains, outcomes = [lead.difference for lead in leads], [lead.outcome for lead in leads]
        rows[router] = {
            "gain": mean_lead(pools, router, "best_single"),
            "worst cell": round(min(gains), 4),
            "better": outcomes.count("better"),
            "worse": outcomes.count("worse"),
            "against the mesh": mean_lead(pools, router, "disrouter_mesh"),
            "cells": " ".join(f"{1000 * gain:.0f}" for gain in gains),
        }
    return pd.DataFrame(rows).T.to_string()


if __name__ == "__main__":
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    folder, given = Path(sys.argv[1]), sys.argv[2:]
    tables = {rule: summary(list(replayed(folder, rule, given))) for rule in ROUTERS}
    for rule, table in tables.items():
        print(f"\nConfidence {rule}; cells are in thousandths, by pool and then α\n{table}")
