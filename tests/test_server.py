"""The server engine against a loopback server that misbehaves."""

import asyncio
import math
from collections import Counter
from dataclasses import replace

import pandas as pd
import pytest
import world
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse
from harness import compose, dead_port, plan, program_serving, serving, work_of
from remote_model import saying, served

from disrouter import Cascade, types
from disrouter.agents.calibrated import asked_if_able
from disrouter.config import Member
from disrouter.engines.adapter_check import write_check
from disrouter.engines.base import in_order
from disrouter.engines.cached import CachedModel
from disrouter.engines.remote import engine as remote_engine
from disrouter.engines.stats import RunStats
from disrouter.errors import ServerError
from disrouter.store import Store
from disrouter.tasks import prompts
from disrouter.tasks.synthetic import generate

REQUESTS = [types.Request(types.Prompt(query.question), 8) for query in world.questions(8)]


class Upstream:
    """Knows colours and animals. Each prompt first meets the `faults`, in order."""

    def __init__(self):
        self.faults, self.broken, self.logprobs = [], "nothing", True
        self.attempts, self.bodies, self.keys, self.adapters = Counter(), [], set(), {}
        self.active = self.busiest = 0
        self.app = FastAPI()
        self.app.post("/v1/chat/completions")(self.complete)
        self.app.post("/v1/load_lora_adapter")(self.load)
        self.app.get("/v1/models")(lambda: {"data": [{"id": name} for name in self.adapters]})

    async def load(self, request: Request):
        body = await request.json()
        self.adapters[body["lora_name"]] = body["lora_path"]
        return PlainTextResponse("Success")

    async def complete(self, request: Request):
        body = await request.json()
        text = body["messages"][0]["content"]
        self.bodies.append(body)
        self.keys.add(key := request.headers["authorization"])
        if body.get("logprobs") and not self.logprobs:
            return JSONResponse({"detail": "Unsupported fields: logprobs"}, 422)
        if "generation_config" in body:
            return JSONResponse({"error": {"message": "Unknown argument: generation_config"}}, 400)
        self.attempts[text] += 1
        fault = (
            500 if self.broken in text else [*self.faults, *[None] * 99][self.attempts[text] - 1]
        )
        self.active += 1
        self.busiest = max(self.busiest, self.active)
        await asyncio.sleep(1 if fault == "hang" else 0.005)
        self.active -= 1
        if isinstance(fault, int):
            return JSONResponse({"error": {"message": f"refused {key}"}}, fault)
        if fault == "html":
            return PlainTextResponse("<html>")
        if "boat" in text:  # The check that it samples.
            return saying(str(body["seed"]))
        topic = "tree" if "water" in text else world.topic_of(text)
        knows = topic in world.KNOWS["middle"]
        digit = (
            next(d for word, d in world.TOPICS[topic].items() if f" {word}?" in text)
            if knows
            else 0
        )
        choice = {"message": {"content": f"Answer: {digit}\nAnswer: 99"}, "finish_reason": "stop"}
        if "Yes or No" in text:
            choice["message"]["content"] = "Yes." if knows else "No, sorry."
            odds = {"Yes": 0.6, " yes": 0.2, "No": 0.1} if knows else {"Yes": 0.1, "No": 0.8}
            top = [{"token": token, "logprob": math.log(p)} for token, p in odds.items()]
            first = {"token": "Yes", "logprob": -0.5, "top_logprobs": top}
            choice["logprobs"] = {"content": [first]} if body.get("logprobs") else None
        elif "Scenario" in text and not knows:
            choice["message"]["content"] = "I don't know."
        if body.get("logprobs") and "top_logprobs" not in body and "water" not in text:
            pieces = ["Answer:", f" {digit}", "\n", "Answer:", " 99"][: body["max_tokens"]]
            choice["message"]["content"] = "".join(pieces)
            choice["finish_reason"] = "length" if len(pieces) < 5 else "stop"
            tokens = [{"token": piece, "logprob": -0.1 if knows else -2.0} for piece in pieces]
            choice["logprobs"] = None if self.logprobs == "silent" else {"content": tokens}
        elif self.logprobs == "silent":
            choice["logprobs"] = None
        if fault == "empty":
            choice["message"]["content"] = ""
        return {"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 3}}


@pytest.fixture
def upstream(monkeypatch):
    monkeypatch.setattr(remote_engine, "FIRST_WAIT_SECONDS", 0.001)
    upstream = Upstream()
    with serving(upstream.app) as upstream.url:
        yield upstream


def test_every_kind_of_failure_is_retried(upstream, tmp_path):
    upstream.faults = [429, 500, "empty", "hang", "html"]
    replies = served(upstream.url, tmp_path, timeout=0.4, retries=8).generate("test", REQUESTS)
    assert [reply.text for reply in replies] == [f"Answer: {digit}" for digit in "12340000"]


def test_a_failed_call_is_not_stored_and_the_finished_ones_are(upstream, tmp_path, monkeypatch):
    monkeypatch.setenv("DISROUTER_SERVER_KEY", "sk-secret")
    upstream.broken = "elm"
    with pytest.raises(ServerError, match=f"far at {upstream.url} failed") as failure:
        served(upstream.url, tmp_path, concurrency=2).generate("test", REQUESTS)
    assert "sk-secret" not in str(failure.value)
    assert (upstream.keys, upstream.busiest <= 2) == ({"Bearer sk-secret"}, True)
    upstream.broken = "nothing"
    (again := served(upstream.url, tmp_path)).generate("test", REQUESTS)
    assert (again.stats.stored_calls, again.stats.model_calls) == (7, 1)


def test_a_refusal_is_not_retried_and_a_dead_server_is_named(upstream, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-another-provider")
    upstream.faults = [401]
    with pytest.raises(ServerError, match="401"):
        served(upstream.url, tmp_path).generate("test", REQUESTS[:1])
    assert (len(upstream.bodies), upstream.keys) == (1, {"Bearer none"})
    with dead_port() as port, pytest.raises(ServerError, match=f":{port}"):
        served(f"http://127.0.0.1:{port}/v1", tmp_path).generate("test", REQUESTS)


@pytest.mark.parametrize(("logprobs", "expected"), [(True, [8 / 9, 1 / 9]), (False, [1, 0])])
def test_a_verdict_comes_from_logprobs_or_else_from_the_text(
    upstream, tmp_path, logprobs, expected
):
    upstream.logprobs = logprobs
    probes = [
        types.Probe(types.Prompt(f"Is it {word}? Yes or No"), "Yes", "No")
        for word in ("red", "oak")
    ]
    assert [
        v.probability for v in served(upstream.url, tmp_path).verdicts("test", probes)
    ] == pytest.approx(expected)


def test_an_adapter_is_loaded_under_its_digest_and_samples_get_their_own_seeds(upstream, tmp_path):
    requests = [
        types.Request(replace(REQUESTS[0].prompt, lead="Answer:"), 8, 0.7, 0, n) for n in range(3)
    ]
    engine, adapter = served(upstream.url, tmp_path).engine, types.Adapter(tmp_path, "abc")
    probe = asked_if_able(world.questions(1)[0])
    write_check(tmp_path, probe, in_order(engine.verdicts([probe]))[0])
    in_order(engine.verdicts([probe], adapter))
    upstream.bodies.clear()
    in_order(engine.generate(requests, adapter))
    assert upstream.adapters == {"disrouter-abc": str(tmp_path)}
    assert {
        (b["model"], b["continue_final_message"], b["messages"][1]["content"])
        for b in upstream.bodies
    } == {("disrouter-abc", True, "Answer:")}
    assert len({body["seed"] for body in upstream.bodies}) == 3


@pytest.mark.long
def test_a_served_member_with_no_adapter_assesses_itself_by_prompt(upstream, finished):
    server = f"{{url:'{upstream.url}',assess:prompt}}"
    member = f"+pool.members.far={{model:remote,cost:0.2,server:{server}}}"
    job = finished.run(
        member, "pool.use=[far,large]", "routers=[disrouter_calibrated,disrouter_sft]", "alpha=0.2"
    )
    assert work_of(job)["adapters_trained"] == 0
    decisions = pd.read_parquet(job.folder / "decisions.parquet")
    assert ((decisions["model"] == "far") == decisions["gold"].isin(list("1234"))).all()
    assert job.table("results")["spend"].isna().all()


@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.long
def test_a_served_member_is_labelled_there_and_learns_its_confidence_here(
    upstream, finished, weights
):
    model = finished.models["middle"] if weights else "hosted"
    member = f"+pool.members.far={{model:{model},cost:0.2,server:'{upstream.url}'}}"
    (job,) = finished.sweep(
        member,
        "pool.use=[far,large]",
        "routers=[disrouter_calibrated]",
        "alpha=0.2",
        "control=false",
    )
    assert work_of(job)["adapters_trained"] == weights
    assert any(body["temperature"] for body in upstream.bodies)
    assert not [body for body in upstream.bodies if "Yes or No" in str(body)]
    assert job.table("self_assessment")["auroc"].min() > 0.95
    cascade = Cascade.from_run(
        job.run_id, tracking_uri=finished.uri, store_dir=finished.root / "live"
    )
    for row in job.rows("decisions")[:8].itertuples():
        answer = cascade.ask(row.question, kind="number")
        assert (answer.path, answer.text) == (list(row.path), row.response)
        assert answer.confidences["far"] == pytest.approx(row.confidences[0], abs=1e-4)


@pytest.mark.slow
def test_a_real_inference_server_answers_as_the_same_model_does_in_process(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    queries = generate("synthetic_passages")[1][:4]
    greedy = [types.Request(prompts.answering(query, "cot"), 16) for query in queries]
    drawn = [replace(greedy[0], temperature=1.0, sample=n) for n in range(4)]
    command = ["transformers", "serve", name, "--dtype=float32"]
    with program_serving(command, tmp_path, HF_HUB_OFFLINE="0") as address:
        far, near = (
            CachedModel("member", member, compose().engine, Store(tmp_path), RunStats())
            for member in (
                Member(model=name, cost=0.5, server=f"{address}/v1"),
                Member(model=name, cost=0.5),
            )
        )
        assert far.generate("test", greedy) == near.generate("test", greedy)
        assert len({reply.text for reply in far.generate("test", drawn)}) > 1
        # This server gives no log-probabilities, and this model writes neither Yes nor No.
        with pytest.raises(ServerError, match="gives no verdict"):
            far.verdicts("test", [asked_if_able(query) for query in queries])


def far_and_large(upstream):
    member = f"+pool.members.far={{model:remote,cost:0.1,server:'{upstream.url}'}}"
    return member, "pool.use=[far,large]", "alpha=0.5", "control=false"


def test_log_probabilities_end_where_the_reply_does(upstream, tmp_path):
    asked = [replace(REQUESTS[0], logprobs=True, stop_after=stop) for stop in (None, 1)]
    whole, paused = served(upstream.url, tmp_path).generate("test", asked)
    assert (whole.text, whole.logprobs) == ("Answer: 1", (-0.1,) * 3)
    assert (paused.text, paused.logprobs, paused.finish) == ("Answer:", (-0.1,), "paused")


@pytest.mark.long
def test_a_served_member_routes_by_its_log_probabilities(upstream, workspace):
    (job,) = workspace.sweep(*far_and_large(upstream), "routers=[disrouter_logprob]")
    rows = job.rows("decisions")
    known = rows["question"].map(world.topic_of).isin(world.KNOWS["middle"])
    assert list(rows["model"]) == list(known.map({True: "far", False: "large"}))
    # One trial, and then one call for each row.
    assert len(upstream.bodies) == 1 + 96 + 48 + 40


@pytest.mark.parametrize(
    ("agent", "logprobs", "reason"),
    [
        ("logprob", False, "gives no log-probabilities"),
        ("logprob", "silent", "gives no log-probabilities"),
        ("probe", True, r"far \(served\) gives no hidden states"),
    ],
)
def test_an_agent_that_a_server_cannot_play_is_refused_at_the_start(
    upstream, workspace, agent, logprobs, reason
):
    upstream.logprobs = logprobs
    with pytest.raises(SystemExit, match=f"disrouter_{agent} cannot run, since .*{reason}"):
        workspace.run(*far_and_large(upstream), f"routers=[largest,disrouter_{agent}]")
    assert not [body for body in upstream.bodies if "Box" in str(body)]


def test_a_default_router_that_a_member_cannot_play_is_left_out(workspace, capsys):
    questions = pd.read_csv(workspace.root / "digits.csv")[["question"]]
    questions.assign(model="old", correct=1).to_csv(workspace.root / "log.csv", index=False)
    member = "+pool.members.old={recorded:log.csv,model:old,cost:0.05}"
    assert plan(workspace, member, "pool.use=[old,large]")["adapters"] == 0
    assert "disrouter_peek cannot run" in capsys.readouterr().err
