"""Runs belong to their folder, and a job's files to that job."""

import contextlib
import shutil
import sqlite3
from contextlib import closing

import pytest
from replay_rows import COSTS, recorded

from disrouter import Cascade
from disrouter.artifacts.job import find_jobs
from disrouter.cli import main
from disrouter.errors import InputError
from disrouter.tracking.connection import Connection
from disrouter.tracking.relocate import follow_move
from disrouter.tracking.search import download_sweep

REPLAY = ["replay", "table=t.csv", COSTS, "alpha=0.5", "routers=[smallest]"]


@pytest.mark.long
def test_a_moved_project_answers_reports_and_writes_in_its_new_place(
    workspace, models, tmp_path_factory
):
    old, new = workspace.root, tmp_path_factory.mktemp("moved") / "é 100%41 #1 a?b'c&d"
    shutil.copytree(models["middle"], old / "mine")
    pool = "pool.members.middle.model=mine", "pool.use=[middle,large]", "calibrated.epochs=1"
    (job,) = workspace.sweep(*pool, "routers=[disrouter_calibrated]", "alpha=0.2")
    old.rename(new)
    shutil.rmtree(new / "store")
    recorded().to_csv(new / "t.csv", index=False)
    with contextlib.chdir(new):
        assert Cascade.from_run().ask("Box 1: which digit is goat?", kind="number").text == "3"
        main([*REPLAY, "-m"])
        main(["report", f"sweep={job.facts['sweep']}"])
    assert "disrouter_calibrated" in (new / "report/table.md").read_text()
    assert not old.exists()
    assert [path.name for path in new.parent.iterdir()] == [new.name]


@pytest.mark.long
def test_a_reused_launch_keeps_none_of_the_earlier_jobs_files(workspace):
    recorded().to_csv(workspace.root / "t.csv", index=False)
    (folder := workspace.root / "multirun/again/0").mkdir(parents=True)
    for name in ("cascade.json", "self_assessment.csv", "notes.csv"):
        (folder / name).write_text("earlier\n")
    workspace.command(*REPLAY, "-m", "launch=again")
    (job,) = find_jobs(folder)
    logged = {artifact.path for artifact in workspace.mlflow.list_artifacts(job.run_id)}
    assert "results.csv" in logged and not logged & {
        "cascade.json",
        "self_assessment.csv",
        "notes.csv",
    }
    assert (folder / "notes.csv").exists()

    for name in ("results.csv", "examples.parquet", "decisions.parquet", "job.json"):
        whole = (folder / name).read_bytes()
        (folder / name).write_bytes(whole[: whole.rfind(b"\n", 0, -1) + 1][: len(whole) - 9])
        with pytest.raises(SystemExit, match=f"{name} is missing, truncated or damaged"):
            workspace.command("report", f"sweep={folder}")
        (folder / name).write_bytes(whole)


@pytest.mark.long
def test_with_no_run_named_a_colleagues_is_not_taken(workspace, monkeypatch):
    recorded().to_csv(workspace.root / "t.csv", index=False)
    for user, experiment in (("me", "disrouter"), ("me", "other"), ("colleague", "disrouter")):
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)
        workspace.command(
            *REPLAY, "-m", f"launch={user}-{experiment}", f"tracking.experiment={experiment}"
        )
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "me")
    for given, wanted in ((None, "me-disrouter"), ("other", "me-other")):
        (folder := workspace.root / wanted).mkdir()
        (job,) = download_sweep(Connection(workspace.uri), None, folder, given)
        assert job.facts["sweep"] == wanted


def test_a_moved_database_with_an_unknown_schema_is_left_as_it_is(finished, tmp_path):
    database = shutil.copytree(finished.root / "mlruns", tmp_path / "mlruns") / "mlflow.db"
    with closing(sqlite3.connect(database)) as db, db:
        db.execute("ALTER TABLE model_versions RENAME COLUMN storage_location TO place")
    before = database.read_bytes()
    with pytest.raises(InputError, match="model_versions is not as disrouter knows"):
        follow_move(database)
    assert database.read_bytes() == before
