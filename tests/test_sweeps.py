"""Sweeps that are tuned, written in presets, or fail in part; and how they look in MLflow."""

import json
import re
import shlex
import time

import mlflow
import pandas as pd
import pytest
import yaml
from harness import compose
from replay_rows import COSTS, recorded

from disrouter.artifacts.job import find_jobs
from disrouter.cli.composition import compose_config, resolved
from disrouter.cli.preflight import objective_of
from disrouter.config import CONF_DIR
from disrouter.errors import InputError
from disrouter.report import page
from disrouter.routers import Router
from disrouter.support.spreadsheet import read_guarded_csv, write_csv
from disrouter.tracking.connection import safe_name

QUICK = ("alpha=0.5", "member_worth=false", "fit_repeats=0")
MINE = ("+router.mine._target_=test_sweeps.Fixed", "+router.mine.pick=0")
OPTUNA = ("-m", "hydra/sweeper=optuna", "hydra.sweeper.n_jobs=1", "hydra.sweeper.sampler.seed=0")


class Fixed(Router):
    def __init__(self, pick):
        self.pick = pick

    def route(self, queries, weights):
        return pd.Series([0, 1, 2][self.pick], range(len(queries))).to_numpy()


@pytest.fixture
def replay(workspace):
    recorded().to_csv(workspace.root / "t.csv", index=False)
    (workspace.root / "conf/experiment/tiny.yaml").unlink()
    presets = ("--config-dir", workspace.root / "conf")

    def launch(*words):
        flags = [word for word in words if word == "-m"]
        overrides = [word for word in words if word != "-m"]
        workspace.command("replay", *flags, *presets, "table=t.csv", COSTS, *QUICK, *overrides)

    return launch


def preset(workspace, name, values):
    text = "# @package _global_\n" + yaml.safe_dump(values)
    (workspace.root / f"conf/experiment/{name}.yaml").write_text(text)


@pytest.mark.parametrize(
    ("overrides", "swept", "expected"),
    [
        ([], ["router.disrouter_mesh.least_gain", "seed"], "disrouter_mesh"),
        (["objective=knn"], ["router.disrouter_mesh.least_gain"], "knn"),
        (["routers=[oracle,disrouter_rl,best_single]"], ["rl.kl"], "disrouter_rl"),
        ([], ["gamma"], "unclear whose"),
        ([], ["router.knn.encoder", "router.automix.bins"], "one of automix, knn"),
        (["routers=[knn]"], ["router.automix.bins"], "does not name it"),
    ],
)
def test_the_objective_is_the_router_whose_settings_are_swept(overrides, swept, expected):
    if " " in expected:
        with pytest.raises(InputError, match=expected):
            objective_of(compose(*overrides), swept)
    else:
        assert objective_of(compose(*overrides), swept) == expected


@pytest.mark.long
def test_optuna_maximises_the_swept_routers_held_out_utility(workspace, replay):
    tuned = MINE[0], "+router.mine.pick=choice(0,1,2)", "hydra.sweeper.n_trials=6"
    replay(*OPTUNA, *tuned, "routers=[largest,mine]", "launch=tuned")
    found = yaml.safe_load(
        (workspace.root / "multirun/tuned/optimization_results.yaml").read_text()
    )
    # At α = 0.5: weak earns 0.5 − 0.05, idle 0 − 0.25, and big 0.9 − 0.45 on all fitting rows.
    tables = [job.table("candidates") for job in find_jobs(workspace.root / "multirun/tuned")]
    earned = pd.concat(tables).query("router == 'mine'")["held_out"]
    assert earned.min() == pytest.approx(-0.25)
    assert found["best_value"] == pytest.approx(earned.max()) == pytest.approx(0.45, abs=0.1)
    assert found["best_params"]["+router.mine.pick"] != 1

    with pytest.raises(SystemExit, match="Set objective="):
        replay(*OPTUNA, "gamma=interval(0.1,1)", "launch=unclear")
    with pytest.raises(SystemExit, match="gamma=-1"):
        replay(*OPTUNA, "gamma=interval(-1,1)", "objective=disrouter_mesh", "launch=unclear")
    assert not (workspace.root / "multirun/unclear").exists()


