"""Checks the routers' promises over many random splits of recorded tables.

    repeated_splits.py FOLDER [CHECK ...] [--splits N] [--pools NAME ...] [overrides]

FOLDER holds the tables whose sources docs/results.md gives. Each split goes through the code that
`disrouter replay` runs, without its files or MLflow. Splits keep equal questions together.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
import pandas as pd
from recorded_pools import FIVE, FRESH, Pool

from disrouter.evaluation.target_table import TargetTable
from disrouter.metrics.refit_table import RefitTable
from disrouter.metrics.scopes import Scopes
from disrouter.routers.tradeoff import at_price
from disrouter.serving.former_tradeoff import FormerTradeoff

ALPHAS = (0.2, 0.5, 0.8)
AGENTS = ["disrouter_mesh", "disrouter_calibrated", "disrouter_relay"]
LOSS = -0.005


def leads(analysis, **labels):
    """Each router's gain over the best single model, which was chosen on the same fitting rows."""
    fitted = analysis.fitted
    rows = fitted.evidence.evaluation
    for alpha in ALPHAS:
        single = fitted.route("best_single", alpha).utility
        for name in fitted.names:
            gain = rows.row_weights @ (fitted.route(name, alpha).utility - single)
            yield labels | {"router": name, "alpha": alpha, "gain": gain, "loses": gain < LOSS}


