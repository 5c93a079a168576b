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
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES["trillion"] = 10**12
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
_WORDS = {word: value for value, word in enumerate(_UNITS.split())} | {
    word: 20 + 10 * place for place, word in enumerate(_TENS.split())
}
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
_RELATIVE, _ABSOLUTE, _FLOAT_NOISE = Decimal("5e-6"), Decimal("1e-3"), Decimal("1e-15")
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
    return text.replace("--", "") if text.startswith("--") else text


def quantities(text: str) -> list[Found]:
    return [Found(_value(match), *match.span()) for match in _QUANTITY.finditer(text)]


def whole_number(text: str) -> str | None:
    """The value, if the whole text is one number (with any % or ° sign); otherwise None."""
    match = _QUANTITY.fullmatch(normalised(text.strip().removeprefix("+")).rstrip("%° "))
    return _value(match) if match else None


def spell_as_digits(text: str) -> str:
    return _NEGATIVE.sub(r"\g<due>-", _IN_WORDS.sub(_from_words, text))


def close(first: str, second: str) -> bool:
    """Equal to six significant digits, and under 0.001 apart, so that large counts stay exact."""
    a, b = Decimal(first), Decimal(second)
    gap, size = abs(a - b), max(abs(a), abs(b))
    rounded_by_a_float = size > _EXACT_IN_A_FLOAT and gap <= _FLOAT_NOISE * size
    return (gap <= _RELATIVE * size and gap < _ABSOLUTE) or rounded_by_a_float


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
    if tens := match["exponent"] or match["tens"]:
        value = value.scaleb(int(tens))
    if match["scale"]:
        value *= _SCALES[match["scale"].lower()]
    text = f"{value:f}"
    if "." in text:
        text = text.rstrip("0").rstrip(".")
    return f"-{text}" if match["sign"] and value else text


def _from_words(words: re.Match[str]) -> str:
    total = group = 0
    for word in re.findall(r"[a-z]+", words[0].lower()):
        if word in _WORDS:
            group += _WORDS[word]
        elif (scale := _SCALES.get(word, 0)) >= 1000:
            total, group = total + (group or 1) * scale, 0
        elif scale:
            group = (group or 1) * scale
    return str(total + group)
