import random

import pytest

from disrouter import compute_metrics, extract_answer, is_correct
from disrouter.grading.markers import reasoning_of
from disrouter.grading.spans import contains, normalise, token_f1

METALS = ["wood", "glass", "an iron nail", "None"]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("It costs $41.00.", "41"),
        ("1,200 eggs", "1200"),
        ("-3", "-3"),
        ("The loss is -$5.", "-5"),
        ("So 10-3", "3"),
        ("She has 9 pens, all blue, at home.", "9"),
        ("#### 5. No, wait. #### 8", "8"),
        ("(2.5)", "2.5"),
        ("First 2 and 3.\n\nThen add.\nAnswer: 5\nThat took 2 steps.", "5"),
        ("Answer:\nAnswer: 12", "12"),
        ("The answer is 3 + 4 = 7.", "7"),
        ("The answer is 7 (3 + 4 = 7), from 2 steps.", "7"),
        (r"So \boxed{1{,}250} in 3 days", "1250"),
        (r"\boxed{\frac{1}{2}}", "0.5"),
        ("Answer: twenty-one", "21"),
        ("4 * 3 = 12. So he pays $12 for the 4 pens.", "12"),
        ("The total is **30**. I checked 2 times.", "30"),
        ("The area is 15 m^2.", "15"),
        ("100", "100"),
        ("I don't know. Maybe 4?", None),
        ("I cannot tell from these 2 pictures.", None),
        ("", None),
    ],
)
def test_numbers(response, expected):
    assert extract_answer(response, "number") == expected


def test_any_written_number_reads_back():
    rng = random.Random(0)
    for _ in range(300):
        cents = rng.randint(-(10**9), 10**9)
        written = rng.choice(["{:,.2f}", "{:.2f}"]).format(cents / 100)
        response = rng.choice(["So it is {}.", "Step 1: add.\nAnswer: {} euros", "({})"]).format(
            written
        )
        assert is_correct(response, str(cents / 100), "number")
        assert not is_correct(response, str(-cents / 100), "number")


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("Answer:\nAnswer: D", "D"),
        ("C, since a magnet attracts it", "C"),
        ("an iron nail", "C"),
        ("None", "D"),
        ("(b)", "B"),
        ("The answer: (B).", "B"),
        ("**Answer:** B. glass", "B"),
        ("A magnet attracts iron, so the answer is C.", "C"),
        ("A magnet attracts an iron nail.", "C"),
        ("The answer is A. No, wait.\n\nAnswer: B", "B"),
        ("A is not magnetic, nor is B. So it must be C.", "C"),
        ("(A) wood: no\n(B) glass: no\n(C) an iron nail: yes\nSo I pick C.", "C"),
        ("I think glass.", "B"),
        ("A or B", None),
        ("Answer: A or B", None),
        ("A, B, C, D", None),
        ("A. wood\nB. glass\nC. an iron nail\nD. None", None),
        ("(A) wood (B) glass (C) an iron nail (D) None", None),
        ("wood or glass", None),
        ("E", None),
        ("I don't know", None),
    ],
)
def test_options(response, expected):
    assert extract_answer(response, "choice", METALS) == expected


def test_options_that_differ_only_in_sign_or_length_are_told_apart():
    assert extract_answer("-2", "choice", ["2", "-2"]) == "B"
    assert extract_answer("It looks dark blue.", "choice", ["blue", "dark blue"]) == "B"


@pytest.mark.parametrize(
    ("response", "gold", "right"),
    [
        ("14\n\nThe passage goes on about 20 things.", "14", True),
        ("Answer: 14 yards", "14", True),
        ("two", "2", True),
        ("14 million", "14", False),
        ("14 or 15", "14", False),
        ("-3", "3", False),
        ("2.5", "25", False),
        ("One idea.\n\nAnother.\nAnswer: The Eiffel Tower.", ["tower", "Eiffel tower"], True),
        ("The answer is St. Louis. It lies on a river.", "St. Louis", True),
        ("It was built in Paris long ago", "Paris", False),
        ("the", "a", False),
    ],
)
def test_spans(response, gold, right):
    assert is_correct(response, gold, "span") is right


