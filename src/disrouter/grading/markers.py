"""Where a response states its answer, and whether it declines to give one."""

import json
import re
from contextlib import suppress

REJECTION = "I don't know"
# Every answer of a trained agent starts with these, so its first token tells answer from rejection.
OPENERS = {"cot": "Reasoning:", "direct": "Answer:"}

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
# "The answer is" only remarks if the reply does not give that answer ("Sam's", "the next best"), if
# it is only supposed ("if ...", "many think"), or if it goes on to describe the answer.
_GIVEN_BY_REPLY = re.compile(
    r"(?im)(?:^|[^\w'-]\s|\b(?:the|my|our|so|thus|hence|therefore|a(?= better)) )[\W_]*(?:(?:final"
    r"|correct|right|best|better|true|real|actual|only|closest|most|likely|revised)[ *_]+)*\Z"
    r"|answer\W*[:\n][^.!?;\n]*\Z"  # A sentence that a label opens gives the reply's answer.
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
    # A statement runs no further than the start of the next one.
    end = len(response)
    markers = list(_MARKER.finditer(response))
    for marker in reversed(markers[-_MOST_MARKERS:]):
        before = response[max(marker.start() - 200, 0) : marker.start()]
        line = before.rpartition("\n")[2]
        if marker["heading"] is not None and not _HEADING.fullmatch(line):
            continue
        said = _text_after(marker, end)
        if _is_remark(marker, before, line):
            if said:
                remarks.append(said)
            continue
        if said:
            stated.append(said)
        end = marker.start()
    return stated + remarks


def _text_after(marker: re.Match[str], end: int) -> str:
    """What a marker states. Only a box may reach past the offset `end`."""
    response = marker.string
    furthest = marker.end() + _LONGEST_ANSWER
    if marker["box"]:
        return _boxed(response[marker.end() : furthest])
    rest = response[marker.end() : min(end, furthest)]
    if marker["json"]:
        value = _json_value(rest)
        if value:
            return value
    return _next_line(rest)


def _is_remark(marker: re.Match[str], before: str, line: str) -> bool:
    """Whether it only talks of an answer. `before` precedes it, and `line` is that on its line."""
    if not marker["prose"]:
        return False
    if not _GIVEN_BY_REPLY.search(before) or _SUPPOSED.search(line):
        return True
    return _DESCRIBED.match(marker.string, marker.end()) is not None


def first_line(text: str) -> str:
    """The first line that has a letter or digit and is not a code fence."""
    line = _SAYS_SOMETHING.search(text)
    if not line:
        return ""
    return line[0].strip()


def _next_line(rest: str) -> str:
    rest = _CLOSER.split(rest, maxsplit=1)[0]
    line = first_line(rest)
    if line.rstrip("* ").endswith(":"):  # The answer is on the line after.
        line = first_line(rest.partition(line)[2]) or line
    if line not in rest.partition("\n")[0]:  # On a line of its own, a dash is a bullet.
        line = line.removeprefix("- ")
    if line.count("**") % 2:  # Drop the stars that close a bold label, as in "**Answer:** 4".
        line = line.removeprefix("**").strip()
    return line


def _boxed(rest: str) -> str:
    rest = rest.lstrip()
    if not rest.startswith("{"):
        return first_line(rest).rstrip("$")
    depth = 0
    for brace in _BRACE.finditer(rest):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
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
    if not quoted:
        return None
    return quoted[1]


def reasoning_of(response: str) -> str:
    """The response on one line, without the closing sentences that only state the answer.

    Reasoning may follow an answer, or share its sentence, so nothing else is cut.
    """
    sentences = _SENTENCE_START.split(response.strip())
    while sentences and _only_states(sentences[-1]):
        sentences.pop()
    # Drop a leading "Answer:", which would stop the trained agent's reply at that line.
    text = " ".join(" ".join(sentences).split()).removeprefix("Reasoning:")
    while ANSWER_LABEL.match(text):
        text = ANSWER_LABEL.sub("", text, count=1)
    return text.strip()


def _only_states(sentence: str) -> bool:
    parts = _MARKER.sub("\0", sentence).split("\0")
    has_marker = len(parts) > 1
    is_brief = all(len(part.split()) <= _BARE_WORDS for part in parts)
    has_working = re.search(r"\d", parts[0]) is not None
    return has_marker and is_brief and not has_working
