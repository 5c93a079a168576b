"""Span answers, compared under SQuAD's or DROP's normalisation, or one that keeps signs."""

import re
import string
from collections import Counter

from disrouter.grading.markers import first_line, is_rejection, stated_answers
from disrouter.grading.numbers import NUMBER, extract_number, same_number, spell_as_digits
from disrouter.types import Normaliser

_ARTICLES = re.compile(r"\b(a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_SIGN = re.compile(r"[+#^=<>*]|(?<!\w)-\w|\w-(?!\w)")
_NO_MEANING = re.compile(r"^(?:the|an?) (?=\w)|[,'’]|\.(?!\d)")
_WORD_OR_SIGN = re.compile(r"\d+(?:\.\d+)?|\w+|[-+#^=<>*/]")
# A full stop after an initial or a short title, as in "St. Louis", ends no sentence.
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bMrs)(?<!\bvs)\.\s+(?=[A-Z])")
_NUMBER_WITH_UNIT = re.compile(
    rf"(?:{NUMBER.pattern})%?"
    r"(?:[- ](?!(?:hundred|thousand|[mb]illion|or|to|and)\b)[a-z]+){0,2}"
)


def extract_span(response: str) -> str | None:
    stated = stated_answers(response)
    span = _SENTENCE_END.split(stated[0])[0] if stated else first_line(response)
    span = span.strip(" \t\"'`*“”").removesuffix(".").strip(" \"'`*“”")
    return span if span and not is_rejection(span) else None


def has_sign(gold: str) -> bool:
    """Whether dropping punctuation would lose its meaning, as with C++, O- or x+1."""
    return _SIGN.search(gold) is not None


def normalise(text: str, normaliser: Normaliser) -> list[str]:
    """The tokens to compare; for a benchmark, those of its official scorer."""
    if normaliser == "signs":
        return _WORD_OR_SIGN.findall(_NO_MEANING.sub("", text.lower()))
    if normaliser == "squad":
        return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()
    tokens = []
    for token in re.split(r"[\s-]", text.lower()):
        token = _as_float(token) or token.translate(_NO_PUNCTUATION)
        tokens += _ARTICLES.sub(" ", _as_float(token) or token).split()
    return tokens


def same_span(answer: str, gold: str, normaliser: Normaliser) -> bool:
    if normaliser == "drop" and NUMBER.fullmatch(gold.strip()):
        # DROP's scorer drops the sign and marks "two" and "14 yards" wrong; compare the numbers.
        spelled = spell_as_digits(answer)
        if _NUMBER_WITH_UNIT.fullmatch(spelled) and (number := extract_number(spelled)):
            return same_number(number, gold)
    expected = normalise(gold, normaliser)
    if not expected:
        return answer.strip().lower() == gold.strip().lower()
    return normalise(answer, normaliser) == expected


def token_f1(answer: str, gold: str, normaliser: Normaliser) -> float:
    given, expected = normalise(answer, normaliser), normalise(gold, normaliser)
    if normaliser == "drop":
        # DROP compares sets of tokens, and gives nothing to an answer that misses the number.
        numbers = {token for token in expected if _as_float(token)}
        if numbers and not numbers & set(given):
            return 0.0
        given, expected = list(set(given)), list(set(expected))
    shared = sum((Counter(given) & Counter(expected)).values())
    return 2 * shared / (len(given) + len(expected)) if shared else 0.0


def contains(response: str, gold: str, normaliser: Normaliser) -> bool:
    wanted = " ".join(normalise(gold, normaliser))
    return bool(wanted) and f" {wanted} " in f" {' '.join(normalise(response, normaliser))} "


def _as_float(token: str) -> str | None:
    try:
        return str(float(token))
    except ValueError:
        return None
