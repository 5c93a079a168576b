"""The live cascade and its server, on the tiny pool's run."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import openai
import pandas as pd
import pytest
from harness import dead_port, serving
from live_cascade import QUESTIONS, chat, load

from disrouter.config import Member
from disrouter.engines.remote.engine import ServerEngine
from disrouter.errors import InputError, ServerError
from disrouter.serving import successor
from disrouter.serving.app import create_app
from disrouter.serving.live_router import Aim
from disrouter.tasks import prompts
from disrouter.tasks.synthetic import TASKS, generate
from disrouter.types import Prompt, Query, Request


@pytest.fixture(scope="module")
def cascade(finished):
    return load(finished)


@pytest.fixture(scope="module")
def url(cascade):
    with serving(create_app(cascade)) as address:
        yield address


@pytest.mark.parametrize(
    "router", ["disrouter_calibrated", "disrouter_mesh", "disrouter_sft", "disrouter_rl"]
)
@pytest.mark.long
def test_it_decides_exactly_as_the_evaluation_did(finished, router):
    cascade, folder = load(finished, router=router), finished.first.folder
    questions = (
        pd.read_parquet(folder / "outcomes.parquet").set_index("query_id")["question"].to_dict()
    )
    decisions = pd.read_parquet(folder / "decisions.parquet").query("router == @router")
    for row in decisions[::2].itertuples():
        answer = cascade.ask(questions[row.query_id], row.alpha, kind="number")
        assert (answer.text, answer.model, answer.path, answer.cost) == (
            row.response,
            row.model,
            list(row.path),
            row.cost,
        )


def test_it_refits_for_an_alpha_that_the_run_never_saw(cascade):
    assert [cascade.ask(QUESTIONS[2], alpha, kind="number").model for alpha in (0.05, 1.0)] == [
        "large",
        "middle",
    ]


def test_a_child_run_brings_its_router_and_alpha(finished):
    (child,) = finished.runs(
        f"tags.mlflow.parentRunId = '{finished.first.run_id}' AND params.router = "
        "'disrouter_rl' AND params.alpha = '0.8'"
    )
    cascade = load(finished, run_id=child.info.run_id)
    assert (cascade.router, cascade.alpha) == ("disrouter_rl", 0.8)
    with pytest.raises(InputError, match="There is no run 'nope'"):
        load(finished, run_id="nope")


@pytest.mark.long
def test_a_program_that_still_holds_a_cascade_exits(finished):
    program = (
        "import sys; from disrouter import Cascade; run, uri, question = sys.argv[1:]\n"
        "cascade = Cascade.from_run(run, tracking_uri=uri, store_dir='live')\n"
        "print(cascade.ask(question, 0.2, kind='number').text)"
    )
    ended = subprocess.run(
        [sys.executable, "-c", program, finished.first.run_id, finished.uri, QUESTIONS[1]],
        cwd=finished.root,
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    assert ended.stdout == "3\n"
    assert "Traceback" not in ended.stderr


def test_ask_shows_who_passed_and_who_answered(finished, capsys):
    finished.command(
        "ask", QUESTIONS[1], f"run={finished.first.run_id}", "alpha=0.2", "--kind", "number"
    )
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(" (confidence")[0] for line in lines] == [
        "small passes",
        "middle answers",
        "cost 0.3 at α = 0.2",
        "",
        "3",
    ]


def test_the_openai_client_works_streaming_or_not(url):
    assert [model.id for model in openai.OpenAI(base_url=url, api_key="none").models.list()] == [
        "disrouter"
    ]
    whole = chat(url, QUESTIONS[2])
    assert (whole.choices[0].message.content, whole.disrouter["path"]) == (
        "5",
        ["small", "middle", "large"],
    )
    chunks = list(chat(url, QUESTIONS[2], stream=True))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == "5"
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].disrouter) == ("stop", whole.disrouter)


@pytest.mark.long
def test_32_clients_at_once_get_the_answers_that_one_does(url):
    alone = [chat(url, question).disrouter for question in QUESTIONS]
    with ThreadPoolExecutor(32) as clients:
        assert (
            list(clients.map(lambda question: chat(url, question).disrouter, QUESTIONS * 8))
            == alone * 8
        )


@pytest.mark.parametrize(
    ("question", "options", "status"),
    [
        ("Why?", {"alpha": 2}, 400),
        (" ", {}, 400),
        ("Why?", {"n": 2}, 400),
        (None, {}, 400),
        (" ", {"stream": True}, 400),
        ("x" * 200_000, {}, 400),
        ("x" * 1_100_000, {}, 413),
    ],
    ids=lambda value: str(value)[:14],
)
def test_a_bad_request_gets_openais_error_form(url, question, options, status):
    with pytest.raises(openai.APIStatusError) as failure:
        chat(url, question, **options)
    assert (failure.value.status_code, failure.value.type) == (status, "invalid_request_error")


def test_the_key_and_the_queue_are_enforced(finished):
    cascade, entered, release = load(finished), threading.Event(), threading.Event()
    cascade.load()
    cascade.members["small"].model.engine.loaded().model.register_forward_pre_hook(
        lambda *_: entered.set() or (release.wait(20) and None)
    )
    with (
        serving(create_app(cascade, "sesame", queue=1)) as address,
        ThreadPoolExecutor() as clients,
    ):
        with pytest.raises(openai.AuthenticationError):
            chat(address, QUESTIONS[0])
        first = clients.submit(chat, address, QUESTIONS[0], "sesame")
        entered.wait(20)
        with pytest.raises(openai.RateLimitError):
            chat(address, QUESTIONS[0], "sesame")
        release.set()
        assert first.result().choices[0].message.content == "1"


@pytest.mark.long
def test_one_server_for_each_member_decides_as_one_cascade_does(finished, url):
    with ExitStack() as servers:
        address = None
        for member in ("large", "middle", "small"):
            address = servers.enter_context(
                serving(create_app(load(finished, member=member, successor=address)))
            )
        for question in QUESTIONS:
            for alpha in (0.2, 1.0):
                assert (
                    chat(address, question, alpha=alpha).disrouter
                    == chat(url, question, alpha=alpha).disrouter
                )


def relays(servers, places):
    """A server for each member, from the last to the first. Returns the first's address."""
    address = None
    for workspace, run_id, member in reversed(places):
        cascade = load(workspace, run_id=run_id, member=member, successor=address)
        address = servers.enter_context(serving(create_app(cascade)))
    return address


