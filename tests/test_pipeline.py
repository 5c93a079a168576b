"""The whole pipeline, on tiny trained models and a real MLflow store."""

import re
import shlex
import shutil

import pandas as pd
import pytest
import world
from harness import compose, work_of
from peft import AutoPeftModelForCausalLM

from disrouter import is_correct
from disrouter.agents import Seat
from disrouter.agents.paper import SCENARIOS, SftAgent
from disrouter.config import Member
from disrouter.engines.cached import CachedModel
from disrouter.engines.stats import RunStats
from disrouter.store import Store
from disrouter.store.adapters import open_adapter

AGENTS = ["disrouter_sft", "disrouter_rl", "disrouter_calibrated"]
CALIBRATED = "routers=[disrouter_calibrated,best_single]"


def decisions_of(job):
    questions = (
        pd.read_parquet(job.folder / "outcomes.parquet").set_index("query_id")["question"].to_dict()
    )
    decisions = pd.read_parquet(job.folder / "decisions.parquet")
    return decisions.assign(topic=[world.topic_of(questions[key]) for key in decisions["query_id"]])


def test_the_tiny_models_know_what_they_were_taught(finished):
    for row in pd.read_parquet(finished.first.folder / "outcomes.parquet").itertuples():
        assert row.correct == (world.topic_of(row.question) in world.KNOWS[row.model])


@pytest.mark.parametrize("router", ["disrouter_sft", "disrouter_rl"])
def test_agents_learn_to_reject_what_they_get_wrong_and_answer_the_rest(finished, router):
    rows = decisions_of(finished.first).query("router == @router")
    expected = rows["topic"].map(
        {"colour": "small", "animal": "middle", "metal": "large", "tree": "large"}
    )
    assert (rows["model"] == expected).mean() >= 0.95
    assert (rows["correct"] == (rows["topic"] != "tree")).mean() >= 0.95


def test_the_calibrated_agent_stops_paying_for_the_large_model_when_cost_matters(finished):
    rows = decisions_of(finished.first).query("router == 'disrouter_calibrated'")
    assert set(rows.query("alpha == 0.2 and topic == 'metal'")["model"]) == {"large"}
    assert set(rows.query("topic == 'colour'")["model"]) == {"small"}
    # Half of what the middle model cannot answer is hopeless: 0.5 gained is less than 1.0 × 0.6.
    thrifty = decisions_of(finished.run(CALIBRATED, "alpha=1.0")).query(
        "router == 'disrouter_calibrated'"
    )
    assert set(thrifty["model"]) == {"small", "middle"}


def test_results_can_be_recomputed_from_the_decisions(finished):
    job = finished.first
    results, decisions = (
        pd.read_csv(job.folder / "results.csv"),
        pd.read_parquet(job.folder / "decisions.parquet"),
    )
    assert " ".join(results) == (
        "pool router alpha scope n accuracy cost spend utility utility_low utility_high "
        "utility_paper utility_blend"
    )
    released = "router alpha benchmark query_id model path response answer gold correct cost"
    assert " ".join(decisions).startswith(released)
    assert set(results["pool"]) == {"tiny:small+middle+large"}
    assert results["router"].nunique() == 17
    assert [is_correct(d.response, d.gold, "number") for d in decisions.itertuples()] == list(
        decisions["correct"]
    )
    for row in results.itertuples():
        rows = decisions[(decisions["router"] == row.router) & (decisions["alpha"] == row.alpha)]
        accuracy, cost = rows["correct"].mean(), rows["cost"].mean()
        assert (row.n, row.accuracy, row.cost) == pytest.approx((40, accuracy, cost))
        assert row.utility == row.utility_paper == pytest.approx(accuracy - row.alpha * cost)
        assert row.utility_blend == pytest.approx(
            row.alpha * accuracy + (1 - row.alpha) * (1 - cost)
        )
        assert row.utility_low - 1e-9 <= row.utility <= row.utility_high + 1e-9


def test_rejections_are_free_but_discarded_answers_are_charged(finished):
    for row in decisions_of(finished.first).itertuples():
        assert row.path[-1] == row.model
        if row.router in AGENTS:
            assert row.cost == pytest.approx(world.COSTS[row.model])
        if row.router == "frugalgpt":
            assert row.cost == pytest.approx(sum(world.COSTS[name] for name in row.path))


def test_spend_counts_the_rejections(finished):
    spend = (
        finished.first.table("results")
        .query("scope == 'all' and alpha == 0.2")
        .set_index("router")["spend"]
    )
    assert spend["largest"] == pytest.approx(1)
    # The three models are about one size, and most queries are read by more than one.
    assert spend["disrouter_sft"] > 1.5


