"""Where a response states its answer, and whether it declines to give one."""

import json
import re
from contextlib import suppress

REJECTION = "I don't know"

_REJECTION = re.compile(r"[\W_]{0,40}I (?:don['’]?t|do not) know\b", re.IGNORECASE)
_REFUSAL = re.compile(
    r"\bI(?: am|'m)? (?:cannot|can't|unable to|would need|(?:do not|don't) have)\b"
    r"|\b(?:not enough|insufficient) information\b"
)
_NAME = (
    r"(?:(?<![^\W_])answer|\b(?:correct|best|right) (?:option|choice))"
    r"(?:\s+(?:to|for) (?:the|this|your) (?:\w+ )?(?:question|problem))?"
)
_MARKER = re.compile(
    # Each alternative is found by its first character, which keeps the search fast.
    r"(?=[#\\<\[acbr答\u043e])(?:"
    r"####(?=[ \t]*[-$]*\d)(?![ \t]*[\d.]+(?:[.):][ \t*]+[^\W\d][^#\n]*$|[ \t]+(?-i:[A-Z][a-z])))"
    r"|(?P<box>\\(?:boxed|fbox))"
    r"|[<\[](?:final[_ ])?answer[>\]]:?|<\|begin_of_box\|>"
    rf"|{_NAME}(?:(?P<json>\"\s*:\s*)|[*_\"]*[ \t]*(?:[:=]|[-—]+[ \t]|—)"
    r"|(?P<prose>[*_]*\s+(?:is|would be|will be|must be|should be)\b(?!\s+not\b)[ \t]*:?)"
    r"|(?P<heading>[*_ \t]*$))"
    r"|答案(?:是|为|為)?\s*:?|\b(?:antwort|réponse|respuesta|resposta|risposta|\u043eтв\u0435т)\**\s?:)",
    re.IGNORECASE | re.MULTILINE,
)
_HEADING = re.compile(r"[ \t*_#]*(?:final )?", re.IGNORECASE)
# "The answer is" only remarks if it is not the reply's own answer ("Sam's", "the next best"), if it
# is only supposed ("if ...", "many think"), or if it goes on to describe the answer.
_OWN = re.compile(
    r"(?im)(?:^|[^\w'-]\s|\b(?:the|my|our|so|thus|hence|therefore|a(?= better)) )[\W_]*(?:(?:final"
    r"|correct|right|best|better|true|real|actual|only|closest|most|likely|revised)[ *_]+)*\Z"
    r"|answer\W*[:\n][^.!?;\n]*\Z"  # The sentence that a label opens is the reply's own.
)
_SUPPOSED = re.compile(
    r"(?i)\b(?:if|had|otherwise|unless|at first|(?:whether|why)(?= the (?:\w+ )?$))\b[^.!?\n]*$"
    r"|(?:^|[.!?,;])(?:(?!\b(?:I|we)\b)[^.!?,;])*\b(?:think|believe|say|assume|guess|claim|expect)"
    r"s?(?: that)? the (?:\w+ )?$"
)
_DESCRIBED = re.compile(
    r"\s*(?:indeed |therefore |often )?(?:(?:in)?correct|wrong|helpful|reasonable|valid|accurate"
    r"|plausible|(?:\w+ed|consistent|found|given|drawn|taken) (?:on|by|from|in|with|as|using))\b"
    r"|(?<=would be )[^.!?\n]* if\b"
)
_CLOSER = re.compile(r"[<\[]/(?:final[_ ])?answer[>\]]|<\|end_of_box\|>", re.IGNORECASE)
ANSWER_LABEL = re.compile(r"^[ \t*#]*(?:final )?answer\**:[ \t*]*", re.IGNORECASE | re.MULTILINE)
_SENTENCE_START = re.compile(r"(?<=\w\w[.!?])\s+|(?<=[\d)][.!?])\s+|\n\s*")
# A closing sentence with no more words than this, around its marker, only states the answer.
_BARE_WORDS = 4
_BRACE = re.compile(r"\\.|[{}]")
_SAYS_SOMETHING = re.compile(r"^(?![ \t]*```\w*$)[^\n]*?[^\W_].*", re.MULTILINE)
_JSON = json.JSONDecoder(parse_float=str, parse_int=str)
_LONGEST_ANSWER = 2000
_MOST_MARKERS = 20