@pytest.mark.long
def test_relays_decide_as_their_run_did_and_take_in_a_member_from_another_run(finished):
    relay = "routers=[disrouter_relay]", "alpha=0.5", "member_worth=false"
    whole, pair = finished.sweep(*relay, "pool.use=[small,middle,large],[small,large]")
    small, large = (finished, pair.run_id, "small"), (finished, pair.run_id, "large")
    for job, places in (
        (pair, [small, large]),
        (whole, [small, (finished, whole.run_id, "middle"), large]),
    ):
        rows = job.rows("decisions")[:8]
        with ExitStack() as servers:
            address = relays(servers, places)
            routed = [chat(address, q, alpha=0.5).disrouter for q in rows["question"]]
        assert [own["path"] for own in routed] == list(map(list, rows["path"]))
        assert [own["cost"] for own in routed] == pytest.approx(list(rows["cost"]))
        assert len(set(rows["model"])) == len(places)


@pytest.mark.long
def test_a_relay_goes_on_answering_while_its_successor_is_down(finished, monkeypatch):
    (job,) = finished.sweep("routers=[disrouter_relay]", "alpha=0.5", "member_worth=false")
    monkeypatch.setattr(successor, "_FRESH_SECONDS", 0)
    with ExitStack() as servers:
        address = relays(servers, [(finished, job.run_id, "large")])
        first = load(finished, run_id=job.run_id, member="small", successor=address)
        assert first.ask(QUESTIONS[0], 0.5, kind="number").model == "small"
    assert first.ask(QUESTIONS[0], 0.5, kind="number").model == "small"
    with pytest.raises(ServerError, match="successor at"):
        first.ask(QUESTIONS[2], 0.5, kind="number")


