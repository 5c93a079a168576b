"""The kinds of answer. Each is one object, which `answer_kind` looks up by its name."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from disrouter.errors import InputError
from disrouter.grading.choices import LETTERS, extract_choice, names_option
from disrouter.grading.markers import OPENERS
from disrouter.grading.markup import plain, typed, without_delimiters
from disrouter.grading.maths import extract_math, same_math
from disrouter.grading.numbers import extract_number, same_number
from disrouter.grading.numerals import NUMBER, close, normalised, quantities, whole_number
from disrouter.grading.open_ended import extract_open
from disrouter.grading.reply import answering_part
from disrouter.grading.spans import contains, same_span, span_readings
from disrouter.types import Kind, Normaliser, PromptStyle

# The extracted answer, if there is one, and whether it is right.
Grade = tuple[str | None, bool]
Choices = Sequence[str] | None


class AnswerKind(ABC):
    """A kind of answer: how it is asked for, when it is whole, and how it is read and graded.

    A subclass sets `wanted`, and writes `find_answer` and `matches`. The other attributes and
    methods suit most kinds. It holds no state.
    """

    # What the instruction asks for.
    wanted: str
    # What a reply is made to start with, where the prompt asks for the answer alone.
    direct_lead = ""
    # A follow-up may write this many times the usual number of tokens.
    follow_up_multiple = 1
    # Whether the answer is an option's letter.
    has_options = False
    # Whether it may run on, so that a reply which was cut off holds only a part of it.
    is_free_text = False
    # Whether token F1 and containment are reported beside accuracy.
    has_token_scores = False
    # Whether bars and brackets in a CSV's gold mark a list of accepted answers.
    gold_may_be_list = True
    # Whether grading takes a model, the judge.
    needs_judge = False

    def instruction(self, style: PromptStyle) -> str:
        """The words that follow the question."""
        if style == "direct":
            return f"Give only the answer, as {self.wanted}."
        return f'End with "Answer:" and {self.wanted}. Let\'s think step by step.'

    def lead(self, style: PromptStyle) -> str:
        """The words that the reply is made to start with."""
        if style == "direct":
            return self.direct_lead
        return ""

    def stops_at(self, line: str, stated: str, choices: Choices) -> bool:
        """Whether an answer line ends the reply. `stated` is the line without its label."""
        return self.extract(line, choices) is not None

    def extract(self, response: str, choices: Choices) -> str | None:
        """The answer that a whole response gives, or None."""
        return self.find_answer(answering_part(response), choices)

    @abstractmethod
    def find_answer(self, text: str, choices: Choices) -> str | None:
        """The answer in a response that is rid of reasoning blocks and invented questions."""

    @abstractmethod
    def matches(
        self, answer: str, gold: str, choices: Choices, normaliser: Normaliser | None
    ) -> bool:
        """Whether an extracted answer equals one gold."""

    def grade(
        self, response: str, golds: Sequence[str], choices: Choices, normaliser: Normaliser | None
    ) -> Grade:
        answer = self.extract(response, choices)
        if answer is None:
            return None, False
        is_right = any(self.matches(answer, gold, choices, normaliser) for gold in golds)
        return answer, is_right

    def mentions(
        self, text: str, gold: str, choices: Sequence[str], normaliser: Normaliser
    ) -> bool:
        """Whether the text holds the gold anywhere, as its answer or not."""
        return contains(plain(text), gold, normaliser)

    def training_target(self, reasoning: str, answer: str, style: PromptStyle) -> str:
        """The reply that an agent is trained to give."""
        line = f"Answer: {answer}"
        if style == "direct":
            return line
        return f"{OPENERS[style]} {reasoning}\n{line}"


class ChoiceKind(AnswerKind):
    """The letter of one of the question's options."""

    wanted = "the letter of the right option"
    has_options = True

    def find_answer(self, text: str, choices: Choices) -> str | None:
        if choices is None:
            return extract_choice(text, [])
        return extract_choice(text, [str(choice) for choice in choices])

    def matches(
        self, answer: str, gold: str, choices: Choices, normaliser: Normaliser | None
    ) -> bool:
        if len(gold) == 1 and gold in LETTERS:
            return answer == gold
        # The gold is an option's text, or a letter with marks around it.
        return answer == self.extract(gold, choices)

    def mentions(
        self, text: str, gold: str, choices: Sequence[str], normaliser: Normaliser
    ) -> bool:
        if gold not in LETTERS:
            return False
        # Reasoning goes through every option, so only its last line tells anything.
        last_line = text.strip().rpartition("\n")[2]
        return names_option(plain(last_line), gold, choices)


