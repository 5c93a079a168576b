"""Simulated outcomes of three models, and the utility that a router earns on them."""

import numpy as np
import pandas as pd
import world

from disrouter.routers import Outcomes, Signal

COSTS = np.array(list(world.COSTS.values()))


def simulated(seed, count=4000, charge=0.0, skills=(-0.7, 0.3, 1.5), name="confidence"):
    """A shared difficulty, each model's own luck, and a confidence that is the true probability."""
    rng = np.random.default_rng(seed)
    p = 1 / (1 + np.exp(rng.normal(size=(count, 1)) + rng.normal(size=(count, 3)) - skills))
    return Outcomes(
        tuple(world.COSTS),
        COSTS,
        pd.Series(["a"] * count),
        signals={name: Signal(p, charge)},
        correct=rng.random(p.shape) < p,
    )


def earned(routes, rows, weights):
    return weights.utility(
        rows.correct[np.arange(len(rows)), routes.model], routes.charged @ rows.costs
    ).mean()
