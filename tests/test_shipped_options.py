"""Multiple-choice questions in the layouts that data sets ship."""

from collections import Counter
from itertools import permutations

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from question_files import FORMS, read_all, saved

from disrouter.errors import InputError
from disrouter.grading import LETTERS, grade

METALS = ["tin", "gold", "lead"]
SCORES = {"tin": 0, "gold": 1, "lead": 0}


def right_texts(query):
    return [query.choices[LETTERS.index(gold)] for gold in query.golds]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("cells", "columns"),
    [
        ({"choices": METALS, "answer": [0, 1, 0]}, {}),
        ({"choices": METALS, "answer": [0.0, 1.0, 0.0]}, {}),
        ({"choices": METALS, "answer": [False, True, False]}, {}),
        ({"choices": {"choices": METALS, "labels": [0, 1, 0]}}, {}),
        ({"choices": [{"text": text, "correct": text == "gold"} for text in METALS]}, {}),
        ({"choices": SCORES}, {}),
        ({"choices": SCORES, "target": "gold"}, {}),
        ({"choices": {"tin": 0.25, "gold": 0.75, "lead": 0.0}}, {}),
        ({"target_scores": SCORES}, {"answer": "target_scores"}),
        (
            {"key": {"options": METALS, "flags": [0, 1, 0]}},
            {"choices": "key.options", "answer": "key.flags"},
        ),
    ],
)
def test_flags_and_scores_mark_the_right_option(tmp_path, form, cells, columns):
    (query,) = read_all(saved(tmp_path, [{"question": "Which?"} | cells], form), columns=columns)
    assert (query.choices, query.golds) == (tuple(METALS), ("B",))


@pytest.mark.parametrize(
    ("choices", "answer", "texts", "letters"),
    [
        (METALS, [1, 0, 1], METALS, "AC"),
        (METALS, [0, 1], METALS, "AB"),  # Too few to be flags.
        (METALS, "0|0|1", METALS, "C"),
        (["tin", "gold"], [1, 0], ["tin", "gold"], "A"),
        ({"A": 0, "B": 1}, "B", ["0", "1"], "B"),
        ({"A": 12, "B": 14}, "B", ["12", "14"], "B"),
        ({"12": 1, "14": 0}, "12", ["12", "14"], "A"),
        ({"A": "True", "B": "False"}, "B", ["True", "False"], "B"),
        (["No", "Yes"], True, ["No", "Yes"], "B"),
    ],
)
def test_flags_and_scores_are_told_from_indices_and_labels(
    tmp_path, choices, answer, texts, letters
):
    (query,) = read_all(saved(tmp_path, [{"question": "?", "choices": choices, "answer": answer}]))
    assert (query.choices, query.golds) == (tuple(texts), tuple(letters))


def test_parquet_holds_scores_as_a_map_or_as_every_rows_keys(tmp_path):
    scores = [SCORES, {"oak": 1, "elm": 0}]
    for kind in (None, pa.map_(pa.string(), pa.int8())):
        table = pa.table({"question": ["Metal?", "Tree?"], "choices": pa.array(scores, kind)})
        pq.write_table(table, tmp_path / "q.parquet")
        queries = read_all(tmp_path / "q.parquet")
        assert [set(query.choices) for query in queries] == [*map(set, scores)]
        assert [*map(right_texts, queries)] == [["gold"], ["oak"]]


@pytest.mark.parametrize(
    ("choices", "answer", "reason"),
    [
        (METALS, [0, 0, 0], "flags every option alike"),
        (METALS, [0, 1, 0, 0], "4 flags for 3 options"),
        (SCORES, "tin", "the answer is 'tin', but the options mark B"),
        ({"tin": 3, "gold": 9}, "gold", "the options may be 'tin' and the other keys, or 3"),
        (SCORES | {"tin": "n/a"}, "gold", "the option 'tin' has no score"),
        ("['tin',\n 'gold',\n 'le", "tin", "cannot read the options"),
    ],
)
def test_marks_that_settle_nothing_are_refused(tmp_path, choices, answer, reason):
    with pytest.raises(InputError, match=f"row 1: .*{reason}"):
        read_all(saved(tmp_path, [{"question": "?", "choices": choices, "answer": answer}]))


