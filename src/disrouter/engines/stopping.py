"""When a reply is complete.

Stopping early only saves tokens, while stopping too early loses the answer. So a doubtful line
never ends a reply.
"""

import re
from collections.abc import Sequence

from disrouter.grading import extract_answer, is_rejection
from disrouter.grading.markers import ANSWER_LABEL
from disrouter.grading.numbers import NUMBER
from disrouter.grading.reply import is_thinking
from disrouter.types import Finish, Kind, Request

# Part of every reply's key: raise it when a change here, or in what the grader can read, would
# end a reply elsewhere.
STOP_RULE = 3

_ANSWER_LINE = re.compile(
    rf"{ANSWER_LABEL.pattern}(?P<stated>[^\n]*[^\s*:])[ \t*]*\n", re.IGNORECASE | re.MULTILINE
)
_UNFINISHED = re.compile(
    r"^\W*(?:let(?:['’]s| me| us)|(?:I|we)(?:['’]\w+| \w+)|first,|step \d|to \w+ (?:th\w+|how|what)"
    r"|here(?:['’]s| is| are)|see below|hmm|okay|wait)(?!\w)"
    r"|^[<\[][^\d]{2,}[>\]]\W*$|\\begin\{|(?:[?,=…]|\.\.\.)$",
    re.IGNORECASE,
)
_MOST_OPENING_WORDS = 4
_LOOP_COPIES = 3
_LOOP_TOKENS = 36
_LONGEST_PERIOD = 64
# In any loop, this many tokens at the end are a repeat.
_REPEATED_TOKENS = _LOOP_TOKENS - _LOOP_TOKENS // _LOOP_COPIES


def finish_of(
    text: str, tokens: Sequence[int], kind: Kind | None = None, choices: Sequence[str] = ()
) -> Finish | None:
    if is_rejection(text):
        return Finish.REJECTION
    if answer_line_end(text, kind, choices):
        return Finish.ANSWER
    return Finish.LOOP if loops("".join(map(chr, tokens))) else None


def through_answer_line(text: str, kind: Kind | None = None, choices: Sequence[str] = ()) -> str:
    """What would have been written had generation stopped at the answer line."""
    return text[: answer_line_end(text, kind, choices)]


def answer_line_end(text: str, kind: Kind | None, choices: Sequence[str]) -> int | None:
    """The end of the first line that holds a readable answer, outside any reasoning block."""
    for line in _ANSWER_LINE.finditer(text):
        before, stated = text[: line.start()], line["stated"].strip(" \t*")
        if is_thinking(before, text[line.end() :]) or _is_unfinished(stated):
            continue
        # Many replies open with the label and then reason.
        if not before.strip() and len(stated.split()) > _MOST_OPENING_WORDS:
            continue
        if kind == "number" and len(NUMBER.findall(stated)) > 1:
            continue
        if extract_answer(line.group(), kind or "span", choices) is not None:
            return line.end()
    return None


def loops(trail: str) -> bool:
    """Whether a reply ends in three or more copies of one phrase, 36 tokens or more in all.

    `trail` has a character for each token, since searching a string is fast.
    """
    if trail.find(trail[-_REPEATED_TOKENS:], -_REPEATED_TOKENS - _LONGEST_PERIOD, -1) < 0:
        return False
    for period in range(1, min(_LONGEST_PERIOD, len(trail) // _LOOP_COPIES) + 1):
        span = max(_LOOP_COPIES * period, _LOOP_TOKENS)
        if span <= len(trail) and trail[period - span :] == trail[-span:-period]:
            return True
    return False


def ends_alike_today(request: Request, text: str, finish: Finish) -> bool:
    """Whether a reply that an earlier rule ended is the one that today's would give."""
    end = answer_line_end(f"{text}\n", request.kind, request.choices)
    return end == len(text) + 1 or (end is None and finish != Finish.ANSWER)


def _is_unfinished(stated: str) -> bool:
    """Whether the line leads in to an answer, stands in for one, or leaves its markup open."""
    opened = sum(map(stated.count, "([{")) > sum(map(stated.count, ")]}"))
    fenced = stated.count("$$") % 2 or stated.count("```") % 2
    return bool(opened or fenced or _UNFINISHED.search(stated))
