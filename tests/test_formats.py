"""What each released format version stored must open in every later release.

A folder under formats/ is never rewritten. A new format version adds a folder beside it.
"""

import json
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from harness import work_of
from simulation import simulated

from disrouter import Cascade
from disrouter.serving.cascade_file import CascadeConfig
from disrouter.serving.source import Source
from disrouter.store.adapters import open_adapter

FORMATS = Path(__file__).parent / "formats"


@pytest.fixture(params=sorted(path.name for path in FORMATS.iterdir()))
def kept(request, workspace):
    # The model and its questions are kept once.
    shutil.copytree(FORMATS / "v1/model", workspace.root / "model")
    shutil.copy(FORMATS / "v1/digits.csv", workspace.root)
    shutil.copytree(FORMATS / request.param, workspace.root, dirs_exist_ok=True)
    return workspace


def test_an_old_store_gives_its_old_results_with_no_new_work(kept):
    overrides = (kept.root / "overrides.txt").read_text().split()
    if not (kept.root / "job/refits.csv").exists():  # Formats 1 to 3 had neither.
        overrides += ["safeguard=false", "fit_repeats=0"]
    (job,) = kept.jobs("run", "-m", *overrides)
    assert (work_of(job)["model_calls"], work_of(job)["adapters_trained"]) == (0, 0)
    new, old = job.table("results"), pd.read_csv(kept.root / "job/results.csv")
    # Format 1 did not count the verdict of a decoder-only agent that went on to answer.
    corrected = old["router"] == "disrouter_sft"
    assert (new["spend"] >= old["spend"])[corrected].all()
    new.loc[corrected, "spend"] = old.loc[corrected, "spend"]
    # The resamples are other ones.
    bounds = ["utility_low", "utility_high"]
    assert new[bounds].to_numpy() == pytest.approx(old[bounds].to_numpy(), abs=0.15)
    pd.testing.assert_frame_equal(new.drop(columns=bounds), old.drop(columns=bounds))


@pytest.mark.parametrize("kept", ["v1"], indirect=True)
def test_a_reply_that_the_first_stop_rule_ended_at_an_answer_line_is_written_again(kept):
    with closing(sqlite3.connect(kept.root / "store/replies.sqlite")) as db, db:
        changed = db.execute(
            "UPDATE replies SET value = json_set(value, '$.finish', 'answer', '$.text', 'cut') "
            "WHERE json_extract(value, '$.finish') IS NOT NULL"
        ).rowcount
    overrides = (kept.root / "overrides.txt").read_text().split()
    (job,) = kept.jobs("run", "-m", *overrides)
    assert (work_of(job)["model_calls"], work_of(job)["adapters_trained"]) == (changed, 0)
    assert list(job.table("results")["utility"]) == pytest.approx(
        list(pd.read_csv(kept.root / "job/results.csv")["utility"])
    )


@pytest.mark.long
def test_an_old_job_still_reports(kept):
    kept.command("report", "sweep=job")
    assert "disrouter_calibrated" in (kept.root / "report/table.md").read_text()


def as_exported(kept, /, **changes):
    """The fixtures have no MLflow database, so only the paths in cascade.json are filled in."""
    stored = json.loads((kept.root / "job/cascade.json").read_bytes())
    folders = {open_adapter(path)[1].method: path for path in kept.root.glob("store/adapters/*")}
    stored["adapters"]["a"] = {kind: str(folders[kind]) for kind in stored["adapters"]["a"]}
    for member in stored["members"].values():
        member["model"] = str(kept.root / "model")
    (kept.root / "cascade.json").write_text(json.dumps(stored | changes))
    return stored


def test_an_old_cascade_loads_and_decides_as_its_run_did(kept):
    stored = as_exported(kept)
    decisions = pd.read_parquet(kept.root / "job/decisions.parquet")
    questions = pd.read_parquet(kept.root / "job/outcomes.parquet").groupby("query_id")["question"]
    assert len(stored["routers"]) >= 2
    config = Source.of_folder(kept.root).config
    again = CascadeConfig.parse(config.model_dump_json().encode())  # As `export` does.
    assert again.is_former == (stored["format"] <= 3)
    for router in stored["routers"]:
        cascade = Cascade.from_folder(kept.root, router=router)
        for row in decisions[decisions["router"] == router].itertuples():
            answer = cascade.ask(questions.first()[row.query_id], row.alpha, kind="number")
            assert (answer.path, answer.text) == (list(row.path), row.response)
            assert answer.cost == pytest.approx(row.cost)


@pytest.mark.parametrize("kept", ["v2"], indirect=True)
def test_an_old_cascade_meets_a_target_as_its_release_did(kept):
    """The prices, and the number of 100 questions that take each, are from commit 566d48f."""
    rows = simulated(0, 150).only([0, 2])
    signals = {"confidence": {"values": rows.signals["confidence"].values.tolist()}}
    as_exported(
        kept, benchmarks=["a"] * 150, correct=rows.correct.tolist(), signals=signals, kept={}
    )
    found = [
        Counter(cascade.live_router.weights(cascade.aim(aim), str(n))[0] for n in range(100))
        for router in ("disrouter_calibrated", "disrouter_mesh")
        for cascade in [Cascade.from_folder(kept.root, router=router)]
        for aim in ({"budget": 0.3}, {"keep": 0.9})
    ]
    assert found == [
        {0.95: 60, 1.25: 40},
        {0.75: 34, 0.95: 66},
        {0.75: 34, 1.25: 66},
        {0.75: 61, 1.25: 39},
    ]
