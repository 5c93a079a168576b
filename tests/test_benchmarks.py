"""The converters and splits, on a mirror of invented rows in the hub's columns."""

import json

import pandas as pd
import pytest
from benchmark_rows import OPTIONS, load
from harness import compose

from disrouter.errors import InputError
from disrouter.grading import grade
from disrouter.tasks.catalogue import BENCHMARKS
from disrouter.tasks.load import shared_splits
from disrouter.tasks.splits import topic


def test_every_converter_keeps_the_right_answer(mirror):
    splits = load(f"data.root={mirror}", "data.eval_size=2")
    assert {query.benchmark for query in splits.evaluation} == set(BENCHMARKS)
    for query in splits.evaluation:
        assert grade("1200" if query.kind == "number" else "blue", query)[1]
        assert not grade("red", query)[1]
        assert query.choices in ((), tuple(OPTIONS))
        assert "[" not in query.context
        assert query.kind != "choice" or grade("C", query)[1]
    assert [splits.scored_split[name] for name in ("arc", "drop")] == ["test", "validation"]


def test_splits_share_no_question_or_passage_and_three_benchmarks_are_never_fitted_on(mirror):
    splits = load(f"data.root={mirror}")
    train, calibration, test = (
        {q.context or q.question for q in rows}
        for rows in (splits.train, splits.calibration, splits.evaluation)
    )
    assert train and calibration
    assert not (train & calibration or train & test or calibration & test)
    assert splits.out_of_domain == {"squad", "hellaswag", "headqa"}
    assert not splits.out_of_domain & {
        query.benchmark for query in splits.train + splits.calibration
    }
    assert len({query.id for query in splits.evaluation}) == len(splits.evaluation) == 990


def test_a_larger_sample_extends_a_smaller_one_and_only_data_seed_changes_it(mirror):
    def sized(size, *more):
        sizes = [f"data.{name}_size={size}" for name in ("train", "calibration", "eval")]
        return load(f"data.root={mirror}", "benchmarks=[race_high]", *sizes, *more)

    small, large = sized(3), sized(9)
    for name in ("train", "calibration", "evaluation"):
        assert getattr(small, name) == getattr(large, name)[:3]
    assert sized(9, "seed=5") == large
    assert sized(9, "data.seed=5").evaluation != large.evaluation


def test_a_missing_or_wrong_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"gsm8k/test\.parquet is missing"):
        load(f"data.root={tmp_path}", "benchmarks=[gsm8k]")
    (tmp_path / "gsm8k").mkdir()
    pd.DataFrame({"problem": ["x"]}).to_parquet(tmp_path / "gsm8k/test.parquet")
    with pytest.raises(InputError, match="columns of openai/gsm8k"):
        load(f"data.root={tmp_path}", "benchmarks=[gsm8k]")


def test_the_synthetic_tasks_are_labelled_so_and_disjoint():
    splits = load("experiment=demo")
    assert splits.synthetic
    assert (len(splits.train), len(splits.calibration), len(splits.evaluation)) == (450, 240, 240)
    assert not {topic(q) for q in splits.train + splits.calibration} & {
        topic(q) for q in splits.evaluation
    }


ONLY_TESTS = [
    ("Agent?", "span", ("007",), ()),
    ("Sodium?", "span", ("NA",), ()),
    ("Eggs, in all?", "number", ("1,200",), ()),
    ("Café?", "choice", ("B",), ("tea", "None", "N/A")),
    ("Which?", "choice", ("C",), ("tea", "None", "N/A")),
]
CLEAN = (
    "question,answer,choices,split\nAgent?,007,,test\nSodium?,NA,,test\n"
    '"Eggs, in all?","1,200",,test\n'
    "Café?,None,tea|None|N/A,test\nWhich?,c,\"['tea', 'None', 'N/A']\",test\n"
)
SAVED = (
    "\ufeffMy quiz\r\n Question ; ANSWER;Choices;Split;notes\r\n;;;;\r\n"
    "Agent?; 007 ;;Test;\r\nSodium?;NA;;test;\r\n\r\n"
    'Eggs, in all?;1,200;;test;\r\nCafé?;B;"[""tea"", ""None"", ""N/A""]";test;\r\n'
    "Which?;N/A;tea | None | N/A;test;x\r\n"
)


