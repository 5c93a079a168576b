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
    readings = [whole := plain(line)]
    if stated:
        sentence = _SENTENCE_END.split(whole, maxsplit=1)[0]
        bold = [plain(span) for span in _BOLD.findall(line)]
        point = bold if len(bold) == 1 and bold[0] in sentence else []
        readings = [*point, _EXPLANATION.sub("", sentence), sentence, whole]
    if opening := _YES_OR_NO.match(whole):
        readings.insert(0, opening[1])
    spans = (text.strip(_WRAPPING).removesuffix(".").strip(_WRAPPING) for text in readings)
    starred = [line.rstrip(".")] if line.count("*") == 1 else []  # The star of A* is no markup.
    return [span for span in dict.fromkeys([*spans, *starred]) if span and not is_rejection(span)]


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
    answer, gold = typed(answer), plain(typed(gold)) if "\\" in gold else typed(gold)
    if normaliser in ("drop", None) and NUMBER.fullmatch(gold.strip()):
        # DROP's scorer drops the sign and marks "two" and "14 yards" wrong; compare the numbers.
        digits = answer if answer.isdigit() else spell_as_digits(answer)
        if given := _NUMBER_WITH_UNIT.fullmatch(digits):
            return close(str(whole_number(given["number"])), str(whole_number(gold)))
    normaliser = normaliser or ("signs" if has_sign(gold) or _SUFFIX.search(answer) else "drop")
    if _SIGNED_WORD.fullmatch(answer) and not has_sign(gold):
        return False  # The official scorers drop the sign, so "C++" would match "C".
    if not (expected := normalise(gold, normaliser)):
        return answer.strip().lower() == gold.strip().lower()
    return normalise(answer, normaliser) == expected and _same_decimals(answer, gold)


def _same_decimals(answer: str, gold: str) -> bool:
    """Whether the numbers agree. The official scorers drop "." and "/", so 2.5 would match 25."""
    if not _SPLIT_NUMBER.search(f"{answer} {gold}"):
        return True
    ours, theirs = ([n.value.lstrip("-") for n in quantities(text)] for text in (answer, gold))
    return ours == theirs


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
    if token[-1:].isalpha():  # Also keeps "nan" and "infinity" words.
        return None
    try:
        return str(float(token))
    except ValueError:
        return None
