"""The questions that follow a sweep: budgets, dollars, seeds, members, losses, and the paper."""

import re

import numpy as np
import pandas as pd
import pytest
from harness import Workspace
from replay_rows import COSTS, recorded
from scipy.optimize import brentq

from disrouter.artifacts.job import FinishedJob
from disrouter.report.groups import group_jobs


@pytest.fixture(scope="module")
def place(models, tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("questions"), models)
    recorded().to_csv(workspace.root / "t.csv", index=False)
    routers = "routers=[disrouter_calibrated,best_single,largest,random,oracle]"
    goals = "budget=[0.05,0.3]", "keep=0.9"
    workspace.seeds = workspace.jobs(
        "replay", "-m", "table=t.csv", COSTS, routers, "alpha=0.2", "seed=0,1,2", *goals
    )
    workspace.command("report")
    return workspace


def overall(job, name):
    table = job.table(name)
    return (table[table["scope"] == "all"] if "scope" in table else table).set_index("router")


def margin(budget):
    """Between weak alone and the cascade, whose cost is 0.1 or 0.9; 200 rows in each split."""
    reach = 1.645 * (2 / 200) ** 0.5

    def spare(share):
        return budget - 0.1 - 0.4 * share - reach * ((0.4 * share) ** 2 + 3.84 / 200) ** 0.5

    return budget - 0.1 - 0.4 * brentq(spare, 0, 1)


pytestmark = pytest.mark.xdist_group("questions")


@pytest.mark.long
def test_a_benchmark_that_is_not_scored_does_not_loosen_a_budget(workspace):
    table = recorded()
    easy = table.query("split == 'train'").assign(benchmark="easy", correct=1, confidence=0.9)
    easy["query_id"] += "e"
    pd.concat([table, easy]).to_csv(workspace.root / "t.csv", index=False)
    (job,) = workspace.jobs(
        "replay",
        "-m",
        "table=t.csv",
        COSTS,
        "routers=[disrouter_calibrated]",
        "alpha=0.2",
        "budget=0.3",
    )
    assert job.table("targets").loc[0, "cost"] == pytest.approx(0.3 - margin(0.3), abs=0.002)


@pytest.mark.long
def test_a_benchmark_that_is_not_scored_sets_no_price(workspace):
    table = recorded()
    wordy = table.query("split == 'train'").assign(benchmark="wordy")
    wordy["query_id"] += "w"
    wordy.loc[wordy["model"] == "weak", "cost_usd"] = 1.0
    pd.concat([table, wordy]).to_csv(workspace.root / "t.csv", index=False)
    overrides = "cost_by=dollars", "pool.use=[big,weak]", "routers=[best_single]", "alpha=0.8"
    (job,) = workspace.jobs("replay", "-m", "table=t.csv", *overrides)
    assert (job.facts["pool"], job.facts["costs"]) == ("t:weak+big", "0.001, 1")
    assert set(job.rows("decisions")["model"]) == {"weak"}


def test_several_pools_are_numbered(tmp_path):
    def labels(*pools):
        jobs = [
            FinishedJob(tmp_path, "", {"pool": pool, "data.fingerprint": ""}, []) for pool in pools
        ]
        return [group.label for group in group_jobs(jobs)]

    assert labels("t:a+b") == ["t:a+b"]
    assert labels("t:a+b", "t:a+b+c") == ["pool 1", "pool 2"]


@pytest.mark.long
def test_a_budget_is_filled_by_mixing_two_settings(place):
    table = place.seeds[0].table("targets").set_index(["router", "target", "value"])
    assert list(place.seeds[0].table("targets"))[:7] == [
        "pool",
        "router",
        "target",
        "value",
        "accuracy",
        "cost",
        "met",
    ]
    found = table[["accuracy", "cost", "met"]].astype(float)
    # A quarter of the way from weak to big, whose costs are certain.
    assert list(found.loc["best_single", "budget", 0.3]) == pytest.approx([0.6, 0.3, 1])
    # On the way to the cascade's 0.9 at a cost of 0.5, accuracy is cost + 0.4.
    cost = 0.3 - margin(0.3)
    assert list(found.loc["disrouter_calibrated", "budget", 0.3]) == pytest.approx(
        [cost + 0.4, cost, 1], abs=1e-4
    )
    accuracy, cost, met = found.loc["disrouter_calibrated", "keep", 0.9]
    assert 0.81 < accuracy < 0.85 and (cost, met) == (pytest.approx(accuracy - 0.4), 1)
    assert list(found.loc["best_single", "budget", 0.05]) == pytest.approx([0.5, 0.1, 0])
    assert (table["accuracy_low"] < table["accuracy"]).all()
    logged = place.mlflow.get_run(place.seeds[0].run_id).data.metrics
    assert logged["budget/0.3/best_single/accuracy"] == pytest.approx(0.6)


@pytest.mark.long
def test_a_setting_is_chosen_without_the_evaluation_rows(place):
    table = recorded()
    unsure = (table["split"] == "test") & (table["model"] == "weak")
    table.assign(confidence=table["confidence"].mask(unsure, 0.1)).to_csv(
        place.root / "u.csv", index=False
    )
    (job,) = place.jobs(
        "replay",
        "-m",
        "table=u.csv",
        COSTS,
        "routers=[disrouter_calibrated]",
        "alpha=0.2",
        "budget=0.3",
    )
    # The same share takes the cascade, which now passes on twice as many.
    cost = pytest.approx(0.1 + 2 * (0.2 - margin(0.3)), abs=1e-4)
    assert list(job.table("targets").iloc[0][["cost", "met"]]) == [cost, False]


