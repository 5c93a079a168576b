"""A tokenizer's chat template, and what is learned about it by rendering trial conversations."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from disrouter.engines.template import for_rendering
from disrouter.errors import InputError

Message = Mapping[str, Any]
_MARKER = "zebra"
_USER = {"role": "user", "content": "Hello"}
_ASSISTANT = {"role": "assistant", "content": "Hello"}
# A conversation for each role, in which that role says the marker.
_TRIALS: dict[str, list[Message]] = {
    "user": [{"role": "user", "content": _MARKER}],
    "system": [{"role": "system", "content": _MARKER}, _USER],
    "assistant": [_USER, {"role": "assistant", "content": _MARKER}, _USER],
}


class ChatTemplate:
    """A chat template with its arguments. One that leaves out the user's words is refused."""

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = for_rendering(tokenizer.get_chat_template(), arguments)
        # The roles whose content it reads only as a list of parts, as multimodal templates do.
        self.listed_roles: frozenset[str] = frozenset()
        if not self._shows(_TRIALS["user"]):
            self._find_listed_roles()

    def render(self, messages: Sequence[Message], opens_a_reply: bool = True) -> str:
        conversation = []
        for message in messages:
            if message["role"] in self.listed_roles:
                parts = [{"type": "text", "text": message["content"]}]
                message = dict(message, content=parts)
            conversation.append(message)
        options = self._options | {"add_generation_prompt": opens_a_reply, "tokenize": False}
        return str(self._tokenizer.apply_chat_template(conversation, **options))

    @cached_property
    def takes_system_turns(self) -> tuple[bool, bool]:
        """Whether it shows a system turn at the start, and later on. Some refuse or drop one."""
        at_the_start = _TRIALS["system"]
        later_on = [_USER, _ASSISTANT, *at_the_start]
        return self._shows(at_the_start), self._shows(later_on)

    def sample_tokens(self) -> list[int]:
        """The tokens of a short conversation."""
        return self._encode(self._trial(_TRIALS["assistant"]) or "")

    def closing_tokens(self) -> list[int]:
        """The control tokens that end an assistant's turn."""
        conversation = _TRIALS["assistant"]
        when_last = self._controls_after_reply(conversation[:-1])
        when_followed = self._controls_after_reply(conversation)
        always = []
        for token, other in zip(when_last, when_followed, strict=False):
            if token != other:
                break
            always.append(token)
        # gpt-oss ends the last turn with a token of its own. GLM's ends only as the next one opens.
        return always or when_last or when_followed[:1]

    def _find_listed_roles(self) -> None:
        takes_text = self._trial(_TRIALS["user"]) is not None
        # Every trial has a user's turn, so that role is settled first.
        self.listed_roles = frozenset({"user"})
        if self._shows(_TRIALS["user"]):
            self.listed_roles |= {role for role in _TRIALS if not self._shows(_TRIALS[role])}
        elif takes_text:
            raise InputError(
                f"The chat template of {self._tokenizer.name_or_path} leaves the question out of "
                "the prompt. Save the model with a template that reads each message's `content`."
            )
        else:  # It fails either way. If it fails on a real prompt too, that error says why.
            self.listed_roles = frozenset()

    def _controls_after_reply(self, conversation: list[Message]) -> list[int]:
        text = self._trial(conversation, opens_a_reply=False) or ""
        after_reply = text.partition(_MARKER)[2]
        between_turns = after_reply.partition(_USER["content"])[0]
        added = self._tokenizer.added_tokens_decoder
        controls = {token for token, entry in added.items() if entry.content.strip()}
        controls.discard(self._tokenizer.unk_token_id)
        return [token for token in self._encode(between_turns) if token in controls]

    def _shows(self, conversation: list[Message]) -> bool:
        """Whether the marker reaches the rendered conversation."""
        text = self._trial(conversation) or ""
        return _MARKER in text.lower()

    def _trial(self, conversation: list[Message], opens_a_reply: bool = True) -> str | None:
        """The rendered conversation, or None if the template refuses it."""
        with suppress(TemplateError, TypeError):
            return self.render(conversation, opens_a_reply)
        return None

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