@pytest.mark.parametrize(
    "form", ["{A}){}", "({A}) {}", "{A}.{}", "{A}: {}", "{a} ) {}", "[{A}] {}", "{n}. {}"]
)
def test_options_lose_their_own_letters(tmp_path, form):
    options = [
        form.format(text, A=letter, a=letter.lower(), n=number)
        for number, (letter, text) in enumerate(zip("ABC", METALS, strict=True), 1)
    ]
    answers = ["B", "gold", options[1]]
    rows = [{"question": "Which?", "options": options, "answer": answer} for answer in answers]
    for query in read_all(saved(tmp_path, rows)):
        assert (query.choices, query.golds) == (tuple(METALS), ("B",))
        assert (grade("gold", query)[1], grade("tin", query)[1]) == (True, False)


def test_an_answer_follows_own_letters_that_are_out_of_order(tmp_path):
    rows = [{"question": "?", "options": ["B) tin", "A) gold"], "answer": a} for a in ("A", "(a)")]
    assert [*map(right_texts, read_all(saved(tmp_path, rows)))] == [["gold"]] * 2


@pytest.mark.parametrize(
    "options",
    [
        ["A.D.", "B.C."],
        ["1.5", "2.5"],
        ["a:b", "b:c"],
        ["A-", "B-"],
        ["A. Lincoln", "C. Darwin"],
        ["(a) only", "(b) only"],
        ["(a) and (b)", "(b) and (c)"],
    ],
)
def test_what_only_looks_like_a_letter_stays(tmp_path, options):
    (query,) = read_all(saved(tmp_path, [{"question": "?", "options": options, "answer": "(B)"}]))
    assert query.choices == tuple(options)


GERMS = ["A. baumannii", "B. cereus", "C. difficile"]


@pytest.mark.parametrize("by_letter", [False, True])
def test_initials_stay_where_other_rows_show_that_options_are_not_lettered(tmp_path, by_letter):
    offered = [GERMS, GERMS[::-1], ["C. difficile", "E. coli"], METALS]
    rows = [
        {"question": f"Which, {n}?", "options": options, "answer": "A" if by_letter else options[0]}
        for n, options in enumerate(offered)
    ]
    queries = sorted(read_all(saved(tmp_path, rows)), key=lambda query: query.question)
    assert [(list(query.choices), query.golds) for query in queries] == [
        (options, ("A",)) for options in offered
    ]


def test_initials_in_any_order_stay_and_a_letter_that_could_mean_either_is_refused(tmp_path):
    orders = list(map(list, permutations(GERMS)))
    rows = [{"question": f"Germ {n}?", "options": order} for n, order in enumerate(orders)]
    queries = read_all(saved(tmp_path, [row | {"answer": "C. difficile"} for row in rows]))
    assert sorted(list(query.choices) for query in queries) == orders
    assert {right_texts(query)[0] for query in queries} == {"C. difficile"}
    with pytest.raises(InputError, match=r"row 2: the answer C may be .* 'C\. difficile'"):
        read_all(saved(tmp_path, [row | {"answer": "C"} for row in rows]))


def doubling(layout, rows=80):
    """Rows whose right option is 2n."""
    return [
        {"question": f"Twice {n}?"} | layout(str(2 * n), [str(2 * n + k) for k in (1, 2, 3)])
        for n in range(rows)
    ]


@pytest.mark.parametrize("form", ["jsonl", "python.csv"])
@pytest.mark.parametrize(
    ("layout", "columns"),
    [
        (
            lambda right, wrong: dict(zip("rxyz", [right, *wrong], strict=True)),
            {"answer": "r", "choices": [*"rxyz"]},
        ),
        (lambda right, wrong: {"correct_answer": right, "incorrect_answers": wrong}, {}),
        (
            lambda right, wrong: (
                {"Correct Answer": right}
                | {f"Incorrect Answer {n}": text for n, text in enumerate(wrong, 1)}
            ),
            {},
        ),
        (lambda right, wrong: {"choices": [right, *wrong], "answer": "A"}, {}),
        (
            lambda right, wrong: {
                "choices": [*wrong[: int(right) % 3 + 1], right],
                "answer": right,
            },
            {},
        ),
        (lambda right, wrong: {"choices": {right: 1} | dict.fromkeys(wrong, 0)}, {}),
    ],
)
def test_a_right_option_that_is_always_in_one_place_is_shuffled(tmp_path, form, layout, columns):
    rows = doubling(layout)
    queries = read_all(saved(tmp_path, rows, form), columns=columns, answer_as="text")
    assert [*map(right_texts, queries)] == [[str(2 * n)] for n in range(80)]
    assert max(Counter(query.golds for query in queries).values()) < 40
    assert sum(right_texts(query) == [query.choices[-1]] for query in queries) < 45
    # The order depends on no other row, so more rows find the replies that are stored.
    fewer = read_all(saved(tmp_path, rows[:20], form), columns=columns, answer_as="text")
    assert fewer == queries[:20]


