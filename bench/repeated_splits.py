"""Checks the routers' promises over many random splits of recorded tables.

    repeated_splits.py FOLDER [CHECK ...] [--splits N] [--pools NAME ...] [overrides]

FOLDER holds the tables whose sources docs/results.md gives. Each split goes through the code that
`disrouter replay` runs, without its files or MLflow. Splits keep equal questions together.
"""

import argparse
import logging
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from recorded_pools import FIVE, FRESH, Pool

from disrouter.artifacts.former_tradeoff import FormerTradeoff
from disrouter.evaluation.scores import score_tables
from disrouter.metrics.refit_table import RefitTable
from disrouter.metrics.scopes import Scopes
from disrouter.routers.tradeoff import Tradeoff, at_price

ALPHAS = (0.2, 0.5, 0.8)
AGENTS = ["disrouter_mesh", "disrouter_calibrated", "disrouter_relay"]
LOSS = -0.005
GOALS = [("budget", 0.3), ("budget", 0.4), ("budget", 0.5), ("budget", 0.6), ("keep", 0.95)]
TRAILS = -0.01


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


def reached(fitted, name, tradeoff):
    """What a router's choice for each of `GOALS` reaches on the evaluation rows."""
    fit = fitted.fits[name]
    rows = fitted.evidence.evaluation
    best = (rows.row_weights @ rows.correct).max()
    for target, value in GOALS:
        mix = tradeoff.mix(target, value)
        pair = [rows.score(fit.route(rows, at_price(fit, *side))) for side in mix.sides]
        accuracy, cost = mix.of(*map(np.array, pair)) @ rows.row_weights
        excess = cost - value if target == "budget" else value * best - accuracy
        yield {
            "router": name,
            "target": target,
            "value": value,
            "accuracy": accuracy,
            "cost": cost,
            "missed": excess > 1e-9,
            "merit": accuracy if target == "budget" else -cost,
        }


def choices(fitted, confidence):
    """Each router's choices, with their `lead` over the random mix of two members."""
    terms = confidence, len(fitted.evidence.evaluation), []
    found = []
    for name in fitted.names:
        fit = fitted.fits[name]
        rules = {"shipped": Tradeoff(fit, *terms)}
        if name != "best_single":
            rules["router only"] = Tradeoff(fit, *terms, with_members=False)
        if name == "disrouter_mesh":
            rules["no margin"] = FormerTradeoff(fit, [])
        for rule, tradeoff in rules.items():
            found += [row | {"rule": rule} for row in reached(fitted, name, tradeoff)]
    table = pd.DataFrame(found)
    plain = table[table["router"] == "best_single"]["merit"].to_numpy()
    lead = table["merit"] - np.resize(plain, len(table))
    return table.assign(lead=lead, trails=lead < TRAILS)


def targets(pools, splits):
    """How often `budget` and `keep` are missed, and the lead over a random mix of two members.

    A lead is in accuracy for a budget, and in cost saved for `keep`.
    """
    found = []
    for pool, size, seed in product(pools, (200, 1000), range(splits)):
        split = pool.split(size, seed)
        for confidence in ("charged", "free"):
            fitted = pool.analysis(split, [*AGENTS, "best_single"], confidence).fitted
            table = choices(fitted, pool.settings.target_confidence)
            found.append(table.assign(pool=pool.name, size=size, confidence=confidence))
    shown = ["missed", "accuracy", "cost", "lead", "trails"]
    table = pd.concat(found).astype(dict.fromkeys(shown, float))
    by_router = table.pivot_table(
        shown, ["confidence", "target", "value", "router", "rule"], "size"
    )
    routed = table[table["router"] != "best_single"]
    keys = ["target", "confidence", "rule"]
    leads = routed.groupby([*keys, "pool", "size", "value", "router"])["lead"].mean()
    overall = routed.groupby(keys)[["missed", "lead", "trails"]].mean()
    return by_router, overall.assign(least_mean_lead=leads.groupby(keys).min())


def intervals(pools, splits):
    """How often a lead's interval covers its mean over the splits, with 350 fitting rows."""
    found = []
    for pool in pools:
        for seed in range(splits):
            for confidence in ("charged", "free"):
                analysis = pool.analysis(pool.split(350, seed, 1000), AGENTS, confidence)
                routed = analysis.route(ALPHAS)
                table = score_tables(analysis.fitted, *routed)["comparisons"]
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
