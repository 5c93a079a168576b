"""Partial credit, any names, and benchmarks held out of domain, in a recorded table."""

import json

import numpy as np
import pandas as pd
import pytest
from harness import compose
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from disrouter.cli.overrides import checked
from disrouter.errors import InputError
from disrouter.metrics.assessment import assess, auroc_variance
from disrouter.outcomes.replay import ReplayTable
from disrouter.report.recommendations import Candidate, Recommendation
from disrouter.routers.self_routing import _platt_scaling
from disrouter.support.member_names import join_members, split_members

NAMES = ["wren2.5:7b", "org/c++ [q4]", "Owl (v2), größer"]
PRICES = dict(zip(NAMES, (0.001, 0.004, 0.01), strict=True))


def graded(sizes=(("age<40", 60), ("quiz (a=b)", 60))):
    """Scores in quarters, and ids that start again in each benchmark."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {"query_id": n, "benchmark": name, "model": model, "question": f"{name} {n}?"}
        | {"correct": (score := rng.binomial(4, 0.4 + 0.2 * place) / 4)}
        | {"confidence": 0.1 + 0.8 * score, "cost_usd": price * (1 + n % 3)}
        for name, size in sizes
        for n in range(size)
        for place, (model, price) in enumerate(PRICES.items())
    )


def evidence_of(table, folder, seed=0, out_of_domain=()):
    table.to_parquet(folder / "t.parquet")
    return ReplayTable(folder / "t.parquet", PRICES).evidence(seed, set(), "fixed", out_of_domain)


def test_a_partial_score_is_partly_right_and_partly_wrong():
    rng = np.random.default_rng(0)
    said = rng.integers(1, 10, 200) / 10
    scores = rng.binomial(4, said) / 4
    found = assess(said, scores)
    twice = np.repeat([1, 0], 200), np.tile(said, 2)
    weights = np.concatenate([scores, 1 - scores])
    assert found["auroc"] == pytest.approx(roc_auc_score(*twice, sample_weight=weights))
    assert found["f1"] == pytest.approx(
        2 * scores[said >= 0.5].sum() / ((said >= 0.5).sum() + scores.sum())
    )
    drawn = [
        assess(said[rows], scores[rows])["auroc"] for rows in rng.integers(200, size=(400, 200))
    ]
    assert auroc_variance(said, scores, np.arange(200)) == pytest.approx(np.var(drawn), rel=0.2)

    def penalised_loss(fit):
        p = expit(fit[0] * logit(said) + fit[1])
        return fit[0] ** 2 / 2 - (scores * np.log(p) + (1 - scores) * np.log(1 - p)).sum()

    columns = np.stack([logit(said), scores, np.full(200, 1 / 200)])
    best = minimize(penalised_loss, [0, 0]).x
    assert _platt_scaling(columns.tobytes()) == pytest.approx(best, abs=2e-3)
    columns[1] = 0.5  # No score is 0, and yet the model is not always right.
    assert _platt_scaling(columns.tobytes()) == pytest.approx((0, 0), abs=1e-3)


def test_whole_scores_stay_booleans_and_a_comma_may_be_a_decimal_point(tmp_path):
    table = graded()
    whole = table.assign(correct=(table["correct"] > 0.5) * 1.0)
    assert evidence_of(whole, tmp_path).evaluation.correct.dtype == bool
    table.assign(tokens_in="1,234").to_csv(tmp_path / "t.csv", sep=";", decimal=",")
    read = ReplayTable(tmp_path / "t.csv", PRICES)
    assert read.correct.ravel().tolist() == table["correct"].tolist()
    assert "tokens_in" not in read.evidence(0, set()).answers["base"].frames[0]


def test_only_ids_that_recur_take_their_benchmarks_name(tmp_path):
    table = graded()
    found = evidence_of(table, tmp_path)
    assert found.query_ids.is_unique
    assert list(found.query_ids.str.replace("/", " ") + "?") == list(found.evaluation.questions)
    unique = table.assign(query_id=table.index // 3)
    assert evidence_of(unique, tmp_path).query_ids.str.isdigit().all()
    with pytest.raises(InputError, match="query 'age<40/0' has two rows"):
        evidence_of(pd.concat([table, table[:1]]), tmp_path)


def test_no_small_benchmark_falls_on_one_side_by_chance(tmp_path):
    table = graded([("large", 30), ("single", 1), *((f"pair {n}", 2) for n in range(8))])
    for seed in range(3):
        found = evidence_of(table, tmp_path, seed)
        assert found.out_of_domain == {"single"} and not found.unscored


def test_a_benchmark_out_of_domain_is_scored_and_never_fitted_on(tmp_path):
    table, out = graded(), "quiz (a=b)"
    usual, found = evidence_of(table, tmp_path), evidence_of(table, tmp_path, 0, [out])
    assert found.out_of_domain == {out} and set(found.train.benchmarks) == {"age<40"}
    assert set(found.query_ids) == {*usual.query_ids, *(f"{out}/{n}" for n in range(60))}
    assert found.facts["data.fingerprint.evaluation"] != usual.facts["data.fingerprint.evaluation"]
    table["split"] = np.array(["train", "validation", "test"])[table["query_id"] % 3]
    found = evidence_of(table, tmp_path, 0, [out])
    assert {*found.train.benchmarks, *found.calibration.benchmarks} == {"age<40"}
    assert found.evaluation.benchmarks.value_counts().to_dict() == {"age<40": 20, out: 20}
    for names, message in ((["quiz"], "Choose from age<40, quiz"), (["age<40", out], "no rows to")):
        with pytest.raises(InputError, match=message):
            evidence_of(table, tmp_path, 0, names)


@pytest.mark.parametrize(
    ("written", "name"),
    [
        *((name, name) for name in [*NAMES, "claude-v2:1", "3.10", "true", "@cf/x#1", 'a"b']),
        ('"a:1,b"', "a:1,b"),
        (r"a\:72b", "a:72b"),
    ],
)
def test_costs_takes_any_name(written, name):
    override = checked(rf"costs={{{written}:1e-1, a\:7b: 2}}")
    assert compose(override, name="replay").costs == {name: 0.1, "a:7b": 2}
    assert split_members(join_members([name, "b+c"])) == [name, "b+c"]


def test_costs_refuses_a_name_twice_and_leaves_plain_ones_alone():
    with pytest.raises(InputError, match="a:7b is listed twice"):
        compose(checked('costs={a:7b:1,"a:7b":2}'), name="replay")
    assert checked(plain := "costs={a:0.1,org/b-1.5:0.9}") == plain


@pytest.mark.long
def test_a_job_on_partial_scores_agrees_with_a_computation_by_hand(workspace):
    table = graded()
    table.to_parquet(workspace.root / "a:b.parquet")
    use = f"pool.use={json.dumps(NAMES, ensure_ascii=False)}"
    own = "table=a:b.parquet", use, "alpha=0.5", "fit_repeats=2", 'out_of_domain=["quiz (a=b)"]'
    (job,) = workspace.jobs("replay", "-m", *own)
    table["query_id"] = table["benchmark"] + "/" + table["query_id"].astype(str)
    decisions = job.rows("decisions")
    table = table[table["query_id"].isin(decisions["query_id"])]
    dearest = table[table["model"] == NAMES[-1]].groupby("benchmark")["cost_usd"].mean().mean()
    table["utility"] = table["correct"] - 0.5 * table["cost_usd"] / dearest
    best = table.groupby("query_id")["utility"].max()
    chosen = decisions.merge(table, on=["query_id", "model", "benchmark"], suffixes=("", "_given"))
    assert len(chosen) == len(decisions) and chosen["correct"].equals(chosen["correct_given"])
    lost = chosen["query_id"].map(best) - chosen["utility"]
    assert chosen["lost"].tolist() == pytest.approx(lost.tolist(), abs=1e-9)
    assert lost[chosen["router"] == "oracle"].max() < 1e-9
    means = chosen.groupby(["router", "benchmark"])[["correct", "utility"]].mean()
    results = job.table("results").set_index(["scope", "router"])[["accuracy", "utility"]]
    for scope, by_hand in (
        ("all", means.groupby("router").mean()),
        ("out_of_domain", means.xs("quiz (a=b)", level="benchmark")),
    ):
        assert results.loc[scope].sort_index().to_numpy() == pytest.approx(by_hand.to_numpy())
    workspace.command("report", f"out={workspace.root / 'report'}")
    (advice,) = json.loads((workspace.root / "report/recommendations.json").read_text())
    assert set(advice["members"]) <= set(NAMES)
    whole = Candidate(None, job, job.table("candidates").iloc[0].to_dict(), 0)
    assert whole.members == NAMES
    assert '"org/c++ [q4]",cost:0.4}' in Recommendation(whole, None, []).to_deploy
    assert workspace.mlflow.get_run(job.run_id).data.params["cost_by"] == "dollars"
