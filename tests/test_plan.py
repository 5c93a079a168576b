"""`disrouter plan` against the run that follows it, and the work that a run leaves out."""

import shutil

import pandas as pd
import pytest
import world
from harness import Workspace, plan, work_of

from disrouter import grading
from disrouter.routers import Routes
from disrouter.routers.self_routing import SelfRouter
from disrouter.stages.plan import Rates
from disrouter.store.timings import Timing
from disrouter.support import memo

BRIEF = ("sft.examples=16", "rl.examples=16", "calibrated.epochs=1", "alpha=0.5")
SIZES = ("data.train_size=8", "data.calibration_size=8", "data.eval_size=8")


class AlwaysTheFirstAgent(SelfRouter):
    def route(self, queries, weights):
        direct = Routes.direct(pd.Series(0, range(len(queries))).to_numpy(), len(queries.models))
        return Routes(direct.model, direct.asked, direct.charged, source="sft/balance")


@pytest.fixture(autouse=True)
def new_launch():
    """A launch remembers its records, and these tests are about the store."""
    memo.forget()


@pytest.mark.long
def test_a_plan_counts_what_the_run_then_does(workspace, capsys):
    def follow(*overrides, unwritten=0):
        planned = plan(workspace, *BRIEF, *SIZES, *overrides)
        work = work_of(workspace.run(*BRIEF, *SIZES, *overrides))
        assert planned["model_calls_is_bound"] == bool(unwritten)
        assert 0 <= planned["model_calls"] - work["model_calls"] <= unwritten
        assert planned["adapters"] == work["adapters_trained"]
        return planned

    routers = "routers=[disrouter_rl,disrouter_calibrated]"
    # Two agents, in three scenarios, write no answer to a calibration row that they reject.
    first = follow(routers, unwritten=2 * 3 * 8)
    assert first["adapters"] == 6
    assert all(first[key] > 0 for key in ("tokens", "memory_gb", "disk_gb"))
    assert first["seconds"] is None and "data.train_size=8" in capsys.readouterr().out
    assert not any(stage["timed"] for stage in first["stages"])
    more = follow("data.eval_size=12", "routers=[disrouter_rl,disrouter_sft]", unwritten=2 * 3 * 8)
    assert more["adapters"] == 0 < more["model_calls"]
    assert all(stage["timed"] for stage in more["stages"]) and more["seconds"] > 0
    assert follow("routers=[automix]")["model_calls"] == 2 * (8 + 8)
    capsys.readouterr()
    done = plan(workspace, *BRIEF, *SIZES, routers)
    assert [done[key] for key in ("model_calls", "adapters", "tokens", "seconds")] == [0] * 4
    assert "no pool model will load" in capsys.readouterr().out


@pytest.mark.long
def test_an_agent_writes_only_where_it_answers_or_is_checked(finished, tmp_path):
    workspace = Workspace(tmp_path, finished.models)
    shutil.copytree(finished.root / "store", workspace.root / "store")
    world.write_questions(workspace.root / "digits.csv", test=80)
    few = ("routers=[disrouter_sft]", "pool.use=[middle,large]", "control=false", "alpha=0.5")
    planned = plan(workspace, *few, "data.forced_size=10")
    job = workspace.run(*few, "data.forced_size=10")
    # On 40 new rows: two base answers, and in each scenario a verdict and perhaps an answer.
    assert (planned["model_calls"], planned["model_calls_is_bound"]) == (40 * 8, True)
    assert 40 * 6 < work_of(job)["model_calls"] < 40 * 7

    own = "+router.mine._target_=test_plan.AlwaysTheFirstAgent", "+router.mine.method=sft"
    forced = workspace.run(*few, "data.forced_size=10", *own, "routers=[mine]")
    # Also the 24 calibration rows that it rejects, in the two scenarios that were not checked.
    assert work_of(job)["model_calls"] + work_of(forced)["model_calls"] == 40 * 8 + 24 * 2
    whole = workspace.run(*few, "data.forced_size=null")
    pd.testing.assert_frame_equal(job.table("results"), whole.table("results"))
    sampled, every = (j.table("self_assessment") for j in (job, whole))
    assert (set(sampled["n_forced"]), set(every["n_forced"])) == ({10}, {80})
    exact = ["n", "answer_rate", "accuracy_when_answering"]
    pd.testing.assert_frame_equal(sampled[exact], every[exact])
    first_ten = workspace.run(*few, "data.eval_size=10").table("self_assessment")
    forced_only = ["auroc", "f1", "calibration_error", "forced_accuracy", "forced_accuracy_change"]
    pd.testing.assert_frame_equal(sampled[forced_only], first_ten[forced_only])


