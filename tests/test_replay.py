import contextlib
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from disrouter.outcomes.replay import ReplayTable
from disrouter.report import figures
from disrouter.support.spreadsheet import write_csv

COSTS = "costs={weak:0.1,big-1.5:0.9}"


def recorded(count=400):
    """The weak model is right on every other query, and knows it. The big one is always right."""
    rows = [
        {
            "query_id": f"{n:04}",
            "benchmark": "quiz (a=b)",
            "split": "train" if n < count // 2 else "test",
            "question": f"<script>alert({n})</script>" + " and so on" * (n % 2),
            "model": model,
            "response": "</script><img src=x onerror=alert(1)>",
            "correct": int(right),
            "logprob": -0.01 if right else -np.inf,
        }
        for n in range(count)
        for model, right in (("weak", n % 2 == 0), ("big-1.5", True))
    ]
    return pd.DataFrame(rows)


def replay(finished, tmp_path, table, *overrides):
    table.to_csv(tmp_path / "table.csv", index=False)
    return finished.jobs("replay", f"table={tmp_path}/table.csv", COSTS, *overrides)


@pytest.mark.long
def test_a_logprob_is_charged_and_a_confidence_is_not(finished, tmp_path):
    table = recorded()
    before = table.assign(confidence=np.exp(table["logprob"])).drop(columns="logprob")
    for rows, cost in ((table, 0.55), (before, 0.5)):
        (job,) = replay(
            finished, tmp_path, rows, "-m", "alpha=0.5", "routers=[disrouter_calibrated,oracle]"
        )
        results = job.table("results").query("scope == 'all'").set_index("router")
        assert list(
            results.loc["disrouter_calibrated", ["n", "accuracy", "cost"]]
        ) == pytest.approx([200, 1, cost])
        assert results["spend"].isna().all()
    details = job.table("details").query("scope == 'all'").iloc[0]
    assert list(
        details[["oracle_gain_recovered", "cost_easy", "cost_hard", "hops"]]
    ) == pytest.approx([1, 0.1, 0.9, 0.5])
    paired = (
        job.table("comparisons")
        .query("scope == 'all' and router == 'disrouter_calibrated'")
        .set_index("against")
    )
    assert paired["outcome"].to_dict() == {"oracle": "tie", "best_single": "better"}
    assert paired.loc["best_single", "difference"] == pytest.approx(0.2)
    frontier = job.table("frontiers").query("scope == 'all'").iloc[0]
    assert list(frontier[["aiq", "apgr", "cpt50"]]) == pytest.approx([0.875, 0.75, 0.25])


@pytest.mark.long
def test_a_router_that_trains_for_each_alpha_has_a_curve_up_to_the_best_model(finished, tmp_path):
    table = recorded().assign(question="The same words")
    # From α = 0.2 up, the weak model's 90% is the better buy.
    table["correct"] |= table["query_id"].astype(int) % 10 != 1
    router = "routers=[graphrouter]", f"router.graphrouter.encoder={finished.models['encoder']}"
    (job,) = replay(finished, tmp_path, table, "-m", "alpha=0.5", *router)
    assert job.table("frontiers").query("scope == 'all'")["aiq"].item() == pytest.approx(0.95)


def test_no_two_lines_of_a_figure_share_a_colour():
    names = ["mine", "yours", "theirs", "disrouter_charged", *figures._COLOURS]
    drawn = {name: [(0, height), (1, height)] for height, name in enumerate(names)}
    axes = Figure().subplots()
    figures._draw(axes, drawn, drawn)
    assert len({to_hex(line.get_color()) for line in axes.lines}) == len(names)


@pytest.mark.long
def test_the_report_is_self_contained_and_keeps_text_as_text(finished, tmp_path):
    replay(
        finished,
        tmp_path,
        recorded(),
        "-m",
        "alpha=0.8,0.2",
        "routers=[disrouter_calibrated,best_single,largest]",
    )
    finished.command("report", f"out={tmp_path}")
    page = (tmp_path / "report.html").read_text()
    assert page.count("<script") == page.count("</script>") == 1
    assert "<img src=x" not in page
    (queries,) = json.loads(re.search(r"const examples = (.*);", page)[1]).values()
    assert [route[0] for route in queries[0]["routes"]] == [0.2] * 3 + [0.8] * 3
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    assert re.search(
        r"\| disrouter_calibrated \| \*\*0\.890\*\* \(.*\) ▲ \| \*\*0\.560\*\*",
        (tmp_path / "table.md").read_text(),
    )
    latex = (tmp_path / "table.tex").read_text()
    assert re.search(r"DiSRouter \(calibrated\) & \S+\$\\mathbf\{0\.890\}\$", latex)


def test_the_router_in_the_docs_runs_from_outside_the_package(finished, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[1] / "docs/extending.md").read_text()
    (tmp_path / "by_length.py").write_text(
        re.search(r"```python\n(# by_length.py.*?)```", manual, re.DOTALL)[1]
    )
    monkeypatch.syspath_prepend(tmp_path)
    table = recorded()
    table["question"] = table["query_id"] + table["question"].str.replace(r"\d", "", regex=True)
    (job,) = replay(
        finished,
        tmp_path,
        table,
        "-m",
        "+router.mine._target_=by_length.ByLength",
        "routers=[mine]",
        "alpha=0.5",
    )
    assert job.table("results")["utility"].tolist() == pytest.approx([0.75] * 3)


