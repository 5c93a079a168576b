"""The part of a response that answers: without reasoning blocks, or questions that it made up."""

import re

from disrouter.grading.markers import stated_answers
from disrouter.grading.markup import typed

_BLOCK_TAG = re.compile(
    r"[<\[◁](/?)(?:seed:)?(think|thinking|thought|reasoning|scratchpad)[>\]▷]", re.IGNORECASE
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
    text = typed(response)
    if "<" in text or "[" in text or "◁" in text:
        text = _outside_blocks(text)
    text = _FINAL_CHANNEL.split(text)[-1]
    text = (_WARNING.sub("\n", text) if " answer" in text else text).strip()
    for turn in _NEXT_TURN.finditer(text) if "\n" in text or "<|" in text else ():
        before = text[: turn.start()].rstrip()
        # Questions that count from 1, or that are announced, are steps of the reasoning.
        if turn["number"] == "1" or re.match(r"\W*(?:question|q) ?1\b", before, re.IGNORECASE):
            break
        if before and (stated_answers(before) or not _LEADS_IN.search(before[-200:])):
            return before
    return text


def is_thinking(before: str, after: str = "") -> bool:
    """Whether the point between two texts is in a <think> block, which the prompt may open."""
    earlier, later = _BLOCK_TAG.findall(before), _BLOCK_TAG.findall(after)
    return bool(earlier and not earlier[-1][0]) or bool(later and later[0][0])


def opened_block(prompt: str) -> str:
    """The opening tag of a reasoning block, if the prompt ends with one; otherwise ""."""
    last = "".join(prompt.split()[-1:])
    return f"{last}\n" if is_thinking(last) else ""


def closing_tag(response: str) -> str:
    """The tag that closes a reasoning block that the response left open; otherwise ""."""
    tags = list(_BLOCK_TAG.finditer(response))
    return f"\n{tags[-1][0][0]}/{tags[-1][0][1:]}" if tags and not tags[-1][1] else ""


def _outside_blocks(text: str) -> str:
    kept: list[str] = []
    start, opened = 0, None
    for tag in _BLOCK_TAG.finditer(text):
        if tag[1]:
            # With no opening tag, the prompt held it, so all that came before was reasoning.
            kept, start, opened = kept if opened else [], tag.end(), None
        elif opened is None:
            kept.append(text[start : tag.start()])
            start, opened = tag.end(), tag[2].lower()
    # An unclosed block is dropped, except for [Reasoning], which may be only a heading.
    return "\n".join(kept if opened and opened != "reasoning" else [*kept, text[start:]])
