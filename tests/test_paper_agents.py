"""What the paper's agents are trained on, and what they then really do."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import world
from harness import compose, plan, work_of
from safetensors.torch import load_file
from training import fit, labels_with, load

from disrouter import Cascade
from disrouter.agents import Scenario, SftAgent
from disrouter.agents.factory import build_agent
from disrouter.config import PACKAGED_AGENTS
from disrouter.errors import InputError
from disrouter.evaluation.review import review
from disrouter.outcomes.evidence import Evidence, SelfAssessment
from disrouter.routers import Outcomes, Routes
from disrouter.routers.chain import Chain, at_least
from disrouter.routers.self_routing import SelfRouter
from disrouter.stages.adapter_training import follows_format, recipe

TWO = "[{name:Shy,alpha:0.1,advice:Be careful},{name:Bold,alpha:0.9,advice:Have a go}]"
LABELS = labels_with([1.0, 0.0, 0.5, 0.3] * 4)
SHORT = "sft.examples=24", "sft.batch_size=4", "sft.learning_rate=1e-2"


class Terse(SftAgent):
    scenarios = (Scenario("Shy", 0.1, "Be careful"), Scenario("Bold", 0.9, "Have a go"))


class Contrary(SftAgent):
    """It asks twice in Cost First, and rejects there alone."""

    def calls(self, seat, query, response):
        return super().calls(seat, query, response) * (1 + (seat.scenario.alpha == 0.8))

    def confidence(self, query, results):
        return float(len(results) == 1)


class Eager(SelfRouter):
    def chain(self, weights):
        return Chain(((0, at_least(0)),), 2)


def recipe_of(method, *overrides):
    settings = compose(*overrides)
    return recipe(build_agent(method, settings.agent), settings)


def weights_of(adapter):
    return load_file(adapter.path / "adapter_model.safetensors")


def test_an_adapters_key_holds_its_scenarios_and_shape_unless_they_are_the_defaults():
    usual = recipe_of("sft")
    assert [key for key in usual if key.startswith(("lora", "agent"))] == [
        "lora.rank",
        "lora.layers",
    ]
    assert recipe_of("sft", "lora.alpha=16", "lora.dropout=0") == usual
    for change in ("lora.alpha=8", "lora.dropout=0.1", "lora.target_modules=[q_proj]"):
        assert recipe_of("sft", change) != usual
    subclass = "+agent.sft._target_=test_paper_agents.Terse"
    for method in ("sft", "rl"):
        given = recipe_of(method, f"agent.sft.scenarios={TWO}")
        assert given == recipe_of(method, subclass) != recipe_of(method)
    assert recipe_of("sft", f"+agent.rl.scenarios={TWO}") == usual


@pytest.mark.parametrize(
    "scenarios",
    ["[]", "[{name:A,alpha:1,advice:Go}]", "[{name:A,alpha:0.5}]", TWO.replace("Bold", "shy")],
)
def test_scenarios_that_cannot_be_trained_on_are_refused(scenarios):
    with pytest.raises(InputError, match=r"agent\.sft\.scenarios"):
        recipe_of("sft", f"agent.sft.scenarios={scenarios}")


def test_the_examples_are_the_scenarios_prompts_as_the_model_read_them(models, tmp_path):
    subclass = "+agent.sft._target_=test_paper_agents.Terse"
    engine = load(models, "middle")
    adapter, history = fit(engine, "sft", LABELS, tmp_path / "sft", *SHORT, subclass)
    examples = pd.read_parquet(adapter.path / "training_examples.parquet")
    by_id = {label.query.id: label for label in LABELS}
    for row in examples.itertuples():
        label, least = by_id[row.query_id], {"shy": 0.9, "bold": 0.1}[row.scenario]
        assert row.target == (label.targets[0] if label.p >= least else "I don't know")
        assert row.p == label.p and label.query.question in row.prompt
        assert ("Be careful" in row.prompt) == (row.scenario == "shy")
    encode = engine.codec.tokenizer.encode
    tokens = sum(len(encode(text)) for text in [*examples["prompt"], *examples["target"]])
    assert tokens + len(examples) == sum(step["tokens"] for step in history)


@pytest.mark.parametrize(("name", "target"), [("middle", "v_proj"), ("small", "wo")])
def test_lora_takes_the_shape_that_is_asked_for(models, tmp_path, name, target):
    shape = f"lora.target_modules=[{target}]", "lora.alpha=3", "calibrated.epochs=1"
    for method in ("sft", "calibrated"):
        adapter, _ = fit(load(models, name), method, LABELS, tmp_path / method, *SHORT, *shape)
        assert {key.split(".")[-3] for key in weights_of(adapter)} == {target}
        assert not any("encoder" in key for key in weights_of(adapter))
        assert json.loads((adapter.path / "adapter_config.json").read_text())["lora_alpha"] == 3


def test_a_layer_that_the_model_lacks_is_refused_before_labelling(workspace):
    with pytest.raises(SystemExit, match=r"'c_attn', which is no layer.*q_proj"):
        plan(workspace, "pool.use=[middle,large]", "lora.target_modules=[q_proj,c_attn]")


def test_dropout_changes_the_weights_and_a_resumed_run_still_equals_an_unbroken_one(
    models, tmp_path
):
    def stop(step, metrics):
        if step == 3:
            raise KeyboardInterrupt

    engine, sizes = load(models, "middle"), (*SHORT, "training.checkpoint_every=2")
    plain, _ = fit(engine, "sft", LABELS, tmp_path / "plain", *sizes)
    sizes += ("lora.dropout=0.5",)
    unbroken, _ = fit(engine, "sft", LABELS, tmp_path / "unbroken", *sizes)
    with pytest.raises(KeyboardInterrupt):
        fit(engine, "sft", LABELS, tmp_path / "resumed", *sizes, report=stop)
    resumed, _ = fit(engine, "sft", LABELS, tmp_path / "resumed", *sizes)
    for key, weight in weights_of(unbroken).items():
        assert torch.equal(weight, weights_of(resumed)[key])
        assert not torch.equal(weight, weights_of(plain)[key])


@pytest.mark.parametrize(
    ("response", "follows"),
    [
        ("I don't know", True),
        ("Reasoning: Red is one.\nAnswer: 1", True),
        ("1", False),
        ("Reasoning: Reasoning: Reasoning:", False),
        ("", False),
    ],
)
def test_a_reply_follows_the_format_if_it_rejects_or_answers_as_trained(response, follows):
    assert follows_format(response, world.questions(1)[0], "cot") is follows


def test_an_agent_is_worse_if_it_would_write_neither_verdict_or_ranks_below_chance():
    agent, queries = build_agent("sft", PACKAGED_AGENTS), world.questions(80)
    correct = np.repeat([True, False], 40)
    sure = SelfAssessment("m", "sft/balance", correct * 1.0, correct, lengths=np.arange(80))
    # Within each topic, right and wrong answers have nearly the same confidences.
    unsure = np.tile(np.linspace(0.1, 0.9, 40), 2)

    def judgement(**changes):
        return review(agent, [replace(sure, **changes)], queries).judgement

    assert [judgement(follows_format=s) for s in (np.nan, 0.9, 0.89)] == [
        "better",
        "better",
        "worse",
    ]
    assert judgement(confidence=unsure + 1e-3 * correct) == "tie"
    assert judgement(confidence=unsure - 1e-3 * correct) == "worse"


def test_a_run_shows_what_its_agents_were_trained_on_and_wrote(finished):
    job = finished.first
    examples = pd.read_parquet(job.folder / "training_examples.parquet")
    assert list(examples) == ["model", "agent", "query_id", "scenario", "prompt", "target", "p"]
    sizes = examples[examples["model"] == "middle"].groupby("agent").size().to_dict()
    assert sizes == {"calibrated": 96, "sft": 640, "rl": 48}
    replies = pd.read_parquet(job.folder / "unforced_replies.parquet")
    assert list(replies) == ["model", "agent", "query_id", "scenario", "response"]
    held_out = job.rows("outcomes", ["query_id", "split"]).query("split == 'calibration'")
    assert set(replies["query_id"]) <= set(held_out["query_id"])
    follows = replies["response"].str.match(r"I don't know|Answer: ?\d")
    shares = follows.groupby([replies["model"], replies["agent"]]).mean()
    assert len(shares) == 4
    for row in job.table("self_assessment").query("scope == 'all'").itertuples():
        expected = shares.get((row.model, row.agent.partition("/")[0]), np.nan)
        assert row.follows_format == pytest.approx(expected, nan_ok=True)
    version = finished.mlflow.search_model_versions("name = 'middle-sft'")[-1]
    logged = {file.path for file in finished.mlflow.list_artifacts(version.run_id)}
    assert {"training_examples.parquet", "unforced_replies.parquet"} <= logged


@pytest.mark.long
def test_a_replay_of_a_runs_outcomes_gives_its_agents_results(finished):
    table, routers = finished.first.folder / "outcomes.parquet", "disrouter_rl,disrouter_peek"
    costs = "costs={small:0.1,middle:0.3,large:0.9}"
    overrides = f"table={table}", costs, "safeguard=false", "fit_repeats=0", "member_worth=false"
    (job,) = finished.jobs("replay", *overrides, f"routers=[{routers}]")
    keys, figures = ["router", "alpha", "scope"], ["accuracy", "cost", "spend"]
    replayed = job.table("results").set_index(keys)[figures]
    pd.testing.assert_frame_equal(
        replayed, finished.first.table("results").set_index(keys).loc[replayed.index, figures]
    )
    eager = "+router.mine={_target_:test_paper_agents.Eager,method:sft}", "routers=[mine]"
    with pytest.raises(SystemExit, match="needs the answers that an agent would reject"):
        finished.jobs("replay", *overrides, *eager)


@pytest.mark.long
def test_an_agent_that_has_not_learned_to_write_its_verdict_is_not_offered(workspace, capsys):
    # The tiny models have never written "Reasoning:", and two steps do not teach them to.
    brief = "prompt=cot", "generation.max_new_tokens=6", "sft.examples=32", "sft.learning_rate=1e-6"
    model = f"model={workspace.models['middle']}"
    workspace.command(*workspace.arguments("train", model, "method=sft", *brief), "launch=t")
    printed = capsys.readouterr().out
    assert "has not learned the task" in printed and "Add it to a pool" not in printed
    table = pd.read_csv(workspace.root / "outputs/t/self_assessment.csv").query(
        "agent != 'control'"
    )
    assert (table["follows_format"] < 0.9).all() and table["note"].str.contains("unforced").all()
    (version,) = workspace.mlflow.search_model_versions()
    assert (version.name, version.tags["verdict"]) == ("middle-sft-worse", "worse")


@pytest.mark.long
def test_other_scenarios_are_trained_scored_and_served_and_tie_the_adapter_to_them(
    workspace, capsys
):
    common = "pool.use=[middle,large]", "routers=[disrouter_rl]", "alpha=[0.1,0.9]"
    job = workspace.run(*common, f"agent.sft.scenarios={TWO}")
    assert set(job.table("self_assessment")["agent"]) == {"rl/shy", "rl/bold", "control"}
    assert set(job.rows("training_examples")["scenario"]) == {"shy", "bold"}
    workspace.command("export", "to=cascade")
    live = Cascade.from_folder(workspace.root / "cascade")
    for row in job.rows("decisions").groupby("alpha").head(8).itertuples():
        assert live.ask(row.question, row.alpha).model == row.model

    adapter = json.loads((job.folder / "cascade.json").read_text())["adapters"]["middle"]["rl"]
    given = *common, f"+pool.members.middle.adapter='{adapter}'"
    with pytest.raises(SystemExit, match="trained on other scenarios") as refusal:
        workspace.run(*given)
    fix = shlex.split(str(refusal.value).partition("Run with ")[2].partition(", or")[0])
    again = workspace.run(*given, *fix)
    assert work_of(again)["adapters_trained"] == 0
    assert again.table("results")["utility"].equals(job.table("results")["utility"])


def test_a_lead_says_when_it_includes_what_tuning_taught_a_member_that_answers():
    base = np.arange(200) < 100
    assessed = [
        SelfAssessment(name, "rl/balance", np.ones(200), np.arange(200) < right, base)
        for name, right in {"taught": 126, "steady": 104}.items()
    ]
    rows = Outcomes(("taught", "steady", "last"), np.ones(3), pd.Series(["b"]), correct=base)
    evidence = Evidence("p", rows, rows, rows, pd.Series(), {}, set(), {}, assessed)

    def note(*answering, source="rl/balance"):
        return evidence.tuning_note(replace(Routes.direct(np.array(answering), 3), source=source))

    assert "taught's accuracy by +13.0 points" in note(0, 1, 2) and "steady" not in note(0, 1)
    assert note(1, 2) == note(0, source="base") == ""


@pytest.mark.long
def test_a_run_says_when_answer_rates_fall_as_alpha_rises(workspace):
    overrides = "pool.use=[middle,large]", "routers=[disrouter_sft]", "sft.examples=16"
    job = workspace.run(*overrides, "+agent.sft._target_=test_paper_agents.Contrary")
    assessed = job.table("self_assessment").query("agent != 'control'")
    assert assessed["note"].str.contains("answer rate falls as α rises").all()
    assert any("(100%, 100%, 0%)" in note for note in job.facts["notes"])
