"""The part of a response that answers: without reasoning blocks, or questions that it made up."""

import re

from disrouter.grading.markers import stated_answers
from disrouter.grading.markup import typed

_BLOCK_TAG = re.compile(
    r"[<\[◁](?P<slash>/?)(?:seed:)?(?P<name>think|thinking|thought|reasoning|scratchpad)[>\]▷]",
    re.IGNORECASE,
)
# gpt-oss's channels, with and without their control tokens.
_FINAL_CHANNEL = re.compile(r"assistantfinal|<\|channel\|>final<\|message\|>")
_NEXT_TURN = re.compile(
    r"\n[ \t*#]*(?:(?:(?:next|new|another|follow-up) )?(?:question|problem|exercise)|q|user|human)"
    r" ?(?P<number>\d*)\**[ \t]*:|<\|(?:im_start|im_end|endoftext|eot_id)\|>",
    re.IGNORECASE,
)
# One character of a clause. A point or comma within a number does not end one.
_IN_CLAUSE = r"(?:[^.!?,;\n]|(?<=\d)[.,](?=\d))"
# "The wrong answer" may be what was asked for.
_WRONG_ANSWER = (
    r"(?<!the )\b(?:wrong|incorrect|mistaken|tempting)"
    r"(?: (?:but|yet) \w+)? answer\b"
)
# A later clause that names a wrong answer: "a tempting answer is B", or "B is a wrong answer".
_WARNING = re.compile(
    rf"(?<=[.!?,;\n])(?<!\d[.,](?=\d)){_IN_CLAUSE}*?"
    rf"(?:{_WRONG_ANSWER}\**(?::| (?:here )?(?:is|was|\w+ be)\b)(?:(?! so | but ){_IN_CLAUSE})*"
    rf"|\b(?:is|be) (?:an?|another) (?:\w+ ){{0,2}}{_WRONG_ANSWER})[.!?,;]?",
    re.IGNORECASE,
)
_LEADS_IN = re.compile(
    r":\W*$|^\W*(?:let(?:'s| me| us)|to (?:solve|answer|find)|first\b|#)", re.IGNORECASE
)


def answering_part(response: str) -> str:
    # Each search for a plain string spares most responses a slower pattern.
    text = typed(response)
    if "<" in text or "[" in text or "◁" in text:
        text = _outside_blocks(text)
    text = _FINAL_CHANNEL.split(text)[-1]
    if " answer" in text:
        text = _WARNING.sub("\n", text)
    text = text.strip()
    if "\n" in text or "<|" in text:
        text = _before_next_turn(text)
    return text


def _before_next_turn(text: str) -> str:
    """The text up to where the model goes on to invent another question or turn."""
    for turn in _NEXT_TURN.finditer(text):
        before = text[: turn.start()].rstrip()
        # Questions that count from 1, or that are announced, are steps of the reasoning.
        if turn["number"] == "1" or re.match(r"\W*(?:question|q) ?1\b", before, re.IGNORECASE):
            break
        if before and (stated_answers(before) or not _LEADS_IN.search(before[-200:])):
            return before
    return text


def is_thinking(before: str, after: str = "") -> bool:
    """Whether the point between two texts is in a <think> block, which the prompt may open."""
    if _open_tag(before):
        return True
    next_tag = _BLOCK_TAG.search(after)
    return bool(next_tag and next_tag["slash"])


def opened_block(prompt: str) -> str:
    """The opening tag of a reasoning block, if the prompt ends with one; otherwise ""."""
    words = prompt.split()
    if words and is_thinking(words[-1]):
        return f"{words[-1]}\n"
    return ""


def closing_tag(response: str) -> str:
    """The tag that closes a reasoning block that the response left open; otherwise ""."""
    tag = _open_tag(response)
    if not tag:
        return ""
    bracket = tag[0]
    return f"\n{bracket}/{tag[1:]}"


def _open_tag(text: str) -> str:
    """The text's last tag, if that opens a block; otherwise ""."""
    tags = list(_BLOCK_TAG.finditer(text))
    if not tags or tags[-1]["slash"]:
        return ""
    return tags[-1].group()


def _outside_blocks(text: str) -> str:
    kept: list[str] = []
    start = 0
    open_block = ""
    for tag in _BLOCK_TAG.finditer(text):
        if tag["slash"]:
            if not open_block:  # The prompt opened it, so all that came before was reasoning.
                kept = []
            start = tag.end()
            open_block = ""
        elif not open_block:
            kept.append(text[start : tag.start()])
            start = tag.end()
            open_block = tag["name"].lower()
    # An unclosed block is dropped, except for [Reasoning], which may be only a heading.
    if open_block in ("", "reasoning"):
        kept.append(text[start:])
    return "\n".join(kept)