def gains(pools, splits):
    """The mean gain, with half of each table to fit on, and on the tables' own splits."""
    routers = [*AGENTS, "disrouter_local", "best_per_benchmark", "smallest", "largest", "oracle"]
    found = []
    for pool in pools:
        for seed in (None, *range(splits)):
            split = pool.recorded() if seed is None else pool.split(len(pool.rows) // 2, seed, None)
            for confidence in ("charged", "free", "none"):
                named = routers if confidence != "none" else routers[:1]
                labels = {"pool": pool.name, "confidence": confidence, "seed": seed}
                found += leads(pool.analysis(split, named, confidence), **labels)
    table = pd.DataFrame(found)
    recorded, table = table[table["seed"].isna()], table.dropna(subset="seed")
    keys = ["confidence", "router"]
    each = table.groupby([*keys, "seed"], sort=False)["gain"].mean().groupby(keys, sort=False)
    summary = each.agg(["mean", "std"]).assign(
        loses=table.groupby(keys)["loses"].mean(), recorded=recorded.groupby(keys)["gain"].mean()
    )
    shown = table[table["router"].isin(["disrouter_mesh", "disrouter_local"])]
    return summary, shown.pivot_table("gain", [*keys, "pool"], "alpha")


def safeguard(pools, splits):
    """How often a router loses to the best single model, by the number of fitting rows."""
    found = []
    for pool in pools:
        for size in (size for size in (200, 500, 2000) if size < len(pool.rows) / 2):
            for seed in range(splits):
                split = pool.split(size, seed)
                for confidence in ("charged", "free") if pool.rows.signals else ("charged",):
                    named = AGENTS if pool.rows.signals else AGENTS[:1]
                    analysis = pool.analysis(split, named, confidence)
                    found += leads(analysis, confidence=confidence, size=size)
    return (pd.DataFrame(found).pivot_table(["loses", "gain"], ["confidence", "router"], "size"),)


def without_margin(fitted, goals):
    """The mesh under the rule that aims at a target exactly, on the rows that it was fitted on."""
    fit, rows = fitted.fits["disrouter_mesh"], fitted.evidence.evaluation
    tradeoff, best = FormerTradeoff(fit, []), (rows.row_weights @ rows.correct).max()
    for target, value in goals:
        mix = tradeoff.mix(target, value)
        pair = (rows.measure(fit.route(rows, at_price(fit, p))) for p in (mix.cheaper, mix.dearer))
        accuracy, cost = mix.of(*map(np.array, pair)) @ rows.row_weights
        missed = cost > value if target == "budget" else accuracy < value * best
        labels = {"router": "the mesh, with no margin", "target": target, "value": value}
        yield labels | {"accuracy": accuracy, "cost": cost, "missed": missed, "assured": np.nan}


def targets(pools, splits):
    """How often `budget` and `keep` are missed on the evaluation rows."""
    goals, found = [("budget", 0.3), ("budget", 0.5), ("keep", 0.95)], []
    for pool in pools:
        for size in (200, 1000):
            for seed in range(splits):
                fitted = pool.analysis(pool.split(size, seed), [*AGENTS, "best_single"]).fitted
                table = TargetTable(fitted, pool.settings.target_confidence).table(goals)
                found.append(table.assign(size=size, missed=~table["met"]))
                found.append(pd.DataFrame(without_margin(fitted, goals)).assign(size=size))
    shown = ["missed", "accuracy", "cost", "assured"]
    return (
        pd.concat(found)
        .astype(dict.fromkeys(shown, float))
        .pivot_table(shown, ["target", "value", "router"], "size"),
    )


def intervals(pools, splits):
    """How often a lead's interval covers its mean over the splits, with 350 fitting rows."""
    found = []
    for pool in pools:
        for seed in range(splits):
            for confidence in ("charged", "free"):
                analysis = pool.analysis(pool.split(350, seed, 1000), AGENTS, confidence)
                table = analysis.scores(ALPHAS).tables()["comparisons"]
                table = table.query("against == 'best_single' and scope == 'all'")
                found.append(table.assign(confidence=confidence, pool=pool.name))
    table = pd.concat(found)
    truth = table.groupby(["pool", "confidence", "router", "alpha"])["difference"].transform("mean")
    table = table.assign(
        covers=(table["low"] - 1e-9 <= truth) & (truth <= table["high"] + 1e-9),
        width=table["high"] - table["low"],
        better=table["outcome"] == "better",
    )
    return (table.pivot_table(["covers", "width", "better"], ["confidence", "router"]),)


def marks(pools, splits):
    """How often any of ten routers that only equal the best single model is marked."""
    marked, rng = [], np.random.default_rng(0)
    for pool in pools:
        split = pool.split(350, 0, None)
        rows, routers = split[1], [f"router {number}" for number in range(10)]
        # Each sends its own third of the queries to another member, and is then made equal.
        others = rows.correct[:, rng.integers(len(rows.models) - 1, size=10)].T * 1.0
        leads = (others - rows.correct[:, -1]) * (rng.random(others.shape) < 1 / 3)
        leads -= (leads @ rows.row_weights)[:, None]
        unrefitted = RefitTable(pd.DataFrame())
        for _ in range(10 * splits):
            drawn = rng.integers(len(rows), size=1000)
            scopes, found = Scopes(rows.benchmarks.iloc[drawn]), []
            for name, own in zip(routers, leads[:, drawn], strict=True):
                found.append(unrefitted.compare(scopes, own, 1, (name, "best_single"), 0, routers))
            marked.append((pool.name, any(lead["all"].outcome != "tie" for lead in found)))
    return (pd.DataFrame(marked, columns=["pool", "marked"]).groupby("pool").mean(),)


CHECKS = {check.__name__: check for check in (gains, safeguard, targets, intervals, marks)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--pools", nargs="+", default=list(FIVE), choices=[*FIVE, *FRESH])
    parser.add_argument(
        "--train-only", action="store_true", help="for design: no recorded test row"
    )
    options = parser.parse_intermixed_args()
    overrides = [word for word in options.words if word not in CHECKS]
    logging.disable(logging.WARNING)
    chosen = [Pool(options.folder, name, overrides, options.train_only) for name in options.pools]
    for name in [word for word in options.words if word in CHECKS] or CHECKS:
        print(f"\n{CHECKS[name].__doc__}")
        for summary in CHECKS[name](chosen, options.splits):
            print(summary.astype(float).round(4).to_string(), flush=True)
