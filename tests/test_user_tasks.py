"""Users' files and tasks: what is read, and what is refused as ambiguous."""

import json

import pandas as pd
import pytest
from benchmark_rows import load

from disrouter.errors import InputError
from disrouter.grading import grade
from disrouter.tasks import prompts


@pytest.fixture
def read(tmp_path):
    """Every row of a file, in its order."""

    def read_all(content, *overrides, name="q.csv"):
        if not isinstance(content, str):
            content, name = "\n".join(map(json.dumps, content)), "q.jsonl"
        (tmp_path / name).write_text(content)
        rows = load(f"+task.q={{file:{tmp_path / name},domain:out}}", *overrides).evaluation
        return sorted(rows, key=lambda query: query.id)

    return read_all


METALS = ["tin", "gold", "lead"]


@pytest.mark.parametrize(
    "content",
    [
        "Prompt,Options,Passage,Label\nWhich?,tin|gold|lead,It shines.,B",
        "question,A,B,C,D,answer,article\nWhich?,tin,gold,lead,,B,It shines.",
        "question,Option 1,Option 2,Option 3,gold,context\nWhich?,tin,gold,lead,gold,It shines.",
        "question,choice_a,choice_b,choice_c,answer,context\nWhich?,tin,gold,lead,b,It shines.",
        "question,choices,answer,context\nWhich?,['tin' 'gold' 'lead'],B,It shines.",
        [{"query": "Which?", "story": "It shines.", "answerKey": "2"}
         | {"choices": {"text": METALS, "label": ["1", "2", "3"]}}],
        [{"question": "Which?", "context": "It shines.", "answer": "y"}
         | {"options": dict(zip("xyz", METALS, strict=True))}],
    ],
)  # fmt: skip
def test_the_usual_names_for_columns_are_read(read, content):
    (query,) = read(content)
    assert (query.question, query.context) == ("Which?", "It shines.")
    assert (query.choices, query.golds) == (tuple(METALS), ("B",))


def test_columns_can_be_named_nested_or_left_out_and_the_unused_are_listed(read, caplog):
    row = {"q": "Who?", "answers": {"text": ["Ada", "Byron"]}, "a": 1, "b": 2, "Source": "x"}
    (query,) = read([row], "+task.q.columns={question:q,answer:answers.text,choices:null}")
    assert (query.golds, query.choices) == (("Ada", "Byron"), ())
    assert "not used: a, b, source" in caplog.text


def numbered(*answers, choices=("1", "2", "4", "3")):
    return [{"question": f"Q{n}?", "choices": choices, "answer": a} for n, a in enumerate(answers)]


