"""Number answers."""

import re
from decimal import Decimal

from disrouter.grading.markers import declines, is_rejection, stated_answers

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
_BOUNDARY = re.compile(r"\n|(?<=[.!?])\s+")
_BOLD = re.compile(r"\*\*(-?[$€£]?\d[\d,./]*(?<!\.)%?(?: [a-z]+){0,2})\.?\*\*")
_RESULT = re.compile(rf"=\s*({NUMBER.pattern})")
_CIRCUMSTANCE = re.compile(
    r"\b(?:for|in|after|over|than|within|during|per|on|from|with|among|across|out of)"
    r" (?:the |all |these |those )?[$€£]?\d[\d,.]*"
)


def extract_number(response: str) -> str | None:
    text = _plain(response)
    for stated in stated_answers(text):
        if is_rejection(stated):
            return None
        # "The answer is 3 + 4 = 7" states 7; "7 (3 + 4 = 7)" states its first number.
        claim = _SENTENCE_END.split(stated)[0]
        claim = re.sub(r"(?<=\S) \([^()]*=[^()]*\)", "", claim).rpartition("=")[2]
        if found := _values(claim) or _values(spell_as_digits(claim)):
            return found[0]
    if declines(text):
        return None
    if bold := _BOLD.findall(text):
        return _values(bold[-1])[0]
    return _concluded(text)


def _concluded(text: str) -> str | None:
    """With no marker: from the last sentence that has a number, the one that is its result."""
    sentences = [s for s in _BOUNDARY.split(text) if NUMBER.search(s)]
    if not sentences:
        closing = _BOUNDARY.split(text.strip())[-1]
        return next(reversed(_values(spell_as_digits(closing))), None)
    closing = sentences[-1]
    if results := _RESULT.findall(closing):
        return _values(results[-1][0])[0]
    values = _values(closing)
    computed = [_values(result[0])[0] for result in _RESULT.findall(text)]
    if computed and computed[-1] in values:
        return computed[-1]
    # In "he pays $12 for 3 pens", the 3 is a circumstance.
    return (_values(_CIRCUMSTANCE.sub("", closing)) or values)[-1]


def _values(text: str) -> list[str]:
    return [_format(*parts) for parts in NUMBER.findall(text)]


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
