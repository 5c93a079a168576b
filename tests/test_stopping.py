from random import Random
from typing import get_args

import pytest
import world
from shapes import build_qwen

from disrouter.engines.hf.codec import Codec, Tokens
from disrouter.engines.hf.sequence import SequenceState
from disrouter.engines.stopping import answer_line_end, loops, stop_text
from disrouter.grading import KINDS, answer_kind, grade_all, is_rejection
from disrouter.types import Finish, Kind, Prompt, Query, Request

METALS = ("wood", "glass", "an iron nail")


def finish_of(text, tokens):
    """The whole rule, applied afresh to a reply so far."""
    if is_rejection(text):
        return Finish.REJECTION
    if answer_line_end(text, None, ()):
        return Finish.ANSWER
    return Finish.LOOP if loops("".join(map(chr, tokens))) else None


def through_answer_line(text, kind, choices=()):
    return stop_text(Request(Prompt(""), 500, kind=kind, choices=choices), text)[0]


@pytest.fixture(scope="module")
def codec():
    words = world.tokenizer()
    return Codec(words, build_qwen("tiny", words), None)


@pytest.mark.parametrize(
    ("text", "tokens", "finish"),
    [
        ("First this.\n\nThen that.\n\n", [], None),
        ("So.\nAnswer: 1", [], None),
        ("So.\nAnswer: 12\n", [], Finish.ANSWER),
        ("**Answer:**\n", [], None),
        ("Answer:\nAnswer: D\n", [], Finish.ANSWER),
        ("I don't know", [], Finish.REJECTION),
        ("At first I don't know, but", [], None),
        ("", [9, *list(range(12)) * 3], Finish.LOOP),
        ("", [7] * 36, Finish.LOOP),
        ("", [7] * 35, None),
        ("", list(range(64)) * 3, Finish.LOOP),
        ("", [*range(50, 70), *list(range(12)) * 2], None),
        ("", [*range(50, 90), *[0] * 12], None),
    ],
)
def test_when_a_reply_is_complete(text, tokens, finish):
    assert finish_of(text, tokens) == finish


@pytest.mark.parametrize(
    ("kind", "early", "final"),
    [
        ("number", "Answer: We can add the 2 boxes.\nThey hold 9.\n", "Answer: 9\n"),
        ("number", "Answer: The shop starts with 4 lamps.\nIt buys 5.\n", "Answer: 9 lamps\n"),
        ("number", "So:\nAnswer: 2 + 2 = 4\nand 5 more.\n", "**Final Answer:** $9\n"),
        ("number", "Hm.\nAnswer: unclear so far\n", "Answer: nine\n"),
        ("number", "<think>\nAnswer: 8\nOne more.\n</think>\n", "Answer: 9\n"),
        ("number", "[THINK]\nAnswer: 8\n[/THINK]\n", "Answer: 9\n"),
        ("number", "Sum.\n### Final Answer: \\boxed{\n9}\n", "Answer: 9\n"),
        ("choice", "Answer: It depends\nNails rust.\n", "Answer: (C)\n"),
        ("choice", "Hm.\nAnswer: A or B\nNeither.\n", "Answer: an iron nail\n"),
        ("span", "Answer: Let's read the passage\nShe moved.\n", "Answer: Oslo\n"),
        ("span", "Answer: I'll look it up.\n", "Answer: the Gulf of Riga\n"),
        ("span", "The format is\nAnswer: <short phrase>\n", "Answer: Henry I\n"),
        ("span", "Well.\nAnswer: $$\nx\n$$\nAnswer: ```text\nx\n```\n", "Answer: x\n"),
        ("span", "Well.\nAnswer: The steps are these:\n1. Go.\n", "Answer: go\n"),
    ],
)
def test_only_a_readable_answer_outside_reasoning_ends_a_reply(codec, kind, early, final):
    choices, text = METALS * (kind == "choice"), f"{early}{final}Question: more?\nAnswer: 1\n"
    assert through_answer_line(text, kind, choices) == early + final
    sequence = SequenceState(
        Request(Prompt(""), 500, kind=kind, choices=choices), Tokens((5,), ()), codec
    )
    sequence.extend(codec.plain(text))
    assert (codec.decode(sequence.tokens), sequence.finish) == (early + final, Finish.ANSWER)