@pytest.mark.long
def test_the_safeguard_and_the_papers_targets_are_the_same_live(finished, monkeypatch):
    # Keeps middle's bonus on. Whether a lead is clear depends on how the CPU trained the agents.
    monkeypatch.setattr("disrouter.routers.fitted._STANDARD_ERRORS", 1e9)
    routers = "routers=[disrouter_calibrated,disrouter_mesh,disrouter_sft]"
    (job,) = finished.sweep(routers, "safeguard=true", "alpha=0.8", "budget=0.45")
    decisions, targets = job.rows("decisions"), job.table("targets").set_index("router")
    unguarded = finished.first.rows("decisions").query("alpha == 0.8")
    for router in ("disrouter_calibrated", "disrouter_mesh"):
        rows, address = decisions[decisions["router"] == router], None
        before = unguarded[unguarded["router"] == router]
        assert (rows["model"] == "middle").sum() > (before["model"] == "middle").sum()
        own = {"run_id": job.run_id, "router": router}
        with ExitStack() as servers:
            if router == "disrouter_mesh":
                address = servers.enter_context(serving(create_app(load(finished, **own))))
            for member in () if address else ("large", "middle", "small"):
                cascade = load(finished, **own, member=member, successor=address)
                address = servers.enter_context(serving(create_app(cascade)))
            paths = [chat(address, q, alpha=0.8).disrouter["path"] for q in rows["question"][:8]]
        assert paths == list(map(list, rows["path"][:8]))
    cascade, row = (
        load(finished, run_id=job.run_id, router="disrouter_sft"),
        targets.loc["disrouter_sft"],
    )
    prices = [cascade.live_router.weights(Aim("budget", 0.45), str(n))[0] for n in range(400)]
    expected = row["cheaper_alpha"] + row["dearer_share"] * (
        row["dearer_alpha"] - row["cheaper_alpha"]
    )
    assert set(prices) <= {row["cheaper_alpha"], row["dearer_alpha"]}
    assert sum(prices) / 400 == pytest.approx(expected, rel=0.2)


def test_a_successor_that_is_down_is_named(finished):
    with dead_port() as port:
        first = load(finished, member="small", successor=f"http://127.0.0.1:{port}/v1")
        with serving(create_app(first)) as address:
            assert chat(address, QUESTIONS[0]).disrouter["model"] == "small"
            with pytest.raises(
                openai.InternalServerError, match=f"successor at http://127.0.0.1:{port}"
            ):
                chat(address, QUESTIONS[1])


@pytest.mark.long
def test_a_served_last_member_scores_as_it_does_in_process(finished):
    with serving(create_app(load(finished, member="large"))) as address:
        served = f"+pool.members.large.server='{address}'"
        job = finished.run(served, "routers=[disrouter_sft]", "alpha=0.5")
        with pytest.raises(SystemExit, match="answers with prompt=direct, not cot"):
            finished.run(served, "pool.use=[large]", "routers=[largest]", "prompt=cot")
    wanted = [("router", "==", "disrouter_sft"), ("alpha", "==", 0.5)]
    ours, theirs = (
        pd.read_parquet(j.folder / "decisions.parquet", filters=wanted)
        for j in (job, finished.first)
    )
    assert "large" in set(ours["model"])
    pd.testing.assert_frame_equal(ours, theirs)


@pytest.mark.parametrize("style", ["cot", "direct"])
def test_a_pools_prompt_is_unwrapped_into_its_query(style):
    awkward = Query(
        "", "", "Pick:\nOptions:\n(A) no", "choice", (), ("(B) x", "y\nz"), "Question: 1"
    )
    for query in [awkward, *(generate(task)[0][0] for task in TASKS)]:
        bare = replace(query, id="", benchmark="", golds=())
        assert prompts.unwrapped(prompts.answering(query, style).text) == (bare, style)
    assert prompts.unwrapped("Why?\n\nGive only the answer, as a number.") is None


def test_an_empty_reply_from_a_served_cascade_is_an_answer(finished):
    cascade = load(finished, member="large")
    codec = cascade.members["large"].model.engine.loaded().codec
    codec.decode = lambda tokens: ""  # As when a model writes only special tokens.
    with serving(create_app(cascade)) as address:
        member = Member(model="disrouter", cost=0.9, server={"url": address, "retries": 0})
        (batch,) = ServerEngine("next", member).generate([Request(Prompt(QUESTIONS[0]), 4)])
    assert batch[0].text == ""
