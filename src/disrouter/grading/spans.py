"""Span answers, compared under SQuAD's or DROP's normalisation, or one that keeps signs."""

import re
import string
from collections import Counter

from disrouter.grading.markers import first_line, is_rejection, stated_answers
from disrouter.grading.markup import plain, typed
from disrouter.grading.numerals import NUMBER, close, quantities, spell_as_digits, whole_number
from disrouter.types import Normaliser

_ARTICLES = re.compile(r"\b(a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_SIGN = re.compile(r"[+#^=<>*]|(?<!\w)-\w|\w-(?!\w)")
_SUFFIX = re.compile(r"\w[-+#](?!\w)")
_SIGNED_WORD = re.compile(r"[A-Za-z]+(?:\+\+?|[-#])")
_NO_MEANING = re.compile(r"^(?:the|an?) (?=\w)|[,']|\.(?!\d)")
_WORD_OR_SIGN = re.compile(r"\d+(?:\.\d+)?|\w+|[-+#^=<>*/]")
# A full stop after an initial or an abbreviation, as in "St. Louis", ends no sentence.
_ABBREVIATIONS = (
    "Mrs Rev Gen Col Sen Rep Gov Hon Sgt Maj Adm Inc Ltd Ave Prof Capt Pres Corp Dept vs"
)
_SENTENCE_END = re.compile(
    r"\.(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)"
    + "".join(rf"(?<!\b{word}\.)" for word in _ABBREVIATIONS.split())
    + r"\s+(?=[A-Z])"
)
_EXPLANATION = re.compile(r" \((?!or\b|and\b)[^()]*\)\.?$|,? (?:because|since) .*|, as .*")
# The "Yes" of "Yes, it is", but not that of "Yes, or no", nor the "No" of "No one" or "No. 5".
_YES_OR_NO = re.compile(
    r"(yes|no|true|false)(?:[,;:!—]|\.\s(?!\d)|\s[-—]\s)"
    r"(?!\W*(?:(?:or|and|but) (?:also )?)?(?:yes|no|true|false)\b(?! \w))",
    re.IGNORECASE,
)
_BOLD = re.compile(r"\*\*([^*]+)\*\*")
_NUMBER_WITH_UNIT = re.compile(
    rf"(?P<number>{NUMBER.pattern}) ?[%°]?"
    r"(?:[- ](?!(?:hundred|thousand|[mb]illion|or|to|and)\b)[a-z]+){0,2}"
)
_SPLIT_NUMBER = re.compile(r"[./]\d")
_WRAPPING = " \t\"'`*"


def span_readings(response: str) -> list[str]:
    """The candidates to compare with a gold: the answer first, then longer forms of it.

    A stated answer may be a sentence with its point in bold, and may go on to explain itself.
    So may any answer that opens with a yes or a no.
    """
    stated = stated_answers(response)
    line = stated[0] if stated else first_line(response)
    whole = plain(line)
    readings = []
    yes_or_no = _YES_OR_NO.match(whole)
    if yes_or_no:
        readings.append(yes_or_no[1])
    if stated:
        sentence = _SENTENCE_END.split(whole, maxsplit=1)[0]
        bold = [plain(span) for span in _BOLD.findall(line)]
        if len(bold) == 1 and bold[0] in sentence:
            readings.append(bold[0])
        readings.append(_EXPLANATION.sub("", sentence))
        readings.append(sentence)
    readings.append(whole)

    spans = [_unwrapped(reading) for reading in readings]
    if line.count("*") == 1:  # The star of A* is no markup.
        spans.append(line.rstrip("."))
    return [span for span in dict.fromkeys(spans) if span and not is_rejection(span)]


def _unwrapped(text: str) -> str:
    """The text without the quotes, stars and full stop around it."""
    return text.strip(_WRAPPING).removesuffix(".").strip(_WRAPPING)


def has_sign(gold: str) -> bool:
    """Whether dropping punctuation would lose its meaning, as with C++, O- or x+1."""
    return _SIGN.search(gold) is not None


def normalise(text: str, normaliser: Normaliser) -> list[str]:
    """The tokens to compare; for a benchmark, those of its official scorer."""
    text = typed(text)
    if normaliser == "signs":
        return _WORD_OR_SIGN.findall(_NO_MEANING.sub("", text.lower()))
    if normaliser == "squad":
        return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()
    tokens = []
    for token in re.split(r"[\s-]", text.lower()):
        token = _as_float(token) or token.translate(_NO_PUNCTUATION)
        tokens += _ARTICLES.sub(" ", _as_float(token) or token).split()
    return tokens


def same_span(answer: str, gold: str, normaliser: Normaliser | None = None) -> bool:
    """Whether two phrases are equal. With no `normaliser`, as in DROP, except that signs count."""
    answer = typed(answer)
    has_latex = "\\" in gold
    gold = typed(gold)
    if has_latex:
        gold = plain(gold)
    if normaliser in ("drop", None) and NUMBER.fullmatch(gold.strip()):
        # DROP's scorer drops the sign and marks "two" and "14 yards" wrong; compare the numbers.
        digits = answer if answer.isdigit() else spell_as_digits(answer)
        given = _NUMBER_WITH_UNIT.fullmatch(digits)
        if given:
            return close(str(whole_number(given["number"])), str(whole_number(gold)))
    if not normaliser:
        signs_matter = has_sign(gold) or _SUFFIX.search(answer)
        normaliser = "signs" if signs_matter else "drop"
    if _SIGNED_WORD.fullmatch(answer) and not has_sign(gold):
        return False  # The official scorers drop the sign, so "C++" would match "C".
    expected = normalise(gold, normaliser)
    if not expected:
        return answer.strip().lower() == gold.strip().lower()
    return normalise(answer, normaliser) == expected and _same_decimals(answer, gold)


def _same_decimals(answer: str, gold: str) -> bool:
    """Whether the numbers agree. The official scorers drop "." and "/", so 2.5 would match 25."""
    if not _SPLIT_NUMBER.search(f"{answer} {gold}"):
        return True
    return _unsigned_numbers(answer) == _unsigned_numbers(gold)


def _unsigned_numbers(text: str) -> list[str]:
    return [number.value.lstrip("-") for number in quantities(text)]


def token_f1(answer: str, gold: str, normaliser: Normaliser) -> float:
    given = normalise(answer, normaliser)
    expected = normalise(gold, normaliser)
    if normaliser == "drop":
        # DROP compares sets of tokens, and gives nothing to an answer that misses the number.
        numbers = {token for token in expected if _as_float(token)}
        if numbers and not numbers & set(given):
            return 0.0
        given = list(set(given))
        expected = list(set(expected))
    shared = (Counter(given) & Counter(expected)).total()
    if not shared:
        return 0.0
    return 2 * shared / (len(given) + len(expected))


def contains(response: str, gold: str, normaliser: Normaliser) -> bool:
    """Whether the gold's tokens appear in the response, one after another."""
    wanted = " ".join(normalise(gold, normaliser))
    if not wanted:
        return False
    given = " ".join(normalise(response, normaliser))
    return f" {wanted} " in f" {given} "


def _as_float(token: str) -> str | None:
    if token[-1:].isalpha():  # Also keeps "nan" and "infinity" words.
        return None
    try:
        return str(float(token))
    except ValueError:
        return None