@pytest.mark.parametrize("form", ["clean.csv", "saved.csv", "rows.jsonl", "rows.parquet"])
def test_a_users_file_reads_alike_however_it_was_saved(tmp_path, form):
    path = tmp_path / form
    rows = [
        {"question": q, "answer": golds[0], "choices": list(c), "split": "test"}
        for q, _, golds, c in ONLY_TESTS
    ]
    if path.suffix == ".parquet":
        pd.DataFrame(rows).to_parquet(path)
    else:
        text = {"clean": CLEAN, "saved": SAVED, "rows": "\n\n".join(map(json.dumps, rows))}[
            path.stem
        ]
        path.write_bytes(text.encode())
    queries = load(f"data.file={path}").evaluation
    assert sorted((q.question, q.kind, q.golds, q.choices) for q in queries) == sorted(ONLY_TESTS)
    (agent,) = (query for query in queries if query.question == "Agent?")
    assert (grade("007", agent)[1], grade("7", agent)[1]) == (True, False)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (
            "question,answer,choices\nq,1,\n\nWhich?,A,B|A",
            "row 4: the answer 'A' could be option A or B",
        ),
        ("question,answer,choices\nWhich?,3,red|blue", "row 2: the answer '3' is no option"),
        ('question,answer,choices\nWhich?,red,"red, blue"', "row 2: cannot read 2 to 26 options"),
        ("question;answer\nHalf?;0,5", "row 2: the answer '0,5' may be a decimal"),
        ("question,answer\nEggs?,1,200", "Expected 2 fields in line 2"),
        ("question,answer\nWhy?,", "row 2: the answer is empty"),
        ("question,answer,split\nWhy?,x,later", "row 2: the split is 'later'"),
        ("question,answer,Answer\nWhy?,x,y", "two 'answer' columns"),
        ("riddle,answer\nWhy?,x", "no 'question' column"),
        ("question,answer\n", "no rows"),
        (f"question,answer\n{'x' * 100_001},y", "over 100,000 characters"),
        ("question,answer\nCafé?,x".encode("latin-1"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_an_ambiguous_file_is_refused_with_the_reason(tmp_path, text, reason):
    path = tmp_path / "mine.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(InputError, match=reason):
        load(f"data.file={path}")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"question": "Why?", "answer": "x", "Answer": "y"}', "two keys mean 'answer'"),
        ('{"question": "Why \\ud83d?", "answer": "x"}', "a .* is half of a character"),
        ('{"question": "Why?", "answer": NaN, "choices": NaN}', "the answer is empty"),
        ('{"question": "Why?", "answer": "x"', "not a JSON object"),
        ('{"question": "Why?", "answer": {"text": "x"}}', "expected text"),
    ],
)
def test_a_faulty_json_line_is_refused_by_its_row(tmp_path, line, reason):
    whole = json.dumps({"question": "Why \N{GOAT}?", "answer": "x"})
    path = tmp_path / "mine.jsonl"
    path.write_text(f"{whole}\n\n{line}\n")
    with pytest.raises(InputError, match=f"row 3: {reason}"):
        load(f"data.file={path}")


def test_signs_count_in_a_file_whose_answers_hold_them(tmp_path):
    replies = {
        "C++": ("c++.", "C"),
        "C": ("C", "C#"),
        "O-": ("o-", "O+"),
        "x + 1": ("x+1", "x-1"),
        "the U.S.": ("US", "USSR"),
        "1,200.5 kg": ("1200.5 kg", "12005 kg"),
    }
    path = tmp_path / "mine.csv"
    pd.DataFrame({"question": "Which?", "answer": list(replies), "split": "test"}).to_csv(path)
    graded = {
        query.golds[0]: [grade(reply, query)[1] for reply in replies[query.golds[0]]]
        for query in load(f"data.file={path}").evaluation
    }
    assert graded == {gold: [True, False] for gold in replies}


def test_a_file_without_splits_is_split_by_seed_and_can_join_the_benchmarks(tmp_path, mirror):
    path = tmp_path / "my questions.csv"
    path.write_text("question,answer\n" + "".join(f"Why {n}?,{n}\n" for n in range(200)))
    alone = load(f"data.file='{path}'")
    assert len(alone.train) + len(alone.calibration) + len(alone.evaluation) == 200
    assert 35 < len(alone.evaluation) < 65
    assert set(load(f"data.file='{path}'", "data.seed=1").evaluation) != set(alone.evaluation)
    beside = load(f"data.file='{path}'", f"data.root={mirror}", "benchmarks=[squad]")
    assert list(beside.scored_split) == ["my_questions", "squad"]


def test_the_jobs_of_a_sweep_share_their_rows_until_the_file_changes(tmp_path):
    path = tmp_path / "mine.csv"
    path.write_text("question,answer,split\nWhy?,1,test\n")
    data = compose(f"data.file={path}").data
    assert shared_splits(None, data) is shared_splits(None, data)
    path.write_text("question,answer,split\nWhy?,12,test\n")
    assert [query.golds for query in shared_splits(None, data).evaluation] == [("12",)]
