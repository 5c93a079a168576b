"""The manual's own examples, run from outside the package."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import world
from harness import compose, plan, serving, work_of
from live_cascade import chat

from disrouter import Cascade
from disrouter.agents import Agent, Seat
from disrouter.agents.calibrated import CalibratedAgent
from disrouter.artifacts.cascade_file import CascadeConfig
from disrouter.config import Member
from disrouter.engines.cached import CachedModel
from disrouter.engines.stats import RunStats
from disrouter.errors import InputError
from disrouter.grading import answer_kind
from disrouter.routers.chain import Chain
from disrouter.routers.factory import build_router
from disrouter.routers.self_routing import SelfRouter
from disrouter.serving.app import create_app
from disrouter.store import Store

DOCS = Path(__file__).parents[1] / "docs"
PAIR = ("pool.use=[middle,large]", "pool.members.middle.cost=0.01", "control=false")


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Saves a code block of the manual under the file name in its first line."""
    monkeypatch.syspath_prepend(tmp_path)

    def save(page, name):
        block = re.search(rf"```\w+\n(# {name}\n.*?)```", (DOCS / page).read_text(), re.DOTALL)
        (tmp_path / name).write_text(block[1])
        monkeypatch.delitem(sys.modules, Path(name).stem, raising=False)
        return tmp_path / name

    return save


def cascade_of(finished, job, **options):
    live = finished.root / "live"
    return Cascade.from_run(job.run_id, tracking_uri=finished.uri, store_dir=live, **options)


def assert_live_as_evaluated(finished, job, router):
    outcomes = pd.read_parquet(job.folder / "outcomes.parquet")
    questions = outcomes.set_index("query_id")["question"].to_dict()
    rows = pd.read_parquet(job.folder / "decisions.parquet").query("router == @router")[:12]
    cascade = cascade_of(finished, job, router=router)
    for row in rows.itertuples():
        answer = cascade.ask(questions[row.query_id], row.alpha, kind="number")
        assert (answer.text, answer.path) == (row.response, list(row.path))
        assert answer.cost == pytest.approx(row.cost)
    return rows


@pytest.mark.long
def test_the_manuals_agent_is_planned_trained_charged_swept_and_served(finished, example, capsys):
    source = example("extending.md", "agreement.py")
    mine = ("+agent.agreement._target_=agreement.Practised", "routers=[disrouter_agreement]")
    mine += (*PAIR, "rule=local", "alpha=0.5")
    planned, job = plan(finished, *mine), finished.run(*mine)
    # On 48 calibration and 40 evaluation rows: three samples, and its own answer.
    assert (planned["model_calls"], planned["adapters"]) == (88 * 4, 1)
    assert (work_of(job)["model_calls"], work_of(job)["adapters_trained"]) == (88 * 4, 1)
    assert set(job.table("self_assessment")["agent"]) == {"agreement"}
    for row in assert_live_as_evaluated(finished, job, "disrouter_agreement").itertuples():
        assert row.cost == pytest.approx(0.03 + {"middle": 0.01, "large": 0.9}[row.model])
    with serving(create_app(cascade_of(finished, job))) as url:
        assert chat(url, "Box 1: which digit is red?").disrouter["confidences"] == {"middle": 1}

    swept = finished.sweep(*mine[:-1], "alpha=0.2,0.8")
    assert [work_of(job)["models_loaded"] for job in swept] == [0, 0]
    model = f"model={finished.models['middle']}"
    finished.command(*finished.arguments("train", mine[0], "method=agreement", model))
    # This model's samples always agree, right or wrong, so the agent is of no use on it.
    assert "it gives every query the same confidence" in capsys.readouterr().out
    assert len(finished.mlflow.search_model_versions("name = 'middle-agreement-worse'")) == 1

    source.write_text(source.read_text().replace("for x in known]", "for x in known[:16]]"))
    del sys.modules["agreement"]
    assert work_of(finished.run(*mine))["adapters_trained"] == 1


@pytest.mark.long
def test_samples_count_in_spend_and_an_answer_that_was_not_written_does_not(finished, example):
    example("extending.md", "agreement.py")
    mine = ("+agent.agreement._target_=agreement.Agreement", "routers=[disrouter_agreement]")
    job = finished.run(*mine, *PAIR, "rule=local", "alpha=0")  # It passes everything on.
    settings, store, seat = compose(), Store(finished.root / "store"), Seat("direct", 6, False)

    def compute(name, requests):
        member = Member(model=str(finished.models[name]), cost=0)
        model = CachedModel(name, member, settings.engine, store, RunStats())
        replies = model.generate("", requests)
        return sum(r.prompt_tokens + r.new_tokens for r in replies) * model.engine.parameters

    queries = world.questions(40, start=144)
    sampled = compute("middle", [call for query in queries for call in seat.samples(query, 3)])
    (row,) = job.table("results").query("scope == 'all'").itertuples()
    assert row.spend == pytest.approx(1 + sampled / compute("large", [*map(seat.request, queries)]))
    assert row.cost == pytest.approx(0.93)


class NotZero(Agent):
    """The tiny models say 0 when they do not know."""

    reads_answer, charge = True, 1.0

    def calls(self, seat, query, response):
        assert not query.golds
        return seat.samples(query, 0 if response == "0" else 1, 0)

    def confidence(self, query, results):
        return len(results)


class Unpaid(NotZero):
    reads_answer, charge = False, 0.0


class TooSure(NotZero):
    def confidence(self, query, results):
        return 100


class SameAsOurs(CalibratedAgent):
    pass


class NeverPasses(SelfRouter):
    def chain(self, weights):
        return Chain((), 0)


