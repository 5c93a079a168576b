"""Number answers."""

import re
from decimal import Decimal

from disrouter.grading.markers import is_rejection, stated_answers

NUMBER = re.compile(
    r"(?P<sign>(?<![\w)\]%])[-−](?=[$€£]?\.?\d))?[$€£]?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<divisor>[1-9]\d*)(?![.,]?\d))?"
)
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: value for value, word in enumerate(_UNITS.split())} | {
    word: 20 + 10 * place for place, word in enumerate(_TENS.split())
}
_WORD = re.compile(
    rf"\b(?:({_TENS.replace(' ', '|')})[- ](?=\w))?({'|'.join(_WORDS)})\b", re.IGNORECASE
)
_LATEX_FRACTION = re.compile(r"\\d?frac\{(\d+)\}\{(\d+)\}")
_POWER = re.compile(r"(?<=[A-Za-z])\^\{?\d\}?")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z])|,? (?:because|since|as|which)\b")


def extract_number(response: str) -> str | None:
    text = _plain(response)
    for stated in stated_answers(text):
        if is_rejection(stated):
            return None
        # "The answer is 3 + 4 = 7" states 7; "7 (3 + 4 = 7)" states its first number.
        claim = _SENTENCE_END.split(stated)[0]
        claim = re.sub(r"(?<=\S) \([^()]*=[^()]*\)", "", claim).rpartition("=")[2]
        if found := NUMBER.findall(claim) or NUMBER.findall(spell_as_digits(claim)):
            return _format(*found[0])
    if is_rejection(text):
        return None
    found = NUMBER.findall(text) or NUMBER.findall(spell_as_digits(text))
    return _format(*found[-1]) if found else None


def same_number(answer: str, gold: str) -> bool:
    expected = extract_number(gold)
    return expected is not None and abs(Decimal(answer) - Decimal(expected)) < Decimal("1e-6")


def spell_as_digits(text: str) -> str:
    """Rewrites English numbers below a hundred as digits."""
    return _WORD.sub(lambda m: str(sum(_WORDS[w.lower()] for w in m.groups() if w)), text)


def _plain(text: str) -> str:
    text = _POWER.sub("", _LATEX_FRACTION.sub(r"\1/\2", text))
    return text.replace("{,}", ",").replace(",\\!", ",").replace("\\$", "$")


def _format(sign: str, digits: str, divisor: str) -> str:
    value = Decimal(digits.replace(",", ""))
    if divisor:
        value /= Decimal(divisor)
    text = f"{value:f}"
    if "." in text:
        text = text.rstrip("0").rstrip(".")
    return f"-{text}" if sign and value else text