@pytest.mark.long
def test_a_later_launch_grades_nothing_again_unless_the_golds_change(workspace, monkeypatch):
    overrides = (*BRIEF, *SIZES, "routers=[disrouter_sft]", "pool.use=[middle,large]")
    first = workspace.run(*overrides)
    memo.forget()
    with monkeypatch.context() as patch:
        patch.delattr(grading, "grade")
        again = workspace.run(*overrides)
    pd.testing.assert_frame_equal(first.table("results"), again.table("results"))
    assert work_of(again)["stored_calls"] == work_of(first)["model_calls"]

    questions = pd.read_csv(path := workspace.root / "digits.csv")
    questions.assign(answer=999).to_csv(path, index=False)
    regraded = workspace.run(*SIZES, "routers=[largest]", "pool.use=[middle,large]")
    assert (work_of(regraded)["model_calls"], set(regraded.table("results")["accuracy"])) == (
        0,
        {0},
    )


def test_the_papers_run_can_be_planned_with_no_gpu_and_no_weights(workspace):
    sizes = ("benchmarks=[synthetic_numbers]", *SIZES, "data.file=null", "prompt=cot")
    planned = plan(
        workspace, "pool=qwen2.5", "engine.device=cuda", "routers=[disrouter_rl]", *sizes
    )
    # Four agents: three samples of each training row, then a control and three scenarios.
    replies, verdicts = 5 * 8 + 4 * (3 * 8 + 3 * 8), 4 * (8 + 3 * 8)
    # On the calibration rows: every base model, a control, RL's scenarios, and one of SFT's.
    replies, verdicts = replies + 5 * 8 + 4 * (3 + 1) * 8, verdicts + 4 * (1 + 3 + 1) * 8
    # Any reply may need a follow-up. RL's verdict on its training counts one scenario's again.
    assert (planned["model_calls"], planned["model_calls_is_bound"]) == (
        2 * replies + verdicts + 4 * 8,
        True,
    )
    assert (planned["adapters"], round(planned["memory_gb"])) == (8, 31)
    assert planned["disk_gb"] > 2 * (0.494 + 1.54 + 3.09 + 7.62 + 14.77)


def test_time_comes_only_from_that_work_by_that_model_on_this_device():
    def timing(read, written, **more):
        fields = {"kind": "replies", "device": "here", "model": "a", "parameters": 1e8} | more
        return Timing(read=read, written=written, **fields)

    # A millisecond for a token that is read, and ten for one that is written.
    seen = [timing(1000, 100, seconds=2), timing(1000, 900, seconds=10)]
    rates = Rates([*seen, timing(1000, 100, device="elsewhere", seconds=99)])
    assert rates.seconds(timing(50_000, 2000)) == pytest.approx(70)
    for other in {"model": "b"}, {"kind": "sft"}, {"device": "new"}:
        assert rates.seconds(timing(1000, 100, **other)) is None


def test_the_memory_counts_the_kv_cache_that_is_asked_for(workspace):
    few = *SIZES, "routers=[largest]", "pool.use=[large]"
    small, large = (plan(workspace, *few, f"engine.batch_tokens={n}") for n in (1000, 10_001_000))
    # Keys and values in fp32: 2 layers, and 2 heads of width 16.
    assert large["memory_gb"] - small["memory_gb"] == pytest.approx(2 * 4 * 64 / 100, abs=0.01)