class Unservable(SelfRouter):
    def route(self, queries, weights):
        return np.zeros(len(queries), dtype=int)


@pytest.mark.long
def test_an_agent_that_reads_its_answer_pays_for_it_once(finished):
    mine = ("+agent.mine._target_=test_extending.NotZero", "routers=[disrouter_mine]")
    job = finished.run(*mine, *PAIR, "alpha=0.2")
    rows = assert_live_as_evaluated(finished, job, "disrouter_mine")
    assert set(zip(rows["model"], rows["cost"].round(6), strict=True)) == {
        ("middle", 0.01),
        ("large", 0.91),
    }


@pytest.mark.parametrize(("kind", "said"), [("Unpaid", "not free"), ("TooSure", "confidence 100")])
def test_an_agent_that_would_give_wrong_figures_is_refused(finished, kind, said):
    with pytest.raises(SystemExit, match=said):
        finished.run(
            f"+agent.mine._target_=test_extending.{kind}", "routers=[disrouter_mine]", *PAIR
        )


@pytest.mark.long
def test_a_subclass_of_our_agent_or_cascade_is_served_or_else_named(finished, capsys):
    job = finished.run(
        *PAIR,
        "alpha=0.2",
        "+agent.twin._target_=test_extending.SameAsOurs",
        "+router.eager._target_=test_extending.NeverPasses",
        "+router.odd._target_=test_extending.Unservable",
        "routers=[disrouter_twin,disrouter_calibrated,eager,odd]",
    )
    assert "odd has its own `route`, so it cannot be served" in capsys.readouterr().err
    twin, ours, eager = (
        assert_live_as_evaluated(finished, job, name)["model"].tolist()
        for name in ("disrouter_twin", "disrouter_calibrated", "eager")
    )
    assert twin == ours != eager == ["middle"] * 12


@pytest.mark.parametrize("nested", [False, True])
def test_a_stored_cascade_cannot_call_what_is_not_an_agent(finished, tmp_path, nested):
    config = CascadeConfig.parse((finished.first.folder / "cascade.json").read_bytes())
    spec = {"_target_": "os.mkdir", "_args_": [str(tmp_path / "made")]}
    agents = {"sft": config.agents["sft"] | {"extra": spec} if nested else spec}
    with pytest.raises(InputError, match=r"agent\.sft"):
        build_router("disrouter_sft", config.routers["disrouter_sft"], agents, stored=True)
    assert not (tmp_path / "made").exists()


@pytest.mark.long
def test_the_manuals_tasks_run_side_by_side_and_are_served_in_their_own_words(finished, example):
    example("data.md", "graders.py")
    folder = finished.root / "own"
    (folder / "conf/experiment").mkdir(parents=True)
    preset = example("data.md", "exams.yaml").read_text().replace("file: ", f"file: {folder}/")
    (finished.root / "conf/experiment/exams.yaml").write_text(
        preset.partition("\n")[2].replace("[demo, _self_]", "[tiny, _self_]")
    )
    queries = world.questions(80)
    rows = [{"id": f"q{q.id}", "problem": q.question, "result": q.golds[0]} for q in queries]
    pd.DataFrame(rows[:64]).to_csv(folder / "sums.csv", index=False)
    capitals = [{"question": q.question, "answer": "0", "benchmark": q.benchmark} for q in queries]
    (folder / "capitals.jsonl").write_text("\n".join(map(json.dumps, capitals[64:])))
    arguments = finished.arguments("run", *PAIR, "data.file=null", "alpha=0.2")
    arguments[arguments.index("experiment=tiny")] = "experiment=exams"
    (job,) = finished.jobs(
        *arguments, "benchmarks=[sums,capitals]", "routers=[disrouter_calibrated]"
    )

    sizes = job.table("results").set_index("scope")["n"]
    assert (sizes["out_of_domain"], sizes["metal"], sizes["in_domain"]) == (16, 4, sizes["sums"])
    decisions = pd.read_parquet(job.folder / "decisions.parquet")
    sums, others = (decisions[(decisions["benchmark"] == "sums") == own] for own in (True, False))
    assert set(sums["query_id"]) <= {row["id"] for row in rows}
    assert list(others["correct"]) == ["0" in response for response in others["response"]]
    cascade, read = cascade_of(finished, job), []
    cascade.load()
    codec = cascade.members["middle"].model.engine.loaded().codec
    encode = codec.encode
    codec.encode = lambda prompt, *more: read.append(prompt) or encode(prompt, *more)
    first = sums.iloc[0]
    answer = cascade.ask(queries[int(first["query_id"][1:])].question, task="sums")
    assert (answer.text, answer.model) == (first["response"], first["model"])
    assert {prompt.system for prompt in read} == {"You are a careful bookkeeper."}


def test_the_manual_shows_the_prompts_as_they_are():
    manual = (DOCS / "data.md").read_text()
    for style in ("cot", "direct"):
        for kind in ("choice", "number", "span", "math", "judge"):
            assert answer_kind(kind).instruction(style) in manual


@pytest.mark.long
def test_the_manuals_probe_agent_runs_and_is_served(example, finished):
    example("extending.md", "eight.py")
    mine = "+agent.eight._target_=eight.Eight", "routers=[disrouter_eight]", "alpha=0.2"
    (job,) = finished.sweep(*PAIR, *mine)
    assert job.table("self_assessment")["auroc"].min() == 1
    # Its replies end before their pause, so the answer has nothing left to write.
    cascade = cascade_of(finished, job)
    answers = [cascade.ask(f"Box 1: which digit is {w}?", kind="number") for w in ("goat", "iron")]
    assert [answer.text for answer in answers] == ["3", "5"]
    assert [answer.cost for answer in answers] == pytest.approx([0.01, 0.91])
