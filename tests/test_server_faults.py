"""A server's failure is never stored as an answer, and a stored one can be asked for again."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import world
from remote_model import refusal, saying, settings

from disrouter.cli import main
from disrouter.engines.judge import Judge
from disrouter.engines.remote.client import Client
from disrouter.errors import ServerError
from disrouter.store import Store
from disrouter.training.labels import sample_labels
from disrouter.types import Probe, Prompt, Query, Request, tokens_of

ASKED = [Request(Prompt(f"Box {n}: what is 3 + 4?", "A box. " * 30), 8) for n in range(4)]
GOOD = saying("Answer: 7")
CUT = refusal("Could not finish the message because max_tokens or model output limit was reached.")
OUTAGES = {
    "abort": saying("Answer: 1", "abort"),
    "unknown reason": saying("Answer: 1", "insufficient_system_resource"),
    "error in a choice": {"choices": [GOOD["choices"][0] | {"error": {"code": 502}}]},
    "error beside the choices": saying("Answer: 1") | {"error": {"message": "upstream"}},
    "blank": saying(" "),
    "blank and cut": saying("", "length"),
    "filtered": saying("", "content_filter"),
    "suspended": refusal("Suspended under our content policy.", 403),
    "cache full": refusal("Context size has been exceeded.", 500),
    "no context": refusal("The maximum context length is 0."),
    "too large for the tier": refusal("Request too large", 413, code="rate_limit_exceeded"),
}


def texts(model, requests=ASKED):
    return [reply.text for reply in model.generate("", requests)]


def prune_failed(root, *more):
    main(["store", "prune", "what=failed", f"store.dir={root}", *more])


@pytest.mark.parametrize("outage", OUTAGES)
def test_an_outage_after_good_replies_stops_the_job_and_leaves_no_trace(member, outage):
    calls = count()
    with pytest.raises(ServerError, match="finished work is kept"):
        texts(member(lambda *_: GOOD if next(calls) < 2 else OUTAGES[outage]))
    replies = (well := member(lambda *_: GOOD)).generate("", ASKED)
    assert {(reply.text, reply.shortened) for reply in replies} == {("Answer: 7", False)}
    assert well.stats.model_calls == 2


@pytest.mark.parametrize(("outage", "lasts"), [("abort", 1), ("blank", 3), ("suspended", 1)])
def test_an_outage_that_ends_before_the_greeting_is_not_the_querys_fault(member, outage, lasts):
    calls = count()
    model = member(lambda *_: OUTAGES[outage] if next(calls) < lasts else GOOD)
    assert texts(model, ASKED[:1]) == ["Answer: 7"]


def test_a_5xx_about_the_context_is_no_fact_about_a_query(member):
    with pytest.raises(ServerError, match="500"):
        texts(member(lambda _, text: OUTAGES["cache full"] if "A box" in text else GOOD))


def test_openais_error_for_a_cut_reply_is_one_unless_every_reply_is_cut(member):
    model = member(lambda _, text: CUT if "Box 1" in text else GOOD)
    replies = model.generate("", [replace(request, follow_up=4) for request in ASKED])
    assert [reply.cut for reply in replies] == [False, True, False, False]
    assert tokens_of(replies[1]) == (pytest.approx(len(ASKED[1].prompt.text) / 4, abs=1), 8)
    with pytest.raises(ServerError, match=r"no answer in 9 tokens.*raise generation"):
        texts(member(lambda *_: CUT), [replace(request, max_new_tokens=9) for request in ASKED])


@pytest.mark.parametrize(
    ("usage", "written"),
    [
        ({"completion_tokens": 5, "total_tokens": 55}, 45),
        ({"completion_tokens": 5, "completion_tokens_details": {"reasoning_tokens": 40}}, 45),
        ({"completion_tokens": 45, "completion_tokens_details": {"reasoning_tokens": 40}}, 45),
        ({"completion_tokens": 5, "total_tokens": 0}, 5),
    ],
)
def test_reasoning_tokens_are_counted_once(member, usage, written):
    model = member(lambda *_: GOOD | {"usage": usage | {"prompt_tokens": 10}})
    assert tokens_of(model.generate("", ASKED[:1])[0]) == (10, written)


def test_a_limit_per_minute_is_waited_out_and_a_lasting_one_is_named(member, mock):
    waits = []
    clock = SimpleNamespace(wait=waits.append)
    own = member(lambda *_: refusal("Slow down", 429) if sum(waits) < 61 else GOOD, retries=5)
    client = Client("far", "remote", own.member.server, first_wait=0.5)
    body = {"model": "remote", "messages": ASKED[0].prompt.messages, "max_tokens": 8}
    assert client.send(body, clock)[0].text == "Answer: 7"
    mock.reply = lambda *_: refusal("Slow down", 429)
    with pytest.raises(ServerError, match="rate limit") as failure:
        client.send(body, clock)
    assert "KEY" not in str(failure.value)


def test_a_call_keeps_waiting_while_others_get_through_the_limit(member):
    def send(request, clock):
        return client.send({"model": "remote", "messages": request.prompt.messages}, clock)

    def reply(_, text):
        return refusal("Slow down", 429) if "Box 0" in text and len(others) < 6 else GOOD

    others, client = [], member(reply, retries=2).engine.client
    clock = SimpleNamespace(wait=lambda _: others.append(send(ASKED[1], None)))
    assert send(ASKED[0], clock)[0].text == "Answer: 7"


def test_another_model_under_one_name_is_refused_until_the_revision_changes(member):
    def reporting(name):
        return lambda *_: saying(f"Answer: {name}") | {"model": name}

    texts(member(reporting("v1")), ASKED[:2])
    with pytest.raises(ServerError, match=r"now reports the model 'v2'.* are from 'v1'"):
        texts(member(reporting("v2")))
    assert set(texts(member(reporting("v2"), revision="june"))) == {"Answer: v2"}
    assert set(texts(member(reporting("v1")))) == {"Answer: v1"}


def test_a_judge_goes_on_past_a_filtered_row_but_not_past_many(member, tmp_path, caplog):
    queries = [Query("", "", f"Why {n}?", "judge", ("Rust.",)) for n in range(8)]

    def grades(filters, answer):
        def reply(_, text):
            is_filtered = any(f"Why {n}" in text for n in filters)
            return refusal("Blocked.", code="content_filter") if is_filtered else saying("Yes")

        return [right for _, right in Judge(member(reply))([answer] * 8, queries)]

    assert grades([2], "Oxide") == grades([], "Oxide") == [n != 2 for n in range(8)]
    assert caplog.text.count("no verdict on 1 of 8 queries, so exact match grades them") == 2
    with pytest.raises(ServerError, match="no verdict on 4 of 8"):
        grades(range(4), "Damp")
    prune_failed(tmp_path)
    assert all(grades([], "Oxide") + grades([], "Damp"))


def test_pruning_failures_asks_for_those_alone_and_the_labels_follow(member, mock, tmp_path):
    queries, once = world.questions(4), settings("labels.samples=1")
    failures = {queries[1].question: saying(""), queries[2].question: OUTAGES["filtered"]}

    def labels(failures):
        def reply(_, text):
            query = next((own for own in queries if own.question in text), queries[0])
            return failures.get(query.question, saying(f"Answer: {query.golds[0]}"))

        return [label.p for label in sample_labels(member(reply), queries, once)[0]]

    assert labels(failures) == labels({}) == [1, 0, 0, 1]
    prune_failed(tmp_path, "model=remote")
    assert (labels({}), len(mock.bodies)) == ([1, 1, 1, 1], 2)


@pytest.mark.parametrize("released", [False, True])
def test_pruning_tells_the_failures_of_released_formats_by_their_looks(
    member, mock, tmp_path, released
):
    said = ["The capital of Port", "It is in Portugal.", "So it is\nAnswer: the old town", "Lisbon"]
    shutil.copytree(Path(__file__).parent / "formats/v4/store", tmp_path, dirs_exist_ok=True)
    local = Store(tmp_path).replies.sizes()
    texts(model := member(lambda _, text: saying(said[int(text.partition("Box ")[2][0])])))
    probes = [Probe(Prompt(f"Box {n}?"), "Yes", "No") for n in range(2)]
    mock.reply = lambda _, text: (
        OUTAGES["filtered"] if "Box 0" in text else saying("No") | {"usage": {"prompt_tokens": 3}}
    )
    model.verdicts("", probes)
    if released:
        with closing(sqlite3.connect(model.store.replies.path)) as db, db:
            db.execute(
                "UPDATE replies SET value = json_remove(value, '$.vetted', '$.unread') "
                "WHERE model = 'remote'"
            )
    prune_failed(tmp_path)
    well = member(lambda *_: saying("Yes"))
    assert texts(well) == ["Yes" if released else said[0], *said[1:]]
    assert [verdict.probability for verdict in well.verdicts("", probes)] == [1, 0]
    assert set(local) < set(well.store.replies.sizes())


def test_a_server_that_ignores_temperature_is_refused_and_its_samples_are_not_kept(member, mock):
    queries, twice = world.questions(40), settings("labels.samples=2")
    with pytest.raises(ServerError, match=r"ignores `temperature`.*labels\.samples=1"):
        sample_labels(member(lambda *_: GOOD), queries, twice)
    assert len({json.dumps(body["messages"]) for body in mock.bodies}) == 8 + 1
    mended = member(lambda body, _: saying(f"Answer: {1 + body['seed'] % 2}"))
    assert [label.p for label in sample_labels(mended, queries[:2], twice)[0]] == [0.5, 0.5]
    greedy = member(lambda *_: saying("Answer: 1"), extra={"temperature": 0})
    assert [label.p for label in sample_labels(greedy, queries[:2], twice)[0]] == [1, 0]


def test_a_model_that_is_sure_of_every_row_is_not_taken_for_one_that_cannot_sample(member, mock):
    queries = world.questions(2)
    sure = member(lambda body, text: saying("Answer: 1" if "Box" in text else str(body["seed"])))
    labels = sample_labels(sure, queries, settings("labels.samples=2"))[0]
    assert [label.p for label in labels] == [1, 0]
    sample_labels(
        member(lambda *_: refusal("down", 500)), queries[:1], settings("labels.samples=2")
    )
    assert not mock.bodies
