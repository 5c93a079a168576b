"""What each released format version stored must open in every later release.

A folder under formats/ is never rewritten. A new format version adds a folder beside it.
"""

import json
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import work_of
from simulation import simulated

from disrouter import Cascade
from disrouter.artifacts.cascade_file import CascadeConfig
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
    version = json.loads((kept.root / "job/cascade.json").read_bytes())["format"]
    if version <= 3:  # These had neither.
        overrides += ["safeguard=false", "fit_repeats=0"]
    (job,) = kept.jobs("run", "-m", *overrides)
    assert (work_of(job)["model_calls"], work_of(job)["adapters_trained"]) == (0, 0)
    new, old = job.table("results"), pd.read_csv(kept.root / "job/results.csv")
    if version == 1:  # It did not count the verdict of a decoder-only agent that went on to answer.
        corrected = old["router"] == "disrouter_sft"
        assert (new["spend"] >= old["spend"])[corrected].all()
        new.loc[corrected, "spend"] = old.loc[corrected, "spend"]
    if version <= 3:  # Their resamples were other ones.
        bounds = ["utility_low", "utility_high"]
        assert new[bounds].to_numpy() == pytest.approx(old[bounds].to_numpy(), abs=0.15)
        new[bounds] = old[bounds]
    pd.testing.assert_frame_equal(new, old, rtol=1e-9)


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


@pytest.mark.parametrize("kept", ["v4"], indirect=True)
def test_a_format_4_cascade_keeps_its_own_settings_where_a_new_one_would_mix_members(kept):
    """The prices, and the number of 100 questions that take each, are from commit 7e17e5c."""
    rows = simulated(0, 150).only([0, 2])
    noise = np.random.default_rng(0).random((150, 2))
    changes = {"benchmarks": ["a"] * 150, "groups": None, "correct": rows.correct.tolist()}
    changes |= {"signals": {"confidence": {"values": noise.tolist()}}, "kept": {}}

    def settings():
        cascade = Cascade.from_folder(kept.root, router="disrouter_calibrated")
        aim = cascade.aim({"budget": 0.3})
        return [cascade.live_router.weights(aim, str(n)) for n in range(100)]

    as_exported(kept, **changes)
    exported = Source.of_folder(kept.root).config.model_dump_json()
    stored = settings()
    (kept.root / "cascade.json").write_text(exported)
    assert settings() == stored
    assert Counter(price for price, _ in stored) == {5.0: 75, 0.85: 25}
    assert not any(weights.only_member for _, weights in stored)
    as_exported(kept, **changes, format=5, mixes_members=True)
    assert {weights.only_member for _, weights in settings()} == {"a", "b"}
