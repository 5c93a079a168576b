"""Answers in LaTeX. Plain numbers and equal text are settled here; the rest goes to math-verify."""

import re

from disrouter.grading.markers import declines, is_rejection, stated_answers
from disrouter.grading.markup import typed, without_delimiters, without_latex
from disrouter.grading.numbers import extract_number, stated_number
from disrouter.grading.numerals import close, whole_number
from disrouter.grading.symbolic import equivalent

_LATEX = re.compile(
    r"\\(?:[dt]?frac|sqrt|pi|cdot|times|left|infty|circ|text|begin|boxed|binom|log|ln|sin|cos|tan"
    r"|pm|leq?|geq?|cup|in|alpha|beta|theta|lambda|math\w+|overline)(?![a-z])|[\w)]\^[{\d]"
    r"|^\$[^$]+\$$"
)
_INLINE = re.compile(
    r"\$\$(.+?)\$\$|(?<!\\)\$(.+?)(?<!\\)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z])|,? (?:because|since|which)\b")
_PROSE = re.compile(r"[^\W\d_]{4}|\b(?:is|are|the|of|so|it|we|has)\b", re.IGNORECASE)
_NOT_PROSE = re.compile(
    r"\\(?:text\w*|mbox|begin|end)\s*\{[^{}]*\}|\\[A-Za-z]+|sqrt|sin|cos|tan|log"
)
_JOINED = re.compile(r"\s*(?:,|,? ?(?:and|or))\s*")
_UNICODE = str.maketrans(
    {"π": r"\pi ", "×": r"\times ", "·": r"\cdot ", "∞": r"\infty ", "°": r"^\circ"}
)
_ROOT = re.compile(r"(?:√|(?<![\\\w])sqrt|(?<=\d)sqrt)\s*(?:\(([^()]*)\)|(\w+))")
_LONGEST_TAIL = 1000


def is_latex(text: str) -> bool:
    return _LATEX.search(text) is not None


def has_words(text: str) -> bool:
    return _PROSE.search(_NOT_PROSE.sub("", text)) is not None


def extract_math(response: str) -> str | None:
    for line in stated_answers(response):
        if is_rejection(line):
            return None
        sentence = _SENTENCE_END.split(line, maxsplit=1)[0]
        answer = _expression(sentence, stated=True)
        if answer:
            return answer
    if declines(response) or not response:
        return None
    # Split by paragraph or sentence, not by line: a displayed formula may span lines.
    closing = re.split(r"\n\s*\n|(?<=[.!?])\s+(?=[A-Z])", response[-_LONGEST_TAIL:])[-1]
    return _expression(closing, stated=False) or extract_number(response)


def same_math(answer: str, gold: str) -> bool:
    expected = _gold_result(typed(gold))
    bare_answer = without_latex(answer)
    bare_gold = without_latex(expected)

    answer_value = whole_number(bare_answer)
    gold_value = whole_number(bare_gold)
    same_unit = ("%" in answer) == ("%" in expected)
    if answer_value and gold_value and same_unit:
        return close(answer_value, gold_value)

    answer_text = "".join(bare_answer.split())
    gold_text = "".join(bare_gold.split())
    if answer_text == gold_text:
        return True
    is_word = answer_text.isalpha() and len(answer_text) > 2
    if is_word and answer_text.lower() == gold_text.lower():
        return True
    return equivalent(_as_latex(answer), _as_latex(expected))


def _gold_result(gold: str) -> str:
    """The gold's expression. A gold may be a worked solution, with its result boxed or labelled."""
    stated = stated_answers(gold)
    if stated:
        return stated[0]
    return without_delimiters(gold).strip()


def _expression(line: str, stated: bool) -> str | None:
    """The expression in a line. `stated` says that the line follows a marker."""
    line = re.sub(r"^\*+|\*+\W?$|`|(?<=\s)\*\*|\*\*(?=\s)", "", line.strip())
    line = line.strip().removesuffix(".")
    if _INLINE.search(line):
        return _last_formulas(line)
    line = without_delimiters(line.rpartition("\n")[2]).strip()
    if not has_words(line):
        return line or None
    if not stated:
        return None
    is_short_phrase = not re.search(r"[\d\\]", line) and len(line.split()) < 4
    if is_short_phrase:
        return line
    return stated_number(line)


def _last_formulas(line: str) -> str:
    """The line's last formula, and any joined to it: "$1$ and $2$" is one answer of two parts."""
    formulas = list(_INLINE.finditer(line))
    first = len(formulas) - 1
    while first and _JOINED.fullmatch(line, formulas[first - 1].end(), formulas[first].start()):
        first -= 1
    parts = []
    for formula in formulas[first:]:
        contents = formula[formula.lastindex or 0]
        parts.append(" ".join(contents.split()))
    return ", ".join(parts).rstrip(".")


def _as_latex(text: str) -> str:
    text = text.translate(_UNICODE)
    text = _ROOT.sub(lambda root: rf"\sqrt{{{root[1] or root[2]}}}", text)
    text = text.replace("**", "^")
    return re.sub(r"(?<![\\a-z])pi\b", r"\\pi", text)