def test_spend_counts_a_verdict_beside_its_answer_unless_they_share_an_encoder_pass(finished):
    settings = compose("prompt=direct", "generation.direct_max_new_tokens=6")
    store, queries = Store(finished.root / "store"), world.questions(40, start=144)
    agents = {
        open_adapter(f)[1].model: open_adapter(f)[0]
        for f in store.root.glob("adapters/*")
        if open_adapter(f)[1].method == "sft" and open_adapter(f)[1].settings["training_rows"] == 96
    }
    spent, waiting = 0, queries
    for name in world.COSTS:
        member = Member(model=str(finished.models[name]), cost=0.1)
        model, last = CachedModel(name, member, settings.engine, store, RunStats()), name == "large"
        adapter = agents.get(member.model)
        agent, seat = SftAgent(), Seat("direct", 6, name == "small", adapter, SCENARIOS[1])
        probes = [] if last else [agent.calls(seat, query, None)[0] for query in waiting]
        verdicts = model.verdicts("", probes, adapter)
        passed = [q for q, v in zip(waiting, verdicts, strict=False) if v.probability < 0.5]
        requests = [agent.request(seat, q) for q in waiting if q not in passed]
        replies = model.generate("", requests, adapter)
        paid = [v for v in verdicts if v.probability < 0.5 or name != "small"]
        tokens = sum(v.prompt_tokens + 1 for v in paid) + sum(
            r.prompt_tokens + r.new_tokens for r in replies
        )
        spent, waiting = spent + tokens * model.engine.parameters, passed
    alone = model.generate("", list(map(seat.request, queries)))
    largest = sum(r.prompt_tokens + r.new_tokens for r in alone) * model.engine.parameters
    results = finished.first.table("results").set_index(["router", "alpha", "scope"])
    assert results.loc[("disrouter_sft", 0.5, "all"), "spend"] == pytest.approx(spent / largest)


def test_training_gives_knowledge_that_the_untrained_control_lacks(finished):
    table = (
        finished.first.table("self_assessment")
        .query("scope == 'all'")
        .set_index(["model", "agent"])
    )
    for model in ("small", "middle"):
        assert table.loc[(model, "calibrated"), "auroc"] > 0.98
        assert table.loc[(model, "calibrated"), "calibration_error"] < 0.1
        assert (
            table.loc[(model, "control"), "calibration_error"] > 0.15
            or table.loc[(model, "control"), "auroc"] < 0.98
        )


def test_a_change_in_forced_accuracy_is_reported_only_where_answers_can_change(finished):
    table = finished.first.table("self_assessment").query("scope == 'all'")
    measured = table.loc[table["forced_accuracy_change"].notna(), "agent"]
    assert {agent.partition("/")[0] for agent in measured} == {"sft", "rl"}


@pytest.mark.long
def test_rl_alone_teaches_an_agent_that_sft_left_answering_everything_to_reject(finished):
    few = ("pool.use=[middle,large]", "routers=[disrouter_sft,disrouter_rl]", "alpha=0.2")
    idle_sft = ("sft.examples=16", "sft.learning_rate=1e-6")
    rows = decisions_of(finished.run(*few, *idle_sft, "rl.examples=320", "rl.learning_rate=3e-3"))
    unknown = rows[~rows["topic"].isin(world.KNOWS["middle"])]
    answered = (unknown["model"] == "middle").groupby(unknown["router"]).mean()
    assert answered["disrouter_rl"] < 0.1 and answered["disrouter_sft"] > 0.5


def test_mlflow_has_a_parent_with_a_child_for_each_router_and_alpha(finished):
    job = finished.first
    children = finished.runs(f"tags.mlflow.parentRunId = '{job.run_id}'")
    results = job.table("results").query("scope == 'all'").set_index(["router", "alpha"])
    assert len(children) == len(results) == 51
    for child in children:
        params, metrics = child.data.params, child.data.metrics
        row = results.loc[params["router"], float(params["alpha"])]
        assert [
            metrics[n] for n in ("accuracy", "cost", "utility", "digits/utility")
        ] == pytest.approx(list(row[["accuracy", "cost", "utility", "utility"]]))
        assert {
            "pool",
            "utility_formula",
            "prompt",
            "seed",
            "data.seed",
            "data.fingerprint",
            "synthetic",
        } <= set(params)
    files = {
        a.path
        for folder in ("", "figures")
        for a in finished.mlflow.list_artifacts(job.run_id, folder)
    }
    assert {
        "results.csv",
        "decisions.parquet",
        "work.json",
        "figures/frontier.png",
        "figures/reliability.png",
    } <= files


def test_rl_curves_are_logged_for_each_scenario(finished):
    run = finished.runs("params.method = 'rl'")[0]
    for scenario in ("performance_first", "balance", "cost_first"):
        for curve in (
            "reward",
            "reward_always_answering",
            "reward_always_rejecting",
            "kl",
            "answer_rate",
        ):
            assert (
                len(finished.mlflow.get_metric_history(run.info.run_id, f"{scenario}/{curve}")) > 1
            )
    assert run.data.metrics["total_tokens"] > 0 < run.data.metrics["total_seconds"]


