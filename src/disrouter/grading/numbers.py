"""Number answers: which of a response's numbers is the one that it gives."""

import re
from functools import lru_cache
from typing import NamedTuple

from disrouter.grading.markers import declines, is_rejection, stated_answers
from disrouter.grading.markup import typed, without_emphasis, without_latex
from disrouter.grading.numerals import (
    NUMBER,
    close,
    normalised,
    quantities,
    spell_as_digits,
    whole_number,
)
from disrouter.grading.symbolic import equivalent

_CLAIM_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z])|;\s|,? (?:because|since|as|which)\b")
_BOUNDARY = re.compile(r"\n|(?<=[.!?])\s+")
_ASIDE = re.compile(r"(?<=[\w%.]) \((?=[^()]*(?:[A-Za-z]{2}|=))[^()]{1,200}\)")
_BOLD = re.compile(r"\*\*([^*\n]{0,30}?\d[^*\n]{0,30})\*\*")
_BOLD_NUMBER = re.compile(r"\W{0,2}\d[\d,./ ]*%?(?: [a-z]+){0,2}\.?")
_EITHER = re.compile(r"\W?[\d.,/]+%?(?: [a-z]+)?,? or (?:maybe |perhaps )?\W?\d")
_NUMBERING = re.compile(
    r"^[ \t*]*(?:#+[ *]*\d[\d.]*[.):]?(?= +[^\W\d])|#* *[Ss]tep \d+)"
    r"|(?<=\n)[ \t*]*\d{1,2}[.)](?= +[^\d\s])",
    re.MULTILINE,
)
# In "he pays $12 for 3 pens" and "Team 2 scores 31", the 3 and the 2 are not the answer.
_CIRCUMSTANCE = re.compile(
    r"(?i:\b(?:for|in|after|over|than|within|during|per|on|from|with|among|across|out of)"
    r" (?:the |all |these |those )?|\b(?:the|all|these|those|each of) "
    r"|\b(?:team|day|week|month|year|step|player|group|box|store|option|class|grade|plan) )$"
)
_MATHS = r"(?:[\d.(){}+*/^×√π!xyz-]|\\[a-z]+| (?=[-+*/×\\])|(?<=[-+*/×]) )"
_SYMBOL = re.compile(
    r"\\(?:sqrt|pi|[dt]?frac|log|ln|sin|cos|tan|binom|infty)|[√π]|\d[xyz]\b(?! ?\d)"
)
_EXPRESSION = re.compile(rf"{_MATHS}+")
_ARITHMETIC = re.compile(r"[\d.() ]+(?:(?:[+*×^]| - )[\d.(){} -]+)+")
_CUT_BOX = re.compile(r"\\boxed\{[^}]*$")
_LONGEST_SENTENCE = 2000
# Which of a sentence's numbers to take, where nothing else decides.
_FIRST = 0
_LAST = -1


class _Term(NamedTuple):
    """A number, or the symbolic expression that it is part of, and its offset in the text."""

    value: str
    start: int


def extract_number(response: str) -> str | None:
    """The response's answer as a decimal or, if the answer is symbolic, as LaTeX."""
    for line in stated_answers(response):
        if is_rejection(line) or _EITHER.match(without_emphasis(without_latex(line))):
            return None
        number = stated_number(line, response)
        if number:
            return number
    if declines(response) or _CUT_BOX.search(response[-200:]):
        return None
    text = _NUMBERING.sub("", response)
    return _concluded(normalised(without_latex(text)))


def stated_number(line: str, working: str = "") -> str | None:
    """The number given by the text after a marker. `working` helps to choose among several."""
    line = without_latex(line)
    number = whole_number(line.rstrip("."))
    if number:
        return number
    claim = _CLAIM_END.split(normalised(line), maxsplit=1)[0]
    bold = _BOLD.findall(claim)
    # "3 + 4 = 7" states 7; "7 (3 + 4 = 7)" states its first number.
    claim = bold[0] if len(bold) == 1 else _ASIDE.sub("", claim)
    claim = without_emphasis(claim)
    claim = re.split("[=≈]", claim)[-1].strip(" .")
    if _ARITHMETIC.fullmatch(claim) and not whole_number(claim):
        return claim
    return _result(claim, working, _FIRST) or _result(spell_as_digits(claim), "", _FIRST)


def same_number(answer: str, gold: str) -> bool:
    expected = _gold_value(gold)
    if expected is None:
        return False
    if NUMBER.fullmatch(answer) and NUMBER.fullmatch(expected):
        return close(whole_number(answer) or answer, expected)
    return equivalent(answer, expected)


@lru_cache(maxsize=1 << 14)
def _gold_value(gold: str) -> str | None:
    return extract_number(typed(gold))


def _concluded(text: str) -> str | None:
    """The answer where no marker gives it: a bold number, or else the last sentence's result."""
    bold = [span for span in _BOLD.findall(text) if _BOLD_NUMBER.fullmatch(span)]
    if bold:
        return _terms(bold[-1])[0].value
    sentences = _BOUNDARY.split(text.strip())
    for sentence in reversed(sentences):
        if not _has_digit(sentence):
            continue
        without_asides = _ASIDE.sub("", sentence)
        if _has_digit(without_asides):
            sentence = without_asides
        return _after_last_equals(sentence) or _result(sentence, text, _LAST)
    return _result(spell_as_digits(sentences[-1]), "", _LAST)


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _result(sentence: str, working: str, place: int) -> str | None:
    """The sentence's number: the last that `working` computed, or else the one at index `place`."""
    terms = _terms(sentence)
    if not terms:
        return None
    if len(terms) == 1:
        return terms[0].value
    computed = _after_last_equals(without_latex(working))
    if any(term.value == computed for term in terms):
        return computed
    candidates = []
    for term in terms:
        if not _CIRCUMSTANCE.search(sentence, max(term.start - 20, 0), term.start):
            candidates.append(term)
    if not candidates:
        candidates = terms
    return candidates[place].value


def _after_last_equals(text: str) -> str | None:
    for right_side in reversed(text.split("=")[1:]):
        terms = _terms(right_side[:80].lstrip(" *"))
        if terms and terms[0].start == 0:
            return terms[0].value
    return None


def _terms(text: str) -> list[_Term]:
    """The text's terms, in order."""
    terms = [_Term(number.value, number.start) for number in quantities(text)]
    if not _SYMBOL.search(text):
        return terms
    for expression in _EXPRESSION.finditer(text[:_LONGEST_SENTENCE]):
        if _SYMBOL.search(expression[0]):
            start, end = expression.span()
            terms = [term for term in terms if not start <= term.start < end]
            terms.append(_Term(expression[0].strip(" ."), start))
    return sorted(terms, key=lambda term: term.start)
