"""The peek: its branch in the engine, on a server, and what a query pays for it."""

import math
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import world
from harness import Workspace, plan, work_of
from random_models import build, plain_inputs
from remote_model import saying
from simulated_gpu import exact_gpu
from transformers import AutoTokenizer

from disrouter import Cascade
from disrouter.agents import Seat
from disrouter.agents.peek import PeekAgent
from disrouter.engines.base import in_order
from disrouter.engines.hf.decoder_only import Batched
from disrouter.grading import answer_kind
from disrouter.types import Query

pytestmark = pytest.mark.xdist_group("peek")
SEAT = Seat("cot", 12, False)
QUERIES = [
    Query("", "", "Which digit is red?", "choice", (), ("1", "2", "3")),
    Query("", "", "Which digit is goat?", "choice", (), ("3", "4"), context="Box blue goat. " * 9),
    Query("", "", "Which digit is zinc?", "number", ()),
]
SIZES = {"small": 1e6, "middle": 3e6, "large": 2e7}
PRICES = {"small": (1, 3), "middle": (2, 9), "large": (20, 50)}
COMMON = (
    "routers=[disrouter_peek,mesh,relay,local,largest]",
    "+router.local={_target_:disrouter.routers.self_routing.SelfRouter,method:peek,rule:local}",
    "+router.mesh={_target_:disrouter.routers.mesh.Mesh,method:peek}",
    "+router.relay={_target_:disrouter.routers.relay.Relay,method:peek}",
    *("prompt=cot", "generation.max_new_tokens=12", "generation.follow_up=false"),
    *("data.train_size=0", "alpha=0.2", "member_worth=false", "control=false", "fit_repeats=0"),
    *(f"+pool.members.{name}.parameters={size}" for name, size in SIZES.items()),
    *(f"+pool.members.{n}.price={{input:{i},output:{o}}}" for n, (i, o) in PRICES.items()),
)


def peeks(seat=SEAT):
    return [PeekAgent().calls(seat, query, None)[0] for query in QUERIES]


@pytest.mark.parametrize("family", ["llama", "granite", "gpt2", "t5", "generate", "graphs"])
def test_a_peek_gives_the_letters_probabilities_and_leaves_the_reasoning_as_it_was(family):
    with exact_gpu() if family == "graphs" else nullcontext():
        architecture = {"generate": "gpt2", "graphs": "qwen2"}.get(family, family)
        engine, reference = build(architecture, "cuda" if family == "graphs" else "cpu")
        if family == "generate":
            engine.network = Batched(engine.model, 512)
        answers = list(map(SEAT.request, QUERIES))
        alone = in_order(engine.generate(answers))
        together = in_order(engine.generate([*answers, *peeks()]))
    assert together[:3] == alone
    for answer, peek, query in zip(answers, together[3:], QUERIES[:2], strict=False):
        inputs = plain_inputs(engine, replace(answer.prompt, lead="Answer: ("))
        chances = reference(**inputs).logits[0, -1].softmax(-1)
        letters = engine.codec.tokenizer.convert_tokens_to_ids(list("ABC"[: len(query.choices)]))
        assert peek.candidate_probabilities == pytest.approx(chances[letters].tolist(), rel=1e-3)
        assert peek.new_tokens == len(engine.codec.plain("Answer: (")) + 1
        assert peek.resumable == (family != "generate")
    # The lead is all that comes before the first digit, as this tokenizer writes a number.
    lead = engine.codec.tokenizer.decode(engine.codec.plain("Answer: 1")[:-1])
    inputs = plain_inputs(engine, replace(answers[2].prompt, lead=lead))
    likeliest = reference(**inputs).logits[0, -1].log_softmax(-1).max().item()
    assert together[5].logprobs[0] == pytest.approx(likeliest, abs=1e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_a_peek_and_its_answer_read_the_prompt_once(family):
    engine, _ = build(family)
    answer, peek, read = SEAT.request(QUERIES[1]), peeks()[1], []
    reader = engine.model.get_encoder() if family == "t5" else engine.model
    with reader.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: read.append(ids[0].numel())
    ):
        whole, branch = in_order(engine.generate([answer, peek]))
    assert whole.prompt_tokens == branch.prompt_tokens > 40
    assert sum(read) <= whole.prompt_tokens + whole.new_tokens + branch.new_tokens + 1


def test_a_long_passage_is_shortened_for_a_peek_as_for_its_answer():
    engine, _ = build("gpt2")
    query = replace(QUERIES[0], context="Box blue goat. " * 400)
    (peek,) = PeekAgent().calls(SEAT, query, None)
    whole, branch = in_order(engine.generate([SEAT.request(query), peek]))
    assert whole.shortened and whole.prompt_tokens == branch.prompt_tokens


