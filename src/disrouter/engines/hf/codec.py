"""Prompts to tokens and back, within a model's context."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateError

from disrouter.engines.hf.chat import ChatTemplate
from disrouter.errors import InputError, first_line
from disrouter.grading.reply import opened_block
from disrouter.tasks.prompts import transcript
from disrouter.types import Finish, Probe, Prompt, Reply, Request

# Attention's memory grows with the square of the length, so even T5 needs a limit.
_MOST_RELATIVE_POSITIONS = 4096
# A tag that opens a reasoning block is within this many tokens.
_TAG_TOKENS = 8


@dataclass(frozen=True)
class Tokens:
    """A tokenised prompt, and the `lead` that the reply is made to start with."""

    prompt: tuple[int, ...]
    lead: tuple[int, ...]
    shortened: bool = False

    def __len__(self) -> int:
        return len(self.prompt) + len(self.lead)

    def followed_by(self, reply: Sequence[int] = ()) -> tuple[int, ...]:
        """The one row that a decoder-only model reads."""
        return (*self.prompt, *self.lead, *reply)


class Codec:
    """A tokenizer with its model's chat template and context length."""

    def __init__(
        self,
        tokenizer: Any,
        model: Any,
        max_prompt_tokens: int | None,
        template: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.config = model.config
        self.encoder_decoder = bool(model.config.is_encoder_decoder)
        self.max_prompt_tokens = max_prompt_tokens

        # A prompt is shortened to fit `context`, and refused if it does not fit `positions`.
        text_config = model.config
        if not self.encoder_decoder:
            text_config = model.config.get_text_config()
        absolute: int | None = getattr(text_config, "max_position_embeddings", None)
        # T5's positions are relative: its trained length is a reason to shorten, not a hard limit.
        trained = getattr(text_config, "n_positions", None) or tokenizer.model_max_length
        self.context = absolute or trained
        self.positions = absolute or max(trained, _MOST_RELATIVE_POSITIONS)

        declared = model.generation_config.eos_token_id
        self.declared_ends = declared if isinstance(declared, list) else [declared]
        self.end_tokens: list[int] = []
        for token in [tokenizer.eos_token_id, *self.declared_ends]:
            if token is not None and token not in self.end_tokens:
                self.end_tokens.append(token)

        self.chat: ChatTemplate | None = None
        # The token that ends a turn, where only the chat template names it.
        self.turn_ends: list[int] = []
        if tokenizer.chat_template and not self.encoder_decoder:
            self.chat = ChatTemplate(tokenizer, template or {})
            closing = self.chat.closing_tokens()
            if set(closing).isdisjoint(self.end_tokens):
                self.turn_ends = closing[:1]
        self.end_tokens += self.turn_ends

        self._pieces: dict[int, str] = {}
        self._specials = [
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        ]

    @property
    def frame(self) -> list[int]:
        """The tokens of a short conversation, among them the control tokens of any prompt."""
        if self.chat is None:
            return list(self.tokenizer.encode("Hello"))
        return self.chat.sample_tokens()

    def encode(self, prompt: Prompt, new_tokens: int = 0) -> Tokens:
        """Shortens the passage, and only the passage, until the prompt and its reply fit."""
        tokens = self._render(prompt)
        lead = self._lead(prompt, tokens)
        reserved = 0 if self.encoder_decoder else len(lead) + new_tokens
        room = min(self.context - reserved, self.max_prompt_tokens or self.context)
        shortened = False
        while len(tokens) > room and prompt.passage:
            passage = self._without_last_tokens(prompt.passage, len(tokens) - room)
            prompt = replace(prompt, passage=passage)
            tokens = self._render(prompt)
            shortened = True
        if len(tokens) + reserved > self.positions:
            raise self._too_long(prompt, len(tokens), reserved)
        return Tokens(tokens, lead, shortened)

    def room(self, prompt: Prompt, least: int) -> int | None:
        """The most that a reply can have without shortening the prompt more than `least` does."""
        if self.encoder_decoder:
            return None
        room: int = self.context - len(self.encode(prompt, least))
        return room

    def fitted(self, request: Request) -> Request:
        """The request, with a chat's token limit lowered to the room that is left."""
        if not request.free or self.encoder_decoder:
            return request
        room = self.positions - len(self.encode(request.prompt, 1))
        return replace(request, max_new_tokens=min(request.max_new_tokens, room))

    def opening(self, prompt: Tokens) -> str:
        """The tag of a reasoning block that the chat template opens for the reply; otherwise "".

        The reply's text starts with it, so that a thought that is cut is not read as an answer.
        """
        if self.chat is None:
            return ""
        last_tokens = list(prompt.followed_by()[-_TAG_TOKENS:])
        return opened_block(self.decode(last_tokens))

    def reply(self, prompt: Tokens, tokens: list[int], finish: Finish) -> Reply:
        # Decoded with the lead, since a token's text can depend on what comes before it.
        lead = self.decode(list(prompt.lead))
        with_lead = self.decode(list(prompt.lead) + tokens)
        text = self.opening(prompt) + with_lead[len(lead) :]
        return Reply(text.strip(), finish, len(prompt), len(tokens), prompt.shortened)

    def plain(self, text: str) -> tuple[int, ...]:
        """The text's tokens, with no template or special token."""
        return tuple(self.tokenizer.encode(self._defuse(text), add_special_tokens=False))

    def branch_lead(self, text: str) -> tuple[int, ...]:
        """Its tokens, without a final space that this tokenizer would join to a digit."""
        tokens = self.plain(text)
        if self.plain(f"{text}1")[: len(tokens)] == tokens:
            return tokens
        return self.plain(text.rstrip(" "))

    def target(self, text: str) -> tuple[int, ...]:
        """A reply to train on: its tokens, and then the end token."""
        return (*self.plain(text), self.end_tokens[0])

    def sides(self, probe: Probe) -> tuple[int, int]:
        """The first token of the probe's yes, and that of its no."""
        yes = self.plain(probe.yes)[0]
        no = self.plain(probe.no)[0]
        if yes == no:
            raise InputError(
                f"This tokenizer starts {probe.yes!r} and {probe.no!r} with the same token, so the "
                "model cannot give a verdict. Use another model, or make it the pool's last."
            )
        return yes, no

    def candidates(self, request: Request) -> list[int]:
        """The first token of each of the request's candidates, as it would follow the lead."""
        if not request.candidates:
            return []
        lead = request.branch or request.prompt.lead
        before = self.plain(lead)
        tokens = []
        for text in request.candidates:
            joined = self.plain(lead + text)
            if len(joined) > len(before) and joined[: len(before)] == before:
                tokens.append(joined[len(before)])
            else:  # The tokenizer merges it into the lead.
                tokens.append(self.plain(text)[0])
        if len(set(tokens)) < len(tokens):
            raise InputError(
                f"This tokenizer starts two of {', '.join(request.candidates)} with the same "
                "token, so it cannot tell them apart. Use another model."
            )
        return tokens

    def decode(self, tokens: list[int]) -> str:
        if tokens and tokens[-1] in self.turn_ends:  # It need not be marked as special.
            tokens = tokens[:-1]
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = self.decode([token])
        return self._pieces[token]

    def _without_last_tokens(self, passage: str, count: int) -> str:
        """The passage less its last `count` tokens, and always less at least one character."""
        encoding = self.tokenizer(
            passage, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        offsets = encoding["offset_mapping"]
        kept = len(offsets) - count
        if kept <= 0:
            return ""
        _, end = offsets[kept - 1]
        return passage[: min(end, len(passage) - 1)]

    def _too_long(self, prompt: Prompt, length: int, reserved: int) -> InputError:
        if prompt.turns:
            return InputError(
                f"The conversation's {length:,} tokens leave no room in the model's "
                f"{self.positions:,} positions. Leave out earlier messages."
            )
        what = f"The question's {length:,} tokens"
        fix = "Move its long text to `context`"
        if reserved:
            what += f" and a reply of {reserved}"
            fix += ", or lower generation.max_new_tokens"
        return InputError(
            f"{what} exceed the model's {self.positions:,} positions: {prompt.body[:60]!r}. {fix}."
        )

    def _lead(self, prompt: Prompt, rendered: tuple[int, ...]) -> tuple[int, ...]:
        """The tokens that the reply is made to start with, after any earlier reply's."""
        if not prompt.earlier:
            return self.plain(prompt.lead)
        opening = self.opening(Tokens(rendered, lead=()))
        earlier = prompt.earlier.removeprefix(opening)
        return self.plain(f"{earlier}\n{prompt.lead}")

    def _render(self, prompt: Prompt) -> tuple[int, ...]:
        """The prompt's tokens, through the chat template if the model has one."""
        messages = [turn | {"content": self._defuse(turn["content"])} for turn in prompt.messages]
        if self.encoder_decoder:
            return tuple(self.tokenizer.encode(_as_plain_text(messages), verbose=False))
        if self.chat is None:
            return tuple(self.tokenizer.encode(f"{_as_plain_text(messages)}\n", verbose=False))
        _fold_system_turns(messages, self.chat)
        try:
            text = self.chat.render(messages)
        except (TemplateError, TypeError) as error:
            suspect = "roles of the messages" if prompt.turns else "member's chat_template_kwargs"
            raise InputError(
                f"The chat template of {self.tokenizer.name_or_path} failed ({first_line(error)}). "
                f"Check the {suspect}."
            ) from error
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _defuse(self, text: str) -> str:
        """Keeps text that spells a control token, such as </s>, from acting as one."""
        for special in self._specials:
            if special in text:
                text = text.replace(special, f"{special[0]} {special[1:]}")
        return text


def _as_plain_text(messages: list[dict[str, str]]) -> str:
    """A conversation for a model with no chat template."""
    if any(turn["role"] == "assistant" for turn in messages):
        turns = [(turn["role"], turn["content"]) for turn in messages]
        return f"{transcript(turns)}\nAssistant:"
    return "\n\n".join(turn["content"] for turn in messages)


def _fold_system_turns(messages: list[dict[str, str]], chat: ChatTemplate) -> None:
    """Moves each system turn that the template does not take into the user's next turn."""
    for place in reversed(range(len(messages) - 1)):
        takes_first, takes_later = chat.takes_system_turns
        is_taken = takes_first if place == 0 else takes_later
        if messages[place]["role"] == "system" and not is_taken:
            system = messages.pop(place)
            user = next(turn for turn in messages[place:] if turn["role"] == "user")
            user["content"] = f"{system['content']}\n\n{user['content']}"


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two rows begin with alike."""
    for position, (token, other) in enumerate(zip(first, second, strict=False)):
        if token != other:
            return position
    return min(len(first), len(second))
