"""Parses a request to OpenAI's chat API into a `RouteRequest`."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    StringConstraints,
    field_validator,
)

from disrouter.config import Alpha, Count, Positive, Share
from disrouter.errors import InputError
from disrouter.metrics.utility import Weights
from disrouter.serving.cascade import Cascade
from disrouter.serving.config import CascadeConfig, TaskWording
from disrouter.serving.request import RouteRequest
from disrouter.tasks.prompts import unwrapped
from disrouter.types import Kind, Query

# Fields that only a served member can honour, and those that a cascade cannot, each with the values
# that ask for nothing.
_FOR_SERVERS: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "tools": (),
    "functions": (),
}
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "logprobs": (),
    "top_logprobs": (),
    "logit_bias": (),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}
_PASSED_THROUGH = {
    *("messages", *_FOR_SERVERS, "parallel_tool_calls", "max_tokens", "max_completion_tokens"),
    *("stop", "temperature", "top_p", "top_k", "min_p", "seed", "frequency_penalty"),
    *("presence_penalty", "reasoning_effort"),
}
# Decoding is greedy. Clients send these as a matter of course, so they are named and not refused.
_IGNORED = ("temperature", "frequency_penalty", "presence_penalty", "reasoning_effort")
_Stop = Annotated[str, StringConstraints(min_length=1, max_length=256)]


class FieldError(InputError):
    """An input error in one field of the request's body."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field


class _Message(BaseModel):
    """One message of the conversation."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None

    @field_validator("content")
    @classmethod
    def _is_text_or_parts(cls, content: Any) -> Any:
        parts = content if isinstance(content, list) else [{"text": content or ""}]
        if not all(isinstance(p, dict) and isinstance(p.get("text", ""), str) for p in parts):
            raise ValueError("give text, or a list of parts that each have a `type`")
        return content

    @property
    def _parts(self) -> list[dict[str, Any]]:
        return self.content if isinstance(self.content, list) else [{"text": self.content or ""}]

    @property
    def turn(self) -> tuple[str, str]:
        texts = [part["text"] for part in self._parts if "text" in part]
        return self.role.replace("developer", "system"), "\n".join(texts)

    @property
    def beyond_text(self) -> str | None:
        """What it holds that only a served member can take."""
        extra = self.model_extra or {}
        if (
            self.role in ("tool", "function")
            or extra.get("tool_calls")
            or extra.get("function_call")
        ):
            return "a tool call or a tool's result"
        others = (part.get("type") for part in self._parts if "text" not in part)
        return next((f"a part of the type {kind}" for kind in others), None)


class Enquiry(BaseModel):
    """What one member's process says with anything that it asks of the next."""

    cascade: str
    weights: tuple[FiniteFloat, FiniteFloat, FiniteFloat, str, FiniteFloat]
    count: int  # The processes passed so far.


class _Hop(Enquiry):
    """What a query carries from one member's process to the next."""

    alpha: float
    heard: dict[str, Annotated[float, Field(ge=0, le=1)]]
    member: str | None = None  # The one that it is meant for.
    route_only: bool = False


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
        given = {} if self._needs_a_server else self.model_extra or {}
        return [name for name in _IGNORED if given.get(name)]

    def route_request(self, cascade: Cascade, route_only: bool = False) -> RouteRequest:
        passed = None if route_only else self._passed_through(cascade.config)
        turns = [message.turn for message in self.messages]
        if self._needs_a_server:  # Agents judge the last thing that the user said.
            asked = [place for place, (role, text) in enumerate(turns) if role == "user" and text]
            turns = turns[: asked[-1] + 1] if asked else [("user", "(no text)")]
        *turns, (role, question) = turns
        if role != "user":
            raise FieldError("messages", "the last must be the user's.")
        options = tuple(choice.strip() for choice in self.choices or ())
        query = Query("", "", question.strip(), "span", (), options, self.context.strip())
        kind, task = self.kind, self.task
        if not (options or kind) and (forwarded := _forwarded(question, turns, cascade.config)):
            query, kind, task, turns = forwarded
        aims = {"alpha": self.alpha, "budget": self.budget, "keep": self.keep}
        is_raw = self.hop is None and kind is self.kind
        request = cascade.request(query, kind, task, tuple(turns), aims, is_raw)
        limit = self.max_completion_tokens or self.max_tokens
        request = replace(
            request, max_new_tokens=limit, route_only=route_only, passed_through=passed
        )
        if (hop := self.hop) is None:
            return request
        request = replace(request, alpha=hop.alpha, weights=Weights(*hop.weights))
        return replace(request, confidences=hop.heard, hops=hop.count, route_only=hop.route_only)

    @property
    def _needs_a_server(self) -> tuple[str, str] | None:
        """The field that only a served member can honour, and what it asks for."""
        given = dict(self.model_extra or {})
        if given.get("tool_choice") == "none":
            given.pop("tools", None)
        for name, harmless in _FOR_SERVERS.items():
            if given.get(name) and given[name] not in harmless:
                return name, "this"
        held = ((f"messages.{place}", own.beyond_text) for place, own in enumerate(self.messages))
        return next(((field, what) for field, what in held if what), None)

    def _passed_through(self, config: CascadeConfig) -> dict[str, Any] | None:
        given = self.model_extra or {}
        for name, harmless in _UNSUPPORTED.items():
            if given.get(name) and given[name] not in harmless:
                raise FieldError(name, "a cascade does not support this. Leave it out.")
        if (needed := self._needs_a_server) is None:
            return None
        if not any(member.server for member in config.members.values()):
            raise FieldError(
                needed[0],
                f"only a member on a server can take {needed[1]}, and this pool has no served "
                "member. Leave it out, or serve a run that has one.",
            )
        body = self.model_dump(include=_PASSED_THROUGH, exclude_unset=True)
        return {name: value for name, value in body.items() if value not in (None, [])}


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
