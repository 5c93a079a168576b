"""Repeating a run from MLflow alone, running from Python, and what people delete in MLflow."""

import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from harness import Workspace, work_of
from matplotlib import pyplot
from replay_rows import COSTS, recorded

import disrouter
from disrouter import Cascade
from disrouter.errors import InputError
from disrouter.routers import Router
from disrouter.support.hashing import digest_code

QUICK = [COSTS, "alpha=0.5", "member_worth=false", "fit_repeats=0"]
ROUTER = """import numpy as np
from disrouter.routers import Router

API_KEY = "sk-not-for-mlflow"

class Mine(Router):
    def route(self, queries, weights):
        return np.full(len(queries), {})
"""


@pytest.fixture
def here(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)
    monkeypatch.syspath_prepend(workspace.root)
    return workspace


@pytest.mark.long
def test_python_gets_frames_twice_and_keeps_its_process_as_it_was(here, monkeypatch):
    mine = logging.FileHandler(here.root / "mine.log", mode="w")
    monkeypatch.setattr(logging.root, "handlers", [mine])
    before = Path.cwd(), dict(os.environ), sys.argv[:], logging.root.level
    monkeypatch.setattr(logging, "raiseExceptions", True)

    first = disrouter.replay(recorded(), [*QUICK, "routers=[smallest]", "hydra.job.chdir=true",
                                          f"tracking.uri={here.uri}"])  # fmt: skip
    second = disrouter.replay(recorded().set_index("query_id"), [*QUICK, "routers=[largest]"])
    with pytest.raises(InputError, match="alpha=7"):
        disrouter.replay(recorded(), [COSTS, "alpha=7"])

    for result, accuracy in ((first, 0.5), (second, 0.9)):
        assert result.results.query("scope == 'all'")["accuracy"].item() == pytest.approx(accuracy)
        assert (len(result.decisions), result.decisions["correct"].mean()) == (200, accuracy)
        assert here.mlflow.get_run(result.run_id).info.status == "FINISHED"
    assert (Path.cwd(), dict(os.environ), sys.argv, logging.root.level) == before
    assert (logging.root.handlers, logging.raiseExceptions) == ([mine], True)
    logging.getLogger("notebook").warning("still here")
    assert (here.root / "mine.log").read_text() == "still here\n"


def test_a_class_from_a_notebook_is_told_from_its_edited_self():
    def defined(pick):
        cell = {"__name__": "__notebook__", "Router": Router}
        exec(f"class Mine(Router):\n def route(self, queries, weights): return {pick}", cell)
        return digest_code(cell["Mine"])

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "__notebook__", type(sys)("__notebook__"))
        assert defined(0) == defined(0) != defined(1)


@pytest.mark.long
def test_a_replay_is_repeated_and_says_what_has_changed(here, capsys):
    (here.root / "edited.py").write_text(ROUTER.format(0))
    recorded().to_csv("t.csv", index=False)
    git = ["git", "-c", "user.name=u", "-c", "user.email=u@example.org"]
    for step in (["init", "-q"], ["add", "edited.py"], ["commit", "-qm", "A router"]):
        subprocess.run([*git, *step], check=True)
    own = "+router.mine._target_=edited.Mine", "routers=[mine,disrouter_calibrated]", "rule=local"
    first = disrouter.replay("t.csv", [*QUICK, *own])
    tags = here.mlflow.get_run(first.run_id).data.tags
    assert tags["user.git.commit"] == subprocess.getoutput("git rev-parse HEAD")
    kept = Path(here.mlflow.download_artifacts(first.run_id, "", str(here.root)))
    copy = here.root / "store/code" / tags["source.router.mine"] / "edited.py"
    assert copy.read_text() == ROUTER.format(0)
    sent = [path.read_bytes() for path in (here.root / "mlruns").rglob("*") if path.is_file()]
    assert not any(b"sk-not-for-mlflow" in content for content in sent)
    assert (
        yaml.safe_load((kept / "config.yaml").read_text())["router"]["disrouter_calibrated"]["rule"]
        == "local"
    )

    child = here.runs("params.router = 'mine'")[0].info.run_id
    again = disrouter.replay(None, [f"from_run={child}"])
    pd.testing.assert_frame_equal(again.results, first.results)
    assert here.mlflow.get_run(again.run_id).data.tags["from_run.differences"] == "none"

    # A further override reaches the router that refers to it, as it would have at first.
    steeper = disrouter.replay(None, [f"from_run={first.run_id}", own[0], "gamma=9"])
    direct = disrouter.replay("t.csv", [*QUICK, *own, "gamma=9"])
    pd.testing.assert_frame_equal(steeper.results, direct.results)
    assert not steeper.results.equals(first.results)
    pair = disrouter.replay(None, [f"from_run={first.run_id}", "costs={weak:0.1,big:0.5}"])
    assert set(pair.results["pool"]) == {"t:weak+big"}

    (here.root / "edited.py").write_text(ROUTER.format("1 + 1"))
    del sys.modules["edited"]
    recorded()[30:].to_csv("t.csv", index=False)
    capsys.readouterr()
    swept = disrouter.replay(None, ["-m", f"from_run={first.run_id}", "alpha=0.1,0.2"])
    changed = set(re.findall(r"  (\S+) was ", capsys.readouterr().err))
    assert {"source.router.mine", "user.git.commit", "data.fingerprint.evaluation"} <= changed
    assert not any(name.startswith("version.") for name in changed)
    assert swept.results.groupby("run_id")["alpha"].first().sort_values().tolist() == [0.1, 0.2]
    with pytest.raises(InputError, match="disrouter replay from_run="):
        disrouter.run([f"from_run={first.run_id}"])
    with pytest.raises(InputError, match="There is no run"):
        disrouter.run(["from_run=nothing"])


