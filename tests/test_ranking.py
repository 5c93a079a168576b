"""The ranked table, and that the terminal, MLflow and the report all show the same one."""

import contextlib
import io
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import world
from harness import Workspace
from replay_rows import COSTS, recorded

from disrouter import Cascade
from disrouter.artifacts.job import FinishedJob
from disrouter.invocation import Invocation
from disrouter.report import listings
from disrouter.report.examples import examples_of
from disrouter.report.groups import JobGroup, Selection, group_jobs
from disrouter.report.markdown import narrow_table
from disrouter.report.recommendations import Candidate, Goal, recommend
from disrouter.report.summary import Summary, advice
from disrouter.tracking.connection import Connection
from disrouter.tracking.jobs import DESCRIPTION
from disrouter.tracking.search import latest_experiment
from disrouter.tracking.views import address_of_runs

pytestmark = pytest.mark.xdist_group("ranking")


@pytest.fixture(scope="module")
def swept(models, tmp_path_factory):
    """Only the pool with big can gain: its cascade is right on 90% at a cost of 0.5."""
    workspace = Workspace(tmp_path_factory.mktemp("ranking"), models)
    recorded().to_csv(workspace.root / "t.csv", index=False)
    words = ["replay", "-m", "table=t.csv", COSTS, "pool.use=[weak,idle],[weak,big]", "keep=0.9"]
    words += ["routers=[disrouter_calibrated,oracle,largest]", "alpha=[0.2,0.8]", "fit_repeats=0"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        workspace.sweep_jobs = workspace.jobs(*words)
    workspace.printed = printed.getvalue()
    return workspace


def test_one_table_ranks_every_pools_routers_and_marks_the_choice(swept):
    at_low, at_high, to_keep = Summary(group_jobs(swept.sweep_jobs)).rankings
    found = [(e.router, e.group.members[-1], e.figure("utility")) for e in at_low.entries]
    assert found[:4] == [
        ("oracle", "big", pytest.approx(0.9 - 0.2 * 0.42)),
        ("disrouter_calibrated", "big", pytest.approx(0.9 - 0.2 * 0.5)),
        ("best_single", "big", pytest.approx(0.9 - 0.2 * 0.9)),
        ("largest", "big", pytest.approx(0.9 - 0.2 * 0.9)),
    ]
    assert at_low.recommended is at_low.entries[at_low.listing().marked] is at_low.entries[1]
    assert at_high.recommended.figure("utility") == pytest.approx(0.9 - 0.8 * 0.5)
    # The other pool's best member is right on only half, which would be an easier target.
    assert {entry.group.members[-1] for entry in to_keep.entries} == {"big"}
    assert to_keep.most_accurate["accuracy"] == 0.9


def test_a_sweep_prints_each_table_once_within_100_columns(swept):
    ending = swept.printed[swept.printed.index("Routing pays") :]
    assert max(map(len, ending.splitlines())) <= 100
    marked = re.findall(r"(?m)^(\w+) ★ +(\d) +([\d.]+)", swept.printed)
    assert marked[:2] == [("disrouter_calibrated", "2", u) for u in ("0.800", "0.500")]
    assert len(marked) == 3


def test_a_jobs_run_has_its_table_and_the_recommended_routers_figures(swept):
    job = swept.sweep_jobs[1]
    run = swept.mlflow.get_run(job.run_id).data
    utilities = {name: value for name, value in run.metrics.items() if "utility" in name}
    assert utilities == pytest.approx(
        {"utility": 0.5, "alpha/0.2/utility": 0.8, "alpha/0.8/utility": 0.5}
    )
    for ranking in Summary(group_jobs([job])).rankings:
        assert narrow_table(ranking.listing()) in run.tags[DESCRIPTION]
    for each in swept.runs(""):
        assert "utility" not in each.data.params
        assert each.data.params["utility_formula"] == "paper"


def test_the_address_of_the_runs_opens_a_list_of_jobs_with_their_figures(swept):
    experiment = latest_experiment(Connection(swept.uri))
    key = re.search(r"viewStateShareKey=(\w+)", address_of_runs(experiment))[1]
    view = json.loads(json.loads(experiment.tags[f"mlflow.sharedViewState.{key}"])["state"])
    listed = swept.mlflow.search_runs([experiment.experiment_id], view["searchFilter"])
    assert {run.info.run_id for run in listed} == {job.run_id for job in swept.sweep_jobs}
    for name in ("accuracy", "cost", "utility"):
        assert f"metrics.`{name}`" in view["selectedColumns"]
        assert all(name in run.data.metrics for run in listed)


def test_ui_says_that_a_folder_has_no_runs(workspace):
    with pytest.raises(SystemExit, match="no runs"):
        workspace.command("ui", "port=0")
    assert not (workspace.root / "mlruns").exists()


def test_ui_prints_the_address_of_the_runs_on_a_server(swept, monkeypatch, capsys):
    on_disk = Connection(swept.uri)
    monkeypatch.setattr("disrouter.tracking.connection.Connection", lambda *_, **__: on_disk)
    swept.command("ui", "tracking.uri=http://me:secret@127.0.0.1:5000/mlflow/")
    runs = address_of_runs(latest_experiment(on_disk))
    assert capsys.readouterr().out.split()[-1] == f"http://127.0.0.1:5000/mlflow{runs}"


@pytest.mark.parametrize(
    "sweep",
    [
        [{"calibrated.learning_rate": rate} for rate in ("0.001", "0.005", "5e-5")],
        [{"model": f"Qwen/Qwen2.5-{size}-Instruct"} for size in ("0.5B", "1.5B")],
        [{"model": f"google/flan-t5-{size}"} for size in ("small", "base")],
        [{"routers": f"[disrouter_{name}]"} for name in ("rl", "sft")],
        [
            {"pool.use": f"[llama3.2-1b,{others}]", "seed": seed}
            for others in ("llama3.1-8b", "llama3.1-70b", "llama3.1-8b,llama3.1-70b")
            for seed in "01"
        ],
    ],
)
def test_the_first_15_characters_tell_a_sweeps_jobs_apart(sweep):
    names = [Invocation("run", swept=values).run_name() for values in sweep]
    assert len({name[:15] for name in names}) == len(sweep)


def test_routing_is_not_judged_by_routers_that_are_not_shown(swept):
    def headline(*routers):
        return Summary(group_jobs(swept.sweep_jobs, Selection(routers))).headline

    assert headline().startswith("Routing pays on weak, idle and big at α=0.2, α=0.8 and keep=0.9")
    assert headline("largest").startswith("No router among those that `routers=` shows")


def offer(router, target, value, held_out, error=0.0, cost=0.1, assured=True):
    row = {"router": router, "members": "a+b", "target": target, "value": value, "cost": cost}
    row |= {"held_out": held_out, "held_out_error": error, "assured": assured, "servable": True}
    return Candidate(None, FinishedJob(Path(), "", {}), row, row)


def test_a_looser_target_never_gets_a_choice_that_is_worse_on_held_out_rows():
    # At the looser target the mesh is too unsure to be chosen over a mix that is worse than before.
    offers = [
        offer("mesh", "budget", 0.3, 0.74, error=0.01),
        offer("best_single", "budget", 0.3, 0.70),
        offer("mesh", "budget", 0.4, 0.75, error=0.02),
        offer("best_single", "budget", 0.4, 0.73),
        offer("best_single", "budget", 0.5, 0.76),
        offer("mesh", "keep", 0.95, 0.40, error=0.01),
        offer("best_single", "keep", 0.9, 0.45),
    ]
    chosen = {goal: offers.index(found.chosen) for goal, found in recommend(offers).items()}
    assert [chosen[Goal("budget", value)] for value in (0.3, 0.4, 0.5)] == [0, 0, 4]
    assert chosen[Goal("keep", 0.9)] == 5


def test_a_budget_that_nothing_meets_gets_the_cheapest_member():
    dear = offer("largest", "budget", 0.05, 0.9, cost=0.9, assured=False)
    cheap = offer("best_single", "budget", 0.05, 0.5, assured=False)
    assert recommend([dear, cheap])[Goal("budget", 0.05)].chosen is cheap


def test_every_higher_row_and_any_extra_compute_is_explained(finished):
    for ranking in Summary(group_jobs([finished.first])).rankings:
        chosen = ranking.recommended
        higher = [
            e for e in ranking.entries if e.figure("utility") > chosen.figure("utility") + 1e-9
        ]
        assert all(e.router in advice(ranking) for e in higher if e.router != "oracle")
        assert ("times the compute" in advice(ranking)) == (chosen.figure("spend") > 1.005)


@pytest.mark.long
def test_extra_compute_is_said_of_a_subset_and_of_a_target(workspace):
    # Weak is cheap, but takes twice the compute of the others.
    table = recorded()
    table["compute"] = table["model"].map({"weak": 200, "idle": 100, "big": 100})
    table.to_csv(workspace.root / "t.csv", index=False)
    words = "routers=[disrouter_calibrated]", "alpha=0.2", "budget=0.7", "fit_repeats=0"
    jobs = workspace.jobs("replay", "table=t.csv", COSTS, *words)
    at_alpha, for_budget = Summary(group_jobs(jobs)).rankings
    assert at_alpha.recommended.candidate.is_smaller_pool
    for ranking in (at_alpha, for_budget):
        spend = 1 + ranking.recommended.figure("share.weak")
        assert ranking.recommended.figure("spend") == pytest.approx(spend)
        assert f"{spend:.2f} times" in advice(ranking)


def test_a_jobs_description_links_to_the_versions_that_it_used(finished):
    description = finished.mlflow.get_run(finished.first.run_id).data.tags[DESCRIPTION]
    linked = re.findall(r"\(#/models/(.+?)/versions/(\d+)\)", description)
    used = json.loads((finished.first.folder / "cascade.json").read_text())["adapters"]
    addresses = {address for kinds in used.values() for address in kinds.values()}
    assert {f"models:/{name}/{version}" for name, version in linked} == addresses != set()
    version = finished.mlflow.get_model_version(*linked[0])
    auroc = finished.mlflow.get_run(version.run_id).data.metrics["verdict/auroc"]
    assert f"AUROC is {auroc:.3f}" in version.description


def test_the_losses_that_are_shown_add_up_to_the_gap_from_the_oracle(finished):
    (group,) = group_jobs([finished.first])
    results = group.table("results", "all")
    utility = results.set_index(["router", "alpha"])["utility"]
    rows = listings.losses(group.table("details", "all"), results).rows
    assert "disrouter_mesh" in [row[0] for row in rows]
    for router, alpha, _, *parts in rows:
        gap = utility["oracle", float(alpha)] - utility[router, float(alpha)]
        assert sum(map(float, parts)) == pytest.approx(gap, abs=0.003)


def test_a_confidence_is_shown_and_blamed_only_where_it_was_read(finished):
    decisions = finished.first.rows("decisions")
    blamed = decisions[decisions["cause"] == "overconfident"]
    assert all(
        row.confidences[list(row.path).index(row.model)] >= 0.5 for row in blamed.itertuples()
    )
    mesh = decisions.query("router == 'disrouter_mesh' and alpha == 0.5").set_index("query_id")
    shown = Selection(["disrouter_mesh"], [0.5])
    for query in examples_of(JobGroup("", [finished.first], shown=shown)):
        row = mesh.loc[query["id"]]
        read = {model for model, said in zip(row.path, row.confidences, strict=True) if said >= 0}
        assert set(re.findall(r"(\w+): .*confidence", query["texts"][0])) == read


def test_markup_in_a_name_stays_text_in_markdown():
    listing = listings.Listing("", ["router"], [["<img src=x> | [a](b)\n# *c*"]], marked=0)
    (row,) = narrow_table(listing).splitlines()[2:]
    assert row == r"| **&lt;img src=x&gt; \| \[a\](b) # \*c\* ★** |"


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_latex_tables_compile(swept):
    swept.command("report")
    command = ["pdflatex", "-halt-on-error", "paper.tex"]
    subprocess.run(command, cwd=swept.root / "report", check=True, stdin=subprocess.DEVNULL)
    assert (swept.root / "report/paper.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.long
def test_a_replays_commands_run_and_export_as_they_are_written(workspace):
    folders = {"weak": str(workspace.models["middle"]), "big": str(workspace.models["large"])}
    table = recorded().query("model != 'idle'").replace({"model": folders})
    table.to_csv(workspace.root / "t.csv", index=False)
    world.write_questions(workspace.root / "questions.csv")
    costs = f"costs={{{folders['weak']}:0.1,{folders['big']}:0.9}}"
    words = "routers=[disrouter_calibrated]", "alpha=0.2", "fit_repeats=0"
    jobs = workspace.jobs("replay", "-m", "table=t.csv", costs, *words)
    (recommended,) = Summary(group_jobs(jobs)).recommendations
    run, export = (shlex.split(line)[1:] for line in recommended.to_deploy.split("&&"))
    workspace.command(*workspace.arguments(*run))  # The preset only makes the training short.
    workspace.command(*export)
    cascade = Cascade.from_folder(workspace.root / "cascade-alpha-0.2")
    assert (cascade.router, cascade.alpha, len(cascade.members)) == ("disrouter_calibrated", 0.2, 2)


@pytest.mark.long
def test_members_are_valued_under_the_recommended_router(workspace):
    # Weak knows nothing of itself, and the question's words say where it is right.
    table = recorded().assign(confidence=0.5)
    is_even = table["query_id"].astype(int) % 2 == 0
    table["question"] = table["query_id"] + pd.Series(" hard one", table.index).mask(
        is_even, " easy"
    )
    table.to_csv(workspace.root / "t.csv", index=False)
    words = "routers=[disrouter_calibrated,disrouter_mesh]", "alpha=0.2", "fit_repeats=0"
    pools = "pool.use=[weak,idle,big],[weak,big]"
    three, two = workspace.jobs("replay", "-m", "table=t.csv", COSTS, pools, *words)
    (recommended,) = Summary(group_jobs([three])).recommendations
    assert {recommended.chosen.row["router"], *three.table("members")["router"]} == {
        "disrouter_mesh"
    }
    assert two.table("members").empty