@pytest.mark.parametrize(
    ("rows", "said", "letters"),
    [
        (numbered(0, 2, choices=METALS), None, "AC"),
        (numbered(3, 2.0, choices=METALS), None, "CB"),
        (numbered(40, 20, choices=[10, 20, 40]), None, "CB"),
        ([*numbered("gold", choices=METALS), *numbered(2)], None, "BB"),
        (numbered(2, 3), "index0", "CD"),
        (numbered(2, 3), "index1", "BC"),
        (numbered(2, 3), "text", "BD"),
    ],
)
def test_an_index_is_read_where_the_file_or_the_user_settles_it(read, rows, said, letters):
    queries = read(rows, *[f"+task.q.answer_as={said}"] * bool(said))
    assert "".join(query.golds[0] for query in queries) == letters


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (numbered(2, 3), "row 1: the answer '2' may be an option's text or an index.*answer_as"),
        (numbered(1, 2, choices=METALS), "counted from 0 or an index counted from 1"),
        (numbered(1, 2, 0), "may be an option's text or"),
        (numbered("A", 3), "row 2: the answer '3' may be"),
        ("problem,input,answer\nWhy?,So,x", "problem, input, and any may be the question"),
        ('question,answer\nRange?,"[1, 2]"', "may be one answer or a list"),
        ("question,answer\nHalf?,#DIV/0!", "row 2: #DIV/0! is a spreadsheet's error"),
        ("question,answer\nHalf?,#WERT!", "spreadsheet's error"),
        ("question,answer\n#NAME?,2", "spreadsheet's error"),
        ("question,a,b,answer\nWhich?,#N/A,x,B", "spreadsheet's error"),
        ('question,answer\n"Tis what?,season\nWhy?,so\nHow long is 5",inches', "over 2 more rows"),
        ('question,answer\n"Go on,x\n\nSay "hi" now,y', "row 2: a cell that starts with a quote"),
        ('question;answer\nWho?;"Ada\nHow tall?;6"', "starts with a quote"),
        ('question,answer\n"Never closed,x\nWhy?,y', "start with a quote"),
        ("benchmark,question,answer\nall,Why?,x", "names a group of benchmarks"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_what_could_be_misread_is_refused(read, content, reason):
    with pytest.raises(InputError, match=reason):
        read(content)


def test_a_cell_of_several_lines_or_with_quotes_inside_is_one_row(read):
    table = pd.DataFrame(
        {"question": ['Ann said "go",\nthen left, fast.\nWho?', "Well, so\nwhat?"], "answer": '5"'}
    )
    assert [q.question for q in read(table.to_csv(index=False))] == list(table["question"])
    typed = read('question\tanswer\nIs 5" long?\tno\nAnd 6"?\tyes', name="q.tsv")
    assert [query.question for query in typed] == ['Is 5" long?', 'And 6"?']


@pytest.mark.parametrize(
    ("cell", "golds"),
    [
        ('["Oslo", "Christiania"]', ("Oslo", "Christiania")),
        ("['Oslo', \"it's Oslo\"]", ("Oslo", "it's Oslo")),
        ("['Oslo' 'Christiania']", ("Oslo", "Christiania")),
        ("Oslo | Christiania", ("Oslo", "Christiania")),
        ("['#N/A']", ("#N/A",)),
        *((cell, (cell,)) for cell in ("P(A|B)", "|x|", "[citation needed]", "#1", "C#")),
    ],
)
def test_a_list_in_a_cell_is_a_list_of_accepted_answers(read, cell, golds):
    content = pd.DataFrame({"question": ["Where?"], "answer": [cell]}).to_csv(index=False)
    assert read(content)[0].golds == golds
    assert read(content, "+task.q.answer_as=text")[0].golds == (cell,)


def test_rows_that_share_only_a_stem_are_different_questions(tmp_path):
    rows = [
        {"question": "Which is true?", "choices": options, "answer": f"yes {n}"}
        for n in range(120)
        for options in ([f"yes {n}", f"no {n}"], [f"no {n}", f"yes {n}"])
    ]
    pd.DataFrame(rows).to_parquet(tmp_path / "q.parquet")
    splits = load(f"data.file={tmp_path}/q.parquet")
    parts = [
        {frozenset(query.choices) for query in queries}
        for queries in (splits.train, splits.calibration, splits.evaluation)
    ]
    # A question with its options in another order stays in the same split.
    assert min(map(len, parts)) > 10 and sum(map(len, parts)) == 120


def test_files_keep_their_ids_unless_that_would_confuse_two_rows(tmp_path, read):
    queries = read("id,question,answer\n7,Why?,x\n7,How?,y\n,Who?,z")
    assert [query.id for query in queries] == ["7", "7#2", "q/2"]
    for name, word in (("a", "Why"), ("b", "How"), ("fit", "When")):
        rows = "".join(f"{n},{word} {n}?,{n}\n" for n in range(8))
        (tmp_path / f"{name}.csv").write_text(f"id,question,answer\n{rows}")
    first = f"+task.a.file={{test:{tmp_path}/a.csv,train:[{tmp_path}/fit.csv]}}"
    alone, both = load(first), load(first, f"+task.b={{file:{tmp_path}/b.csv,domain:out}}")
    assert {query.id for query in alone.evaluation} == set("01234567")
    assert len({query.id for query in both.train + both.calibration + both.evaluation}) == 24
    assert (both.out_of_domain, "b/3" in {q.id for q in both.evaluation}) == ({"b"}, True)


def test_a_kind_reads_worked_solutions_and_options_within_the_question(read):
    (worked,) = read('question,answer\nEggs?,"3 * 6 = 18\n#### 18"', "+task.q.kind=number")
    assert worked.golds == ("18",)
    inline = "question,answer\nPick: (A) tin (B) gold,B"
    assert grade("It is (B) gold.", read(inline, "+task.q.kind=choice")[0]) == ("B", True)


def kinds_of(read, *answers):
    table = pd.DataFrame({"question": [f"Q{n}?" for n in range(len(answers))], "answer": answers})
    return read(table.to_csv(index=False))


def test_a_file_of_latex_is_mathematics_throughout(read):
    queries = kinds_of(read, r"\frac{1}{2}", "5", "[1, 2]", "1,2", "|x|+|y|", "Lisbon")
    assert [query.kind for query in queries] == ["math"] * 5 + ["span"]
    assert [len(query.golds) for query in queries] == [1] * 6
    assert [query.kind for query in kinds_of(read, r"C:\temp", "5")] == ["span", "number"]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("4.5%", "4.50 percent", "45%"),
        ("2.50E-04", "0.00025", "0.00026"),
        ("1.2E+11", "120 billion", "1.2"),
        ("\N{MINUS SIGN}7", "-7", "7"),
        ("6.5 kg", "6.5 kg.", "65 kg"),
        ("Hadrian’s Wall", "hadrian's wall", "Hadrian"),
        ("Zoe\N{COMBINING DIAERESIS}", "Zoë", "Zoe"),
    ],
)
def test_a_gold_is_read_as_its_writer_meant_it(read, gold, right, wrong):
    (query,) = kinds_of(read, gold)
    assert (grade(right, query)[1], grade(wrong, query)[1]) == (True, False)


def test_one_of_the_ten_can_be_reworded_regraded_and_held_out(mirror):
    chosen = (f"data.root={mirror}", "benchmarks=[drop,gsm8k]", "prompt=direct")
    words = "instruction:{direct:'One word.',cot:Think.},system:'Be brief.'"
    plain, reworded = (
        load(*chosen),
        load(*chosen, f"+task.drop={{{words},grader:signs,domain:out}}"),
    )
    assert [q.id for q in reworded.evaluation] == [q.id for q in plain.evaluation]
    assert (reworded.out_of_domain, {q.benchmark for q in reworded.train}) == ({"drop"}, {"gsm8k"})
    query, prompt = reworded.evaluation[0], prompts.answering(reworded.evaluation[0], "direct")
    assert (prompt.system, prompt.body) == ("Be brief.", f"Question: {query.question}\n\nOne word.")
    assert (grade("blue+ !", plain.evaluation[0])[1], grade("blue+ !", query)[1]) == (True, False)
    assert reworded.evaluation[-1] == plain.evaluation[-1]
