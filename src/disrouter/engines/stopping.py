"""When a reply is complete."""

import re
from collections.abc import Sequence

from disrouter.grading import is_rejection
from disrouter.grading.markers import REJECTION
from disrouter.types import Finish

# Part of every reply's key: raise it when a change here would end a reply elsewhere.
STOP_RULE = 1

_ANSWER_LINE = re.compile(
    r"^[ \t*#]*(?:final )?answer\**:[ \t*]*[^\n]*[^\s*:][ \t*]*\n", re.IGNORECASE | re.MULTILINE
)
_LOOP_COPIES = 3
_LOOP_TOKENS = 36
_LONGEST_PERIOD = 64


def finish_of(text: str, tokens: Sequence[int]) -> Finish | None:
    if is_rejection(text):
        return Finish.REJECTION
    if _ANSWER_LINE.search(text):
        return Finish.ANSWER
    return Finish.LOOP if _loops(tokens) else None


def may_complete(piece: str) -> bool:
    """Whether a token could be the one that ends an answer line or a rejection."""
    return "\n" in piece or REJECTION[-1] in piece.lower()


def through_answer_line(text: str) -> str:
    """What would have been written had generation stopped at the answer line."""
    line = _ANSWER_LINE.search(text)
    return text[: line.end()] if line else text


def _loops(tokens: Sequence[int]) -> bool:
    """Whether the reply ends in three or more copies of one phrase, 36 tokens or more in all."""
    if len(tokens) < _LOOP_TOKENS:
        return False
    for period in range(1, min(_LONGEST_PERIOD, len(tokens) // _LOOP_COPIES) + 1):
        if tokens[-1] == tokens[-1 - period]:
            span = max(_LOOP_COPIES * period, _LOOP_TOKENS)
            if tokens[period - span :] == tokens[-span:-period]:
                return True
    return False
