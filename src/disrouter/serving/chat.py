"""Parses a request to OpenAI's chat API into a `RouteRequest`."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, StringConstraints

from disrouter.config import Alpha, Count, Positive, Share
from disrouter.errors import InputError
from disrouter.metrics.utility import Weights
from disrouter.serving.cascade import Cascade
from disrouter.serving.config import CascadeConfig, TaskWording
from disrouter.serving.request import RouteRequest
from disrouter.tasks.prompts import unwrapped
from disrouter.types import Kind, Query

# Fields that ask for what a cascade cannot give, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "tools": (),
    "functions": (),
    "logprobs": (),
    "top_logprobs": (),
    "logit_bias": (),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}
# Decoding is greedy. Clients send these as a matter of course, so they are named and not refused.
_IGNORED = ("temperature", "frequency_penalty", "presence_penalty", "reasoning_effort")
_Stop = Annotated[str, StringConstraints(min_length=1, max_length=256)]


class FieldError(InputError):
    """An input error in one field of the request's body."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field


class _Part(BaseModel):
    """One part of a message's content."""

    type: Literal["text"]
    text: str


class _Message(BaseModel):
    """One message of the conversation."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]

    @property
    def turn(self) -> tuple[str, str]:
        parts = [self.content] if isinstance(self.content, str) else [p.text for p in self.content]
        return self.role.replace("developer", "system"), "\n".join(parts)


class Enquiry(BaseModel):
    """What one member's process says with anything that it asks of the next."""

    cascade: str
    weights: tuple[FiniteFloat, FiniteFloat, FiniteFloat, str, FiniteFloat]
    count: int  # The processes passed so far.


class _Hop(Enquiry):
    """What a query carries from one member's process to the next."""

    alpha: float
    heard: dict[str, Annotated[float, Field(ge=0, le=1)]]


class Chat(BaseModel):
    """The body of a chat request: OpenAI's fields, and the cascade's own."""

    model_config = ConfigDict(extra="allow")

    messages: Annotated[list[_Message], Field(min_length=1)]
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    n: Literal[1] | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Annotated[
        list[_Stop],
        Field(max_length=16),
        BeforeValidator(lambda s: [s] if s and isinstance(s, str) else s or []),
    ] = []
    alpha: Alpha | None = None
    budget: Positive | None = None
    keep: Share | None = None
    choices: list[str] | None = None
    context: str = ""
    kind: Kind | Literal["chat"] | None = None
    task: str | None = None
    hop: _Hop | None = None

    @property
    def ignored(self) -> list[str]:
        return [name for name in _IGNORED if (self.model_extra or {}).get(name)]

    def route_request(self, cascade: Cascade) -> RouteRequest:
        self._refuse_unsupported()
        *turns, (role, question) = (message.turn for message in self.messages)
        if role != "user":
            raise FieldError("messages", "the last must be the user's.")
        options = tuple(choice.strip() for choice in self.choices or ())
        query = Query("", "", question.strip(), "span", (), options, self.context.strip())
        kind, task = self.kind, self.task
        if not (options or kind) and (forwarded := _forwarded(question, turns, cascade.config)):
            query, kind, task, turns = forwarded
        aims = {"alpha": self.alpha, "budget": self.budget, "keep": self.keep}
        request = cascade.request(query, kind, task, tuple(turns), aims)
        request = replace(request, max_new_tokens=self.max_completion_tokens or self.max_tokens)
        if (hop := self.hop) is None:
            return request
        weights = Weights(*hop.weights)
        return replace(
            request, alpha=hop.alpha, weights=weights, confidences=hop.heard, hops=hop.count
        )

    def _refuse_unsupported(self) -> None:
        given = dict(self.model_extra or {})
        if given.get("tool_choice") == "none":
            given.pop("tools", None)
        for name, harmless in _UNSUPPORTED.items():
            if given.get(name) and given[name] not in harmless:
                raise FieldError(name, "a cascade does not support this. Leave it out.")


def _forwarded(
    text: str, turns: list[tuple[str, str]], config: CascadeConfig
) -> tuple[Query, Kind, str | None, list[tuple[str, str]]] | None:
    """The query, kind, task and turns in a whole prompt from a pool that has us as a member.

    Such a prompt must not be given an instruction twice. None if the text is not one.
    """
    instructions = {wording.instruction for wording in config.tasks.values()} - {""}
    if not (parsed := unwrapped(text, instructions, config.prompt)):
        return None
    query, style = parsed
    if style != config.prompt:
        raise InputError(
            f"This cascade answers with prompt={config.prompt}, not {style}. "
            "Run with that, or serve another run."
        )
    wording = TaskWording(instruction=query.instruction, system=turns[0][1] if turns else "")
    if task := next((name for name, own in config.tasks.items() if own == wording), None):
        kind = config.kinds[task] if query.instruction and not query.choices else query.kind
        return query, kind, task, turns[1:]
    return query, query.kind, None, turns
