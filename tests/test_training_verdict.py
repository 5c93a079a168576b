"""Whether a training worked: its labels, its held-out curves, its verdict, and a sweep's table."""

import json

import numpy as np
import pandas as pd
import pytest
import world
from harness import work_of
from sklearn.metrics import roc_auc_score

from disrouter import Cascade
from disrouter.agents.factory import build_agent
from disrouter.config import PACKAGED_AGENTS
from disrouter.evaluation.review import review
from disrouter.outcomes.evidence import SelfAssessment
from disrouter.training.labels import LabelSummary
from disrouter.types import Query


def only(workspace, *topics):
    """The override for a file of questions on these topics."""
    rows = [q for q in world.questions(160) if q.benchmark in topics]
    path = workspace.root / "some.csv"
    pd.DataFrame({"question": q.question, "answer": q.golds[0]} for q in rows).to_csv(
        path, index=False
    )
    return f"data.file={path}"


def train(workspace, *overrides):
    workspace.command(
        *workspace.arguments("train", f"model={workspace.models['middle']}", *overrides)
    )


@pytest.mark.parametrize(
    ("summary", "advice"),
    [
        ((100, 0.01, 0.05, 0.97, 0.03, 0, 0.0, 0.9), "Raise generation.max_new_tokens"),
        ((100, 0.00, 0.00, 1.00, 0.00, 0, 0.8, 0.0), "no readable answer"),
        ((100, 0.99, 0.10, 0.01, 0.00, 0.99, 0, 0.0), "almost always right"),
        ((100, 0.50, 0.00, 0.00, 1.00, 0, 0.0, 0.0), "the same label"),
        # As rare, but with 300 rows' worth of right answers to learn from.
        ((10_000, 0.03, 0.15, 0.95, 0.03, 0.02, 0, 0), None),
        ((12, 0.25, 0.40, 0.70, 0.10, 0.20, 0.6, 0.6), None),
    ],
)
def test_labels_that_teach_nothing_come_with_what_to_change(summary, advice):
    problem = LabelSummary(*summary).problem
    assert advice in problem if advice else problem is None


def test_train_stops_before_training_on_labels_that_teach_nothing(workspace, capsys):
    with pytest.raises(SystemExit, match="can teach it nothing: it is almost always wrong"):
        train(workspace, only(workspace, "tree"))
    assert "accuracy 0.0% on" in capsys.readouterr().err
    assert not list(workspace.root.glob("store/adapters/*"))
    assert not workspace.mlflow.search_model_versions()


@pytest.mark.parametrize(("topic", "answering"), [("metal", "large"), ("colour", "middle")])
@pytest.mark.long
def test_a_run_skips_such_a_training_and_says_so(workspace, capsys, topic, answering):
    routers = "routers=[disrouter_rl,disrouter_calibrated,disrouter_mesh]"
    job = workspace.run(only(workspace, topic), "pool.use=[middle,large]", routers, "alpha=0.5")
    assert work_of(job)["adapters_trained"] == 0
    decisions = job.rows("decisions")
    assert (set(decisions["model"]), decisions["correct"].all()) == ({answering}, True)
    assessed = job.table("self_assessment").query("agent != 'control'")
    assert set(assessed["note"]) == {"not trained"}
    note = "middle was not trained (calibrated, sft, rl), so it answers or rejects everything"
    assert note in capsys.readouterr().out
    workspace.command("report")
    assert all(
        note in (workspace.root / "report" / n).read_text() for n in ("table.md", "report.html")
    )
    question = decisions["question"].iloc[0]
    for router in ("disrouter_rl", "disrouter_calibrated"):
        live = Cascade.from_run(
            router=router, tracking_uri=workspace.uri, store_dir=workspace.root / "store"
        )
        assert live.ask(question, kind="number").model == answering


