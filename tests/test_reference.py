"""Questions with no gold answers, and members in the order of their real costs."""

import json
import re
import shutil

import pandas as pd
import pytest
from harness import Workspace, plan, work_of

from disrouter import Cascade
from disrouter.artifacts.score_name import as_read, as_written
from disrouter.report.groups import group_jobs
from disrouter.report.summary import Summary

ROUTERS = "routers=[disrouter_calibrated,smallest,largest]", "alpha=0.5", "member_worth=false"


@pytest.fixture
def stocked(finished, tmp_path):
    workspace = Workspace(tmp_path, finished.models)
    shutil.copytree(finished.root / "store", workspace.root / "store")
    return workspace


@pytest.mark.long
def test_a_members_answers_stand_in_for_golds_and_nothing_says_accuracy(stocked, finished, capsys):
    pd.read_csv(path := stocked.root / "digits.csv").drop(columns="answer").to_csv(
        path, index=False
    )
    words = (*ROUTERS, "pool.use=[middle,large]", "keep=0.9", "budget=0.6")
    words += ("+task.digits.kind=number",)
    with pytest.raises(SystemExit, match="reference=MEMBER"):
        stocked.run(*words)
    capsys.readouterr()
    assert plan(stocked, *words, "reference=large")["adapters"] <= 1
    job = stocked.run(*words, "reference=large")
    stocked.command("report")

    outcomes = pd.read_parquet(finished.first.folder / "outcomes.parquet").query("split == 'test'")
    answers = outcomes.pivot(index="question", columns="model", values="answer")
    results = pd.read_csv(job.folder / "results.csv").query("scope == 'all'").set_index("router")
    assert results["agreement"]["largest"] == 1
    assert results["agreement"]["smallest"] == (answers["middle"] == answers["large"]).mean() < 0.9
    assert results["utility"].idxmax() == "disrouter_calibrated"
    assert job.table("targets").query("router == 'disrouter_calibrated'")["met"].all()

    stocked.command(
        "replay", f"table={job.folder}/outcomes.parquet", "costs={middle:0.3,large:0.9}"
    )
    texts = {"the terminal": "".join(capsys.readouterr())}
    for folder in (stocked.root / "outputs", stocked.root / "report"):
        for pattern in ("*.csv", "*.tex", "*.md", "*.html", "recommendations.json"):
            texts |= {path: path.read_text() for path in folder.rglob(pattern)}
    for run in stocked.runs(""):
        texts[run.info.run_name] = json.dumps([*run.data.metrics, *run.data.params])
    assert [name for name, text in texts.items() if re.search("(?i)accuracy", text)] == []
    assert "match large's" in texts["the terminal"]


@pytest.mark.long
def test_with_a_reference_only_a_target_is_recommended_and_exported(stocked):
    words = "pool.use=[middle,large]", "+task.digits.kind=number", "reference=large"
    (job,) = stocked.sweep(*ROUTERS, *words)
    costs = "costs={middle:0.3,large:0.9}"
    replayed = stocked.jobs("replay", "-m", f"table={job.folder}/outcomes.parquet", costs, *ROUTERS)
    for jobs in ([job], replayed):
        assert [r.goal for r in Summary(group_jobs(jobs)).recommendations] == [("keep", 0.95)]
    stocked.command("export", "to=cascade")
    assert Cascade.from_folder(stocked.root / "cascade").keep == 0.95
    with pytest.raises(SystemExit, match="Export by keep= or budget="):
        stocked.command("export", "to=by-alpha", "alpha=0.5")


def test_only_our_own_words_are_changed():
    table = pd.DataFrame({"accuracy_low": [1], "share.accuracy": 2, "scope": "accuracy"})
    written = as_written(table, "agreement")
    assert written.to_dict("list") == {
        "agreement_low": [1],
        "share.accuracy": [2],
        "scope": ["accuracy"],
    }
    pd.testing.assert_frame_equal(as_read(written, "agreement"), table)


@pytest.mark.long
def test_by_dollars_members_are_asked_in_order_of_their_prices(stocked):
    def priced(small, middle):
        prices = {"small": small, "middle": middle, "large": 9}
        return [f"+pool.members.{n}.price={{input:{p},output:{p}}}" for n, p in prices.items()]

    words = (*ROUTERS, "cost_by=dollars", *priced(small=3, middle=1))
    job = stocked.run(*words)
    by_hand = stocked.run(*words, "pool.members.middle.cost=0.01")
    assert job.facts["pool"] == "tiny:middle+small+large"
    pd.testing.assert_frame_equal(job.table("results"), by_hand.table("results"))
    assert work_of(job)["model_calls"] == 0