@pytest.mark.long
def test_optuna_tunes_a_training_by_its_held_out_auroc(workspace):
    tuned = "calibrated.learning_rate=interval(1e-3,5e-3)", "hydra.sweeper.n_trials=2"
    words = f"model={workspace.models['middle']}", "calibrated.epochs=2", "launch=tuned"
    workspace.command(*workspace.arguments("train", *OPTUNA, *tuned, *words))
    folder = workspace.root / "multirun/tuned"
    found = yaml.safe_load((folder / "optimization_results.yaml").read_text())
    assert found["best_value"] == pytest.approx(
        pd.read_csv(folder / "trainings.csv")["auroc"].max()
    )


@pytest.mark.parametrize("primary", ["config", "replay"])  # Between them, those of every verb.
def test_every_key_of_a_preset_takes_effect(tmp_path, primary):
    def marked(values):
        return {k: marked(v) if isinstance(v, dict) else f"my {k}" for k, v in values.items()}

    wanted = marked(resolved(compose_config(name=primary)))
    assert wanted.keys() >= yaml.safe_load((CONF_DIR / "config.yaml").read_text()).keys() - {
        "defaults",
        "hydra",
    }
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/all.yaml").write_text("# @package _global_\n" + yaml.safe_dump(wanted))
    overrides = ["experiment=all", f"hydra.searchpath=[file://{tmp_path}]"]
    assert resolved(compose_config(overrides, primary)) == wanted


def test_values_that_a_preset_sweeps_are_checked_before_any_job(workspace, replay):
    for name, values in {"slip": "0.2,-7", "early": "0.3,0.4", "late": "0.6,0.7"}.items():
        preset(workspace, name, {"hydra": {"sweeper": {"params": {"gamma": values}}}})
    with pytest.raises(SystemExit, match="gamma=-7"):
        replay("-m", "experiment=slip")
    with pytest.raises(SystemExit, match=r"sets hydra\.sweeper"):
        replay("-m", "experiment=early,late")
    assert not (workspace.root / "multirun").exists()


@pytest.mark.long
def test_runs_are_named_by_what_was_swept_and_hold_it(workspace, replay, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "night-shift")
    table = recorded()
    table["benchmark"] = table["benchmark"].map({"a_&%": "age<40", "[δοκιμή]": "age>40"})
    table.loc[table["benchmark"] == "age>40", "correct"] = 0
    table.to_csv(workspace.root / "t.csv", index=False)
    swept = {"sweeper": {"params": {"router.disrouter_mesh.least_gain": "0.1,0.2"}}}
    preset(workspace, "gains", {"routers": ["smallest"], "hydra": swept})
    replay("-m", "experiment=gains")

    experiment = workspace.mlflow.get_experiment_by_name("night-shift").experiment_id
    runs = {run.info.run_name: run for run in workspace.mlflow.search_runs([experiment])}
    assert set(runs) == {
        "lg=0.1 (least_gain=0.1) [figures]",
        "lg=0.2 (least_gain=0.2)",
        "α=0.5 smallest least_gain=0.1",
        "α=0.5 smallest least_gain=0.2",
    }
    child = runs["α=0.5 smallest least_gain=0.2"].data
    assert child.params["router.disrouter_mesh.least_gain"] == "0.2"
    assert {COSTS, "alpha=0.5"} <= set(shlex.split(child.params["overrides"]))
    by_age = [
        v for n, v in child.metrics.items() if n.startswith("age") and n.endswith("/accuracy")
    ]
    assert sorted(by_age) == [0, 0.5]

    parent = workspace.mlflow.get_run(runs["lg=0.2 (least_gain=0.2)"].info.run_id)
    inputs = {own.tags[0].value: own.dataset for own in parent.inputs.dataset_inputs}
    assert json.loads(inputs["evaluation"].profile) == {"num_rows": 200}
    assert mlflow.data.get_source(inputs["evaluation"]).uri.endswith("t.csv")
    logged = workspace.mlflow.load_table(experiment, "results.json", [parent.info.run_id])
    assert logged.query("scope == 'all'")["accuracy"].item() == child.metrics["accuracy"] == 0.25


def test_no_two_names_become_one_metric():
    names = [
        "a<b",
        "a>b",
        "a_b",
        "a/b",
        "a//b",
        "a/./b",
        "a/../b",
        "x" * 300,
        "x" * 301,
        "a/" * 200,
    ]
    safe = list(map(safe_name, names))
    assert len(set(safe)) == len(names)
    assert safe[2:4] == names[2:4]
    for name in safe:
        mlflow.utils.validation._validate_metric_name(name)
        assert len(name) <= 250


