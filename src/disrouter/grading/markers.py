"""Where a response states its answer, and whether it declines to give one."""

import re

REJECTION = "I don't know"

_REJECTION = re.compile(r"\W*I (?:don['’]?t|do not) know\b", re.IGNORECASE)
_REFUSAL = re.compile(
    r"\bI(?: am|'m)? (?:cannot|can't|unable to|would need|(?:do not|don't) have)\b"
    r"|\b(?:not enough|insufficient) information\b"
)
_MARKER = re.compile(
    r"####(?=[ \t]*[-$\d])|\\boxed"
    r"|\b(?:answer|(?:correct|best|right) (?:option|choice))"
    r"(?:\s+(?:to|for) (?:the|this|your) (?:\w+ )?(?:question|problem))?[*\"]*"
    r"(?:[ \t]*[:=]|\s+(?:is|would be|will be|must be|should be)\b(?!\s+not\b)[ \t]*:?)",
    re.IGNORECASE,
)
_BOXED = re.compile(r"\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")


def is_rejection(response: str) -> bool:
    return _REJECTION.match(response) is not None


def declines(response: str) -> bool:
    """Whether the first sentence refuses, in any words. A stated answer overrides this."""
    opening = re.split(r"(?<=[.!?])\s", response.strip(), maxsplit=1)[0]
    return is_rejection(response) or _REFUSAL.search(opening) is not None


def stated_answers(response: str) -> list[str]:
    """The line after each answer marker, last first, since a model may correct itself."""
    markers = list(_MARKER.finditer(response))
    ends = [marker.start() for marker in markers[1:]] + [len(response)]
    stated = []
    for marker, end in zip(markers, ends, strict=False):
        rest = response[marker.end() : end]
        if marker.group() == "\\boxed" and (boxed := _BOXED.match(rest)):
            rest = boxed.group(1)
        if line := first_line(_TEXT_COMMAND.sub(r"\1", rest)):
            stated.append(line)
    return stated[::-1]


def first_line(text: str) -> str:
    """The first line that says something, without Markdown's emphasis."""
    line = next((line for line in text.splitlines() if re.search(r"[^\W_]", line)), "")
    return line.replace("**", "").strip()


def reasoning_of(response: str) -> str:
    """The whole sentences before the first stated answer, on one line."""
    marker = _MARKER.search(response)
    if marker is None:
        return " ".join(response.split())
    before = re.match(r".*(?:[.!?]\s|\n)", response[: marker.start()], re.DOTALL)
    return " ".join(before.group().split()) if before else ""
