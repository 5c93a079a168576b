"""The paired test, by simulation: how often it cries "better" when the two routers are equal."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest, ttest_1samp

from disrouter.metrics.refit_table import RefitTable
from disrouter.metrics.scopes import Scopes

TRIALS = 1500


def few_differ(rng, count):
    """A cheaper model saves 0.1 on each of a few queries, and loses one answer in ten."""
    return (rng.random(count) < 6 / count) * (0.1 - (rng.random(count) < 0.1))


def coin_flips(share):
    return lambda rng, count: (rng.random(count) < share) * rng.choice([-1.0, 1.0], count)


def by_passage(rng, count):
    return np.repeat(coin_flips(0.4)(rng, count // 10), 10)


def false_alarms(scopes, draw, count):
    rng = np.random.default_rng(0)
    return np.mean([scopes.paired(draw(rng, count))["all"].outcome != "tie" for _ in range(TRIALS)])


@pytest.mark.parametrize(
    ("draw", "count", "least"),
    [(few_differ, 60, 0), (coin_flips(0.07), 60, 0), (coin_flips(0.3), 1000, 0.03)],
)
def test_false_alarms_stay_under_the_stated_rate(draw, count, least):
    scopes = Scopes(["a", "b"] * (count // 2))
    assert least <= false_alarms(scopes, draw, count) <= 0.06


def test_ten_equal_routers_seldom_earn_a_mark():
    scopes, rng = Scopes(["a"] * 500), np.random.default_rng(0)

    def share_marked(comparisons):
        tables = (
            [scopes.paired(coin_flips(0.3)(rng, 500), 1, None, comparisons) for _ in range(10)]
            for _ in range(200)
        )
        return np.mean([any(lead["all"].outcome != "tie" for lead in table) for table in tables])

    assert share_marked(10) <= 0.07 and share_marked(1) > 0.25


def test_questions_on_one_passage_count_once():
    benchmarks, passages = ["a"] * 400, np.arange(400) // 10
    assert false_alarms(Scopes(benchmarks), by_passage, 400) > 0.4
    assert false_alarms(Scopes(benchmarks, passages=passages), by_passage, 400) <= 0.06
    values = by_passage(np.random.default_rng(0), 400)
    whole = Scopes(benchmarks, passages=passages).intervals_of([values])[0]["all"]
    assert whole == pytest.approx(Scopes(["a"] * 40).intervals_of([values[::10]])[0]["all"])


def test_four_queries_of_sixty_decide_nothing_and_forty_do():
    scopes = Scopes(["a"] * 60)
    assert scopes.paired(1.0 * (np.arange(60) < 4))["all"].outcome == "tie"
    assert scopes.paired(1.0 * (np.arange(60) < 40))["all"].outcome == "better"


def test_with_many_differences_it_is_the_t_test():
    values = np.random.default_rng(0).choice([-1, 0, 0.9], 3000)
    found = Scopes(["a"] * 3000).paired(values)["all"]
    assert found[1:3] == pytest.approx(ttest_1samp(values, 0).confidence_interval(), abs=1e-4)


def test_a_lead_must_hold_over_seeds_as_well_as_rows():
    scopes, rows = Scopes(["a"] * 2000), np.random.default_rng(0).normal(0, 0.3, 2000)
    assert scopes.paired(rows + np.c_[[0.05, 0.05, 0.05]])["all"].outcome == "better"
    assert scopes.paired(rows + np.c_[[0.2, -0.1, 0.05]])["all"].outcome == "tie"


def test_a_large_benchmark_is_resampled_in_blocks_to_the_same_interval():
    values = np.random.default_rng(0).choice([0.0, 1.0], 30_000)
    low, high = Scopes(["a"] * len(values)).intervals_of([values])[0]["all"]
    assert high - low == pytest.approx(2 * 1.96 * 0.5 / len(values) ** 0.5, rel=0.08)


@pytest.mark.parametrize("count", [1, 8, 500])
def test_rows_that_all_score_alike_get_the_exact_bound_and_a_fixed_cost_gets_none(count):
    scopes = Scopes(["a"] * count)
    right, wrong = scopes.intervals_of([np.ones(count), np.zeros(count)])
    exact = binomtest(count, count).proportion_ci()
    assert (right["a"][0], 1 - wrong["all"][1]) == pytest.approx((exact.low,) * 2)
    assert scopes.intervals_of([np.full(count, 0.4)], accuracy_weight=0)[0]["a"] == (0.4, 0.4)


def test_the_mean_of_many_benchmarks_of_one_row_is_covered():
    scopes, rng = Scopes(list(map(str, range(30)))), np.random.default_rng(0)
    found = scopes.intervals_of(1.0 * (rng.random(30) < 0.3) for _ in range(100))
    assert np.mean([low < 0.3 < high for low, high in (each["all"] for each in found)]) >= 0.95


def test_two_routers_that_agree_on_every_row_may_differ_on_the_next():
    scopes, unrefitted = Scopes(["a"] * 100), RefitTable(pd.DataFrame())
    lead = unrefitted.compare(scopes, np.zeros(100), 1.0, ("one", "other"), 0.5, [])["all"]
    # The rule of three: none in 100 leaves room for 3%.
    assert lead.outcome == "tie" and 0.03 < lead.high == -lead.low < 0.05
