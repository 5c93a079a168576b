import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import bootstrap, norm
from sklearn.metrics import f1_score, roc_auc_score

from disrouter.evaluation.self_assessment import assessment_tables
from disrouter.metrics import curves
from disrouter.metrics.assessment import assess
from disrouter.metrics.scopes import Scopes, significance_mark
from disrouter.metrics.utility import Weights
from disrouter.outcomes.evidence import SelfAssessment


def test_the_papers_largest_model_scores_as_in_its_table():
    assert [round(Weights.of("paper", a).utility(0.85, 0.9), 2) for a in (0.2, 0.5, 0.8)] == [
        0.67,
        0.4,
        0.13,
    ]
    assert Weights.of("blend", 0.8).utility(0.85, 0.9) == pytest.approx(0.8 * 0.85 + 0.2 * 0.1)


def test_a_group_is_the_plain_mean_of_its_benchmarks():
    means = Scopes(["a"] * 3 + ["b", "c"], {"c"}).means(np.array([1.0, 1, 1, 0, 0.2]))
    assert means == pytest.approx(
        {"a": 1, "b": 0, "c": 0.2, "in_domain": 0.5, "out_of_domain": 0.2, "all": 0.4}
    )


def test_intervals_match_scipys_stratified_bootstrap():
    rng = np.random.default_rng(0)
    first, second = rng.choice([0.9, -0.1, 0.55], 60), rng.choice([0.9, -0.45], 300)
    scopes = Scopes(["a"] * 60 + ["b"] * 300)
    ours = scopes.intervals_of([np.concatenate([first, second])])[0]["all"]
    theirs = bootstrap(
        (first, second),
        lambda a, b, axis: (a.mean(axis) + b.mean(axis)) / 2,
        method="percentile",
        rng=rng,
    )
    assert ours == pytest.approx(tuple(theirs.confidence_interval), abs=0.006)
    assert [
        significance_mark(0.01, 0.2),
        significance_mark(-0.01, 0.2),
        significance_mark(0, 0),
        significance_mark(-0.2, -0.01),
    ] == [
        "better",
        "tie",
        "tie",
        "worse",
    ]


def test_a_paired_interval_does_not_depend_on_which_router_comes_first():
    scopes, difference = Scopes(["a"] * 50), np.random.default_rng(0).choice([-1, 0, 0.88], 50)
    low, high = scopes.intervals_of([difference])[0]["all"]
    swapped = scopes.intervals_of([-difference])[0]["all"]
    assert swapped == pytest.approx((-high, -low), abs=1e-12)


def test_aiq_is_the_mean_height_of_the_hull():
    points = [(0.5, 0.8), (0.3, 0.41), (0.7, 0.7)]
    assert curves.frontier(points, (0.1, 0.4), 0.9) == [(0.1, 0.4), (0.5, 0.8), (0.9, 0.8)]
    assert curves.aiq(points, (0.1, 0.4), 0.9) == pytest.approx(0.7)
    # A chain can cost more than the dearest model; only the part up to that cost counts.
    assert curves.aiq([(1.7, 0.8)], (0.1, 0.4), 0.9) == pytest.approx(0.5)


def test_apgr_and_cpt():
    chance = curves.gap_curve([(0.5, 0.6)], weak=0.4, strong=0.8)
    assert (curves.apgr(chance), curves.cpt(chance, 0.8)) == pytest.approx((0.5, 0.8))
    ideal = curves.gap_curve([(0.4, 0.8)], weak=0.4, strong=0.8)
    assert (curves.apgr(ideal), curves.cpt(ideal, 0.5)) == pytest.approx((0.8, 0.2))


def test_self_assessment_matches_scikit_learn():
    rng = np.random.default_rng(0)
    confidence = rng.random(500).round(1)
    correct = rng.random(500) < confidence
    measured = assess(confidence, correct)
    assert measured["auroc"] == pytest.approx(roc_auc_score(correct, confidence))
    assert measured["f1"] == pytest.approx(f1_score(correct, confidence >= 0.5))
    assert assess(np.full(4, 0.9), np.array([True, False] * 2))[
        "calibration_error"
    ] == pytest.approx(0.4)


def test_knowing_only_the_benchmark_earns_nothing_within_benchmarks():
    correct = np.array([True, True, True, False, True, False, False, False])
    agent = SelfAssessment("m", "a", np.repeat([0.75, 0.25], 4), correct, np.ones(8, bool))
    row = assessment_tables([agent], Scopes(list("aaaabbbb")))["self_assessment"].iloc[-1]
    assert (row["auroc"], row["auroc_within"], row["forced_accuracy_change"]) == (0.75, 0.5, -0.5)


@pytest.mark.parametrize("per_passage", [1, 4])
def test_the_interval_of_an_auroc_within_benchmarks_covers_the_truth(per_passage):
    rng, truth, covered = np.random.default_rng(0), norm.cdf(1 / np.sqrt(2)), []
    scopes = Scopes(["a"] * 160 + ["b"] * 160, passages=np.arange(320) // per_passage)
    for _ in range(200):
        right, noise = (x.repeat(per_passage) for x in rng.normal(size=(2, 320 // per_passage)))
        # One benchmark is easier, which a pooled AUROC would take for knowledge.
        right = right > np.repeat([0.5, -0.5], 160)
        said = expit(right + noise + np.repeat([0, 3], 160))
        agent = SelfAssessment("m", "a", said, right, lengths=-said)
        row = assessment_tables([agent], scopes)["self_assessment"].iloc[-1]
        covered.append(row["auroc_within_low"] < truth < row["auroc_within_high"])
    assert 0.91 < np.mean(covered) < 0.99
    each = [roc_auc_score(right[rows], said[rows]) for rows in scopes.benchmarks.values()]
    assert row["auroc_within"] == row["auroc_length"] == pytest.approx(np.mean(each))
