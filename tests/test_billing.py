"""A live cascade of served members: its bill, its budget, and how it calls them."""

import json
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest
from fastapi.responses import JSONResponse
from harness import dead_port, serving
from hosted_pool import (
    COSTS,
    EASY,
    HARD,
    TOOLS,
    USAGE,
    Provider,
    cascade_on,
    metric,
    post,
    request_under_way,
    wait_until,
)
from remote_model import refusal, saying

from disrouter.errors import ServerError
from disrouter.serving.app import create_app
from disrouter.serving.records import Record, RequestLog
from disrouter.types import Query

plain_or_with_tools = pytest.mark.parametrize(
    "fields", [{}, {"tools": TOOLS}], ids=["plain", "tools"]
)


@pytest.fixture(scope="module")
def listening_provider():
    provider = Provider()
    with serving(provider.app) as provider.url:
        yield provider


@pytest.fixture
def provider(listening_provider):
    listening_provider.reset()
    yield listening_provider
    listening_provider.release.set()


@pytest.fixture
def serve(provider, tmp_path):
    """Starts a server for the provider's cascade, and returns its address."""

    def start(queue=64, **options):
        cascade = cascade_on(provider, tmp_path, **options)
        return servers.enter_context(serving(create_app(cascade, queue=queue)))

    with ExitStack() as servers:
        yield start
        provider.release.set()


def cost_of_calls(provider):
    return sum(COSTS[model] for model in provider.called())


def hang_up_on_a_call(provider, url, text, **fields):
    """Leaves while b is writing, and then lets it finish."""
    provider.stalled = {"b"}
    with request_under_way(url, text, **fields):
        wait_until(provider.called)
    ended = partial(metric, url, "requests_total")
    assert ended() == 0
    provider.release.set()
    wait_until(ended)


@plain_or_with_tools
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.long
def test_a_call_whose_client_left_is_billed_to_its_budget(provider, serve, fields, processes):
    url = serve() if processes == 1 else serve(member="a", successor=serve(member="b"))
    hang_up_on_a_call(provider, url, HARD, budget=0.3, **fields)
    assert metric(url, "cost_total") == pytest.approx(0.9)
    for _ in range(20):
        post(url, HARD, budget=0.3)
    assert metric(url, "cost_total") == pytest.approx(cost_of_calls(provider))
    assert cost_of_calls(provider) <= 21 * 0.3 + 5 * 0.3 + 0.6


def test_an_answer_is_billed_when_its_follow_up_fails(provider, serve):
    url = serve(follow_up=8)
    replies = iter([saying("Let me think.") | USAGE, refusal("Down", 500)])
    provider.reply = lambda _: next(replies)
    assert post(url, HARD)[0] == 502
    assert metric(url, "cost_total") == pytest.approx(0.9)


@plain_or_with_tools
@pytest.mark.parametrize(
    ("reply", "cost"),
    [
        (saying("Answer:", "abort"), 0.9),
        (saying("", "content_filter") | USAGE, 0.9),
        (saying("") | USAGE, 0.9),
        (refusal("Blocked.", code="content_filter"), 0),
    ],
    ids=["broken off", "filtered", "empty", "turned away"],
)
def test_a_bad_reply_takes_one_call_and_is_billed_if_it_was_written(
    provider, serve, fields, reply, cost
):
    url = serve(server={"retries": 3})
    provider.reply = lambda _: reply
    post(url, HARD, **fields)
    assert provider.called() == ["b"]
    assert metric(url, "cost_total") == pytest.approx(cost)


def test_a_route_is_not_billed_for_an_answer_and_saves_nothing_up(provider, serve):
    url = serve(budget=0.3)
    routes = [post(url, HARD, path="/route")[1]["model"] for _ in range(20)]
    assert routes == ["b"] * 20
    assert (metric(url, "cost_total"), metric(url, "answers_total")) == (0, 0)
    for _ in range(10):
        post(url, HARD)
    assert cost_of_calls(provider) <= 10 * 0.3 + 5 * 0.3 + 0.6


@pytest.mark.parametrize("hard_every", [1, 5])
@pytest.mark.long
def test_queries_under_way_are_routed_as_if_they_came_one_by_one(provider, tmp_path, hard_every):
    questions = [f"{EASY if n % hard_every else HARD} {n}" for n in range(20)]
    alone = cascade_on(provider, tmp_path)
    wanted = [alone.ask(question, budget=0.35).model for question in questions]
    provider.reset()
    provider.stalled = {"a", "b"}
    together = cascade_on(provider, tmp_path, server={"concurrency": 32})
    with ThreadPoolExecutor(20) as clients:
        for count, question in enumerate(questions, 1):
            clients.submit(together.ask, question, budget=0.35)
            wait_until(lambda count=count: len(provider.bodies) == count)
        provider.release.set()
    assert provider.called() == wanted
    assert set(wanted) == {"a", "b"}


def test_tools_wait_for_the_budget_and_leave_some_for_the_others(provider, serve):
    def reply(body):
        if body["model"] == "a" and "tools" in body:
            return refusal("This model has no tools.")
        return provider.usual_reply(body)

    url = serve(budget=0.3)
    provider.reply = reply
    replies = [post(url, EASY, tools=TOOLS) for _ in range(5)]
    assert [status for status, _ in replies] == [200, 429, 429, 429, 429]
    assert "no tools" in replies[0][1]["disrouter"]["refused"]["a"]
    for _ in range(3):
        post(url, EASY)
    assert post(url, HARD, path="/route")[1]["model"] == "b"
    assert post(url, EASY, tools=TOOLS)[0] == 200