def test_options_that_are_fairly_placed_or_are_classes_keep_their_order(tmp_path):
    fair = [
        {"question": f"{n}?", "choices": [f"x{n}", f"y{n}"], "answer": "AAB"[n % 3]}
        for n in range(60)
    ]
    rare = [
        {"question": f"{n}?", "choices": ["No", "Yes"], "answer": "No" if n else "Yes"}
        for n in range(60)
    ]
    for rows in (fair, rare):
        queries = read_all(saved(tmp_path, rows))
        assert [list(query.choices) for query in queries] == [row["choices"] for row in rows]


def test_a_shuffle_keeps_the_meaning_of_options_that_name_places(tmp_path):
    rows = doubling(lambda right, wrong: {"choices": [right, *wrong, "None of the above"]})
    rows[0]["choices"] = cited = ["0", "1", "3", "A and B"]
    queries = read_all(saved(tmp_path, [row | {"answer": "A"} for row in rows]))
    assert list(queries[0].choices) == cited
    assert {query.choices[-1] for query in queries[1:]} == {"None of the above"}
    assert {query.golds[0] for query in queries} == set("ABCD")
    for row in rows[::4]:
        row["choices"] = row["choices"][::-1]
    queries = read_all(saved(tmp_path, [row | {"answer": "A"} for row in rows]))
    assert {query.choices[-1] for query in queries[1:]} == {"None of the above"}
    assert {query.golds for query in queries[4::4]} == {("E",)}


def test_a_fixed_place_that_cannot_be_shuffled_is_refused(tmp_path):
    rows = [{"question": f"Twice {n}: (A) {2 * n} (B) -1", "answer": "A"} for n in range(30)]
    with pytest.raises(InputError, match="A is nearly always the right option"):
        read_all(saved(tmp_path, rows))


def test_wrong_options_can_be_left_out(tmp_path):
    path = saved(tmp_path, "question,distractor1,distractor2,correct_answer\nWhich?,tin,lead,gold")
    assert sorted(read_all(path)[0].choices) == sorted(METALS)
    for settings in ({"columns": {"choices": None}}, {"kind": "span"}):
        assert [(q.choices, q.golds) for q in read_all(path, **settings)] == [((), ("gold",))]


def test_options_within_the_question_are_found(tmp_path):
    ten = "".join(f"\n{letter}. metal {n}" for n, letter in enumerate("ABCDEFGHIJ"))
    rows = [
        {"question": "Which?\nOptions:\n(A) tin\n(B) gold\nAnswer:", "answer": "(B)"},
        {"question": "Pick: a) tin b) gold", "answer": "b"},
        {"question": f"Which?{ten}", "answer": "J"},
        {"question": "If f(a) < f(b), which is larger?", "answer": "b"},
    ]
    lines, inline, many, algebra = read_all(saved(tmp_path, rows))
    assert (lines.question, lines.choices) == ("Which?", ("tin", "gold"))
    assert grade("gold", lines) == grade("It is (B) gold.", inline) == ("B", True)
    assert (grade("Answer: J", many), algebra.kind) == (("J", True), "span")


@pytest.mark.parametrize(
    ("answers", "reason", "kind"),
    [("BA", "the answers are letters", "span"), ("10", "indices into sol1, sol2", "number")],
)
def test_letters_or_indices_with_no_options_are_refused_with_fixes_that_work(
    tmp_path, answers, reason, kind
):
    rows = [f"Which {n}?,tin,gold,{answer}" for n, answer in enumerate(answers)]
    path = saved(tmp_path, "\n".join(["question,sol1,sol2,label", *rows]))
    with pytest.raises(InputError, match=f"{reason}.*columns.choices=NAME.*kind={kind}"):
        read_all(path)
    named = read_all(path, columns={"choices": ["sol1", "sol2"]})
    assert [*map(right_texts, named)] == [["gold"], ["tin"]]
    assert [query.golds for query in read_all(path, kind=kind)] == [*map(tuple, answers)]
