"""Numbers as they are written: in digits, as fractions, with exponents, or in words."""

import re
from decimal import Decimal
from typing import NamedTuple

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
NUMBER = re.compile(
    r"(?P<sign>(?<![A-Za-z\d)\]%])[-−](?=[$€£]?\.?\d))?[$€£]?"
    rf"(?P<digits>{_DIGITS}|(?<![\w.])\.\d+)"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\w))?"
    rf"(?:/(?P<divisor>(?=[0.]*[1-9]){_DIGITS})(?![.,]?\d))?"
)
_SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
_QUANTITY = re.compile(
    rf"(?=[-−$€£.\d]){NUMBER.pattern}"
    r"(?: +(?:and )?(?P<above>\d{1,2})/(?P<below>[1-9]\d?)(?![.,]?\d))?"
    r"(?:\s*[×x*·]\s*10\s*\^\s*[{(]?(?P<tens>[-+]?\d{1,3})(?!\d)[})]?"
    r"|\s*\^\s*[{(]?(?P<power>-?\d{1,2})(?![\d./])[})]?)?"
    rf"(?:[ -](?P<scale>(?i:{'|'.join(_SCALES)}))\b)?"
)
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: value for value, word in enumerate(_UNITS.split())}
_WORDS |= {word: 20 + 10 * place for place, word in enumerate(_TENS.split())}
_SMALL = rf"(?:(?:{_TENS.replace(' ', '|')})[- ])?(?:{'|'.join(_WORDS)})\b"
_SCALE = rf"[- ](?:{'|'.join(_SCALES)})\b"
_IN_WORDS = re.compile(
    rf"\b(?:{_SMALL}|an?(?={_SCALE}))(?:(?:{_SCALE})+(?:,? (?:and )?{_SMALL})?)*", re.IGNORECASE
)
# A minus that is set apart from its number is a sign only where a value is due.
_NEGATIVE = re.compile(
    r"(?:\bnegative|(?:^|(?<=\*\*)|(?P<due>(?:[=≈:(]|\b(?:is|was|be|equals|gets?|gives|to|of|by|at)"
    r"\b) *))(?:minus|-)) +(?=[$€£]?\.?\d)",
    re.IGNORECASE,
)
# An exponent on a unit, as in m^2.
_OF_A_UNIT = re.compile(r"(?<=[A-Za-z])(?<!\b[xyze])\^\{?-?\d\}?")
# Spaces separate thousands only if a group starts with 0 ("1 000"), or the number stands alone.
_SPACED = re.compile(
    r"(?<![\d.,])\d{1,3}(?: \d{3})* 0\d\d(?: \d{3})*(?!\d)|^\W?\d{1,3}(?: \d{3})+\W?$"
)
_RELATIVE_TOLERANCE = Decimal("5e-6")
_ABSOLUTE_TOLERANCE = Decimal("1e-3")
_FLOAT_NOISE = Decimal("1e-15")
_EXACT_IN_A_FLOAT = 2**53


class Found(NamedTuple):
    """A number found in text: its value as a decimal, and its offsets."""

    value: str
    start: int
    end: int


def normalised(text: str) -> str:
    """Prepares plain text for `quantities`: "negative 3" is -3, "1 000" is 1,000, m^2 is m."""
    if "^" in text:
        text = _OF_A_UNIT.sub("", text)
    if "egative" in text or "inus" in text or "- " in text:
        text = _NEGATIVE.sub(r"\g<due>-", text)
    if " 0" in text or len(text) < 20:
        text = _SPACED.sub(lambda match: match[0].replace(" ", ","), text)
    if text.startswith("--"):
        text = text.replace("--", "")
    return text


def quantities(text: str) -> list[Found]:
    return [Found(_value(match), match.start(), match.end()) for match in _QUANTITY.finditer(text)]


def whole_number(text: str) -> str | None:
    """The value, if the whole text is one number (with any % or ° sign); otherwise None."""
    text = normalised(text.strip().removeprefix("+"))
    match = _QUANTITY.fullmatch(text.rstrip("%° "))
    if not match:
        return None
    return _value(match)


def spell_as_digits(text: str) -> str:
    text = _IN_WORDS.sub(_from_words, text)
    return _NEGATIVE.sub(r"\g<due>-", text)


def close(first: str, second: str) -> bool:
    """Equal to six significant digits, and under 0.001 apart, so that large counts stay exact."""
    first_value = Decimal(first)
    second_value = Decimal(second)
    gap = abs(first_value - second_value)
    size = max(abs(first_value), abs(second_value))
    if gap <= _RELATIVE_TOLERANCE * size and gap < _ABSOLUTE_TOLERANCE:
        return True
    # One of them may have been rounded by a float.
    return size > _EXACT_IN_A_FLOAT and gap <= _FLOAT_NOISE * size


def _value(match: re.Match[str]) -> str:
    if match.lastgroup == "digits" and match["digits"].isdigit() and not match["sign"]:
        return match["digits"].lstrip("0") or "0"
    value = Decimal(match["digits"].replace(",", ""))
    if match["divisor"]:
        value /= Decimal(match["divisor"].replace(",", ""))
    if match["above"]:
        value += Decimal(match["above"]) / Decimal(match["below"])
    if match["power"] and value and len(match["digits"]) < 20:
        value **= int(match["power"])
    tens = match["exponent"] or match["tens"]
    if tens:
        value = value.scaleb(int(tens))
    if match["scale"]:
        value *= _SCALES[match["scale"].lower()]
    text = f"{value:f}"
    if "." in text:
        text = text.rstrip("0").rstrip(".")
    if match["sign"] and value:
        return f"-{text}"
    return text


def _from_words(words: re.Match[str]) -> str:
    total = 0
    group = 0  # What has been read since the last "thousand", "million" and so on.
    for word in re.findall(r"[a-z]+", words[0].lower()):
        if word in _WORDS:
            group += _WORDS[word]
        elif word in _SCALES:
            group = (group or 1) * _SCALES[word]
            if _SCALES[word] >= 1000:
                total += group
                group = 0
    return str(total + group)
