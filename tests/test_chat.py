"""Serving conversations, and many callers at once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict

import openai
import pandas as pd
import pytest
import torch
from harness import dead_port, serving
from hosted_pool import metric, wait_until
from live_cascade import QUESTIONS, chat, load

from disrouter.errors import AbandonedError, InputError, ServerError
from disrouter.serving.app import create_app
from disrouter.serving.request import Caller
from disrouter.serving.successor import Successor
from disrouter.types import Prompt, Request

TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "I am Ada."},
    {"role": "assistant", "content": "I am Bob."},
    {"role": "user", "content": "Who am I?"},
]


@pytest.fixture(scope="module")
def talker(finished):
    """The last member alone, with no end token, so that it writes to its limit."""
    cascade = load(finished, member="large")
    cascade.load()
    cascade.model = cascade.members["large"].model.engine.loaded()
    cascade.model.codec.end_tokens = []
    with serving(create_app(cascade)) as cascade.url:
        cascade.client = openai.OpenAI(base_url=cascade.url, api_key="none", max_retries=0)
        cascade.create = lambda **more: cascade.client.chat.completions.create(
            **{"model": "disrouter", "messages": TALK, "max_tokens": 40} | more
        )
        yield cascade


def test_the_answering_member_gets_the_conversation_and_the_callers_limit(talker):
    model, tokenizer = talker.model.model, talker.model.codec.tokenizer
    ids = tokenizer.apply_chat_template(TALK, add_generation_prompt=True, return_tensors="pt")[
        "input_ids"
    ]
    written = ids
    for _ in range(40):
        written = torch.cat([written, model(written).logits[:, -1:].argmax(-1)], dim=1)
    reply = talker.create(temperature=0.7)
    assert (
        reply.choices[0].message.content
        == tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True).strip()
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (ids.shape[1], 40)
    assert (reply.choices[0].finish_reason, reply.ignored) == ("length", ["temperature"])


def test_a_stop_ends_the_reply_and_is_never_streamed(talker, monkeypatch):
    monkeypatch.setattr(talker.model.codec, "decode", lambda tokens: "abcdefghij"[: len(tokens)])
    reply = talker.create(stop=["zz", "def"])
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("abc", "stop")
    assert reply.usage.completion_tokens == 6
    chunks = list(talker.create(stop="def", stream=True, stream_options={"include_usage": True}))
    assert "".join(c.choices[0].delta.content for c in chunks[:-1]) == "abc"
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 6)


@pytest.mark.parametrize(
    "field",
    [
        {"response_format": {"type": "json_object"}},
        {"tool_choice": "required"},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"logprobs": True},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(talker, field):
    with pytest.raises(openai.BadRequestError) as refusal:
        talker.create(**field)
    assert [refusal.value.param] == list(field)


def test_a_request_joins_a_batch_under_way_and_an_abandoned_one_leaves_it(talker):
    member, started, left = talker.members["large"], threading.Event(), threading.Event()
    short, seen = Request(Prompt(QUESTIONS[0]), 5, free=True), []
    alone = member.reply(short, None, Caller())

    def slowly(text):
        seen.append(text)
        started.set()
        left.wait(0.02)

    with ThreadPoolExecutor() as threads:
        endless = Request(Prompt("Go on."), 10_000, free=True)
        first = threads.submit(member.reply, endless, None, Caller(slowly, gone=left))
        started.wait(20)
        with pytest.raises(InputError, match="positions"):
            member.reply(Request(Prompt("x y " * 5000), 5), None, Caller())
        assert member.reply(short, None, Caller()) == alone
        assert not first.done()
        left.set()
        count = len(seen)
        with pytest.raises(AbandonedError):
            first.result()
    assert len(seen) <= count + 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_is_dropped_quietly_through_a_successor_too(
    finished, talker, stream, monkeypatch, caplog
):
    member, ended, steps = talker.members["large"], threading.Event(), []
    reply, decode = member.reply, talker.model.codec.decode

    def watched(*arguments):
        try:
            return reply(*arguments)
        finally:
            ended.set()

    monkeypatch.setattr(member, "reply", watched)
    monkeypatch.setattr(
        talker.model.codec, "decode", lambda t: steps.append(ended.wait(0.03)) or decode(t)
    )
    first = load(finished, member="middle", successor=talker.url)
    first.load()
    body = {"alpha": 0.05, "kind": "chat"}
    with serving(create_app(first)) as address:
        client = openai.OpenAI(
            base_url=address, api_key="none", max_retries=0, timeout=None if stream else 1
        )
        asked = {
            "model": "",
            "messages": [{"role": "user", "content": QUESTIONS[2]}],
            "max_tokens": 900,
        }
        with (
            suppress(openai.APITimeoutError),
            client.chat.completions.create(**asked, extra_body=body, stream=stream) as chunks,
        ):
            next(chunks)
        assert ended.wait(20)
        wait_until(lambda: metric(address, "requests_total"))
        assert metric(address, "cost_total") == pytest.approx(0.9)
    assert 0 < len(steps) < 120
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_successor_that_serves_another_cascade_is_refused(finished, talker):
    other = load(finished, router="disrouter_sft", member="middle", successor=talker.url)
    with pytest.raises(ServerError, match="serves another run or router"):
        other.load()
    with pytest.raises(ServerError, match="serves another run or router"):
        other.ask(QUESTIONS[2], 0.2, kind="number")


@pytest.mark.long
def test_a_mesh_runs_as_a_ring_of_processes(finished):
    whole, parts = load(finished, router="disrouter_mesh"), {}
    with ExitStack() as servers:
        # The last member's successor is set again once the first is up.
        address = f"http://127.0.0.1:{servers.enter_context(dead_port())}/v1"
        for name in ("large", "middle", "small"):
            parts[name] = load(finished, router="disrouter_mesh", member=name, successor=address)
            address = servers.enter_context(serving(create_app(parts[name])))
        parts["large"]._successor = Successor(address, whole.fingerprint)
        for question in QUESTIONS:
            served, wanted = (
                chat(address, question).disrouter,
                whole.ask(question, 0.2, kind="number"),
            )
            assert served == asdict(wanted)


@pytest.mark.long
def test_a_live_budget_spends_what_the_evaluation_said(finished):
    routers = "routers=[disrouter_calibrated]"
    prices = [
        f"+pool.members.{n}.price={{input:{p},output:{4 * p}}}"
        for n, p in (("small", 1), ("middle", 3), ("large", 9))
    ]
    (job,) = finished.sweep(routers, "alpha=0.2", "budget=0.3", "cost_by=dollars", *prices)
    cascade, rows = load(finished, run_id=job.run_id), job.rows("decisions")
    for row in rows[:8].itertuples():
        answer = cascade.ask(row.question, 0.2, kind="number")
        assert (answer.path, answer.cost_usd) == (list(row.path), pytest.approx(row.cost_usd))
    passed = rows[rows["path"].str.len() > 1]
    outcomes = pd.read_parquet(job.folder / "outcomes.parquet").set_index(["query_id", "model"])
    answers_alone = outcomes.loc[list(zip(passed["query_id"], passed["model"], strict=True))]
    assert len(passed) and (passed["cost_usd"].to_numpy() > answers_alone["cost_usd"]).all()
    spent = [cascade.ask(question, budget=0.3, kind="number").cost for question in rows["question"]]
    assert sum(spent) / len(spent) == pytest.approx(job.table("targets")["cost"][0], abs=0.07)
    with pytest.raises(InputError, match="Give alpha or keep, not both"):
        cascade.ask("Why?", 0.2, keep=0.9)
