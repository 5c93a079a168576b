"""Logs of questions, which have no gold answers."""

from dataclasses import replace

import pytest

from disrouter.config import Data, TaskSettings
from disrouter.errors import InputError
from disrouter.tasks.load import shared_splits
from disrouter.tasks.synthetic import TASKS

EVERY_ROW = Data(
    root=None, file=None, seed=0, train_size=None, calibration_size=None, eval_size=None
)


@pytest.fixture
def read(tmp_path):
    def read_all(content, name="q.csv", golds=False, **settings):
        if content:
            (tmp_path / name).write_text(content)
        task = TaskSettings(file=str(tmp_path / name), domain="out", **settings)
        rows = shared_splits(None, EVERY_ROW, {"q": task}, golds=golds).evaluation
        return sorted(rows, key=lambda query: query.id)

    return read_all


@pytest.mark.parametrize("title", ["", "Asked in March\n\n"])
def test_a_file_of_one_column_keeps_its_commas_and_lines(read, title):
    queries = read(f'{title}Prompt\nPick a, b, c\n"Say ""hi"",\nthen go"\n\nWhy; how?\n')
    assert [q.question for q in queries] == ["Pick a, b, c", 'Say "hi",\nthen go', "Why; how?"]
    assert {(q.kind, q.golds) for q in queries} == {("span", ())}


def test_answers_are_not_checked_and_only_tell_the_kind(read):
    rows = ["Sum?,,5", "Who?,,Ada", "Blank?,,", 'Unclear?,,"0,5"', "Error?,,#REF!", "Pick?,x|y,z"]
    queries = read("\n".join(["question,choices,answer", *rows]))
    assert [q.kind for q in queries] == ["number", "span", "span", "span", "span", "choice"]
    assert {q.golds for q in queries} == {()}
    assert read("question,output,reference\nSum?,many,few", kind="number")[0].kind == "number"


def test_a_missing_answer_column_is_refused_where_golds_are_wanted(read):
    assert read('{"question": "Why?"}', "q.jsonl")[0].question == "Why?"
    with pytest.raises(InputError, match=r"no 'answer' column.*reference=MEMBER"):
        read(None, "q.jsonl", golds=True)


def test_a_built_in_task_gives_the_same_rows_without_golds():
    few = EVERY_ROW.model_copy(update={"train_size": 4, "calibration_size": 4, "eval_size": 4})
    name = next(iter(TASKS))
    full, bare = (shared_splits([name], few, golds=golds) for golds in (True, False))
    assert bare.train == [replace(query, golds=()) for query in full.train] != full.train