def is_rejection(response: str) -> bool:
    return _REJECTION.match(response) is not None


def declines(response: str) -> bool:
    """Whether the first sentence refuses, in any words. A stated answer overrides this."""
    opening = re.split(r"(?<=[.!?])\s", response.strip(), maxsplit=1)[0]
    return is_rejection(response) or _REFUSAL.search(opening) is not None


def stated_answers(response: str) -> list[str]:
    """The raw text after each marker such as "Answer:", last first, as a model may correct itself.

    Mere remarks, such as "this answer is based on", come after every real statement of an answer.
    """
    stated: list[str] = []
    remarks: list[str] = []
    end = len(response)
    for marker in list(_MARKER.finditer(response))[: -_MOST_MARKERS - 1 : -1]:
        start, after = marker.span()
        line = (before := response[max(start - 200, 0) : start]).rpartition("\n")[2]
        if marker["heading"] is not None and not _HEADING.fullmatch(line):
            continue
        rest = response[after : min(end, after + _LONGEST_ANSWER)]
        if marker["box"]:
            said = _boxed(response[after : after + _LONGEST_ANSWER])
        else:
            said = (marker["json"] and _json_value(rest)) or _next_line(rest)
        remark = marker["prose"] and (
            not _OWN.search(before) or _SUPPOSED.search(line) or _DESCRIBED.match(response, after)
        )
        if said:
            (remarks if remark else stated).append(said)
        end = end if remark else start
    return stated + remarks


def first_line(text: str) -> str:
    """The first line that has a letter or digit and is not a code fence."""
    line = _SAYS_SOMETHING.search(text)
    return line[0].strip() if line else ""


def _next_line(rest: str) -> str:
    rest = _CLOSER.split(rest, maxsplit=1)[0]
    line = first_line(rest)
    if line.rstrip("* ").endswith(":"):  # The answer is on the line after.
        line = first_line(rest.partition(line)[2]) or line
    if line not in rest.partition("\n")[0]:  # On a line of its own, a dash is a bullet.
        line = line.removeprefix("- ")
    # Drop the stars that close a bold label, as in "**Answer:** 4".
    return line.removeprefix("**").strip() if line.count("**") % 2 else line


def _boxed(rest: str) -> str:
    if not (rest := rest.lstrip()).startswith("{"):
        return first_line(rest).rstrip("$")
    depth = 0
    for brace in _BRACE.finditer(rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return " ".join(rest[1 : brace.start()].split())
    return ""  # The box is never closed.


def _json_value(rest: str) -> str | None:
    with suppress(ValueError, RecursionError):
        value = _JSON.raw_decode(rest)[0]
        # JSON misreads an unescaped \frac or \times as the escape \f or \t.
        if isinstance(value, str) and not re.search(r"[\b\f\t\r]", value):
            return " ".join(value.split()) or None
    quoted = re.match(r'"([^"]*)"', rest)
    return quoted[1] if quoted else None


def reasoning_of(response: str) -> str:
    """The response on one line, without the closing sentences that only state the answer.

    Reasoning may follow an answer, or share its sentence, so nothing else is cut.
    """
    sentences = _SENTENCE_START.split(response.strip())
    while sentences and _only_states(sentences[-1]):
        sentences.pop()
    # Drop a leading "Answer:", which would stop the trained agent's reply at that line.
    text = " ".join(" ".join(sentences).split()).removeprefix("Reasoning:")
    while label := ANSWER_LABEL.match(text):
        text = text[label.end() :]
    return text.strip()


def _only_states(sentence: str) -> bool:
    before, *stated = _MARKER.sub("\0", sentence).split("\0")
    brief = all(len(part.split()) <= _BARE_WORDS for part in (before, *stated))
    return bool(stated) and brief and not re.search(r"\d", before)