@pytest.mark.long
def test_a_run_is_repeated_without_its_presets(finished, monkeypatch):
    monkeypatch.chdir(finished.root)
    some = "routers=[disrouter_calibrated]", "alpha=0.5", "member_worth=false"
    again = disrouter.run([f"from_run={finished.first.run_id}", *some])
    then = finished.first.table("results").query(
        "router == 'disrouter_calibrated' and alpha == 0.5"
    )
    pd.testing.assert_frame_equal(again.results, then.reset_index(drop=True))
    assert work_of(again)["model_calls"] == 0


@pytest.mark.long
def test_the_manuals_ten_lines_plot_utility_against_alpha(here, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", here.uri)  # Puts back what the lines set.
    for costs in (COSTS.replace("0.9", "0.7"), COSTS):  # The first is not to be averaged in.
        disrouter.replay(recorded(), ["-m", costs, "routers=[smallest,largest]", "launch=my-sweep"])
    manual = (Path(__file__).parents[1] / "docs/sweeps.md").read_text()
    (lines,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert len(lines.strip().splitlines()) <= 10
    try:
        exec(lines, {})
    finally:
        sys.modules["mlflow"].set_tracking_uri(None)
    drawn = {line.get_label(): line.get_ydata() for line in pyplot.gca().lines}
    assert drawn["largest"] == pytest.approx([0.9 - 0.9 * alpha for alpha in (0.2, 0.5, 0.8)])
    assert (here.root / "utility.png").exists()


@pytest.mark.long
def test_adapters_outlive_what_is_deleted_in_mlflow(finished, tmp_path, monkeypatch):
    workspace = Workspace(tmp_path, finished.models)
    shutil.copytree(finished.root / "store", workspace.root / "store")
    monkeypatch.chdir(workspace.root)
    pair = "routers=[disrouter_calibrated]", "pool.use=[middle,large]", "alpha=0.5"
    first, client = workspace.run(*pair), workspace.mlflow

    def confidence(**where):
        cascade = Cascade.from_run(first.run_id, **where)
        return cascade.ask("Box 1: which digit is red?").confidences["middle"]

    before = confidence()
    client.set_registered_model_alias("middle-calibrated", "best-so-far", "1")
    for address in ("middle-calibrated@best-so-far", "middle-calibrated/latest"):
        given = workspace.run(*pair, f"+pool.members.middle.adapter=models:/{address}")
        pd.testing.assert_frame_equal(given.table("results"), first.table("results"))
    for address in ("middle-calibrated@worst", "nobody/latest", "middle-calibrated/9", "middle"):
        with pytest.raises(SystemExit, match="The registry has no"):
            workspace.run(*pair, f"+pool.members.middle.adapter=models:/{address}")

    training = client.get_model_version("middle-calibrated", "1").run_id
    client.delete_run(training)
    workspace.command(*workspace.arguments("train", f"model={finished.models['middle']}"))
    assert client.get_model_version("middle-calibrated", "2").run_id != training

    # Everything goes, and another adapter takes the first one's address.
    client.delete_registered_model("middle-calibrated")
    for folder in workspace.root.glob("mlruns/artifacts/**/adapter"):
        shutil.rmtree(folder)
    workspace.run(*pair, "calibrated.epochs=2")
    assert confidence() == before
    workspace.command("export", f"run={first.run_id}", "to=exported")
    assert Cascade.from_folder("exported").ask("Box 1: which digit is red?").confidences == {
        "middle": before
    }
    with pytest.raises(InputError, match="is not the adapter that middle had"):
        confidence(store_dir="empty")
