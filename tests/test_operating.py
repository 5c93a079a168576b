"""A server over time: its wiring, metrics, records, bill, and what it hands to served members."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import openai
import pandas as pd
import pytest
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from harness import Workspace, dead_port, serving, work_of
from live_cascade import QUESTIONS, chat, load
from prometheus_client.parser import text_string_to_metric_families

from disrouter.errors import ServerError
from disrouter.serving.app import create_app
from disrouter.serving.records import RequestLog

TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
LEVELS = ["easy", "middling", "hard"]


def client_of(address):
    return openai.OpenAI(base_url=address, api_key="none", max_retries=0)


def user(text):
    return [{"role": "user", "content": text}]


def metrics_of(address):
    with urlopen(address.replace("/v1", "/metrics")) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def provider(seen):
    """A stand-in for a hosted API. Model a knows the easy sums, b the middling too, and c all."""
    app = FastAPI()

    @app.post("/v1/chat/completions")
    def complete(body: dict):
        seen.append(body)
        text, finish = str(body["messages"][-1]["content"]), "stop"
        harder = LEVELS["abc".index(body["model"]) + 1 :]
        message = {
            "role": "assistant",
            "content": f"Answer: {1 if any(map(text.count, harder)) else 7}",
        }
        if "tools" in body and (body["model"] == "a" or "nobody" in text):
            return JSONResponse({"error": {"message": "tools are not enabled"}}, 400)
        if "tools" in body:
            message, finish = (
                {"role": "assistant", "content": None, "tool_calls": [CALL]},
                "tool_calls",
            )
        if "FILTER" in text:
            message, finish = {"role": "assistant", "content": ""}, "content_filter"
        if body.get("max_tokens", 0) + len(text) > 1000:
            return JSONResponse({"error": {"message": "maximum context length is 1000"}}, 400)
        usage = {"prompt_tokens": 9, "completion_tokens": 3}
        return {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}

    return app


@pytest.fixture(scope="module")
def hosted(models, tmp_path_factory):
    workspace, seen = Workspace(tmp_path_factory.mktemp("hosted"), models), []
    pd.DataFrame(
        {"question": f"One {LEVELS[n // 3 % 3]} sum, box {n}", "answer": 7}
        | {"split": ["train", "calibration", "test"][n % 3]}
        for n in range(540)
    ).to_csv(workspace.root / "q.csv", index=False)
    with serving(provider(seen)) as address:
        members = [
            f'+pool.members.{n}={{model:{n},cost:{cost},server:{{url:"{address}",retries:0}}}}'
            for n, cost in zip("abc", (0.1, 0.3, 0.9), strict=True)
        ]
        own = "routers=[disrouter_calibrated]", "alpha=0.2", "control=false", "labels.samples=1"
        (workspace.first,) = workspace.jobs(
            "run", "-m", "data.file=q.csv", *own, *members, "pool.use=[a,b,c]", "member_worth=false"
        )
        workspace.seen = seen
        with serving(create_app(load(workspace))) as workspace.url:
            yield workspace


hosted_group = pytest.mark.xdist_group("hosted")


@hosted_group
@pytest.mark.parametrize("callers", [1, 8])
@pytest.mark.long
def test_a_budget_holds_when_the_traffic_gets_harder(hosted, callers):
    cascade = load(hosted)

    def cost(level, number):
        return cascade.ask(f"One {level} sum, box {number}", budget=0.35).cost

    with ThreadPoolExecutor(callers) as threads:
        costs = list(threads.map(cost, ["hard"] * 150, range(150)))
    # The debt is bounded, whatever the number of queries: 3,000 would be over by under 0.3%.
    assert -8 < sum(costs) - 150 * 0.35 < 0.003 * 3000 * 0.35
    unpaced = [
        cascade.live_router.weights(cascade.aim({"budget": 0.35}), str(n))[1] for n in range(99)
    ]
    assert sum(weights.cost < 1 for weights in unpaced) > 33


@hosted_group
@pytest.mark.long
def test_a_member_that_is_skipped_is_refused_at_the_start_and_with_a_query(hosted):
    with serving(create_app(load(hosted, member="c"))) as address:
        first = load(hosted, member="a", successor=address)
        with pytest.raises(ServerError, match="It holds c, and the run's next member is b"):
            first.load()
        with pytest.raises(ServerError, match="It holds c, and the run's next member is b"):
            first.ask("One middling sum")


@hosted_group
@pytest.mark.long
def test_route_names_the_member_and_writes_nothing(hosted):
    before = len(hosted.seen)
    with (
        serving(create_app(load(hosted, member="c"))) as last,
        serving(create_app(load(hosted, member="b", successor=last))) as middle,
        serving(create_app(load(hosted, member="a", successor=middle))) as first,
    ):
        found = [
            client_of(url).post("/route", body={"messages": user(f"One {n} sum")}, cast_to=object)
            for url in (hosted.url, first)
            for n in LEVELS
        ]
    assert [(own["model"], own["cost"]) for own in found] == [
        ("a", 0.1),
        ("b", 0.3),
        ("c", 0.9),
    ] * 2
    assert len(hosted.seen) == before


@hosted_group
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.long
def test_tools_go_to_a_served_member_that_takes_them(hosted, stream):
    messages = [*user("One easy sum"), {"role": "assistant", "content": None, "tool_calls": [CALL]}]
    messages.append({"role": "tool", "tool_call_id": "c1", "content": "14:05"})
    asked = {"messages": messages, "tools": TOOLS, "temperature": 0.7, "top_p": 0.9}
    completions = client_of(hosted.url).chat.completions
    if stream:
        with completions.stream(model="disrouter", **asked) as events:
            reply = events.get_final_completion()
    else:
        reply = completions.create(model="disrouter", **asked)
        assert (reply.disrouter["model"], reply.disrouter["cost"]) == ("b", pytest.approx(0.3))
    (call,), finish = reply.choices[0].message.tool_calls, reply.choices[0].finish_reason
    assert (call.id, call.function.name, finish) == ("c1", "tide", "tool_calls")
    assert hosted.seen[-2:] == [asked | {"model": "a"}, asked | {"model": "b"}]
    with pytest.raises(openai.BadRequestError, match=r"No served member takes.*not enabled"):
        completions.create(model="disrouter", messages=user("For nobody"), tools=TOOLS)


@hosted_group
@pytest.mark.long
def test_a_refusal_is_an_error_and_a_large_limit_cuts_no_passage(hosted):
    with pytest.raises(openai.BadRequestError, match="refused this query"):
        chat(hosted.url, "One easy sum: FILTER")
    passage = "The tide is high. " * 15 + "The end."
    answer = load(hosted).ask("One easy sum", context=passage, max_new_tokens=800)
    assert passage in hosted.seen[-1]["messages"][0]["content"] and not answer.shortened


@hosted_group
@pytest.mark.long
def test_metrics_show_who_answered_beside_what_was_expected(hosted):
    with serving(create_app(load(hosted))) as address:
        for level in ("hard", "hard", "hard", "easy"):
            chat(address, f"One {level} sum")
        with pytest.raises(openai.BadRequestError):
            chat(address, "Why?", alpha=2)
        found = metrics_of(address)
    assert all(name.startswith("disrouter_") for name, *_ in found)
    assert found["disrouter_requests_total", "/v1/chat/completions"] == 5
    assert (found["disrouter_errors_total", "400"], found["disrouter_request_seconds_count",]) == (
        1,
        5,
    )
    assert (found["disrouter_cost_total",], found["disrouter_tokens_total", "in"]) == (
        pytest.approx(2.8),
        36,
    )
    shares = [found[f"disrouter_{kind}_share", "c"] for kind in ("answer", "expected")]
    assert shares == pytest.approx([3 / 4, 1 / 3])


@hosted_group
@pytest.mark.long
def test_the_command_logs_and_traces_each_request_only_if_asked(hosted):
    with dead_port() as port:
        address = f"http://127.0.0.1:{port}/v1"
    own = "serve", f"port={port}", "log=asked.jsonl", "trace=true"
    with hosted.spawn(*own, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline().startswith("Serving")
            with urlopen(address.replace("/v1", "/health")) as reply:
                assert json.load(reply) == {"status": "ok"}
            chat(address, "One hard sum, secretly")
        finally:
            server.send_signal(signal.SIGTERM)
        said = server.stderr.read()
    assert "/v1/chat/completions 200" in said and "c, cost 0.9" in said and "secretly" not in said
    log = hosted.root / "asked.jsonl"
    assert json.loads(log.read_text())["question"] == "One hard sum, secretly"
    assert log.stat().st_mode & 0o077 == 0
    experiment = hosted.mlflow.get_experiment_by_name("disrouter-serving").experiment_id
    store = hosted.mlflow._tracking_client.store
    (info,), _ = store.search_traces(locations=[experiment])
    assert [span.name for span in store.get_trace(info.trace_id).data.spans] == ["cascade", *"abc"]


def test_with_no_key_it_listens_only_on_loopback(finished, monkeypatch):
    monkeypatch.delenv("DISROUTER_API_KEY", raising=False)
    with pytest.raises(SystemExit, match=r"Anyone who can reach '0\.0\.0\.0'.*DISROUTER_API_KEY"):
        finished.command("serve", "host=0.0.0.0", "port=0")


@pytest.mark.long
def test_a_log_with_answers_added_refits_the_rule_and_keeps_the_agents(finished):
    log, digits = finished.root / "new.jsonl", dict(zip(QUESTIONS, "1357", strict=True))
    with serving(create_app(load(finished), recorders=[RequestLog(log)])) as address:
        for number, question in enumerate(QUESTIONS * 10, 900):
            chat(address, question.replace("900", str(number)))
    rows = pd.read_json(log, lines=True)
    rows.assign(answer=list(digits.values()) * 10).to_json(log, orient="records", lines=True)
    finished.command("export", "to=first", f"run={finished.first.run_id}")
    own = f"data.file={log}", "data.train_size=0", "routers=[disrouter_calibrated]", "alpha=0.2"
    with pytest.raises(SystemExit, match=r"0 training rows.*\+pool\.members\.small\.adapter="):
        finished.sweep(*own)
    given = [
        f"+pool.members.{n}.adapter=first/adapters/{n}/calibrated" for n in ("small", "middle")
    ]
    (job,) = finished.sweep(*own, *given)
    assert (work_of(job)["adapters_trained"], job.facts["data.rows.train"]) == (0, 0)
    assert job.facts["data.rows.calibration"] + job.facts["data.rows.evaluation"] == 40
    cascade = load(finished, run_id=job.run_id)
    assert [cascade.ask(q).model for q in QUESTIONS[:3]] == ["small", "middle", "large"]


def test_a_streams_usage_is_counted_once_and_a_message_beyond_text_is_named(finished):
    with serving(create_app(load(finished))) as address:
        whole = chat(address, QUESTIONS[0]).usage.total_tokens
        for options in ({"include_usage": True}, None):
            chunks = chat(address, QUESTIONS[0], stream=True, stream_options=options)
            assert [chunk.usage.total_tokens for chunk in chunks if chunk.usage] == [whole]
        with pytest.raises(openai.BadRequestError, match=r"type image_url.*no served member"):
            chat(address, [{"type": "image_url", "image_url": {"url": "data:,"}}])
        with pytest.raises(openai.BadRequestError, match="give text, or a list of parts"):
            chat(address, 7)


def test_a_local_member_reads_a_later_system_message_and_the_whole_passage(finished):
    cascade = load(finished, member="large")
    codec = cascade.members["large"].model.engine.loaded().codec
    asked = {"question": QUESTIONS[0], "context": "The box is red. " * 20}
    usual, roomy = cascade.ask(**asked), cascade.ask(**asked, max_new_tokens=codec.context - 50)
    assert (roomy.prompt_tokens, roomy.shortened) == (usual.prompt_tokens, False)
    codec.tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role != 'system' or loop.first %}{{ m.content }} "
        "{% endif %}{% endfor %}"
    )
    roles = ("system", "user", "assistant", "system")
    history = [{"role": role, "content": "which digit is red"} for role in roles]
    read = [
        cascade.ask("Why?", history=history[:n], max_new_tokens=1).prompt_tokens for n in (3, 4)
    ]
    assert read[1] >= read[0] + 4
