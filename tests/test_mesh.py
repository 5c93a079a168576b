"""The mesh on planted problems."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from simulation import COSTS, earned, simulated

from disrouter.routers import Outcomes, Signal, Weights
from disrouter.routers.mesh import Mesh
from disrouter.routers.self_routing import SelfRouter

WEIGHTS = Weights.of("paper", 0.3)


def fitted(rows, store, kind=Mesh):
    router = kind()
    router.fit(rows, rows, store)
    return router


def stepped(router, confidences):
    """Routes one query step by step. Returns the last step, and the members that were asked."""
    gathered = {}
    step = router.step("", gathered, WEIGHTS)
    while not step.answers:
        gathered[step.member] = confidences[step.member]
        step = router.step("", gathered, WEIGHTS)
    return step, list(gathered)


def topical(seed, count=1200):
    """Small is the best at sums, and large at history. Only the words tell which a query is."""
    rng = np.random.default_rng(seed)
    sums = rng.random(count) < 0.5
    words = np.where(sums, "add up the number", "who ruled in year")
    p = np.where(sums[:, None], [0.9, 0.5, 0.6], [0.1, 0.3, 0.9])
    return Outcomes(
        ("small", "middle", "large"),
        COSTS,
        pd.Series(np.where(sums, "sums", "history")),
        pd.Series([f"{word} {rng.integers(99)}" for word in words]),
        correct=rng.random(p.shape) < p,
    )


def test_with_free_true_confidences_it_nears_the_best_possible_rule(context):
    test = simulated(1, 20_000)
    routes = fitted(simulated(0), context).route(test.blinded(), WEIGHTS)
    ideal = WEIGHTS.utility(test.signals["confidence"].values, COSTS).argmax(1)
    assert earned(routes, test, WEIGHTS) == pytest.approx(
        test.mean_utility(ideal, WEIGHTS), abs=0.005
    )
    chain = fitted(simulated(0), context, SelfRouter).route(test.blinded(), WEIGHTS)
    assert earned(routes, test, WEIGHTS) > earned(chain, test, WEIGHTS) + 0.005
    assert (routes.charged.sum(1) == 1).all()
    most_expensive_asked = (routes.read * np.arange(3)).max(1)
    assert (routes.model < most_expensive_asked).mean() > 0.1  # It goes back to a cheaper member.


@pytest.mark.parametrize("charge", [0.0, 1.0])
def test_one_query_at_a_time_goes_the_same_way_and_pays_for_what_was_written(context, charge):
    router, test = fitted(simulated(0, charge=charge), context), simulated(1, 60, charge)
    routes, said = router.route(test.blinded(), WEIGHTS), test.signals["confidence"].values
    paths = np.split(routes.paths, routes.path_lengths.cumsum()[:-1])
    for row, path in enumerate(paths):
        step, asked = stepped(router, said[row])
        if asked and asked[-1] == step.member:
            assert list(path) == asked
        else:
            assert list(path) == [*asked, step.member]
        written = {step.member, *(asked if charge else ())}
        assert routes.charged[row] @ COSTS == pytest.approx(COSTS[list(written)].sum())
    assert routes.read.any()


def test_every_verdict_counts_towards_spend(context):
    test = simulated(1, 50)
    signal = replace(test.signals["confidence"], compute=np.full((50, 3), [1, 10, 100]))
    queries = replace(test, signals={"confidence": signal}).blinded()
    routes = fitted(simulated(0), context).route(queries, WEIGHTS)
    assert list(routes.overhead) == list(routes.read @ [1, 10, 100])


def test_it_does_not_pay_for_confidences_that_say_nothing(context):
    def noisy(seed):
        values = expit(np.random.default_rng(seed + 9).normal(size=(4000, 3)))
        return replace(simulated(seed), signals={"confidence": Signal(values, 1.0)})

    routes = fitted(noisy(0), context).route(noisy(1).blinded(), Weights.of("paper", 0.15))
    assert (set(routes.model), routes.read.any()) == ({2}, False)


def test_it_reads_the_words_and_not_the_benchmarks_name(context):
    router, test = fitted(topical(0), context), topical(1)
    nameless = replace(test, benchmarks=pd.Series(["?"] * len(test))).blinded()
    assert list(router.route(nameless, WEIGHTS).model) == list(2 * (test.benchmarks == "history"))


def test_a_large_pools_query_stays_on_its_shortlist_and_goes_the_same_way_live(context):
    def crowded(seed, count):
        rng = np.random.default_rng(seed)
        p = expit(rng.normal(size=(count, 12)) + np.tile([-3, 0, 0.5], 4))
        return Outcomes(
            tuple("abcdefghijkl"),
            np.linspace(0.1, 0.3, 12),
            pd.Series(["a"] * count),
            signals={"confidence": Signal(p)},
            correct=rng.random(p.shape) < p,
        )

    router, test = fitted(crowded(0, 1500), context), crowded(1, 300)
    routes, said = router.route(test.blinded(), WEIGHTS), test.signals["confidence"].values
    assert list(np.flatnonzero(~routes.asked.any(0))) == [0, 3, 6, 9]
    ideal = WEIGHTS.utility(said, test.costs)
    assert ideal[np.arange(300), routes.model].mean() > ideal.max(1).mean() - 0.015
    for row in range(20):
        step, asked = stepped(router, said[row])
        assert (step.member, set(asked)) == (
            routes.model[row],
            set(np.flatnonzero(routes.read[row])),
        )
