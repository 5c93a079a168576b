"""A question that is given as chat messages."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from disrouter.tasks import cells
from disrouter.tasks.prompts import transcript
from disrouter.types import Query

# The keys of a message's role and text: OpenAI's, Gemini's and ShareGPT's.
_KEYS = (("role", "content"), ("role", "parts"), ("from", "value"))
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
}
# Text that starts as a list of messages, unless that list closes and a question about it follows.
_BROKEN_MESSAGES = re.compile(
    r"""\[\s*\{\s*["'](?:role|content|from)["']\s*:(?!.*\}\s*\]\s*[^\s,}])""", re.DOTALL
)
Turns = list[tuple[str, str]]


@dataclass(frozen=True)
class Conversation:
    """The parts of a chat that ends with the user's question, or with the reply to it."""

    question: str
    system: str = ""
    earlier: str = ""  # A transcript of the turns before the question.
    reply: str = ""


def conversation(cell: Any) -> Conversation:
    """The chat in a question's cell. Plain text is a question alone."""
    given = turns(cell)
    if given is None:
        return Conversation(cells.text(cell))
    system = "\n\n".join(text for role, text in given if role == "system" and text)
    spoken = [(role, text) for role, text in given if role != "system"]
    asked = [place for place, (role, _) in enumerate(spoken) if role == "user"]
    if not asked:
        raise ValueError("none of its chat messages is the user's. Give the question that role.")
    last = asked[-1]
    _, question = spoken[last]
    reply = "\n".join(text for _, text in spoken[last + 1 :])
    return Conversation(question, system, transcript(spoken[:last]), reply)


def turns(cell: Any) -> Turns | None:
    """The role and text of each message in the cell; None if it holds no messages."""
    value = cells.structure(cell)
    if isinstance(value, str) and _BROKEN_MESSAGES.match(value):
        raise ValueError("its chat messages cannot be read. Write them as a whole JSON list.")
    if isinstance(value, dict):  # A whole request, or a single message.
        value = cells.structure(value.get("messages", [value]))
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        return None
    messages = []
    for item in value:
        messages.append({str(key).lower(): part for key, part in item.items()})
    for role_key, text_key in _KEYS:
        if any(role_key in message and text_key in message for message in messages):
            return [_turn(message, role_key, text_key) for message in messages]
    return None


def with_earlier_turns(queries: Sequence[Query], earlier: Sequence[str]) -> list[Query]:
    """The queries with their earlier turns as a passage, which is how a live chat is judged.

    Turns that most rows share are worked examples, and join the system prompt instead: rows with
    one passage would all go to one split.
    """
    counts = Counter(earlier)
    placed = []
    for query, text in zip(queries, earlier, strict=True):
        if text and counts[text] > max(1, len(queries) / 2):
            query = replace(query, system=f"{query.system}\n\n{text}".strip())
        elif text:
            query = replace(query, context=f"{text}\n\n{query.context}".strip())
        placed.append(query)
    return placed


def _turn(message: dict[str, Any], role_key: str, text_key: str) -> tuple[str, str]:
    role = str(message.get(role_key)).strip().lower()
    if role not in _ROLES or cells.structure(message.get("tool_calls")):
        raise ValueError(
            f"a chat message has a tool call or the role {role!r}. Keep only the text of the "
            "system, the user and the assistant."
        )
    content: Any = message.get(text_key)
    parts = content if cells.is_list(content) else [content]
    return _ROLES[role], "\n".join(map(_text_of, parts))


def _text_of(part: Any) -> str:
    if isinstance(part, dict):
        part = part.get("text")
        if part is None:
            raise ValueError("a chat message has a part that is not text. Leave that row out.")
    return cells.plain(part)
