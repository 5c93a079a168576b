"""Takes Unicode forms, Markdown and LaTeX off an answer, leaving what it says."""

import re
import unicodedata

_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_UNICODE_FRACTION = re.compile("[¼-¾⅐-⅞]")
_GROUPING_SPACE = re.compile(r"(?<=\d)[\u00a0\u2009\u202f\u2007](?=\d{3}(?!\d))")
_TYPED = str.maketrans(
    dict.fromkeys("\u2018\u2019\u02bc\u2032", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb", '"')
    | dict.fromkeys("\u2212\u2010\u2011\u2012\u2013", "-")
    | dict.fromkeys("\u200b\u2060\ufeff\u00ad", "")
    | {"\u2044": "/", "\u3002": ". "}
)
_EMPHASIS = re.compile(
    r"\*\*|`+|</?(?:b|i|u|em|strong|code|mark)>"
    r"|(?<![\w*])[_*]{1,2}(?=[^\s_*])(?!{)|(?<=[^\s_*])[_*]{1,2}(?![\w*{(\\])"
)
_STYLED = re.compile(
    r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|math(?:bf|rm|it|sf|tt)|mbox|emph|bm|boldsymbol"
    r"|underline|operatorname|boxed|fbox)\s*\{([^{}]*)\}"
)
_DELIMITER = re.compile(r"\\[()\[\]]|\$\$|\\displaystyle|\\(?:left|right)(?![a-z])")
# Pandoc's rule for $...$, which does not take "$5 and $6" for maths.
_BETWEEN_DOLLARS = re.compile(
    r"(?<!\\)\$(?=\S)([^$]{1,400})(?<=[^\s\\])\$(?!\d)|^\$ ([^$]+) \$\.?$"
)
_GROUPING = re.compile(r"(?<=\d)(?:\{,\}|,\\!\s?|\\[,; ](?=\d{3}(?!\d)))")
_DECIMAL = r"\s*(-?\d+(?:,\d{3})*(?:\.\d+)?)\s*"
_FRACTION = re.compile(
    rf"(?P<whole>\d ?)?\\[dtc]?frac\s*(?:\{{{_DECIMAL}\}}|(\d))(?:\{{{_DECIMAL}\}}|(\d))"
)
_DEGREES = re.compile(r"\^\s*(?:\\circ|\{\\circ\})|\\degree")
_SPACING = re.compile(r"\\[,;:! ]|\\q?quad|(?<=\S)~")
_ESCAPED = re.compile(r"\\([$%&#_])")
_MOST_NESTING = 4


def typed(text: str) -> str:
    """The text as a plain keyboard would write it: ½ is 1/2, 10³ is 10^3, quotes are straight."""
    if text.isascii():
        return text
    text = _GROUPING_SPACE.sub(",", text)
    text = _SUPERSCRIPT.sub(r"^\g<0>", text)
    text = _UNICODE_FRACTION.sub(r" \g<0>", text)
    return unicodedata.normalize("NFKC", text).translate(_TYPED)


def without_emphasis(text: str) -> str:
    if not any(mark in text for mark in "*_`<"):
        return text
    return _EMPHASIS.sub("", text)


def without_delimiters(text: str) -> str:
    """LaTeX without the marks that open and close it."""
    text = _DELIMITER.sub("", text)
    return _BETWEEN_DOLLARS.sub(lambda match: match[1] or match[2], text)


def without_latex(text: str) -> str:
    """The text without LaTeX's formatting. Symbolic commands, such as \\sqrt, stay."""
    if "$" in text or "\\" in text:
        text = without_delimiters(text)
    if "\\" not in text and "{" not in text:
        return text
    text = _GROUPING.sub(",", text)
    text = _FRACTION.sub(_fraction, text)
    for _ in range(_MOST_NESTING):
        text = _STYLED.sub(r"\1", text)
    text = _DEGREES.sub("°", text)
    text = _SPACING.sub(" ", text)
    text = _ESCAPED.sub(r"\1", text)
    return text.replace("\\times", "×").replace("\\cdot", "×").replace("\\approx", "≈")


def plain(text: str) -> str:
    return without_emphasis(without_latex(text)).strip()


def _fraction(match: re.Match[str]) -> str:
    numerator = match[2] or match[3]
    denominator = match[4] or match[5]
    fraction = f"{numerator.lstrip('-')}/{denominator.lstrip('-')}"
    if numerator.startswith("-") != denominator.startswith("-"):
        fraction = f"-{fraction}"
    if match["whole"]:
        return f"{match['whole'].strip()} {fraction}"
    return fraction
