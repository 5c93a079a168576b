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
_ARGUMENTS = "member's chat_template_kwargs"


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
        self.tokenizer, self.config = tokenizer, model.config
        self.encoder_decoder = bool(model.config.is_encoder_decoder)
        config = model.config if self.encoder_decoder else model.config.get_text_config()
        absolute: int | None = getattr(config, "max_position_embeddings", None)
        # T5's positions are relative: its trained length is a reason to shorten, not a hard limit.
        trained = getattr(config, "n_positions", None) or tokenizer.model_max_length
        self.context = absolute or trained
        self.positions = absolute or max(trained, _MOST_RELATIVE_POSITIONS)
        self.max_prompt_tokens = max_prompt_tokens
        declared = model.generation_config.eos_token_id
        self.declared_ends = declared if isinstance(declared, list) else [declared]
        ends = [tokenizer.eos_token_id, *self.declared_ends]
        self.end_tokens = list(dict.fromkeys(token for token in ends if token is not None))
        chats = tokenizer.chat_template and not self.encoder_decoder
        self.chat = ChatTemplate(tokenizer, template or {}) if chats else None
        closing = self.chat.closing_tokens() if self.chat else []
        # The token that ends a turn, where only the chat template names it.
        self.turn_ends = [] if set(closing) & set(self.end_tokens) else closing[:1]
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
            offsets = self.tokenizer(
                prompt.passage, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )["offset_mapping"]
            keep = len(offsets) - (len(tokens) - room)
            end = min(offsets[keep - 1][1], len(prompt.passage) - 1) if keep > 0 else 0
            prompt, shortened = replace(prompt, passage=prompt.passage[:end]), True
            tokens = self._render(prompt)
        if len(tokens) + reserved > self.positions and prompt.turns:
            raise InputError(
                f"The conversation's {len(tokens):,} tokens leave no room in the model's "
                f"{self.positions:,} positions. Leave out earlier messages."
            )
        if len(tokens) + reserved > self.positions:
            reply = f" and a reply of {reserved}" if reserved else ""
            raise InputError(
                f"The question's {len(tokens):,} tokens{reply} exceed the model's "
                f"{self.positions:,} positions: {prompt.body[:60]!r}. Move its long text to "
                f"`context`{', or lower generation.max_new_tokens' if reply else ''}."
            )
        return Tokens(tokens, lead, shortened)

    def room(self, prompt: Prompt, least: int) -> int | None:
        """The most that a reply can have without shortening the prompt more than `least` does."""
        return None if self.encoder_decoder else self.context - len(self.encode(prompt, least))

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
        return opened_block(self.decode(list(prompt.followed_by()[-_TAG_TOKENS:])))

    def reply(self, prompt: Tokens, tokens: list[int], finish: Finish) -> Reply:
        # Decoded with the lead, since a token's text can depend on what comes before it.
        lead = self.decode(list(prompt.lead))
        text = self.opening(prompt) + self.decode([*prompt.lead, *tokens])[len(lead) :]
        return Reply(text.strip(), finish, len(prompt), len(tokens), prompt.shortened)

    def plain(self, text: str) -> tuple[int, ...]:
        """The text's tokens, with no template or special token."""
        return tuple(self.tokenizer.encode(self._defuse(text), add_special_tokens=False))

    def target(self, text: str) -> tuple[int, ...]:
        """A reply to train on: its tokens, and then the end token."""
        return (*self.plain(text), self.end_tokens[0])

    def sides(self, probe: Probe) -> tuple[int, int]:
        """The first token of the probe's yes, and that of its no."""
        yes, no = self.plain(probe.yes)[0], self.plain(probe.no)[0]
        if yes == no:
            raise InputError(
                f"This tokenizer starts {probe.yes!r} and {probe.no!r} with the same token, so the "
                "model cannot give a verdict. Use another model, or make it the pool's last."
            )
        return yes, no

    def candidates(self, request: Request) -> list[int]:
        """The first token of each of the request's candidates, as it would follow the lead."""
        lead = request.branch or request.prompt.lead
        before = self.plain(lead) if request.candidates else ()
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

    def _lead(self, prompt: Prompt, rendered: tuple[int, ...]) -> tuple[int, ...]:
        if not prompt.earlier:
            return self.plain(prompt.lead)
        earlier = prompt.earlier.removeprefix(self.opening(Tokens(rendered, ())))
        return self.plain(f"{earlier}\n{prompt.lead}")

    def _render(self, prompt: Prompt) -> tuple[int, ...]:
        messages = [turn | {"content": self._defuse(turn["content"])} for turn in prompt.messages]
        joined = "\n\n".join(turn["content"] for turn in messages)
        if any(turn["role"] == "assistant" for turn in messages):
            joined = f"{transcript((m['role'], m['content']) for m in messages)}\nAssistant:"
        if self.encoder_decoder:
            return tuple(self.tokenizer.encode(joined, verbose=False))
        if self.chat is None:
            return tuple(self.tokenizer.encode(f"{joined}\n", verbose=False))
        for place in reversed(range(len(messages) - 1)):
            is_taken = self.chat.takes_system_turns[min(place, 1)]
            if messages[place]["role"] == "system" and not is_taken:
                # It goes before the next words of the user's.
                said = messages.pop(place)["content"]
                user = next(turn for turn in messages[place:] if turn["role"] == "user")
                user["content"] = f"{said}\n\n{user['content']}"
        try:
            chat = self.chat.render(messages)
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"The chat template of {self.tokenizer.name_or_path} failed ({first_line(error)}). "
                f"Check the {'roles of the messages' if prompt.turns else _ARGUMENTS}."
            ) from error
        return tuple(self.tokenizer.encode(chat, add_special_tokens=False, verbose=False))

    def _defuse(self, text: str) -> str:
        """Keeps text that spells a control token, such as </s>, from acting as one."""
        for special in self._specials:
            if special in text:
                text = text.replace(special, f"{special[0]} {special[1:]}")
        return text


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two rows begin with alike."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
