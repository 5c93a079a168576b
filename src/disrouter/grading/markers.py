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
ANSWER_LABEL = re.compile(r"^[ \t*#]*(?:final )?answer\**:[ \t*]*", re.IGNORECASE | re.MULTILINE)
_BLOCK_TAG = re.compile(r"[<\[](/?)(?:think|thinking|thought|reasoning)[>\]]", re.IGNORECASE)
_SENTENCE_START = re.compile(r"(?<=\w\w[.!?])\s+|(?<=[\d)][.!?])\s+|\n\s*")
# A closing sentence with no more words than this, around its marker, only states the answer.
_BARE_WORDS = 4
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


def is_thinking(before: str, after: str = "") -> bool:
    """Whether the place between two texts is in a reasoning block, which a prompt may open."""
    earlier, later = _BLOCK_TAG.findall(before), _BLOCK_TAG.findall(after)
    return earlier[-1:] == [""] or later[:1] == ["/"]


def opened_block(prompt: str) -> str:
    """The tag with which a prompt ends, if it starts the reply's reasoning block."""
    last = "".join(prompt.split()[-1:])
    return f"{last}\n" if _BLOCK_TAG.findall(last)[-1:] == [""] else ""


def reasoning_of(response: str) -> str:
    """All of a response, on one line, but for closing sentences that only state the answer.

    Reasoning may follow an answer, or share its sentence, so nothing else is cut.
    """
    sentences = _SENTENCE_START.split(response.strip())
    while sentences and _only_states(sentences[-1]):
        sentences.pop()
    # A line that began with the label would end the trained agent's reply there.
    text = " ".join(" ".join(sentences).split()).removeprefix("Reasoning:")
    while label := ANSWER_LABEL.match(text):
        text = text[label.end() :]
    return text.strip()


def _only_states(sentence: str) -> bool:
    before, *stated = _MARKER.split(sentence)
    brief = all(len(part.split()) <= _BARE_WORDS for part in (before, *stated))
    return bool(stated) and brief and not re.search(r"\d", before)