def test_every_format_gives_the_same_evidence(tmp_path):
    table = recorded(20)
    table.to_parquet(tmp_path / "t.parquet")
    table.sample(frac=1, random_state=0).rename(columns=str.title).to_csv(
        tmp_path / "t.csv", sep=";", index=False, encoding="utf-8-sig"
    )
    (tmp_path / "t.jsonl").write_text(
        table.assign(correct=table["correct"] == 1)
        .to_json(orient="records", lines=True)
        .replace("null", "-Infinity")
    )
    for name in ("t.parquet", "t.csv", "t.jsonl"):
        evidence = ReplayTable(tmp_path / name, {"big-1.5": 0.9, "weak": 0.1}).evidence(
            0, {"confidence"}
        )
        order = evidence.query_ids.argsort()
        assert list(evidence.query_ids[order]) == [f"{n:04}" for n in range(10, 20)]
        assert evidence.evaluation.correct[order].tolist() == [[True, True], [False, True]] * 5
        assert evidence.evaluation.signals["confidence"].values[order, 0] == pytest.approx(
            [0.99, 0] * 5, abs=1e-3
        )


def test_a_table_with_nothing_to_fit_on_is_split_and_says_so(tmp_path, caplog):
    recorded(100).assign(split="test").to_parquet(tmp_path / "t.parquet")
    recording = ReplayTable(tmp_path / "t.parquet", {"weak": 0.1})
    first, second = (recording.evidence(seed, set()) for seed in (0, 1))
    assert (len(first.train), len(first.evaluation)) == (30, 70)
    assert not set(first.train.questions) & set(first.evaluation.questions)
    assert set(first.query_ids) != set(second.query_ids)
    assert "split by data.seed=0" in first.facts["data.split"]


@pytest.mark.parametrize(
    ("damage", "override", "message"),
    [
        (lambda t: t.drop(index=7), "seed=0", "query '0003' has no row for model 'big-1.5'"),
        (lambda t: pd.concat([t, t[4:5]]), "seed=0", "query '0002' has two rows for model 'weak'"),
        (lambda t: t[::2], "seed=0", "only one model, 'weak', so there is nothing to route"),
        (lambda t: t.replace("big-1.5", "big"), "seed=0", "no rows for 'big-1.5'"),
        (lambda t: t, "pool.use=[weak,other]", "pool.use names 'other'"),
        (lambda t: t.assign(correct=t["correct"] * 2), "seed=0", "row 2: correct is '2'"),
        (lambda t: t.assign(logprob=0.7), "seed=0", "row 2: logprob is '0.7'"),
        (
            lambda t: t.assign(logprob=t["logprob"].mask(t.index == 2)),
            "seed=0",
            "row 4: logprob is ''",
        ),
        (
            lambda t: t.assign(split=t["split"].mask(t.index == 1, "test")),
            "seed=0",
            "row 3: split is 'test'",
        ),
        (
            lambda t: t.drop(columns="logprob"),
            "routers=[disrouter_calibrated]",
            "disrouter_calibrated needs a confidence",
        ),
        (
            lambda t: t,
            "routers=[oracle,disrouter_sft]",
            "disrouter_sft needs the replies of trained agents",
        ),
    ],
)
def test_a_faulty_table_is_refused_by_name(finished, tmp_path, damage, override, message):
    with pytest.raises(SystemExit, match=re.escape(message)):
        replay(finished, tmp_path, damage(recorded(8)), override)


def test_exported_text_is_never_a_formula(tmp_path):
    write_csv(
        pd.DataFrame({"scope": ["=1+1", "@x", "ok"], "utility": [-0.5, 0, 1]}), tmp_path / "t.csv"
    )
    assert (tmp_path / "t.csv").read_text().split() == [
        "scope,utility",
        "'=1+1,-0.5",
        "'@x,0.0",
        "ok,1.0",
    ]


@pytest.mark.long
def test_a_setting_that_replay_ignores_is_named_and_not_logged(finished, tmp_path, capsys):
    ignored = ("data.eval_size=10", "prompt=direct", "-m", "alpha=0.5", "routers=[oracle]")
    (job,) = replay(finished, tmp_path, recorded(40), *ignored)
    warned = re.findall(r"(\S+) has no effect on `replay`", capsys.readouterr().err)
    assert warned == ["data.eval_size", "prompt"]
    params = finished.mlflow.get_run(job.run_id).data.params
    assert "config.data.seed" in params and "config.data.eval_size" not in params


@pytest.mark.parametrize("name", ["results (1).csv", "结果,é=1.csv", 'a"${b}.csv'])
@pytest.mark.long
def test_a_file_name_needs_no_quotes_for_hydra(finished, name):
    recorded(40).to_csv(finished.root / name, index=False)
    (job,) = finished.jobs("replay", "-m", f"table={name}", COSTS, "alpha=0.5", "routers=[oracle]")
    assert job.facts["pool"].startswith(name.removesuffix(".csv"))


def test_help_lists_only_the_verbs_own_keys(workspace, capsys):
    for verb, own, other in (("replay", "costs:", "eval_size:"), ("run", "eval_size:", "costs:")):
        with contextlib.suppress(SystemExit):
            workspace.command(verb, "--help")
        printed = capsys.readouterr().out
        assert own in printed and other not in printed
