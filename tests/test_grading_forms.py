"""The forms in which today's models write an answer, by kind of fault."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
from benchmark_rows import load

from disrouter import compute_metrics, extract_answer, is_correct
from disrouter.grading import grade, symbolic
from disrouter.tasks.synthetic import TASKS, generate

TREES = ["ash", "birch", "cedar", "dogwood", "elm", "fir", "ginkgo", "hazel", "ironwood"]
# Each must give the answer that is put in it, whatever the kind.
FORMS = [
    "Answer: @",
    "**Final Answer:** @",
    "**Answer: @**",
    "Answer: **@**",
    "__Answer__: *@*",
    "The answer is @.",
    "Answer: $@$",
    r"Answer: \(@\)",
    r"So we get \boxed{@}",
    "Thus\n\\[\n\\boxed{\\text{@}}\n\\]",
    "Answer: `@`",
    "Answer - @",
    "Answer\N{FULLWIDTH COLON}@",
    "Checked 3 times.\n<answer>\n@\n</answer>",
    '```json\n{"steps": "try A, then 77", "final_answer": "@", "sure": 0.8}\n```',
    "## Working\nTake 77 away.\n\n## Final Answer\n\n@\n\n## Notes\nSee part 2.",
    "<think>\nThe answer is 77. Or A?\n</think>\n\n@",
    "Answer: 77 perhaps.\n</think>\nAnswer: @",
    "analysisThe answer is 77.assistantfinal@",
    "The answer is:\n\n@",
    "Answer:\nIn short, the simplest answer is @.",
    "The answer is @.\nThis answer is taken from line 77.",
    "Answer: @\nIf there were more, the answer would be 77.",
    "Answer: @\n\nQuestion: What is 70 + 7?\nAnswer: 77",
    "Answer: 77\nWait, that is off. The answer is @.",
]


def changed(query):
    if query.kind == "choice":
        return "A" if query.golds[0] != "A" else "B"
    return query.golds[0] + ("1" if query.golds[0][-1].isdigit() else " north")


def test_every_gold_is_right_in_every_form_and_a_changed_one_is_wrong(mirror):
    ten = load(f"data.root={mirror}", "data.eval_size=1").evaluation
    for query in [*ten, *(query for task in TASKS for query in generate(task)[1][:20])]:
        for form in FORMS:
            said = [form.replace("@", text) for text in (query.golds[0], changed(query))]
            assert [grade(text, query)[1] for text in said] == [True, False], said


def test_any_decimal_survives_every_form_as_a_number_a_span_and_mathematics():
    rng = random.Random(0)
    for _ in range(20):
        gold = f"{rng.randint(-9999, 9999)}.{rng.randint(1, 9)}"
        for kind, form in ((kind, form) for kind in ("number", "span", "math") for form in FORMS):
            assert is_correct(form.replace("@", gold), gold, kind), (kind, form)
            assert not is_correct(form.replace("@", gold.replace(".", "")), gold, kind), (
                kind,
                form,
            )


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (r"\boxed{\$45\,000}", "45000"),
        ("It holds 12\N{NARROW NO-BREAK SPACE}500 seats.", "12500"),
        ("Answer: 2 500 000", "2500000"),
        ("Answer: 4 and 1/4 cups", "4.25"),
        (r"\boxed{-5\tfrac12}", "-5.5"),
        ("Answer: 2¾", "2.75"),
        (r"Answer: $\dfrac{9}{-2.5}$", "-3.6"),
        (r"\boxed{3.1 \cdot 10^{-3}\text{ m}}", "0.0031"),
        ("It is 2⁵ ways.", "32"),
        ("Answer: 5e3", "5000"),
        ("Answer: £2.4 billion", "2400000000"),
        ("Answer: three thousand, two hundred and six", "3206"),
        ("Answer: minus four", "-4"),
        ("Answer: \N{EN DASH}6 °C", "-6"),
        (r"\boxed{72^\circ}", "72"),
        ("Answer: 90 cm³", "90"),
        ("Answer: Over 6 days, the crew lays **84 metres**.", "84"),
        ("Answer: The 8 guests need 24 plates.", "24"),
        ("Answer: Class 4 sold 52 tickets.", "52"),
        ("7 * 9 = 63\nAnswer: 2 years on, it is worth 63.", "63"),
        ("The jug holds 14 cups (2 for each of 7 guests).", "14"),
        ("Answer: 11; note that 5 + 5 = 10", "11"),
        ("Answer: 6 or 7", None),
        ("#### 3. Total", None),
        ("#### 1) Cost\nIt is 40 in all.\n#### 2) Tip\nNone is due.", "40"),
        ("Work it out.\n#### 1,080", "1080"),
        (
            "Let's take it in parts:\nQuestion 1: How many? Answer: 2\nQuestion 2: All? Answer: 8",
            "8",
        ),
        ("<think>So far it is 12, and", None),
        (r"So it is \boxed{1", None),
        ("结果的答案为15元", "15"),
    ],
)
def test_numbers(response, expected):
    assert extract_answer(response, "number") == expected


@pytest.mark.parametrize(
    ("response", "gold", "right"),
    [
        (r"\boxed{5\sqrt{2}}", "5", False),
        (r"So the side is $5\sqrt{2}$.", "2", False),
        ("Answer: 4π", "4", False),
        (r"\boxed{\sqrt{49}}", "7", True),
        ("Answer: 3 + 9", "12", True),
        ("0.0000004", "0.0000005", False),
        ("0.166667", "1/6", True),
        ("98765432", "98765433", False),
        ("1234567.89", "1234567.88", False),
        ("0.3", "0.30000000000000004", True),
    ],
)
def test_numbers_match_by_value(response, gold, right):
    assert is_correct(response, gold, "number") is right


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("Option A can't be it. Option E is the best fit.", "E"),
        ("A is wrong. B is wrong too. C has needles.", "C"),
        ("D is a shrub, so I would go with (F).", "F"),
        ("It is not B; it's G.", "G"),
        ("B is not correct, but H is correct.", "H"),
        ("C is correct. Option D is incorrect.", "C"),
        ("B. birch\nAsh would not do.", "B"),
        ("Neither A nor B keeps its leaves.\n\n**F**", "F"),
        ("The answer is I because it is hard.", "I"),
        ("I think a cedar fits.", "C"),
        ("Answer: e) elm", "E"),
        (r"\boxed{\mathbf{(D)}}", "D"),
        ("Option A is not right.", None),
    ],
)
def test_options(response, expected):
    assert extract_answer(response, "choice", TREES) == expected


@pytest.mark.parametrize(
    ("response", "gold", "right"),
    [
        ("Answer: Capt. Ines Vale", "Capt. Ines Vale", True),
        ("Answer: Fig. Nine", "Fig. Nine", True),
        ("Answer: Porto (in the north)", "Porto", True),
        ("Answer: Porto (or Braga)", "Porto", False),
        ("The answer is Porto, because of its bridge.", "Porto", True),
        ("Answer: She moved to **Porto**.", "Porto", True),
        ("Answer: She moved to Porto.", "Porto", False),
        ("Porto\n\nQ: And then?\nA: Braga", "Porto", True),
        ("Answer: $7.25", "7.25", True),
        ("Answer: 1.5 m", "15 m", False),
        ("Answer: “O’Neill”", "O'Neill", True),
    ],
)
def test_spans(response, gold, right):
    assert is_correct(response, gold, "span") is right


@pytest.mark.parametrize(
    ("response", "gold", "right"),
    [
        (r"\boxed{\frac{\sqrt{12}}{2}}", r"\sqrt{3}", True),
        ("Answer: 3√2", r"\sqrt{18}", True),
        ("Answer: 2*sqrt(5)", r"2\sqrt{5}", True),
        (r"The answer is $(x+1)^2$.", "x^2 + 2x + 1", True),
        (r"Thus the area is \(\frac{\pi}{4}\).", r"$\dfrac{\pi}{4}$", True),
        (r"Answer: $x = -\frac{2}{3}$", r"-\frac23", True),
        ("Answer: $4$ and $-1$", "-1, 4", True),
        (r"\boxed{(-\infty, 2]}", r"(-\infty,2]", True),
        (r"\boxed{(-\infty, 2)}", r"(-\infty,2]", False),
        (r"\boxed{\text{Even}}", r"\text{even}", True),
        (r"\boxed{0.75}", r"Half of it is $\boxed{\frac34}$.", True),
        (r"\boxed{7\sqrt{2}}", "7", False),
        (r"\boxed{(2,1)}", "(1,2)", False),
        (r"\boxed{y-x}", "x-y", False),
        (r"\boxed{2 \times 10^{-8}}", r"3 \times 10^{-8}", False),
    ],
)
def test_mathematics(response, gold, right):
    assert is_correct(response, gold, "math") is right
    assert compute_metrics([r"\sqrt{4}"], ["a"], ["2"], {"a": 0}, 0.5).accuracy == 1


@pytest.mark.long
def test_an_endless_calculation_is_stopped_in_any_thread_and_the_next_is_graded():
    with ThreadPoolExecutor(2) as threads:
        replies = [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{\sqrt{50}}"]
        graded = threads.map(lambda reply: is_correct(reply, r"5\sqrt{2}", "math"), replies)
        assert list(graded) == [False, True]


def test_a_reply_is_never_run_as_code(tmp_path):
    code = f"__import__('os').mkdir('{tmp_path}/ran')"
    for reply in (f"Answer: {code}", rf"\boxed{{{code}}}", rf"\boxed{{\{{1, \text{{{code}}}\}}}}"):
        assert not is_correct(reply, r"\sqrt{2}", "math")
    assert not (tmp_path / "ran").exists()


def test_plain_replies_never_reach_math_verify(monkeypatch):
    monkeypatch.setattr(symbolic, "_lock", None)
    for kind in ("number", "math"):
        assert [is_correct(r"So \boxed{\frac{1}{4}}", g, kind) for g in ("0.25", "9")] == [
            True,
            False,
        ]


@pytest.mark.parametrize("kind", ["choice", "number", "span", "math"])
def test_no_text_makes_the_grader_fail(kind, monkeypatch):
    for module in ("numbers", "maths"):
        monkeypatch.setattr(f"disrouter.grading.{module}.equivalent", lambda *_: False)
    rng = random.Random(0)
    parts = [
        *[
            "0",
            "1/0",
            "9^99",
            "e999",
            "-",
            ".",
            ",",
            "$",
            "**",
            "_",
            "{",
            "}",
            "(",
            ")",
            "=",
            "A",
            "I",
            "½",
            "³",
            "√",
            '"',
            "`",
            "×",
            "x",
            "%",
            ":",
            "٣",
            "①",
        ],
        " ",
        "\n",
    ]
    parts += [r"\boxed{", r"\frac", "Answer: ", "<think>", "</think>", "#### ", "million", "one"]
    for _ in range(1500):
        text = "".join(rng.choices(parts, k=rng.randint(0, 9)))
        assert is_correct(text, "123", kind, TREES) is False


@pytest.mark.parametrize(
    "remark",
    [
        "A frequent but mistaken answer is @.",
        "The most common wrong answer is @, from a misreading.",
        "Another tempting answer would be @.",
        "My neighbour's answer is @.",
        "Most beginners' first answer is @.",
        "Their answer is @, which overlooks the second line.",
        "Some would say the answer is @.",
        "It is easy to assume that the correct answer is @.",
        "Had it been winter, the answer would be @.",
        "The second best answer is @.",
        "The answer would be @ if it were winter.",
        "Typical wrong answer: @",
        "**Incorrect answer:** @",
    ],
)
def test_a_remark_does_not_replace_the_stated_answer(remark):
    for kind, stated, other in (
        ("choice", "C", "F"),
        ("number", "31", "13"),
        ("span", "Porto", "Braga"),
        ("math", "31", "13"),
    ):
        for joint in (". ", "\n\n"):
            response = f"The answer is {stated}{joint}{remark.replace('@', other)}"
            assert extract_answer(response, kind, TREES) == stated, response


@pytest.mark.parametrize(
    "correction",
    [
        "No, that was wrong and the answer is F.",
        "That one is wrong, so my answer is F.",
        "On reflection I think the answer is F.",
        "Corrected answer: F",
        "Wait, a better answer is F.",
        "Here's the right answer: F",
        "After a second look the final answer is F.",
    ],
)
def test_a_correction_does_replace_it(correction):
    assert extract_answer(f"The answer is C. {correction}", "choice", TREES) == "F"


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("(E) isn't it, as elms drop their leaves. Hence (F).", "F"),
        ("(B) is wrong. (C) keeps its needles.", "C"),
        ("B. birch sheds in autumn, so it is out. The conifer is F.", "F"),
        ("A) ash? No. C) cedar? Yes.", "C"),
        ("E. elm - incorrect\nF. fir - correct", "F"),
        ("D: dogwood is a shrub. That is not right. F has cones.", "F"),
        ("H. hazel bears nuts. I would pick C.", "C"),
        ("A does not have needles, whereas F does.", "F"),
        ("We can rule out B. C stays green.", "C"),
        ("G looks likely, but no. It's C.", "C"),
        ("C, not B.", "C"),
        ("C, since B is wrong.", "C"),
        ("(A) cannot be right, which leaves (F).", "F"),
        ("E is tempting, but it sheds. F keeps its needles.", "F"),
        ("F has needles. A tempting but wrong answer is B.", "F"),
        ("Answer: B is wrong, so F", "F"),
        ("(B) is not a conifer. (F) is.", "F"),
        ("B is deciduous, so no.", None),
        # These open with their choice.
        ("G. ginkgo does not bear cones. Cedar does.", "G"),
        ("(G) ginkgo is not a conifer, unlike the fir.", "G"),
        ("B. birch is wrong.", "B"),
        ("G) The maidenhair tree does not bear cones.", "G"),
        ("Answer: C. A is wrong, as ash sheds.", "C"),
        ("C. The others are wrong.", "C"),
        ("C. cedar. The other options are wrong.", "C"),
        ("C. cedar\nMany would pick F.", "C"),
        ("C is evergreen. Some people choose B.", "C"),
        ("C. It does not shed its leaves.", "C"),
        ("C is the one that does not shed.", "C"),
    ],
)
def test_an_option_that_is_ruled_out_is_not_taken(response, expected):
    assert extract_answer(response, "choice", TREES) == expected


@pytest.mark.parametrize(
    ("response", "kind", "expected"),
    [
        ("He tried 12. At 2 off for a wrong answer, the answer is 31.", "number", "31"),
        ("That makes 40.\nEvery incorrect answer is 3 less so he ends on 31.", "number", "31"),
        ("He tried 12. One wrong answer takes off 9 and leaves 31.", "number", "31"),
        ("It is 31. A tempting answer is 1,300.5, of course.", "number", "31"),
        ("Take them in turn. B is a wrong answer, which leaves F.", "choice", "F"),
        ("Take them in turn. A tempting answer is B but the answer is F.", "choice", "F"),
        ("F has needles. B is a wrong answer.", "choice", "F"),
    ],
)
def test_only_the_clause_that_names_a_wrong_answer_is_set_aside(response, kind, expected):
    assert extract_answer(response, kind, TREES) == expected


def test_an_options_own_words_do_not_rule_it_out():
    options = ["Wrong, wrong", "Not wrong, wrong", "No", "It is not correct"]
    for letter, option in zip("ABCD", options, strict=True):
        for form in ("{}. {}", "({}) {}, as the text shows.", "Answer: {}. {}. See line 2."):
            assert extract_answer(form.format(letter, option), "choice", options) == letter


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("Answer: - 7", "-7"),
        ("- 7", "-7"),
        ("**Answer:** **- 7** metres", "-7"),
        ("The answer is \N{MINUS SIGN} 7.5.", "-7.5"),
        (r"\boxed{-\,7}", "-7"),
        (r"\boxed{ - \frac{7}{2}}", "-3.5"),
        ("Answer: - $70", "-70"),
        ("So y = - 7", "-7"),
        ("By night it falls to $- 7$ degrees.", "-7"),
        ("Answer - 7", "7"),
        ("Answer:\n- 7 crates", "7"),
        ("What is left:\n- 7 crates", "7"),
        ("**Crates left** - 7", "7"),
        ("Answer: 9 - 2 = 7", "7"),
    ],
)
def test_a_spaced_minus_is_a_sign_unless_it_subtracts_or_is_a_dash(response, expected):
    assert extract_answer(response, "number") == expected
    if "Answer: -" in response:
        assert all(is_correct(response, expected, kind) for kind in ("span", "math"))


SIGNED = ["F", "F#", "C", "C++", "B+", "B-", "AB+", "AB-", "Na+", "Na"]


def test_a_sign_tells_two_answers_apart():
    for said, gold in product(SIGNED, SIGNED):
        assert is_correct(f"Answer: {said}.", gold, "span") is (said == gold)
        assert compute_metrics([said], ["m"], [gold], {"m": 0}, 0.5).accuracy == (said == gold)
    options = ["B+", "C++", "C#", "A-", "AB-", "AB+"]
    for letter, option in zip("ABCDEF", options, strict=True):
        for form in ("{}", "Answer: {}.", "It should be {} here."):
            assert extract_answer(form.format(option), "choice", options) == letter
    for said, gold in [
        ("x + 1", "x+1"),
        ("A*", "A*"),
        ("-4 yards", "-4"),
        ("> well known", "well-known"),
    ]:
        assert is_correct(said, gold, "span")