@pytest.mark.parametrize(
    ("response", "meant"),
    [
        ("Yes, it is.", "yes"),
        ("Answer: Yes, it is.", "yes"),
        ("**Yes**, whales are mammals.", "yes"),
        ("Yes. The passage says so.", "yes"),
        ("Yes! It floats.", "yes"),
        ("Answer: Yes - it floats", "yes"),
        ("No – it sinks", "no"),  # noqa: RUF001
        ("No, no one has.", "no"),
        ("False; it is a fish.", "false"),
        ("Yes, at first sight.\nAnswer: No, it is not.", "no"),
        ("No one knows.", None),
        ("No. 5", None),
        ("No-fly zones", None),
        ("Yes, or no.", None),
        ("Yes, but also no.", None),
        ("True, false, true", None),
    ],
)
def test_a_yes_or_no_may_go_on_to_explain_itself(response, meant):
    right = [gold for gold in ("yes", "no", "true", "false") if is_correct(response, gold, "span")]
    assert right == ([meant] if meant else [])


def test_a_title_that_opens_with_a_yes_or_no_is_still_matched_whole():
    assert is_correct("Answer: No, No, Nanette", "No, No, Nanette", "span")
    assert is_correct("Yes, Minister", "Yes Minister", "span")


def test_each_benchmark_has_its_own_normalisation():
    assert normalise("The well-known 2.50, a Co.", "squad") == ["wellknown", "250", "co"]
    assert normalise("The well-known 2.50 a Co.", "drop") == ["well", "known", "2.5", "co"]
    assert token_f1("red brick house", "red house", "squad") == pytest.approx(0.8)
    assert token_f1("3 goals", "4 goals", "drop") == 0
    assert contains("It is in Paris, I think", "paris", "squad")
    assert not contains("A comparison", "paris", "squad")


@pytest.mark.parametrize(
    ("response", "reasoning"),
    [
        ("Add them.\n\nThat is 5. So the answer is 5.", "Add them. That is 5."),
        ("Nails rust.\n**Final Answer:** C", "Nails rust."),
        ("The answer is C. Iron rusts in water.", "The answer is C. Iron rusts in water."),
        (
            "To find the right answer: try each.\nC fits.\nAnswer: C",
            "To find the right answer: try each. C fits.",
        ),
        ("Since 2+3=5, the answer is 5.", "Since 2+3=5, the answer is 5."),
        ("Answer: Let me think.\nIron rusts.\nAnswer: C", "Let me think. Iron rusts."),
        ("Reasoning: Iron rusts.\nAnswer: C", "Iron rusts."),
        ("Answer: C", ""),
    ],
)
def test_reasoning_loses_only_its_closing_answer_line(response, reasoning):
    assert reasoning_of(response) == reasoning


def test_the_published_recipe_defaults_to_the_blend():
    arguments = (
        ["A", "1,200", None, "x"],
        ["s", "s", "l", "l"],
        ["A", "1200", "B", ["y", "X"]],
        {"s": 0.1, "l": 0.9},
        0.2,
    )
    accuracy, cost, utility = compute_metrics(*arguments)
    assert (accuracy, cost, utility) == pytest.approx((0.75, 0.5, 0.55))
    assert compute_metrics(*arguments, utility="paper").utility == pytest.approx(0.65)
    with pytest.raises(ValueError, match="'l' has no cost"):
        compute_metrics(*arguments[:3], {"s": 0.1}, 0.2)
    with pytest.raises(ValueError, match="same non-zero length"):
        compute_metrics(["A"], *arguments[1:])


@pytest.mark.parametrize("normaliser", ["squad", "drop", "signs"])
def test_a_signed_word_is_not_the_bare_one_under_any_normaliser(normaliser):
    assert not is_correct("Answer: C++", "C", "span", normaliser=normaliser)
    assert is_correct("Answer: C++", "C++", "span", normaliser=normaliser)
