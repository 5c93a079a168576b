"""Chats, yes-or-no questions, sentences, odd headers and large files, as data sets ship them."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from question_files import EVERY_ROW, FORMS, read_all, saved

from disrouter.config import TaskSettings
from disrouter.errors import InputError
from disrouter.grading import grade
from disrouter.support.tables import read_columns
from disrouter.tasks import prompts
from disrouter.tasks.load import chosen_tasks, load_splits


def chat(*turns, keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in turns]


ASKED = chat(("system", "One word."), ("user", "What's the sky's colour?"))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "row",
    [
        {"input": ASKED, "ideal": "blue"},
        {
            "input": [{"Role": m["role"].title(), "Content": m["content"]} for m in ASKED],
            "gold": "blue",
        },
        {"messages": [*ASKED, *chat(("assistant", "blue"))]},
        {"messages": [*ASKED, *chat(("assistant", "green"))], "answer": "blue"},
        {"prompt": {"model": "m", "messages": ASKED}, "output": chat(("assistant", "blue"))},
        {
            "conversations": chat(
                *(("system", "One word."), ("human", "What's the sky's colour?"), ("gpt", "blue")),
                keys=("from", "value"),
            )
        },
        {
            "question": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in ASKED],
            "answer": "blue",
        },
    ],
)
def test_chat_messages_are_a_system_prompt_and_a_question(tmp_path, form, row):
    (query,) = read_all(saved(tmp_path, [row], form))
    prompt = prompts.about(query, "Answer.")
    assert (prompt.system, query.golds) == ("One word.", ("blue",))
    assert prompt.text == "Question: What's the sky's colour?\n\nAnswer."


def test_earlier_turns_are_a_passage_unless_they_are_everyones_examples(tmp_path):
    def rows(first):
        return [
            {"messages": chat(("user", first(n)), ("assistant", "2"), ("user", f"And {n}?"))}
            | {"answer": n}
            for n in range(40)
        ]

    query = read_all(saved(tmp_path, rows(lambda n: f"Half of {n}?")))[4]
    assert (query.context, query.question) == ("User: Half of 4?\nAssistant: 2", "And 4?")
    task = TaskSettings(file=str(saved(tmp_path, rows(lambda n: "1+1?"))), system="Be brief.")
    splits = load_splits(None, EVERY_ROW, {"q": task})
    assert splits.train and splits.calibration
    assert {q.system for q in splits.evaluation} == {"Be brief.\n\nUser: 1+1?\nAssistant: 2"}


@pytest.mark.parametrize(
    ("question", "reason"),
    [
        (chat(("system", "Hello.")), "none of its chat messages is the user's"),
        (chat(("user", "Weather?"), ("tool", "rain"), ("user", "So?")), "the role 'tool'"),
        (chat(("user", [{"type": "image_url", "image_url": "x"}])), "a part that is not text"),
        ('[{"role": "user", "content": "Sort [2, 1] and', "chat messages cannot be read"),
    ],
)
def test_a_chat_that_is_not_all_text_is_refused(tmp_path, question, reason):
    with pytest.raises(InputError, match=f"row 1: .*{reason}"):
        read_all(saved(tmp_path, [{"question": question, "answer": "x"}]))


def test_a_question_about_json_stays_text(tmp_path):
    texts = ['[{"role": "admin"}]', '[{"role": "user", "content": "hi"}] has how many keys?']
    rows = [{"question": text, "answer": 2} for text in texts]
    assert [query.question for query in read_all(saved(tmp_path, rows, "json.csv"))] == texts


def test_an_instruction_is_asked_with_its_input(tmp_path):
    path = saved(tmp_path, "instruction,input,output\nAdd these.,2 3,5\nName a metal.,,tin")
    assert [query.question for query in read_all(path)] == ["Add these.\n\n2 3", "Name a metal."]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "python.csv"])
@pytest.mark.parametrize("golds", [(True, False), ("TRUE", "FALSE"), "TF", "yn", (1, 0)])
def test_yes_is_right_for_a_gold_that_means_it(tmp_path, form, golds):
    rows = [{"question": f"is barn {n} red", "answer": gold} for n, gold in enumerate(golds)]
    replies = ["Yes.", "Answer: true", "no", "False"]
    graded = [
        [grade(r, query)[1] for r in replies] for query in read_all(saved(tmp_path, rows, form))
    ]
    assert graded == [[True, True, False, False], [False, False, True, True]]


def test_other_golds_gain_no_synonyms(tmp_path):
    def golds(*rows, **settings):
        path = saved(tmp_path, "\n".join(["question,answer", *rows]))
        return [query.golds for query in read_all(path, **settings)]

    digits = [("1",), ("0",)]
    assert golds("What is 3 mod 2?,1", "What is 4 mod 2?,0") == digits
    assert golds("Is 3 odd? Say 1 or 0.,1", "Is 4 odd? Say 1 or 0.,0") == digits
    assert golds("Is 3 odd?,1", "Is 4 odd?,0", instruction="Say 1 or 0.") == digits
    assert golds("Is 3 odd?,yes", "True or false: 4 is odd.,no") == [("yes",), ("no", "false")]
    assert golds("Nitrogen?,N", "Yttrium?,Y", "Oxygen?,O") == [("N",), ("Y",), ("O",)]


@pytest.mark.parametrize(
    "sentence", ["because warm air holds more water than cold", "The air is warm."]
)
def test_sentences_under_exact_match_are_refused_with_fixes_that_work(tmp_path, sentence):
    rows = [
        {"question": "Why?", "answer": sentence},
        {"question": "Which?", "answer": "tin", "choices": ["tin", "gold"]},
    ]
    path = saved(tmp_path, rows)
    with pytest.raises(InputError, match=r"whole sentences.*\+task.q.kind=judge.*grader=squad"):
        read_all(path)
    assert [query.kind for query in read_all(path, kind="judge")] == ["judge", "choice"]
    assert grade(sentence, read_all(path, grader="squad")[0])[1]
    # A span of the passage is copied, so it can be matched exactly.
    copied = saved(tmp_path, [rows[0] | {"context": f"It rains. {sentence} So it goes."}])
    assert read_all(copied)[0].kind == "span"


@pytest.mark.parametrize("title", ["", "Mein Quiz\n\n", "Mein Quiz;\n"])
@pytest.mark.parametrize("answer", ["4", "gold", "stem"])
def test_a_header_with_no_known_name_is_listed_as_the_columns(tmp_path, title, answer):
    path = saved(tmp_path, f"{title}Frage;Antwort\nWas, bitte?;{answer}\nWie?;{answer}\n")
    with pytest.raises(InputError, match=r"no 'question' column; it has frage, antwort\."):
        read_all(path)
    queries = read_all(path, columns={"question": "Frage", "answer": "Antwort"})
    assert [query.question for query in queries] == ["Was, bitte?", "Wie?"]


PASSAGE, LIMIT = "the red box " * 100, 100_000


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (PASSAGE, {}),
        (PASSAGE, {"use_dictionary": False}),
        (PASSAGE, {"use_dictionary": False, "column_encoding": {"context": "DELTA_BYTE_ARRAY"}}),
        ([{"text": PASSAGE}], {}),
        ([0] * 150, {}),
    ],
    ids=["repeated", "compressed", "delta", "nested", "numbers"],
)
def test_the_size_limit_counts_what_a_parquet_file_unpacks_to(tmp_path, cell, options):
    def rows_read(rows, *columns):
        table = pa.table({"question": ["Why?"] * rows, "context": [cell] * rows})
        path = tmp_path / "q.parquet"
        pq.write_table(table, path, row_group_size=50, **options)
        assert path.stat().st_size < LIMIT / 2
        return len(read_columns(path, columns.__contains__, LIMIT)[0])

    with pytest.raises(InputError, match="once unpacked, is over the limit"):
        rows_read(100, "question", "context")
    assert (rows_read(60, "question", "context"), rows_read(100, "question")) == (60, 100)


@pytest.mark.parametrize("form", ["jsonl", "parquet", "python.csv"])
def test_too_many_rows_are_refused(tmp_path, monkeypatch, form):
    monkeypatch.setattr("disrouter.tasks.user_file.MOST_ROWS", 3)
    rows = [{"question": f"Why {n}?", "answer": n} for n in range(4)]
    assert len(read_all(saved(tmp_path, rows[:3], form))) == 3
    with pytest.raises(InputError, match="over the limit of 3 rows"):
        read_all(saved(tmp_path, rows, form))


def test_a_hub_set_is_read_and_limited_as_a_file_is(tmp_path, monkeypatch):
    def mirrored(**columns):
        folder = tmp_path / "hub/lab/quiz/default@main"
        folder.mkdir(parents=True, exist_ok=True)
        pd.DataFrame({"messages": [ASKED] * 100} | columns).to_parquet(folder / "test.parquet")

    data = EVERY_ROW.model_copy(update={"root": tmp_path})
    tasks = {"q": TaskSettings(hub="lab/quiz", domain="out")}
    for module in ("hub_splits", "user_file"):
        monkeypatch.setattr(f"disrouter.tasks.{module}.MOST_BYTES", LIMIT)
    mirrored(choices=[{"red": 0, "blue": 1}] * 100, notes=PASSAGE)
    query = load_splits(None, data, tasks).evaluation[0]
    assert (query.system, grade("blue", query)[1]) == ("One word.", True)
    (task,) = chosen_tasks(None, data, tasks)
    assert task.mirror(tmp_path / "copy", tmp_path)
    mirrored(context=PASSAGE)
    for use in (lambda: task.read(data), lambda: task.mirror(tmp_path / "other", tmp_path)):
        with pytest.raises(InputError, match="over the limit"):
            use()
