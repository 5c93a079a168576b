"""The stop rule of every engine: when a reply is complete.

Stopping early only saves tokens, while stopping too early loses the answer. So a doubtful line
never ends a reply.
"""

import re
from collections.abc import Callable, Sequence

from disrouter.grading import answer_kind, is_rejection
from disrouter.grading.markers import ANSWER_LABEL, REJECTION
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
        self.request = request
        self.text = text
        self.opening = opening
        # A character for each token so far.
        self._trail = ""
        # The pieces of the reply's last line, in lower case.
        self._line = request.branch.lower()

    def after(self, token: int, piece: str) -> Finish | None:
        """Why the reply ends with this token, whose text is `piece`; None if it goes on."""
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
            if "answer" in ended and self._has_answer_line():
                return Finish.ANSWER
        if loops(self._trail):
            return Finish.LOOP
        return None

    def _has_answer_line(self) -> bool:
        text = self.opening + self.request.branch + self.text()
        return answer_line_end(text, self.request.kind, self.request.choices) is not None


def stop_text(request: Request, text: str) -> tuple[str, Finish | None]:
    """Applies the rule to a reply that a server has written whole: what is kept of it, and why."""
    # A block that is closed and was never opened was the prompt's.
    opening = "<think>\n" if is_thinking("", text) else ""
    end = 0
    rule = StopRule(request, lambda: text[:end], opening)
    vocabulary: dict[str, int] = {}
    for piece in _PIECE.findall(text):
        end += len(piece)
        token = vocabulary.setdefault(piece, len(vocabulary))
        finish = rule.after(token, piece)
        if finish:
            return text[:end], finish
    return text, None


def answer_line_end(text: str, kind: Kind | None, choices: Sequence[str]) -> int | None:
    """The end of the first line that holds a readable answer, outside any reasoning block."""
    for line in _ANSWER_LINE.finditer(text):
        before = text[: line.start()]
        after = text[line.end() :]
        stated = line["stated"].strip(" \t*")
        if is_thinking(before, after) or _is_unfinished(stated):
            continue
        # Many replies open with the label and then reason.
        if not before.strip() and len(stated.split()) > _MOST_OPENING_WORDS:
            continue
        if answer_kind(kind or "span").stops_at(line.group(), stated, choices):
            return line.end()
    return None


def loops(trail: str) -> bool:
    """Whether a reply ends in three or more copies of one phrase, 36 tokens or more in all.

    `trail` has a character for each token, since searching a string is fast.
    """
    ending = trail[-_REPEATED_TOKENS:]
    if trail.find(ending, -_REPEATED_TOKENS - _LONGEST_PERIOD, -1) < 0:
        return False
    longest_period = min(_LONGEST_PERIOD, len(trail) // _LOOP_COPIES)
    for period in range(1, longest_period + 1):
        span = max(_LOOP_COPIES * period, _LOOP_TOKENS)
        if span <= len(trail) and trail[period - span :] == trail[-span:-period]:
            return True
    return False


def ends_alike_today(request: Request, text: str, finish: Finish) -> bool:
    """Whether a reply that an earlier rule ended is the one that today's would give."""
    end = answer_line_end(f"{text}\n", request.kind, request.choices)
    if end is None:
        return finish != Finish.ANSWER
    return end == len(text) + 1


def _is_unfinished(stated: str) -> bool:
    """Whether the line leads in to an answer, stands in for one, or leaves its markup open."""
    opened = sum(stated.count(bracket) for bracket in "([{")
    closed = sum(stated.count(bracket) for bracket in ")]}")
    if opened > closed:
        return True
    if stated.count("$$") % 2 or stated.count("```") % 2:
        return True
    return _UNFINISHED.search(stated) is not None