def test_a_reasoning_block_that_the_chat_template_opened_counts_too(codec):
    whole = "Answer: 8\nNo.\n</think>\nAnswer: 9\n"
    assert through_answer_line(f"{whole}More.", "number") == whole
    sequence = SequenceState(
        Request(Prompt(""), 99), Tokens(codec.plain("assistant\n<think>\n"), ()), codec
    )
    sequence.extend(codec.plain(f"{whole}More."))
    assert codec.decode(sequence.tokens) == whole


@pytest.mark.parametrize("sync_every", [1, 8])
def test_a_sequence_stops_where_a_full_check_after_every_token_would(codec, sync_every):
    rng, endings = Random(0), set()
    parts = [
        "I",
        " don't",
        " know",
        "Answer:",
        " 12",
        "\n",
        "\n",
        "**",
        "é",
        "<think>",
        " red" * 20,
    ]
    texts = ["".join(rng.choices(parts, k=9)) for _ in range(400)]
    for text in [*texts, "I don’t know it", "**I DO NOT KNOW it"]:
        script = codec.target(text)
        sequence = SequenceState(Request(Prompt(""), 999), Tokens((5,), ()), codec)
        while not sequence.finish:
            sequence.extend(script[len(sequence.tokens) :][:sync_every])
        starts = [list(script[:end]) for end in range(1, len(script) + 1)]
        assert sequence.tokens == next(
            (s for s in starts if finish_of(codec.decode(s), s)), starts[-1]
        )
        endings.add(sequence.finish)
    assert endings == set(Finish) - {Finish.LENGTH, Finish.REFUSED, Finish.PAUSED}


@pytest.mark.parametrize(
    ("text", "finish", "right"),
    [
        ("I don't know… Answer: 4\n", Finish.REJECTION, False),
        ("I don't know.\nAnswer: 4\n", Finish.REJECTION, False),
        ("At first I don't know.\nAnswer: 4\nAnswer: 5\n", Finish.ANSWER, True),
        ("So" + " red blue" * 40 + "\nAnswer: 4\n", Finish.LOOP, False),
    ],
)
def test_a_served_and_a_local_reply_end_alike_and_get_one_grade(codec, text, finish, right):
    request, query = Request(Prompt(""), 500, kind="number"), Query("", "", "", "number", ("4",))
    sequence = SequenceState(request, Tokens((5,), ()), codec)
    sequence.extend(codec.plain(text))
    served, why = stop_text(request, text)
    assert why == sequence.finish == finish
    assert [ok for _, ok in grade_all([served, sequence.reply().text], [query] * 2)] == [right] * 2


ANSWERS = {
    "choice": "C",
    "number": "12.5",
    "span": "an iron nail",
    "math": r"\sqrt{2}",
    "judge": "It rusts.",
}


def test_every_name_of_a_kind_has_its_object():
    assert tuple(KINDS) == get_args(Kind)


@pytest.mark.parametrize("style", ["cot", "direct"])
@pytest.mark.parametrize("name", get_args(Kind))
def test_a_training_target_stops_at_its_end_and_is_graded_right(name, style):
    kind = answer_kind(name)
    answer = ANSWERS[name]
    choices = METALS if name == "choice" else ()
    reply = kind.training_target("Of 3 things, 2 float.", answer, style) + "\n"
    request = Request(Prompt("?"), 99, kind=name, choices=choices)
    assert stop_text(request, f"{reply}Question: And then?") == (reply, Finish.ANSWER)
    assert kind.grade(reply, [answer], choices, "drop") == (answer, True)
