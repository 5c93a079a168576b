"""Servers that refuse fields, reply in other shapes, or will not answer one query."""

import json
import math

import pytest
from fastapi.responses import JSONResponse
from remote_model import refusal, saying

from disrouter import types
from disrouter.engines.adapter_check import write_check
from disrouter.engines.base import in_order
from disrouter.errors import ServerError, UnreadableVerdictError
from disrouter.types import Finish, Probe, Prompt, Verdict

ASKED = types.Request(Prompt("What is 3 + 4?"), 8, kind="number")
PROBE = Probe(Prompt("Can you? Reply Yes or No."), "Yes", "No")


def test_a_reasoning_models_refusals_are_learned_once(member, mock, caplog):
    def reply(body, text):
        if "max_tokens" in body:
            return refusal(
                "Unsupported parameter. Use 'max_completion_tokens'.", param="max_tokens"
            )
        if "logprobs" in body:
            return refusal("You are not allowed to request logprobs from this model", 403)
        unknown = {"temperature", "seed", "repetition_penalty", "generation_config"} & set(body)
        if unknown:
            return JSONResponse({"detail": [{"loc": ["body", min(unknown)], "input": body}]}, 422)
        return saying("Yes" if "Yes" in text else "Answer: 7")

    model = member(reply, extra={"reasoning_effort": "low"})
    assert [r.text for r in model.generate("", [ASKED])] == ["Answer: 7"]
    assert set(mock.bodies[-1]) == {
        "model",
        "messages",
        "max_completion_tokens",
        "reasoning_effort",
    }
    mock.bodies.clear()
    assert (model.verdicts("", [PROBE])[0].probability, len(mock.bodies)) == (1, 2)
    assert "temperature" in caplog.text


def test_a_temperature_that_is_only_out_of_range_is_not_left_to_the_server(member):
    def reply(body, text):
        is_taken = body.get("temperature", 1) > 0
        return saying("7") if is_taken else refusal("`temperature` must be strictly positive")

    with pytest.raises(ServerError, match=r"strictly positive.*labels\.temperature"):
        member(reply).generate("", [ASKED])


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("takes", ["repetition_penalty", "generation_config", "neither"])
def test_a_checkpoints_repetition_penalty_is_turned_off_where_it_can_be(member, takes, temperature):
    def reply(body, text):
        unknown = {"repetition_penalty", "generation_config"} - {takes}
        if takes != "repetition_penalty" and unknown & set(body):
            return refusal("Bad request" if takes == "neither" else f"Unexpected: {unknown}")
        given = body if takes != "generation_config" else json.loads(body.get(takes, "{}"))
        return saying(str(given.get("repetition_penalty", 1.1)))

    (reply,) = member(reply).generate("", [types.Request(ASKED.prompt, 8, temperature)])
    assert reply.text == ("1.1" if takes == "neither" else "1.0")


@pytest.mark.parametrize(
    "shape",
    [
        saying([{"type": "thinking", "thinking": [{"text": "9"}]}, {"type": "text", "text": "7"}]),
        saying("7", None, reasoning_content="9") | {"usage": {"prompt_tokens": None}},
        {"choices": [{"text": "7", "finish_reason": "eos_token"}], "usage": None},
    ],
)
def test_other_shapes_of_reply_are_read(member, shape):
    (reply,) = member(lambda *_: shape).generate("", [ASKED])
    assert (reply.text, reply.finish) == ("7", Finish.END)


def test_a_long_passage_is_shortened_until_the_server_takes_it(member, mock):
    too_long = "This model's maximum context length is 99 tokens. Lower max_tokens."
    model = member(lambda _, text: refusal(too_long) if len(text) > 400 else saying("7"))
    (reply,) = model.generate("", [types.Request(Prompt("Why?", "word " * 300), 8)])
    assert (reply.text, reply.shortened) == ("7", True)
    assert (
        mock.bodies[-1]["messages"][0]["content"].endswith("Why?")
        and "max_tokens" in mock.bodies[-1]
    )


@pytest.mark.parametrize(
    ("answer", "finish"),
    [
        (saying(None, "length"), Finish.LENGTH),
        (saying(None, "content_filter"), Finish.REFUSED),
        (saying(None, refusal="I cannot."), Finish.REFUSED),
        (refusal("Blocked.", code="content_filter"), Finish.REFUSED),
        (refusal("the request exceeds the available context size"), Finish.REFUSED),
        (saying(""), Finish.END),
    ],
)
def test_a_fact_about_one_query_is_recorded_and_a_fault_of_the_server_is_not(
    member, caplog, answer, finish
):
    with pytest.raises(ServerError) as failure:
        member(lambda *_: answer).generate("", [ASKED])
    assert "KEY" not in str(failure.value)
    (reply,) = member(lambda _, text: answer if "3 + 4" in text else saying("Hi")).generate(
        "", [ASKED]
    )
    assert (reply.text, reply.finish) == ("", finish)
    assert "1 replies" in caplog.text
    assert member(lambda *_: refusal("down", 500)).generate("", [ASKED]) == [reply]


@pytest.mark.parametrize(("most", "requests"), [(4, 1), (1, 4), (0, 5)])
def test_samples_are_asked_for_together_where_the_server_can(member, mock, most, requests):
    def reply(body, text):
        if not most and "n" in body:
            return refusal("Only one completion choice is allowed")
        seeds = range(body["seed"], body["seed"] + min(body.get("n", 1), most or 1))
        return {"choices": [{"message": {"content": str(seed)}} for seed in seeds]}

    drawn = [types.Request(ASKED.prompt, 8, 0.7, 0, sample) for sample in range(4)]
    texts = [int(reply.text) for reply in member(reply).generate("", drawn)]
    assert ([text - texts[0] for text in texts], len(mock.bodies)) == ([0, 1, 2, 3], requests)
    assert [mock.bodies[-1][name] for name in ("top_k", "top_p", "min_p")] == [0, 1, 0]


def with_odds(text, **odds):
    top = [{"token": token, "logprob": math.log(p)} for token, p in odds.items()]
    return {
        "choices": [
            {"message": {"content": text}, "logprobs": {"content": [{"top_logprobs": top}]}}
        ]
    }


@pytest.mark.parametrize(
    "answer",
    [
        with_odds("<think>\nHm", Yes=1e-9, No=1e-9),
        saying(None, "length", reasoning="Hm"),
        saying("Well"),
    ],
)
def test_a_verdict_that_cannot_be_read_is_refused(member, answer):
    with pytest.raises(UnreadableVerdictError):
        member(lambda *_: answer).verdicts("", [PROBE])


def test_one_query_with_no_verdict_is_passed_on(member, caplog):
    model = member(lambda _, text: saying("Well" if "Can you" in text else "Yes"))
    assert model.verdicts("", [PROBE])[0].probability == 0
    assert "1 of 1" in caplog.text


def test_a_served_adapter_is_checked_against_its_stored_verdict(member, tmp_path):
    write_check(tmp_path, PROBE, Verdict(0.8, 1))
    adapter = types.Adapter(tmp_path, "abc")
    faithful = member(lambda *_: with_odds("Yes", Yes=0.39, No=0.1, no=0.4))
    assert in_order(faithful.engine.verdicts([PROBE], adapter))[0].probability == pytest.approx(
        0.39 / 0.49
    )
    with pytest.raises(ServerError, match=r"0\.600.*0\.800"):
        in_order(
            member(lambda *_: with_odds("Yes", Yes=0.6, No=0.4)).engine.generate([ASKED], adapter)
        )