@pytest.mark.long
def test_dollars_are_scaled_by_the_dearest_and_unseen_before_deciding(place):
    table, jobs = recorded(), []
    longer = table["cost_usd"].mask((table["split"] == "test") & (table["model"] == "weak"), 1.0)
    routers = "routers=[disrouter_calibrated,disrouter_mesh,largest]"
    for rows in (table, table.assign(cost_usd=longer)):
        rows.to_csv(place.root / "d.csv", index=False)
        jobs += place.jobs(
            "replay",
            "-m",
            "table=d.csv",
            "cost_by=dollars",
            "pool.use=[big,weak]",
            routers,
            "alpha=0.2",
        )
    results, details = overall(jobs[0], "results"), overall(jobs[0], "details")
    assert jobs[0].facts["pool"] == "d:weak+big"
    assert results.loc["largest", "cost"] == pytest.approx(1)
    assert details.loc["disrouter_calibrated", "cost_usd"] == pytest.approx((1e-6 + 2e-3) / 2)
    assert results.loc["disrouter_calibrated", "cost"] == pytest.approx((1e-6 + 2e-3) / 2 / 1.5e-3)
    first, second = (job.rows("decisions") for job in jobs)
    assert list(first["model"]) == list(second["model"])
    assert list(first["cost"]) == pytest.approx(list(first["cost_usd"] / 1.5e-3))


@pytest.mark.long
def test_seeds_are_repeats_and_not_rivals(place):
    seeds = pd.read_csv(place.root / "report/seeds.csv").set_index("router")
    each = [overall(job, "results").loc["random", "utility"] for job in place.seeds]
    assert list(seeds.loc["random", ["seeds", "utility_mean", "utility_sd"]]) == pytest.approx(
        [3, np.mean(each), np.std(each, ddof=1)]
    )
    page = (place.root / "report/report.html").read_text()
    assert (
        "choose disrouter_calibrated on t:weak+idle+big, with only weak, big: utility 0.800" in page
    )
    assert (
        "The seed changes nothing for disrouter_calibrated, best_single, largest, oracle." in page
    )
    names = [
        run.info.run_name
        for run in place.runs(
            f"tags.sweep = '{place.seeds[0].facts['sweep']}' AND tags.kind = 'router'"
        )
    ]
    assert len(set(names)) == len(names) == 15


@pytest.mark.long
def test_each_members_worth_and_the_best_subset(place):
    members = place.seeds[0].table("members").set_index("model")
    # Without weak, big earns 0.72; without big, weak earns 0.48.
    assert list(members["worth"]) == pytest.approx([0.08, 0, 0.32])
    assert list(members["outcome"]) == ["better", "tie", "better"]
    assert list(place.seeds[0].table("subsets")["members"]) == ["weak+big"]


@pytest.mark.long
def test_lost_utility_is_split_by_its_cause(place):
    job = place.seeds[0]
    lost, utility = overall(job, "details").filter(like="lost."), overall(job, "results")["utility"]
    assert list(lost.sum(axis=1)) == pytest.approx(list(utility["oracle"] - utility))
    assert list(lost.loc["largest"]) == pytest.approx([0.5 * 0.16, 0, 0.1 * 0.16])
    row = (
        job.rows("decisions")
        .query("router == 'disrouter_calibrated' and query_id == '203'")
        .iloc[0]
    )
    assert (row["question"], list(row["path"]), list(row["right_models"])) == (
        "Why?",
        ["weak", "big"],
        ["big"],
    )
    assert (row["confidences"][0], row["loss"]) == (0.1, "none")


@pytest.mark.long
def test_the_papers_table_and_figures_are_written(place):
    folder = place.root / "report"
    text = (folder / "table.tex").read_text()
    assert text.isascii()
    assert r"Largest model & \begin{tabular}{@{}c@{}}$0.720$" in text
    assert (folder / "figures/frontier.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.long
def test_jobs_are_compared_by_id_and_one_lucky_row_does_not_choose(place):
    table = recorded().query("model != 'idle'")
    twin = table.query("model == 'big'").assign(model="twin")
    twin.loc[twin["query_id"] == "201", "correct"] = 1
    pd.concat([twin.sample(frac=1, random_state=0), table]).to_csv(
        place.root / "s.csv", index=False
    )
    pools = "costs={weak:0.1,big:0.8,twin:0.9}", "pool.use=[weak,big],[weak,twin]"
    place.jobs(
        "replay",
        "-m",
        "table=s.csv",
        *pools,
        "alpha=0",
        "routers=[largest],[smallest],[best_single]",
    )
    place.command("report", "out=ties")
    page, cells = ((place.root / "ties" / name).read_text() for name in ("report.html", "table.md"))
    assert "choose big alone" in page
    assert re.findall(r"\| (\w+) \| \*\*", cells) == ["best_single", "largest"] * 2


@pytest.mark.long
def test_a_benchmark_with_no_rows_to_score_is_named(place, capsys):
    table = recorded()
    table.assign(benchmark=table["benchmark"].mask(table["query_id"] < "010", "unscored")).to_csv(
        place.root / "b.csv", index=False
    )
    place.jobs(
        "replay",
        "-m",
        "table=b.csv",
        COSTS,
        "routers=[smallest]",
        "alpha=0.5",
        "tracking.child_metrics=overall",
    )
    assert "no test rows of unscored" in capsys.readouterr().err
    metrics = place.runs("params.pool = 'b:weak+idle+big' AND tags.kind = 'router'")[0].data.metrics
    assert "utility" in metrics and "all/utility" not in metrics