@pytest.mark.long
def test_a_sweep_over_alpha_and_pools_trains_nothing_and_loads_no_model(finished):
    assert work_of(finished.first)["adapters_trained"] == 6
    routers = f"routers=[{','.join(AGENTS)},best_single]"
    jobs = finished.sweep("alpha=0.2,0.35", "pool.use=[small,large],[small,middle,large]", routers)
    assert len(jobs) == 4
    for job in jobs:
        work = work_of(job)
        assert (work["model_calls"], work["adapters_trained"], work["models_loaded"]) == (0, 0, 0)
        assert work["stored_calls"] > 0
    parents = finished.runs(f"tags.sweep = '{jobs[0].facts['sweep']}' AND tags.kind = 'job'")
    assert {run.info.run_id for run in parents} == {job.run_id for job in jobs}
    assert sum("figures" in run.data.tags for run in parents) == 1
    again = jobs[1].table("results")
    first = again[["pool", "router", "alpha", "scope"]].merge(finished.first.table("results"))
    pd.testing.assert_frame_equal(first, again)
    (child,) = finished.runs(
        f"tags.mlflow.parentRunId = '{jobs[2].run_id}' AND params.router = 'disrouter_sft'"
    )
    assert child.data.params["scenario"] == "Performance First"

    finished.command("report", f"sweep={jobs[0].facts['sweep']}", "out=swept")
    page = (finished.root / "swept/report.html").read_text()
    assert "tiny:small+large" in page
    assert "tiny:small+middle+large" in page


@pytest.mark.long
def test_a_pool_of_one_answers_everything(finished):
    results = finished.run("pool.use=[middle]", "alpha=0.5").table("results")
    assert set(results["accuracy"]) == {0.5}
    assert list(results["cost"]) == pytest.approx([0.3] * len(results))


@pytest.mark.long
def test_a_runs_export_replays_to_the_same_results(finished):
    job = finished.first
    costs = ",".join(f"{name}:{cost}" for name, cost in world.COSTS.items())
    (replayed,) = finished.jobs(
        "replay", f"table={job.folder}/outcomes.parquet", f"costs={{{costs}}}", "safeguard=false"
    )
    both = job.table("results").merge(replayed.table("results"), on=["router", "alpha", "scope"])
    assert both["router"].nunique() == 8
    assert list(both["utility_x"]) == pytest.approx(list(both["utility_y"]))


@pytest.mark.long
def test_a_new_agent_is_registered_and_joins_a_pool_without_retraining_the_others(finished, capsys):
    folder = shutil.copytree(finished.models["middle"], finished.root / "newcomer")
    with (folder / "config.json").open("a") as config:
        config.write("\n")  # Makes it another model.
    finished.command(*finished.arguments("train", f"model={folder}"))
    (override,) = shlex.split(capsys.readouterr().out.splitlines()[-1])

    (version,) = finished.mlflow.search_model_versions("name = 'newcomer-calibrated'")
    assert (
        finished.mlflow.get_run(version.run_id).data.metrics["held_out/newcomer/calibrated/auroc"]
        > 0.98
    )
    # The job's own run has the curves too, and a last loss that is not one batch's.
    job_run = finished.mlflow.get_run(version.run_id).data.tags["mlflow.parentRunId"]
    batches = [point.value for point in finished.mlflow.get_metric_history(job_run, "batch_loss")]
    assert finished.mlflow.get_run(job_run).data.metrics["loss"] == pytest.approx(
        sum(batches[-10:]) / 10
    )
    adapter = finished.mlflow.download_artifacts(version.run_id, "adapter", str(finished.root))
    assert AutoPeftModelForCausalLM.from_pretrained(adapter).peft_config["default"].r == 8
    assert "base_model" in (finished.root / "adapter/README.md").read_text()

    override = re.sub(r"cost:[\d.]+", "cost:0.2", override)
    job = finished.run(override, CALIBRATED, "alpha=0.2")
    assert work_of(job)["adapters_trained"] == 0
    assert set(
        decisions_of(job).query("router == 'disrouter_calibrated' and topic == 'animal'")["model"]
    ) == {"mine"}

    with pytest.raises(SystemExit, match="belongs to another base model"):
        finished.run(f"+pool.members.small.adapter={adapter}", CALIBRATED)
    leaky = world.write_questions(finished.root / "leaky.csv", train=0, calibration=8, test=8)
    leaky.write_text(leaky.read_text() + "Box 999: which digit is red?,1,train\n")
    with pytest.raises(SystemExit, match="was trained on 16 of this run's held-out"):
        finished.run(override, CALIBRATED, f"data.file={leaky}")