class NumberKind(AnswerKind):
    """One number, compared by its value."""

    wanted = "a number"
    # Asked for a bare number, small models still start to reason and hit the token limit.
    direct_lead = "The answer:"

    def stops_at(self, line: str, stated: str, choices: Choices) -> bool:
        # A line with several numbers may be a step of the working.
        if len(NUMBER.findall(stated)) > 1:
            return False
        return super().stops_at(line, stated, choices)

    def find_answer(self, text: str, choices: Choices) -> str | None:
        return extract_number(text)

    def matches(
        self, answer: str, gold: str, choices: Choices, normaliser: Normaliser | None
    ) -> bool:
        return same_number(answer, gold)

    def mentions(
        self, text: str, gold: str, choices: Sequence[str], normaliser: Normaliser
    ) -> bool:
        number = whole_number(plain(typed(gold)))
        if number:
            return _holds_number(text, number)
        return super().mentions(text, gold, choices, normaliser)


class SpanKind(AnswerKind):
    """A short phrase, compared word by word after normalisation."""

    wanted = "a short phrase or a number"
    is_free_text = True
    has_token_scores = True

    def find_answer(self, text: str, choices: Choices) -> str | None:
        readings = span_readings(text)
        if not readings:
            return None
        return readings[0]

    def matches(
        self, answer: str, gold: str, choices: Choices, normaliser: Normaliser | None
    ) -> bool:
        return same_span(answer, gold, normaliser)

    def grade(
        self, response: str, golds: Sequence[str], choices: Choices, normaliser: Normaliser | None
    ) -> Grade:
        """A phrase has no clear end, so it is right if any reading of it is."""
        readings = span_readings(answering_part(response))
        if not readings:
            return None, False
        for reading in readings:
            if any(self.matches(reading, gold, choices, normaliser) for gold in golds):
                return reading, True
        return readings[0], False


class MathKind(AnswerKind):
    """An expression, which is right if it is equivalent to the gold."""

    wanted = "a number or an expression in LaTeX"
    follow_up_multiple = 2
    gold_may_be_list = False

    def find_answer(self, text: str, choices: Choices) -> str | None:
        return extract_math(text)

    def matches(
        self, answer: str, gold: str, choices: Choices, normaliser: Normaliser | None
    ) -> bool:
        return same_math(answer, gold)

    def mentions(
        self, text: str, gold: str, choices: Sequence[str], normaliser: Normaliser
    ) -> bool:
        number = whole_number(plain(typed(gold)))
        if number:
            return _holds_number(text, number)
        expression = re.sub(r"\s", "", without_delimiters(gold))
        return expression in re.sub(r"\s", "", text)


class JudgedKind(AnswerKind):
    """Prose. Only an exact match is right here; `engines/judge.py` asks a model about the rest."""

    wanted = "a sentence or two"
    follow_up_multiple = 4
    is_free_text = True
    gold_may_be_list = False
    needs_judge = True

    def find_answer(self, text: str, choices: Choices) -> str | None:
        return extract_open(text)

    def matches(
        self, answer: str, gold: str, choices: Choices, normaliser: Normaliser | None
    ) -> bool:
        return same_span(answer, gold, "signs")


KINDS: dict[Kind, AnswerKind] = {
    "choice": ChoiceKind(),
    "number": NumberKind(),
    "span": SpanKind(),
    "math": MathKind(),
    "judge": JudgedKind(),
}


def answer_kind(name: str) -> AnswerKind:
    """The object for a name such as `Query.kind` holds."""
    if name not in KINDS:
        raise InputError(f"Unknown kind {name!r}. Use one of {', '.join(KINDS)}.")
    return KINDS[name]


def _holds_number(text: str, number: str) -> bool:
    found = quantities(normalised(plain(text)))
    return any(close(quantity.value, number) for quantity in found)