@pytest.mark.long
def test_a_sweep_names_its_best_and_never_offers_a_diverged_agent(workspace, capsys):
    # 1e4 saturates the verdict. A milder blow-up may beat the control by luck.
    with pytest.raises(SystemExit, match="diverged: its loss is not finite"):
        train(workspace, "-m", "calibrated.learning_rate=1e-3,1e30,1e4", "calibrated.epochs=2")
    printed = capsys.readouterr().out
    assert printed.count("Add it to a pool") == 1
    assert "is calibrated.learning_rate=0.001, with an AUROC of 1.000" in printed
    assert "calibrated.learning_rate=1e+30 failed" in printed
    versions = {v.name: v for v in workspace.mlflow.search_model_versions()}
    assert len(workspace.mlflow.search_model_versions()) == 2
    assert versions["middle-calibrated-worse"].tags["verdict"] == "worse"
    assert versions["middle-calibrated"].tags["verdict"] in ("better", "tie")
    assert not list(workspace.root.glob("store/checkpoints/*"))

    run = versions["middle-calibrated"].run_id
    loss, area = (
        workspace.mlflow.get_metric_history(run, f"held_out_{name}") for name in ("loss", "auroc")
    )
    assert [point.step for point in loss] == [point.step for point in area] == [0, 2, 5, 8, 11]
    assert loss[-1].value < loss[1].value and area[-1].value == 1

    (folder,) = workspace.root.glob("multirun/*")
    for number, source in enumerate([(), (f"sweep={folder.name}",), (f"sweep={folder}",)]):
        workspace.command("report", f"out=report{number}", *source)
        table = pd.read_csv(workspace.root / f"report{number}/trainings.csv")
        assert list(table["verdict"][1:]) == ["failed", "worse"]
        assert list(table["best"]) == [True, False, False]
        page = (workspace.root / f"report{number}/report.html").read_text()
        assert "models:/middle-calibrated/1" in page and "calibrated-worse" not in page


@pytest.mark.long
def test_a_run_marks_an_agent_whose_training_spoiled_its_answers(workspace):
    spoiled = "sft.examples=64", "sft.learning_rate=3"
    job = workspace.run("pool.use=[middle,large]", "routers=[disrouter_sft]", "alpha=0.5", *spoiled)
    (version,) = workspace.mlflow.search_model_versions()
    assert (version.name, version.tags["verdict"]) == ("middle-sft-worse", "worse")
    assessed = job.table("self_assessment").query("agent != 'control'")
    assert assessed["note"].str.startswith("worse: ").all()
    note, *_ = json.loads((job.folder / "job.json").read_text())["facts"]["notes"]
    assert note.startswith("middle's sft agent did not work")


def reviewed(confidence, control, correct, benchmarks):
    queries = [Query(str(n), name, "?", "span", ()) for n, name in enumerate(benchmarks)]
    lengths = np.arange(len(correct))
    held_out = [
        SelfAssessment("m", name, values, correct, lengths=lengths)
        for name, values in {"probe": confidence, "control": control}.items()
        if values is not None
    ]
    return review(build_agent("probe", PACKAGED_AGENTS), held_out, queries)


@pytest.mark.parametrize(("last_loss", "outcome"), [(0.6, "tie"), (17.5, "worse")])
def test_an_agent_whose_loss_blew_up_does_not_pass_as_a_tie(last_loss, outcome):
    agent, queries = build_agent("calibrated", PACKAGED_AGENTS), world.questions(80)
    # Within each topic, right and wrong answers have the same confidences.
    correct, said = np.repeat([True, False], 40), np.tile(np.linspace(0, 1, 40), 2)
    own = SelfAssessment("m", "calibrated", said, correct, lengths=np.arange(80))
    history = [{"loss": 0.7}] * 8 + [{"loss": last_loss}] * 2
    assert review(agent, [own], queries, history).judgement == outcome


def test_a_verdicts_figures_agree_with_scikit_learn_and_a_bootstrap():
    rng = np.random.default_rng(0)
    benchmarks = np.repeat(["a", "b"], 200)
    correct = rng.random(400) < np.where(benchmarks == "a", 0.3, 0.7)
    shared = rng.normal(size=400)
    strong, weak = (signal * correct + shared + rng.normal(size=400) / 2 for signal in (1.2, 0.6))

    def area(score, groups):
        return np.mean([roc_auc_score(correct[rows], score[rows]) for rows in groups])

    groups = [np.flatnonzero(benchmarks == name) for name in "ab"]
    resamples = [[rng.choice(rows, len(rows)) for rows in groups] for _ in range(150)]
    spread = np.std([area(strong, drawn) - area(weak, drawn) for drawn in resamples])
    found = reviewed(strong, weak, correct, benchmarks)
    assert (found.auroc.value, found.control.value, found.length.value) == pytest.approx(
        [area(score, groups) for score in (strong, weak, -np.arange(400))]
    )
    assert found.over_control.high - found.over_control.low == pytest.approx(3.92 * spread, rel=0.2)
    cases = [(strong, weak), (weak, strong), (weak, weak), (-strong, None)]
    outcomes = [reviewed(*pair, correct, benchmarks).judgement for pair in cases]
    assert outcomes == ["better", "worse", "tie", "worse"]
    assert reviewed(strong, weak, np.zeros(400, dtype=bool), benchmarks).judgement == "unknown"
