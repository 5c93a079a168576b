"""Nothing is lost when a run is cut short or a file is damaged."""

import re
import resource
import shutil
import signal
import sqlite3
import subprocess
import time

import pandas as pd
import pytest
from harness import Workspace, work_of

QUICK = (
    "pool.use=[middle,large]",
    "routers=[disrouter_calibrated,disrouter_sft,best_single]",
    "engine.batch_tokens=1500",
)


def count(database, query):
    if not database.exists():
        return 0
    with sqlite3.connect(database) as db:
        try:
            return db.execute(query).fetchone()[0]
        except sqlite3.OperationalError:
            return 0


def replies(workspace):
    return count(workspace.root / "store/replies.sqlite", "SELECT COUNT(*) FROM replies")


STAGES = {
    "labelling": lambda w: replies(w) > 150,
    "training": lambda w: any(
        p for p in w.root.glob("store/checkpoints/*") if "partial" not in p.name
    ),
    "evaluation": lambda w: replies(w) > 520,
    "logging": lambda w: count(
        w.root / "mlruns/mlflow.db", "SELECT COUNT(*) FROM tags WHERE value = 'router'"
    ),
}


def stop_when(workspace, reached, how):
    process = workspace.spawn(
        *workspace.arguments("run", *QUICK),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        # A shell's background job ignores Ctrl-C, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while not reached(workspace):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    process.send_signal(how)
    return process.communicate()[1], process.returncode


@pytest.mark.long
def test_a_run_killed_in_every_stage_ends_as_an_unbroken_one(models, tmp_path):
    whole, broken = (Workspace(tmp_path / name, models) for name in ("whole", "broken"))
    expected, logs = whole.run(*QUICK), ""
    for reached in STAGES.values():
        log, code = stop_when(broken, reached, signal.SIGKILL)
        assert code == -signal.SIGKILL
        logs += log
    assert "Resuming after step" in logs
    job = broken.run(*QUICK)
    assert (work_of(job)["model_calls"], work_of(job)["adapters_trained"]) == (0, 0)
    assert (job.folder / "results.csv").read_text() == (expected.folder / "results.csv").read_text()
    weights = [
        sorted(p.read_bytes() for p in w.root.glob("store/adapters/[0-9a-f]*/*.safetensors"))
        for w in (whole, broken)
    ]
    assert weights[0] == weights[1]
    pd.testing.assert_frame_equal(
        *(pd.read_parquet(j.folder / "outcomes.parquet") for j in (job, expected)), check_exact=True
    )
    assert len(broken.mlflow.search_model_versions()) == 2


@pytest.mark.long
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_marks_the_runs_as_killed(workspace, how):
    log, code = stop_when(workspace, STAGES["training"], how)
    assert (code, "Traceback" in log) == (128 + how, False)
    assert [run.info.status for run in workspace.runs("tags.kind = 'job'")] == ["KILLED"]


@pytest.mark.long
def test_a_full_disk_gives_a_short_error_and_finished_work_survives(workspace):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    workspace.run("pool.use=[large]", "routers=[smallest]", "alpha=0.5")
    kept = replies(workspace)
    (workspace.root / "outputs/full").mkdir()
    (workspace.root / "outputs/full/disrouter.log").write_bytes(bytes(200_000))
    process = workspace.spawn(
        *workspace.arguments("run", *QUICK, "launch=full"),
        stderr=subprocess.PIPE,
        preexec_fn=limit_file_size,
    )
    log = process.communicate()[1]
    assert (process.returncode, "Traceback" in log) == (1, False)
    assert "space" in log.splitlines()[-1]
    assert work_of(workspace.run(*QUICK))["stored_calls"] >= kept > 0


@pytest.mark.long
def test_a_truncated_adapter_names_its_remedy_which_works(finished, workspace):
    shutil.copytree(finished.root / "store", workspace.root / "store")
    for path in workspace.root.glob("store/adapters/*/adapter_model.safetensors"):
        path.write_bytes(path.read_bytes()[:100])
    overrides = ("-m", "pool.use=[small,large]", "routers=[disrouter_calibrated]", "alpha=0.5")
    with pytest.raises(SystemExit, match=r"truncated or damaged\. Delete that folder") as stopped:
        workspace.run(*overrides)
    shutil.rmtree(re.search(r"adapter in (\S+)", str(stopped.value))[1])
    assert work_of(workspace.run(*overrides))["adapters_trained"] == 1
