"""The paired test, by simulation: how often it cries "better" when the two routers are equal."""

import numpy as np
import pytest
from scipy.stats import ttest_1samp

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
        return np.mean([any(own["all"].outcome != "tie" for own in table) for table in tables])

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
