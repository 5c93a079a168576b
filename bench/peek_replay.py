"""Routing by a recorded peek, on MMLU with chain of thought, over random splits into halves.

    python bench/peek_replay.py TABLES [--splits N] [overrides]

TABLES holds mmlu_seven_models_cot.parquet, whose `confidence` is the probability of the answer
that a model gave at once, under a prompt of its own.
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from recorded_pools import PEEK, Pool
from repeated_splits import AGENTS, leads
from sklearn.metrics import roc_auc_score

from disrouter.routers import Signal

# What a peek costs, as a share of its member's answer.
CHARGES = {"free": 0.0, "a tenth": 0.1}


def with_peek(rows, charge):
    """As in a run: the last member has none, and a peek's charge comes on top of an answer's."""
    values = rows.signals["confidence"].values.copy()
    values[:, -1] = np.nan
    return replace(rows, signals={"confidence": Signal(values, charge, includes_answer=False)})


def gains(pool, seed):
    split = pool.split(len(pool.rows) // 2, seed, None)
    for name, charge in CHARGES.items():
        charged = [with_peek(rows, charge) for rows in split]
        analysis = pool.analysis(charged, [*AGENTS, "disrouter_local"])
        yield from leads(analysis, pool=pool.name, peek=name, seed=seed)
    analysis = pool.analysis(split, ["disrouter_mesh"], "none")
    yield from leads(analysis, pool=pool.name, peek="none", seed=seed)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--splits", type=int, default=5)
    options = parser.parse_intermixed_args()
    logging.disable(logging.WARNING)
    found = []
    areas = {}
    for name in PEEK:
        pool = Pool(options.tables, name, options.overrides)
        confidences = pool.rows.signals["confidence"].values
        for column, model in enumerate(pool.rows.models):
            areas[model] = roc_auc_score(pool.rows.correct[:, column], confidences[:, column])
        for seed in range(options.splits):
            found += gains(pool, seed)
    table = pd.DataFrame(found)
    keys = ["peek", "router"]
    by_split = table.groupby([*keys, "seed"], sort=False)["gain"].mean()
    summary = by_split.groupby(keys, sort=False).agg(["mean", "std"])
    summary["loses"] = table.groupby(keys)["loses"].mean()
    print(f"The peek's AUROC\n{pd.Series(areas).round(3).to_string()}\n")
    print(summary.round(4).to_string())
    print(table.pivot_table("gain", keys, "pool", sort=False).round(4).to_string())


if __name__ == "__main__":
    main()