def written(*tokens):
    """A server's reply of these tokens, each as its text, probability and alternatives."""
    content = [
        {
            "token": text,
            "logprob": math.log(chance),
            "top_logprobs": [{"token": t, "logprob": math.log(p)} for t, p in others.items()],
        }
        for text, chance, others in tokens
    ]
    reply = saying("".join(token["token"] for token in content))
    reply["choices"][0]["logprobs"] = {"content": content}
    return reply


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([("B", 0.6, {"B": 0.6, "(B": 0.1, "A": 0.2, "C": 0.05})], (0.2, 0.7, 0.05)),
        ([("**", 0.5, {}), ("(", 0.9, {}), ("C", 0.8, {"C": 0.8, "A": 0.15})], (0.15, 0.05, 0.8)),
        ([("B", 0.6, {})], (0.2, 0.6, 0.2)),
        ([("Well", 0.6, {"Well": 0.6, "A": 0.4})], (1 / 3,) * 3),
    ],
)
def test_a_server_is_asked_for_the_answer_alone(member, mock, tokens, expected):
    query = replace(QUERIES[0], instruction="Explain first.")
    (peek,) = PeekAgent().calls(replace(SEAT, is_served=True), query, None)
    (reply,) = member(lambda *_: written(*tokens)).generate("test", [peek])
    assert reply.candidate_probabilities == pytest.approx(expected)
    assert not reply.resumable
    assert mock.bodies[0]["messages"][0]["content"].endswith(
        answer_kind("choice").instruction("direct")
    )


@pytest.mark.parametrize("spelled", ["é", "\ufffd"])
def test_log_probabilities_leave_out_a_servers_separate_reasoning(member, spelled):
    thought = [(text, 0.5, {}) for text in ("<think>", " Answer: 1", "</think>")]
    answer = [("Caf", 0.9, {}), (spelled, 0.8, {}), ("\nAnswer: 1\n", 0.1, {}), ("Bye", 0.7, {})]
    reply = written(*thought, *answer)
    reply["choices"][0]["message"] = {"content": "Café\nAnswer: 1\nBye", "reasoning": " Answer: 1"}
    request = replace(SEAT.request(QUERIES[2]), logprobs=True)
    (found,) = member(lambda *_: reply).generate("test", [request])
    assert np.exp(found.logprobs) == pytest.approx([0.9, 0.8, 0.1])


@pytest.fixture(scope="module")
def ran(models, tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("peek"), models)
    workspace.planned = plan(workspace, *COMMON)
    workspace.job = workspace.run(*COMMON)
    return workspace


def peeked_on(row):
    return {name for name, p in zip(row.path, row.confidences, strict=True) if not pd.isna(p)}


def outcomes_of(job):
    return pd.read_parquet(job.folder / "outcomes.parquet").set_index(
        ["split", "model", "query_id"]
    )


@pytest.mark.long
def test_a_peek_needs_no_training_rows_and_is_charged_its_own_tokens(ran):
    assert ran.planned["model_calls"] == work_of(ran.job)["model_calls"] == (144 + 40) * 5
    outcomes, fees = outcomes_of(ran.job).sort_index(), {}
    for name in ("small", "middle"):
        rows = outcomes.loc["calibration", name]
        lead = AutoTokenizer.from_pretrained(ran.models[name]).tokenize("Answer:")
        assert rows["peek.confidence_tokens_out"].between(len(lead) + 1, len(lead) + 4).all()
        share = rows["peek.confidence_tokens_out"].sum() / rows["tokens_out"].sum()
        fees[name] = world.COSTS[name] * share
    asked = 0
    for row in ran.job.rows("decisions").itertuples():
        read = peeked_on(row)
        assert row.cost == pytest.approx(sum(map(fees.get, read)) + world.COSTS[row.model])
        asked += len(read)
    assert asked


