"""Answers in LaTeX. Plain numbers and equal text are settled here; the rest goes to math-verify."""

import re

from disrouter.grading.markers import declines, is_rejection, stated_answers
from disrouter.grading.markup import typed, without_delimiters, without_latex
from disrouter.grading.numbers import extract_number, stated_number
from disrouter.grading.numerals import close, whole_number
from disrouter.grading.symbolic import equivalent

_LATEX = re.compile(
    r"\\(?:[dt]?frac|sqrt|pi|cdot|times|left|infty|circ|text|begin|boxed|binom|log|ln|sin|cos|tan"
    r"|pm|leq?|geq?|cup|in|alpha|beta|theta|lambda|math\w+|overline)(?![a-z])|[\w)]\^[{\d]"
    r"|^\$[^$]+\$$"
)
_INLINE = re.compile(
    r"\$\$(.+?)\$\$|(?<!\\)\$(.+?)(?<!\\)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z])|,? (?:because|since|which)\b")
_PROSE = re.compile(r"[^\W\d_]{4}|\b(?:is|are|the|of|so|it|we|has)\b", re.IGNORECASE)
_NOT_PROSE = re.compile(
    r"\\(?:text\w*|mbox|begin|end)\s*\{[^{}]*\}|\\[A-Za-z]+|sqrt|sin|cos|tan|log"
)
_JOINED = re.compile(r"\s*(?:,|,? ?(?:and|or))\s*")
_UNICODE = str.maketrans(
    {"π": r"\pi ", "×": r"\times ", "·": r"\cdot ", "∞": r"\infty ", "°": r"^\circ"}
)
_ROOT = re.compile(r"(?:√|(?<![\\\w])sqrt|(?<=\d)sqrt)\s*(?:\(([^()]*)\)|(\w+))")
_LONGEST_TAIL = 1000


def is_latex(text: str) -> bool:
    return _LATEX.search(text) is not None


def has_words(text: str) -> bool:
    return _PROSE.search(_NOT_PROSE.sub("", text)) is not None


def extract_math(response: str) -> str | None:
    for line in stated_answers(response):
        if is_rejection(line):
            return None
        if answer := _expression(_SENTENCE_END.split(line, maxsplit=1)[0], stated=True):
            return answer
    if declines(response) or not response:
        return None
    # Split by paragraph or sentence, not by line: a displayed formula may span lines.
    closing = re.split(r"\n\s*\n|(?<=[.!?])\s+(?=[A-Z])", response[-_LONGEST_TAIL:])[-1]
    return _expression(closing, stated=False) or extract_number(response)


def same_math(answer: str, gold: str) -> bool:
    gold = typed(gold)
    # The gold may be a worked solution, with its result boxed or labelled.
    expected = next(iter(stated_answers(gold)), None) or without_delimiters(gold).strip()
    bare = [without_latex(text) for text in (answer, expected)]
    ours, theirs = map(whole_number, bare)
    if ours and theirs and ("%" in answer) == ("%" in expected):
        return close(ours, theirs)
    first, second = ("".join(text.split()) for text in bare)
    if first == second or (first.isalpha() and len(first) > 2 and first.lower() == second.lower()):
        return True
    return equivalent(_as_latex(answer), _as_latex(expected))


def _expression(line: str, stated: bool) -> str | None:
    line = re.sub(r"^\*+|\*+\W?$|`|(?<=\s)\*\*|\*\*(?=\s)", "", line.strip())
    line = line.strip().removesuffix(".")
    if formulas := list(_INLINE.finditer(line)):
        # "$1$ and $2$" is one answer of two parts.
        start = len(formulas) - 1
        while start and _JOINED.fullmatch(line, formulas[start - 1].end(), formulas[start].start()):
            start -= 1
        parts = (" ".join(f[f.lastindex or 0].split()) for f in formulas[start:])
        return ", ".join(parts).rstrip(".")
    line = without_delimiters(line.rpartition("\n")[2]).strip()
    if not has_words(line) or (stated and not re.search(r"[\d\\]", line) and len(line.split()) < 4):
        return line or None
    return stated_number(line) if stated else None


def _as_latex(text: str) -> str:
    text = _ROOT.sub(lambda root: rf"\sqrt{{{root[1] or root[2]}}}", text.translate(_UNICODE))
    return re.sub(r"(?<![\\a-z])pi\b", r"\\pi", text.replace("**", "^"))
