"""Whole jobs: what is chosen on which rows, what earns a mark, and what must not mix."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
from harness import Workspace, compose
from simulation import simulated

from disrouter import pipeline
from disrouter.artifacts.job import find_jobs
from disrouter.invocation import Invocation
from disrouter.stages.job import Job

pytestmark = pytest.mark.xdist_group("choices")
COSTS = "costs={small:0.1,middle:0.3,large:0.9}"
ROUTERS = """
import numpy as np
from disrouter.routers import Router

class Lucky(Router):
    "The oracle on the evaluation rows, and the worst choice on the others."
    def route(self, queries, weights):
        said = queries.questions.str.split(expand=True)
        return np.where(said[0] == "test", said[2].astype(int), said[3].astype(int))

class Once(Lucky):
    refits_cheaply = False

class Fickle(Router):
    "One fitting row decides whether it is the oracle."
    def route(self, queries, weights):
        best = queries.questions.str.split(expand=True)[2].astype(int).to_numpy()
        return best if "train 0 " in " ".join(self.calibration.questions) else 0 * best

class Vandal(Router):
    needs = frozenset({"calibration", "confidence"})
    def route(self, queries, weights):
        for rows in (queries, self.calibration):
            rows.costs[:] = 0
            rows.signals["confidence"].values[:] = 0.5
        self.calibration.correct[:] = False
        return np.zeros(len(queries), int)