@pytest.mark.parametrize("cost_by", ["compute", "dollars"])
@pytest.mark.long
def test_every_token_is_counted_once_in_a_run_a_replay_and_an_export(ran, cost_by):
    job = ran.run(*COMMON, f"cost_by={cost_by}")
    ran.command("export", f"to={cost_by}", f"run={job.run_id}")
    outcomes = outcomes_of(job).sort_index().loc["test"]

    def amount(name, read, written):
        if cost_by == "compute":
            return SIZES[name] * (read + written)
        return (PRICES[name][0] * read + PRICES[name][1] * written) / 1e6

    def by_hand(row):
        total = 0
        for name in set(row.path):
            used = outcomes.loc[name, row.query_id]
            tokens = used["peek.confidence_tokens_out"] if name in peeked_on(row) else 0
            tokens += used["tokens_out"] * (name == row.model)
            total += amount(name, used["tokens_in"], tokens)
        return total

    large = outcomes.loc["large"]
    unit = amount("large", large["tokens_in"], large["tokens_out"]).mean()
    decisions = job.rows("decisions")
    assert any(row.model in peeked_on(row) for row in decisions.itertuples())
    assert list(decisions["cost"]) == pytest.approx(
        [by_hand(r) / unit for r in decisions.itertuples()]
    )
    for router in ("disrouter_peek", "mesh", "relay"):
        live = Cascade.from_folder(ran.root / cost_by, router=router)
        for row in decisions.query("router == @router")[:8].itertuples():
            answer = live.ask(row.question, kind="number")
            assert (answer.text, answer.path) == (row.response, list(row.path))
            assert answer.cost == pytest.approx(by_hand(row) / live.config.cost_unit)
    (replayed,) = ran.jobs(
        *("replay", f"table={job.folder / 'outcomes.parquet'}", f"cost_by={cost_by}"),
        "costs={small:0.05,middle:0.15,large:1}",  # In a replay, these stand for the sizes.
        *("routers=[disrouter_peek]", "alpha=0.2", "safeguard=false", "fit_repeats=0"),
    )
    ours = decisions.query("router == 'disrouter_peek'")
    again = replayed.rows("decisions").query("router == 'disrouter_peek'")
    assert list(again["cost"]) == pytest.approx(list(ours["cost"]))


@pytest.mark.long
def test_a_live_answer_goes_on_from_the_prefill_of_its_peek(ran):
    ran.command("export", "to=handed", f"run={ran.job.run_id}")
    cascade, read = Cascade.from_folder(ran.root / "handed", router="local"), []
    rows = outcomes_of(ran.job).sort_index().loc["test", "middle"]
    rows = rows[rows["question"].map(world.topic_of) == "animal"]
    row = rows.loc[rows["peek.confidence"].idxmax()]
    cascade.load()
    embeddings = cascade.members["middle"].model.engine.loaded().model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel()))
    answer = cascade.ask(row.question, alpha=0.8, kind="number")
    assert (answer.model, answer.text) == ("middle", row.response)
    assert answer.confidences["middle"] == pytest.approx(row["peek.confidence"], abs=1e-3)
    assert sum(read) < 1.5 * answer.prompt_tokens


@pytest.mark.long
def test_under_a_direct_prompt_the_peek_is_the_answer(ran):
    job = ran.run(*COMMON, "prompt=direct", "routers=[disrouter_peek]")
    outcomes = outcomes_of(job).query("model != 'large'")
    assert set(outcomes["peek.confidence_charge"]) == {1}
    assert outcomes["peek.confidence_tokens_out"].equals(outcomes["tokens_out"])
    for row in job.rows("decisions").itertuples():
        assert row.cost == pytest.approx(sum(map(world.COSTS.get, row.path)))


@pytest.mark.long
def test_a_served_member_peeks_by_a_second_prompt_that_is_counted(workspace, mock):
    def reply(body, asked):
        digit = next(d for t in world.TOPICS.values() for w, d in t.items() if f" {w}?" in asked)
        knows = world.topic_of(asked) == "colour"
        tokens = [(digit if knows else "0", 0.9 if knows else 0.2, {})]
        if "step by step" in asked:
            tokens = [("So.\nAnswer: ", 1, {}), *tokens]
        usage = {"prompt_tokens": 30, "completion_tokens": 20 if "step by step" in asked else 1}
        return written(*tokens) | {"usage": usage}

    mock.reply = lambda body, asked: reply(body, asked.replace("Is water wet?", " red?"))
    far = f"+pool.members.far={{model:far,cost:0.1,parameters:1e6,server:'{mock.url}'}}"
    job = workspace.run(*COMMON, far, "pool.use=[far,large]", "routers=[local]", "alpha=0.5")
    workspace.command("export", "to=handed", f"run={job.run_id}")
    cascade = Cascade.from_folder(workspace.root / "handed")
    for row in job.rows("decisions")[:12].itertuples():
        knows = world.topic_of(row.question) == "colour"
        assert row.cost == pytest.approx(0.1 / 20 + (0.1 if knows else 0.9))
        assert cascade.ask(row.question, kind="number").cost == pytest.approx(row.cost)
    rows = outcomes_of(job).query("model == 'far'")
    assert (
        set(rows["peek.confidence_tokens_in"]) == {30} and not rows["peek.confidence_shared"].any()
    )