def test_a_guarded_name_reads_back_as_it_was(tmp_path):
    table = pd.DataFrame({"scope": ["+tools", "'+tools", "'tis", "=1+1", "-", "plain"], "n": -1})
    write_csv(table, tmp_path / "t.csv")
    assert not pd.read_csv(tmp_path / "t.csv")["scope"].str.match("[=+@-]").any()
    pd.testing.assert_frame_equal(read_guarded_csv(tmp_path / "t.csv", ["scope"]), table)


@pytest.mark.long
def test_every_failed_job_is_named_and_earlier_files_stay_whole(workspace, replay, capsys):
    replay("-m", MINE[0], "+router.mine.pick=2,1", "routers=[mine]", "launch=s")
    earlier = (workspace.root / "multirun/s/1/results.csv").read_bytes()
    with pytest.raises(SystemExit) as stopped:
        replay("-m", MINE[0], "+router.mine.pick=0,7,2", "routers=[mine],[knn]", "launch=s",
               "router.knn.encoder=./absent")  # fmt: skip
    failed = [line.split(" (")[0].strip() for line in str(stopped.value).splitlines()[1:]]
    assert failed == ["Job 1", "Job 2", "Job 3", "Job 5"]
    assert "IndexError" in (workspace.root / "multirun/s/2/disrouter.log").read_text()
    assert (workspace.root / "multirun/s/1/results.csv").read_bytes() == earlier

    (deleted,) = workspace.runs("tags.`sweep.job` = '4'")
    workspace.mlflow.delete_run(deleted.info.run_id)
    for source, unnamed in (((), 1), (("sweep=multirun/s",), 0)):
        capsys.readouterr()
        workspace.command("report", *source)
        said = capsys.readouterr().out
        assert (said.count(" failed: "), said.count(" is missing: ")) == (4, unnamed)
        assert "Job 2 (pick=7 routers=[mine]) failed" in said
        assert "Some jobs did not finish" in (workspace.root / "report/report.html").read_text()
    (chosen,) = json.loads((workspace.root / "report/recommendations.json").read_text())
    assert len(chosen["missing_jobs"]) == 4

    report = {p: p.read_bytes() for p in (workspace.root / "report").rglob("*") if p.is_file()}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(NameError):
        patch.delattr(page, "as_markdown")
        workspace.command("report", "sweep=multirun/s", "routers=[mine]")
    assert {
        p: p.read_bytes() for p in (workspace.root / "report").rglob("*") if p.is_file()
    } == report


@pytest.mark.long
def test_the_machines_load_is_logged_when_mlflows_variable_asks(workspace, replay, monkeypatch):
    monkeypatch.setenv("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "true")
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "0.1")
    monkeypatch.setattr(Fixed, "fit", lambda *_: time.sleep(1), raising=False)
    replay(*MINE, "routers=[mine]")
    (job,) = workspace.runs("tags.kind = 'job'")
    assert job.data.metrics["system/system_memory_usage_megabytes"] > 0


@pytest.mark.long
def test_one_latex_table_has_the_chosen_routers_in_and_out_of_domain(workspace, replay):
    routers = "routers=[disrouter_calibrated,oracle,smallest,largest]"
    replay(routers, "alpha=[0.2,0.5,0.8]", 'out_of_domain=["[δοκιμή]"]')
    workspace.command("report", "routers=[largest,disrouter_calibrated]", "alpha=[0.2,0.8]")
    latex = (workspace.root / "report/table.tex").read_text()
    assert latex.count(r"\begin{table}") == latex.count(r"\label{tab:routing}") == 1
    assert r"{In domain} & \multicolumn{2}{c}{Out of domain}" in latex
    rows = [line.split(" & ") for line in latex.splitlines() if "scriptsize" in line]
    assert [row[0] for row in rows] == ["Largest model", "DiSRouter (calibrated)"]
    shown = [float(re.search(r"\d\.\d+", cell)[0]) for cell in rows[0][1:]]
    assert shown == pytest.approx([0.9 - 0.9 * alpha for alpha in (0.2, 0.8)] * 2)
    chosen = json.loads((workspace.root / "report/recommendations.json").read_text())
    assert [own["alpha"] for own in chosen] == [0.2, 0.8]
    with pytest.raises(SystemExit, match="routers names knn, which no job has"):
        workspace.command("report", "routers=knn")