@plain_or_with_tools
@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 30}, {"total_tokens": 40}])
def test_a_reply_with_no_usage_costs_what_that_members_usually_do(provider, serve, fields, usage):
    url = serve(cost_by="dollars", costs=[0.1, 1.0], cost_unit=0.001)
    verdict = (30 * 1 + 1 * 2) / 1e6
    counted = verdict + (30 * 9 + 10 * 18) / 1e6
    assert post(url, HARD, **fields)[1]["disrouter"]["cost_usd"] == pytest.approx(counted)
    provider.reply = lambda _: saying("Answer: 7") | {"usage": usage}
    route = post(url, HARD, **fields)[1]["disrouter"]
    assert route["cost"] == pytest.approx(1.0, abs=verdict / 0.001 + 1e-9)
    assert route["cost_usd"] == pytest.approx(route["cost"] * 0.001)
    assert metric(url, "cost_total") == pytest.approx(counted / 0.001 + route["cost"])


@plain_or_with_tools
def test_a_request_is_sent_in_the_members_dialect_with_its_extra(provider, serve, fields):
    def reply(body):
        if "max_tokens" in body:
            return refusal("Unsupported parameter: max_tokens. Use max_completion_tokens.")
        if body["max_completion_tokens"] > 5000:
            return refusal("max_completion_tokens is too large.")
        if "seed" in body:
            return refusal("Unknown field: seed")
        return provider.usual_reply(body)

    extra = {"chat_template_kwargs": {"enable_thinking": False}, "top_p": 0.5}
    url = serve(server={"extra": extra})
    provider.reply = reply
    _, answer = post(url, HARD, max_tokens=16000, top_p=0.9, seed=0, user="ann", **fields)
    assert set(provider.called()) == {"b"}
    assert provider.bodies[-1].items() >= (extra | {"max_completion_tokens": 4000}).items()
    assert sorted(answer["ignored"]) == ["seed", "top_p", "user"]


def test_one_callers_bad_value_changes_no_later_request(provider, serve):
    def reply(body):
        if body.get("temperature", 0) > 2:
            return refusal("temperature must be at most 2")
        return provider.usual_reply(body)

    url = serve()
    provider.reply = reply
    assert post(url, HARD, tools=TOOLS, temperature=9)[1]["ignored"] == ["temperature"]
    assert "ignored" not in post(url, HARD, temperature=0)[1]
    assert provider.bodies[-1]["temperature"] == 0


@plain_or_with_tools
@pytest.mark.parametrize("processes", [1, 2])
def test_a_members_error_keeps_its_meaning_and_hides_its_address(
    provider, serve, fields, processes
):
    url = serve() if processes == 1 else serve(member="a", successor=serve(member="b"))
    for given, wanted in ((400, 400), (422, 400), (429, 429), (401, 502), (503, 502)):
        body = {"error": {"message": f"Not at {provider.url}"}}
        provider.reply = lambda _, body=body, given=given: JSONResponse(
            body, given, {"retry-after": "30"}
        )
        with request_under_way(url, HARD, **fields) as connection:
            response = connection.getresponse()
            assert response.status == wanted
            assert provider.url not in response.read().decode()
        assert response.getheader("retry-after") == ("30" if wanted == 429 else None)
    assert set(provider.called()) == {"b"}
    assert metric(url, "cost_total") == 0


@plain_or_with_tools
def test_a_stalled_member_gets_its_concurrency_and_blocks_no_other(provider, serve, fields):
    url = serve(queue=4, server={"concurrency": 2})
    provider.stalled = {"b"}
    with ExitStack() as clients:
        for _ in range(6):
            clients.enter_context(request_under_way(url, HARD, **fields))
        wait_until(lambda: metric(url, "errors_total") == 2 and len(provider.bodies) >= 2)
        assert post(url, EASY)[0] == 200
        assert post(url, HARD)[0] == 429
    # The two that were waiting for their turn are dropped, and never sent.
    wait_until(lambda: metric(url, "errors_total") == 5)
    assert post(url, EASY)[0] == 200
    provider.release.set()
    wait_until(lambda: metric(url, "errors_total") == 7)
    assert provider.called() == ["b", "b", "a", "a"]
    assert metric(url, "cost_total") == pytest.approx(2.0)


def test_a_relay_whose_successor_was_never_up_answers_what_it_would_itself(provider, tmp_path):
    with dead_port() as port:
        successor = f"http://127.0.0.1:{port}/v1"
        relay = cascade_on(
            provider, tmp_path, router="disrouter_relay", member="a", successor=successor
        )
        assert relay.ask(EASY).text == "Answer: 7"
        with pytest.raises(ServerError, match="successor"):
            relay.ask(HARD)


def test_the_log_is_private_and_has_only_whole_lines(provider, tmp_path):
    path = tmp_path / "requests.jsonl"
    path.write_text('{"id": "old"}')
    path.chmod(0o644)
    log = RequestLog(path)
    assert path.stat().st_mode & 0o777 == 0o600
    query = Query("", "", EASY, "span", ())
    request = cascade_on(provider, tmp_path).request(query, None, None, (), {})

    def write(name):
        log(Record(name, (0, 0), request, None, "Down", 0.0))

    write("first")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 20, limits[1]))
    try:
        with pytest.raises(OSError):
            write("lost")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    write("second")
    ids = [json.loads(line)["id"] for line in path.read_text().splitlines()]
    assert ids == ["old", "first", "second"]


def test_the_alpha_reported_for_a_target_is_on_the_runs_scale(provider, tmp_path):
    def reported(formula):
        cascade = cascade_on(provider, tmp_path, utility=formula)
        return cascade.ask(EASY, budget=0.3, kind="number").alpha

    # Both formulas must then give up the same accuracy for a unit of cost.
    blend = reported("blend")
    assert 0 < blend <= 1
    assert (1 - blend) / blend == pytest.approx(reported("paper"))