"""


def mine(*names):
    return [f"+router.{name}._target_=own_routers.{name}" for name in names]


@pytest.fixture(scope="module")
def place(models, tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("choices"), models)
    rows = simulated(0, 1200)
    earned, split = rows.correct - 0.4 * rows.costs, np.repeat(["train", "test"], 600)
    told = zip(split, range(1200), earned.argmax(1), earned.argmin(1), strict=True)
    shared = {"query_id": range(1200), "split": split}
    shared["question"] = [" ".join(map(str, own)) for own in told]
    pd.concat(
        pd.DataFrame(shared).assign(
            model=name,
            correct=rows.correct[:, i],
            confidence=rows.signals["confidence"].values[:, i],
        )
        for i, name in enumerate(rows.models)
    ).to_csv(workspace.root / "t.csv", index=False)
    (workspace.root / "own_routers.py").write_text(ROUTERS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(workspace.root)
        workspace.rows = rows
        workspace.replay = ("replay", "-m", "table=t.csv", COSTS, "alpha=0.4", "member_worth=false")
        (workspace.job,) = workspace.jobs(
            *workspace.replay,
            "routers=[Vandal,Lucky,Once,Fickle,disrouter_calibrated,best_single]",
            *mine("Vandal", "Lucky", "Once", "Fickle"),
        )
        workspace.command("report")
        yield workspace
    sys.modules.pop("own_routers")


def overall(job, name, **equal):
    table = job.table(name)
    for column, value in ({"scope": "all"} | equal).items():
        table = table[table[column] == value]
    return table.set_index("router")


@pytest.mark.long
def test_the_winner_is_chosen_on_held_out_rows_and_scored_on_the_rest(place):
    held_out = place.job.table("candidates").set_index("router")["held_out"]
    scored = overall(place.job, "results")["utility"]
    assert (scored.idxmax(), held_out.idxmin()) == ("Lucky", "Lucky") and "Once" not in held_out
    (chosen,) = json.loads((place.root / "report/recommendations.json").read_text())
    winner = held_out.idxmax()
    assert (chosen["router"], chosen["utility"]) == (winner, pytest.approx(scored[winner]))
    assert chosen["command"] is None and "disrouter run data.file=" in chosen["to_deploy"]
    page = (place.root / "report/report.html").read_text()
    assert f"choose {winner} on t:small+middle+large: utility {scored[winner]:.3f}" in page


@pytest.mark.long
def test_on_noise_a_single_model_is_recommended_and_keep_goes_by_the_best_of_all_pools(place):
    table = pd.read_csv(place.root / "t.csv")
    table["confidence"] = np.random.default_rng(0).random(len(table))
    table.to_csv(place.root / "noise.csv", index=False)
    own = (
        "pool.use=[small,middle],[small,middle,large]",
        "keep=0.95",
        "alpha=0.4",
        "safeguard=false",
    )
    place.jobs("replay", "-m", "table=noise.csv", COSTS, *own, "routers=[disrouter_calibrated]")
    place.command("report", "out=noise")
    at_alpha, to_keep = json.loads((place.root / "noise/recommendations.json").read_text())
    best = place.rows.models[(place.rows.correct[:600].mean(0) - 0.4 * place.rows.costs).argmax()]
    assert (at_alpha["router"], at_alpha["members"]) == ("best_single", [best])
    assert to_keep["pool"] == "noise:small+middle+large" and to_keep["router"] == "best_single"


@pytest.mark.long
def test_a_sweeper_is_given_the_utility_on_fitting_rows(place, tmp_path):
    own = [f"table={place.root}/t.csv", f"store.dir={tmp_path}", f"tracking.uri={place.uri}"]
    settings = compose(*own, COSTS, "alpha=0.4", "routers=[largest]", name="replay")
    expected = place.rows.correct[:600, 2].mean() - 0.4 * 0.9
    asked = Invocation("replay", config=settings.model_dump(mode="json"), number=0)
    assert pipeline.replay(Job(settings, tmp_path, asked)) == pytest.approx(expected)


@pytest.mark.long
def test_a_mark_needs_a_lead_that_survives_other_fitting_rows(place):
    leads = overall(place.job, "comparisons", against="best_single")
    assert dict(leads["outcome"][["Lucky", "Fickle", "Once"]]) == {
        "Lucky": "better",
        "Fickle": "tie",
        "Once": "untested",
    }
    assert leads["difference"]["Fickle"] == leads["difference"]["Lucky"]
    results = overall(place.job, "results")
    widths = results["utility_high"] - results["utility_low"]
    assert widths["Fickle"] > 2 * widths["Lucky"]
    lines = (place.root / "report/table.md").read_text().splitlines()
    marks = {line.split()[1]: line.split()[-2] for line in lines if line.startswith("| ")}
    assert (marks["Lucky"], marks["Once"], marks["Fickle"][-1]) == ("▲", "?", ")")


@pytest.mark.long
def test_a_router_that_edits_its_arrays_changes_no_other(place):
    (alone,) = place.jobs(*place.replay, "routers=[disrouter_calibrated,best_single]")
    ours, beside = overall(alone, "results"), overall(place.job, "results")
    pd.testing.assert_frame_equal(ours, beside.loc[ours.index])
    assert beside.loc["Vandal", "cost"] == 0.1


@pytest.mark.long
def test_a_reused_launch_name_leaves_out_the_earlier_sweep(place):
    for seeds, cost in (("0,1,2", 0.1), ("0,1", 0.2)):
        own = f"costs={{small:{cost}}}", "routers=[smallest]", f"seed={seeds}", "launch=again"
        place.command("replay", "-m", "table=t.csv", "alpha=0.5", "member_worth=false", *own)
    place.command("report", "out=again")
    assert len(find_jobs(place.root / "multirun/again")) == 2
    for folder in ("multirun/again", "again"):
        table = pd.read_csv(place.root / folder / "seeds.csv")
        assert table[["seeds", "cost_mean"]].to_numpy().tolist() == [[2, 0.2]]


@pytest.mark.long
def test_a_large_pool_keeps_the_members_that_matter(place):
    rng, names = np.random.default_rng(0), [f"m{index:02}" for index in range(12)]
    easy = rng.random(600) < 0.5
    right = dict.fromkeys(names, np.zeros(600, bool)) | {"m03": easy, "m10": np.ones(600, bool)}
    pd.concat(
        pd.DataFrame(
            {"query_id": range(600), "model": name, "correct": own, "confidence": own * 1.0}
        )
        for name, own in right.items()
    ).to_csv(place.root / "many.csv", index=False)
    costs = ",".join(f"{name}:{0.05 * (index + 1):.2f}" for index, name in enumerate(names))
    own = f"costs={{{costs}}}", "routers=[disrouter_mesh]", "alpha=0.5"
    (job,) = place.jobs("replay", "-m", "table=many.csv", *own)
    assert list(job.table("subsets")["members"]) == ["m03+m10"]
    assert list(job.table("members").query("worth != 0")["model"]) == ["m03", "m10"]
