"""A cascade as one folder."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import pytest
from harness import program_serving
from live_cascade import QUESTIONS, load
from mlflow import MlflowClient

from disrouter import Cascade
from disrouter.store import Store
from disrouter.store.adapters import open_adapter


@pytest.fixture(scope="module")
def folder(finished, tmp_path_factory):
    finished.command("export", "to=handed", f"run={finished.first.run_id}")
    return (finished.root / "handed").rename(tmp_path_factory.mktemp("colleague") / "a cascade")


@pytest.mark.parametrize("router", ["disrouter_calibrated", "disrouter_mesh", "disrouter_rl"])
@pytest.mark.long
def test_it_gives_the_runs_decisions_in_an_empty_folder(finished, folder, tmp_path, router):
    with contextlib.chdir(tmp_path):
        cascade = Cascade.from_folder(folder, router=router)
        for row in finished.first.rows("decisions").query("router == @router")[::7].itertuples():
            answer = cascade.ask(row.question, row.alpha, kind="number")
            assert (answer.text, answer.path) == (row.response, list(row.path))
    assert not list(tmp_path.iterdir())
    original = load(finished, router=router)
    assert cascade.ask(QUESTIONS[2], 0.37) == original.ask(QUESTIONS[2], 0.37)
    assert cascade.fingerprint == original.fingerprint


def test_its_model_cards_and_the_stores_give_the_held_out_auroc(finished, folder):
    exported = folder / "adapters/small/calibrated"
    digest = json.loads((exported / "disrouter.json").read_text())["digest"]
    stored = Store(finished.root / "store").find_adapter(digest=digest)
    for adapter in (exported, stored):
        assert open_adapter(adapter)[0].digest == digest
        assert len(re.findall(r"AUROC is \d\.\d{3}", (adapter / "README.md").read_text())) == 1


def test_it_holds_no_rows_pickles_or_paths_and_is_never_overwritten(finished, folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert not [
        path for path in files if path.suffix in (".pkl", ".bin", ".pt", ".pyc", ".parquet")
    ]
    assert not [path for path in files if b"which digit is" in path.read_bytes()]
    assert str(finished.models["large"]) not in (folder / "cascade.json").read_text()
    with pytest.raises(SystemExit, match="is not empty"):
        finished.command("export", f"to={folder}", f"run={finished.first.run_id}", "alpha=0.31")


def test_an_interrupted_export_is_finished_by_the_same_command(finished, folder, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    def versions():
        return len(finished.mlflow.search_model_versions("name = 'cascade-small-middle-large'"))

    command = "export", "to=interrupted", f"run={finished.first.run_id}", "alpha=0.32"
    before = versions()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(MlflowClient, "create_model_version", interrupt)
        finished.command(*command)
    for _ in range(2):
        finished.command(*command)
        assert versions() == before + 1
    next(finished.root.glob("interrupted/adapters/*/*/*.safetensors")).write_text("damaged")
    with pytest.raises(SystemExit, match="is not empty"):
        finished.command(*command)


def test_a_damaged_folder_is_refused_by_name(finished, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "copy")
    (tmp_path / "copy/cascade.json").write_text('{"format": 2, "memb')
    for place, said in (("copy", "truncated or damaged"), ("none", "has no cascade.json")):
        with pytest.raises(SystemExit, match=said):
            finished.command("ask", "Why?", f"folder={tmp_path / place}")


@pytest.mark.long
def test_mlflow_loads_it_from_the_registry(finished, folder):
    program = (
        "import mlflow, sys; mlflow.set_tracking_uri(sys.argv[1])\n"
        "model = mlflow.pyfunc.load_model('models:/cascade-small-middle-large/1')\n"
        "row = {'question': sys.argv[2], 'kind': 'number'}\n"
        "print([model.predict([row], {'alpha': a})['model'][0] for a in (0.05, 1.0)])"
    )
    ended = subprocess.run(
        [sys.executable, "-c", program, finished.uri, QUESTIONS[2]],
        capture_output=True,
        text=True,
        check=True,
        cwd=folder.parent,
    )
    assert ended.stdout.strip() == "['large', 'middle']"


@pytest.mark.long
def test_mlflow_serves_it(folder, tmp_path):
    command = ["mlflow", "models", "serve", f"--model-uri={folder}", "--env-manager=local"]
    row = {"question": QUESTIONS[1], "kind": "number"}
    with program_serving(
        command, tmp_path, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    ) as address:
        for body in (
            {"dataframe_records": [row]},
            {"inputs": row},
            {"inputs": [row]},
            {"inputs": [row["question"]]},
        ):
            sent = json.dumps(body | {"params": {"alpha": 0.2}}).encode()
            with urlopen(
                Request(f"{address}/invocations", sent, {"Content-Type": "application/json"})
            ) as reply:
                assert json.load(reply)["predictions"][0]["model"] == "middle"
