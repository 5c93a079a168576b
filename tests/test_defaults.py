"""One whole run under the shipped defaults, with its numbers worked out again by other means.

Only the models, the questions and the length of the trainings are the test's own.
"""

import numpy as np
import pandas as pd
import pytest
import world
from harness import Workspace, compose
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("defaults")]

ALPHAS = (0.2, 0.5, 0.8)
CALIBRATION, SCORED = 16, 16
THINK = 'Question: {}\n\nEnd with "Answer:" and a number. Let\'s think step by step.'


@pytest.fixture(scope="module")
def defaults(models, tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("defaults"), models)


@pytest.fixture(scope="module")
def job(defaults, models):
    questions = world.write_questions(defaults.root / "few.csv", 32, CALIBRATION, SCORED)
    encoders = [f"router.{name}.encoder" for name in ("routellm", "knn", "graphrouter")]
    (found,) = defaults.jobs(
        *("run", "--config-dir", defaults.root / "conf", "pool=tiny", f"data.file={questions}"),
        *(f"{key}={models['encoder']}" for key in ("scorer.model", *encoders)),
        *("sft.examples=32", "rl.examples=16", "router.graphrouter.epochs=10"),
    )
    return found


@pytest.fixture(scope="module")
def outcomes(job):
    """Each member's replies, graded here by their last digit."""
    table = pd.read_parquet(job.folder / "outcomes.parquet")
    golds = {query.question: query.golds[0] for query in world.questions(64)}
    said = table["response"].str.extract(r"(\d+)\D*$")[0]
    return table.assign(right=said == table["question"].map(golds))


def utilities(outcomes, split, alpha):
    """Queries × members."""
    rows = outcomes[outcomes["split"] == split]
    right = rows.pivot(index="query_id", columns="model", values="right")[list(world.COSTS)]
    return right - alpha * pd.Series(world.COSTS)


def test_the_replies_are_those_of_plain_transformers_asked_to_reason(outcomes, models):
    for name in world.COSTS:
        is_t5 = name == "small"
        tokenizer = AutoTokenizer.from_pretrained(models[name])
        kind = AutoModelForSeq2SeqLM if is_t5 else AutoModelForCausalLM
        model = kind.from_pretrained(models[name])
        for row in outcomes.query("model == @name and split == 'test'")[:8].itertuples():
            prompt = THINK.format(row.question)
            if not is_t5:
                chat = [{"role": "user", "content": prompt}]
                prompt = tokenizer.apply_chat_template(
                    chat, tokenize=False, add_generation_prompt=True
                )
            given = tokenizer(prompt, return_tensors="pt")
            tokens = model.generate(**given, max_new_tokens=6, do_sample=False)[0]
            written = tokens if is_t5 else tokens[given.input_ids.shape[1] :]
            # A reply that states no answer is followed up, and so goes on.
            text = tokenizer.decode(written, skip_special_tokens=True).strip()
            assert text and row.response.strip().startswith(text)
    assert list(outcomes["correct"] == 1) == list(outcomes["right"])
    assert 0 < outcomes["right"].mean() < 1


def test_every_default_routers_figures_follow_from_its_replies_and_paths(job):
    decisions, results = job.rows("decisions"), job.table("results").query("scope == 'all'")
    golds = {query.question: query.golds[0] for query in world.questions(64)}
    said = decisions["response"].str.extract(r"(\d+)\D*$")[0]
    decisions["right"] = said == decisions["question"].map(golds)
    assert set(results["router"]) == set(compose().routers)
    assert len(results) == len(ALPHAS) * len(compose().routers)
    for row in results.itertuples():
        rows = decisions.query("router == @row.router and alpha == @row.alpha")
        if row.router == "frugalgpt":
            paid = [sum(world.COSTS[name] for name in path) for path in rows["path"]]
        elif row.router == "automix":  # Its path does not show which answers it checked.
            paid = rows["cost"]
        else:
            paid = rows["model"].map(world.COSTS)
        accuracy, cost = rows["right"].mean(), np.mean(paid)
        expected = SCORED, accuracy, cost, accuracy - row.alpha * cost
        assert (row.n, row.accuracy, row.cost, row.utility) == pytest.approx(expected)
        assert row.utility_low < row.utility < row.utility_high
    assert set(job.table("refits")["repeat"]) == set(range(8))


@pytest.mark.parametrize("alpha", ALPHAS)
def test_the_oracle_and_the_best_single_model_are_those_of_the_replies(job, outcomes, alpha):
    results = job.table("results").query("scope == 'all' and alpha == @alpha")
    found = results.set_index("router")["utility"]
    scored = utilities(outcomes, "test", alpha)
    best = utilities(outcomes, "calibration", alpha).mean().round(9).idxmax()
    assert found["oracle"] == pytest.approx(scored.max(axis="columns").mean())
    assert found["best_single"] == pytest.approx(scored[best].mean())


def test_the_safeguard_favours_the_best_member_by_two_over_the_root_of_the_rows(defaults, outcomes):
    """At this α not even the oracle's lead on so few rows would lift it."""
    best = utilities(outcomes, "calibration", 0.2).mean().round(9).idxmax()
    for router in ("disrouter_calibrated", "disrouter_mesh", "disrouter_peek"):
        (run,) = defaults.runs(f"params.router = '{router}' and params.alpha = '0.2'")
        assert run.data.params["safeguard"] == f"+{2 / CALIBRATION**0.5:.3f} for {best}"
