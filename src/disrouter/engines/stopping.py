"""The stop rule of every engine: when a reply is complete.

Stopping early only saves tokens, while stopping too early loses the answer. So a doubtful line
never ends a reply.
"""

import re
from collections.abc import Callable, Sequence

from disrouter.grading import extract_answer, is_rejection
from disrouter.grading.markers import ANSWER_LABEL, REJECTION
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
# A rejection opens its reply, so it is whole within this many tokens.
_REJECTION_TOKENS = 32
_REJECTION_END = REJECTION.split()[-1]
# A server does not say what its tokens were, so words and runs of marks stand in for them.
_PIECE = re.compile(r"[^\S\n]*(?:\w+|[^\w\s]+)|\n|[^\S\n]+")
_LOOP_COPIES = 3
_LOOP_TOKENS = 36
_LONGEST_PERIOD = 64
# In any loop, this many tokens at the end are a repeat.
_REPEATED_TOKENS = _LOOP_TOKENS - _LOOP_TOKENS // _LOOP_COPIES


class StopRule:
    """The stopping criterion for one reply: a rejection, an answer line or a loop ends it.

    `text` gives the reply so far. `opening` is the tag of a reasoning block that the prompt opened.
    """

    def __init__(self, request: Request, text: Callable[[], str], opening: str = "") -> None:
        self.request, self.text, self.opening = request, text, opening
        self._trail = ""
        self._line = request.branch.lower()

    def after(self, token: int, piece: str) -> Finish | None:
        """Why the reply ends with this token, whose own text is `piece`; None if it goes on."""
        if self.request.free:
            return None
        # Decoding the reply at each token would take longer than a GPU's step. The pieces of its
        # last line, though not its exact text, tell when that is worth it.
        self._trail += chr(token)
        self._line += piece.lower()
        may_reject = len(self._trail) <= _REJECTION_TOKENS and _REJECTION_END in self._line
        if may_reject and is_rejection(self.text()):
            return Finish.REJECTION
        if "\n" in piece:
            ended, _, self._line = self._line.rpartition("\n")
            kind, choices = self.request.kind, self.request.choices
            start = self.opening + self.request.branch
            if "answer" in ended and answer_line_end(start + self.text(), kind, choices):
                return Finish.ANSWER
        return Finish.LOOP if loops(self._trail) else None


def stop_text(request: Request, text: str) -> tuple[str, Finish | None]:
    """Applies the rule to a reply that a server has written whole: what is kept of it, and why."""
    end, tokens = 0, dict[str, int]()
    # A block that is closed and was never opened was the prompt's.
    rule = StopRule(request, lambda: text[:end], "<think>\n" if is_thinking("", text) else "")
    for piece in _PIECE.findall(text):
        end += len(piece)
        if finish := rule.after(tokens.setdefault(piece, len(tokens)), piece):
            return text[:end], finish
    return text, None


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
