"""Number answers: which of a response's numbers is the one that it gives."""

import re
from functools import lru_cache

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


def extract_number(response: str) -> str | None:
    """The response's answer as a decimal or, if the answer is symbolic, as LaTeX."""
    stated = stated_answers(response)
    for line in stated:
        if is_rejection(line) or _EITHER.match(without_emphasis(without_latex(line))):
            return None
        if found := stated_number(line, response):
            return found
    if declines(response) or _CUT_BOX.search(response[-200:]):
        return None
    return _concluded(normalised(without_latex(_NUMBERING.sub("", response))))


def stated_number(line: str, working: str = "") -> str | None:
    """The number given by the text after a marker. `working` helps to choose among several."""
    line = without_latex(line)
    if number := whole_number(line.rstrip(".")):
        return number
    claim = _CLAIM_END.split(normalised(line), maxsplit=1)[0]
    bold = _BOLD.findall(claim)
    # "3 + 4 = 7" states 7; "7 (3 + 4 = 7)" states its first number.
    claim = without_emphasis(bold[0] if len(bold) == 1 else _ASIDE.sub("", claim))
    claim = re.split("[=≈]", claim)[-1].strip(" .")
    if _ARITHMETIC.fullmatch(claim) and not whole_number(claim):
        return claim
    return _result(claim, working, 0) or _result(spell_as_digits(claim), "", 0)


def same_number(answer: str, gold: str) -> bool:
    if (expected := _gold_value(gold)) is None:
        return False
    if NUMBER.fullmatch(answer) and NUMBER.fullmatch(expected):
        return close(whole_number(answer) or answer, expected)
    return equivalent(answer, expected)


@lru_cache(maxsize=1 << 14)
def _gold_value(gold: str) -> str | None:
    return extract_number(typed(gold))


def _concluded(text: str) -> str | None:
    """The answer where no marker gives it: a bold number, or else the last sentence's result."""
    if bold := [span for span in _BOLD.findall(text) if _BOLD_NUMBER.fullmatch(span)]:
        return _terms(bold[-1])[0][0]
    sentences = _BOUNDARY.split(text.strip())
    closing = next((s for s in reversed(sentences) if any(map(str.isdigit, s))), None)
    if closing is None:
        return _result(spell_as_digits(sentences[-1]), "", -1)
    if any(map(str.isdigit, without_asides := _ASIDE.sub("", closing))):
        closing = without_asides
    return _after_last_equals(closing) or _result(closing, text, -1)


def _result(sentence: str, working: str, place: int) -> str | None:
    """The sentence's number: the last that `working` computed, or else the one at index `place`."""
    terms = _terms(sentence)
    if len(terms) < 2:
        return terms[0][0] if terms else None
    if (computed := _after_last_equals(without_latex(working))) in dict(terms):
        return computed
    given = [v for v, at in terms if not _CIRCUMSTANCE.search(sentence, max(at - 20, 0), at)]
    return (given or [value for value, _ in terms])[place]


def _after_last_equals(text: str) -> str | None:
    for after in reversed(text.split("=")[1:]):
        terms = _terms(after := after[:80].lstrip(" *"))
        if terms and terms[0][1] == 0:
            return terms[0][0]
    return None


def _terms(text: str) -> list[tuple[str, int]]:
    """Each number, or the symbolic expression that it is part of, with its offset in `text`."""
    found = [(number.value, number.start) for number in quantities(text)]
    if not _SYMBOL.search(text):
        return found
    for run in _EXPRESSION.finditer(text[:_LONGEST_SENTENCE]):
        if _SYMBOL.search(run[0]):
            found = [term for term in found if not run.start() <= term[1] < run.end()]
            found.append((run[0].strip(" ."), run.start()))
    return sorted(found, key=lambda term: term[1])
