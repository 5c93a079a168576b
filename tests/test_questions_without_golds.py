"""Logs of questions, which have no gold answers."""

from dataclasses import replace

import pytest
from question_files import EVERY_ROW, read_all, saved

from disrouter.errors import InputError
from disrouter.tasks.load import shared_splits
from disrouter.tasks.synthetic import TASKS


@pytest.mark.parametrize("title", ["", "Asked in March\n\n"])
def test_a_file_of_one_column_keeps_its_commas_and_lines(tmp_path, title):
    text = f'{title}Prompt\nPick a, b, c\n"Say ""hi"",\nthen go"\n\nWhy; how?\n'
    queries = read_all(saved(tmp_path, text), golds=False)
    assert [q.question for q in queries] == ["Pick a, b, c", 'Say "hi",\nthen go', "Why; how?"]
    assert {(q.kind, q.golds) for q in queries} == {("span", ())}


def test_answers_are_not_checked_and_only_tell_the_kind(tmp_path):
    rows = ["Sum?,,5", "Who?,,Ada", "Blank?,,", 'Unclear?,,"0,5"', "Error?,,#REF!", "Pick?,x|y,z"]
    queries = read_all(saved(tmp_path, "\n".join(["question,choices,answer", *rows])), golds=False)
    assert [q.kind for q in queries] == ["number", "span", "span", "span", "span", "choice"]
    assert {q.golds for q in queries} == {()}
    path = saved(tmp_path, "question,output,reference\nSum?,many,few")
    assert read_all(path, golds=False, kind="number")[0].kind == "number"


def test_a_log_of_chats_is_read_without_its_replies(tmp_path):
    asked = ["Why?", "Which?\nA. tin\nB. gold"]
    reply = {"role": "assistant", "content": "Because warm air holds more water than cold does."}
    rows = [{"messages": [{"role": "user", "content": text}, reply]} for text in asked]
    queries = read_all(saved(tmp_path, rows, "json.csv"), golds=False)
    assert [(q.question, q.context, q.kind, q.choices, q.golds) for q in queries] == [
        ("Why?", "", "span", (), ()),
        ("Which?", "", "choice", ("tin", "gold"), ()),
    ]


def test_a_missing_answer_column_is_refused_where_golds_are_wanted(tmp_path):
    path = saved(tmp_path, [{"question": "Why?"}])
    assert read_all(path, golds=False)[0].question == "Why?"
    with pytest.raises(InputError, match=r"q.jsonl has no 'answer' column.*reference=MEMBER"):
        read_all(path)


def test_a_built_in_task_gives_the_same_rows_without_golds():
    few = EVERY_ROW.model_copy(update={"train_size": 4, "calibration_size": 4, "eval_size": 4})
    name = next(iter(TASKS))
    full, bare = (shared_splits([name], few, golds=golds) for golds in (True, False))
    assert bare.train == [replace(query, golds=()) for query in full.train] != full.train
