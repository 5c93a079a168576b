"""Parses a request to OpenAI's chat API into a `RouteRequest`."""

from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    StringConstraints,
    field_validator,
)

from disrouter.artifacts.cascade_file import CascadeConfig, TaskWording
from disrouter.config import Alpha, Count, Positive, Share
from disrouter.errors import InputError
from disrouter.metrics.utility import Weights
from disrouter.serving.cascade import Cascade
from disrouter.serving.passthrough import ForwardedAnswer
from disrouter.serving.request import Answer, RouteRequest, Turn
from disrouter.tasks.prompts import unwrapped
from disrouter.types import Kind, Query

# Fields that only a served member can honour. A request with one is passed through to it.
_FOR_SERVERS = ("response_format", "tool_choice", "function_call", "tools", "functions")
# The field that can turn each list of tools off.
_SWITCHES = {"tools": "tool_choice", "functions": "function_call"}
# Those that then go along. In other requests they have no effect, since decoding is greedy.
_SAMPLING = (
    "parallel_tool_calls",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "reasoning_effort",
)
_UNSUPPORTED = (
    "logprobs",
    "top_logprobs",
    "logit_bias",
    "modalities",
    "audio",
    "web_search_options",
)
# The cascade's own fields that word a question. One that is passed through is not reworded.
_WORDING = ("choices", "context", "kind", "task")
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")
# By field, the values that ask for nothing, besides null and an empty text, list or object.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    "temperature": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
}
_EMPTY_VALUES: tuple[Any, ...] = (None, "", [], {})


def _as_a_list(stop: Any) -> Any:
    if stop and isinstance(stop, str):
        return [stop]
    return stop or []


_Stop = Annotated[str, StringConstraints(min_length=1, max_length=256)]
_Stops = Annotated[list[_Stop], Field(max_length=16), BeforeValidator(_as_a_list)]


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
        for part in _parts_of(content):
            if not isinstance(part, dict) or not isinstance(part.get("text", ""), str):
                raise ValueError("give text, or a list of parts that each have a `type`")
        return content

    @property
    def turn(self) -> Turn:
        texts = [part["text"] for part in _parts_of(self.content) if "text" in part]
        return self.role.replace("developer", "system"), "\n".join(texts)

    @property
    def beyond_text(self) -> str | None:
        """What it holds that only a served member can take."""
        extra = self.model_extra or {}
        has_a_call = extra.get("tool_calls") or extra.get("function_call")
        if has_a_call or self.role in ("tool", "function"):
            return "a tool call or a tool's result"
        for part in _parts_of(self.content):
            if "text" not in part:
                return f"a part of the type {part.get('type')}"
        return None


class FromPredecessor(BaseModel):
    """What one member's process sends with anything that it asks of the next."""

    # The fingerprint of its cascade.
    cascade: str
    # The fields of a `Weights`.
    weights: tuple[FiniteFloat, FiniteFloat, FiniteFloat, str, FiniteFloat]
    # The number of processes passed so far.
    count: int


class _Hop(FromPredecessor):
    """What a query carries from one member's process to the next."""

    alpha: float
    # Those gathered so far, under the name that they have between processes.
    confidences: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(alias="heard")
    # The member that it is meant for.
    member: str | None = None
    route_only: bool = False


class _Question(NamedTuple):
    """What is asked, as `Cascade.request` takes it."""

    query: Query
    kind: Kind | Literal["chat"] | None
    task: str | None
    turns: list[Turn]
    is_raw: bool


class Chat(BaseModel):
    """The body of a chat request: OpenAI's fields, and the cascade's own."""

    model_config = ConfigDict(extra="allow")

    messages: Annotated[list[_Message], Field(min_length=1)]
    model: Any = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    n: Literal[1] | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: _Stops = []
    alpha: Alpha | None = None
    budget: Positive | None = None
    keep: Share | None = None
    choices: list[str] | None = None
    context: str = ""
    kind: Kind | Literal["chat"] | None = None
    task: str | None = None
    hop: _Hop | None = None

    def route_request(self, cascade: Cascade, route_only: bool = False) -> RouteRequest:
        passed_through = None
        if not route_only:
            self._check_fields(cascade.config)
            passed_through = self._body_to_pass_through()
        question = self._question(cascade.config)
        request = cascade.request(
            question.query,
            question.kind,
            question.task,
            tuple(question.turns),
            {"alpha": self.alpha, "budget": self.budget, "keep": self.keep},
            question.is_raw,
        )
        request = replace(
            request,
            max_new_tokens=self._token_limit,
            route_only=route_only,
            passed_through=passed_through,
        )
        if self.hop is None:
            return request
        return replace(
            request,
            alpha=self.hop.alpha,
            weights=Weights(*self.hop.weights),
            confidences=self.hop.confidences,
            hops=self.hop.count,
            route_only=self.hop.route_only,
        )

    def ignored_fields(self, answer: Answer | None, config: CascadeConfig) -> list[str]:
        """The fields that did not reach the answering member. `answer` is None until whole."""
        ignored = _asking_for_something(self.model_extra)
        if isinstance(answer, ForwardedAnswer):
            ignored = [name for name in ignored if name not in _FOR_SERVERS + _SAMPLING]
            ignored += answer.dropped
            ignored += [name for name in _WORDING if getattr(self, name)]
        else:
            for place, message in enumerate(self.messages):
                names = _asking_for_something(message.model_extra)
                ignored += [f"messages.{place}.{name}" for name in names]
        if answer and _has_its_own_token_limit(config, answer.model):
            ignored += [name for name in _TOKEN_LIMITS if getattr(self, name)]
        elif self.max_tokens not in (None, self._token_limit):
            ignored.append("max_tokens")
        return ignored

    @property
    def _token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def _question(self, config: CascadeConfig) -> _Question:
        turns = [message.turn for message in self.messages]
        if self._need_for_a_server():
            turns = _up_to_the_last_question(turns)
        role, text = turns.pop()
        if role != "user":
            raise FieldError("messages", "the last must be the user's.")
        if not (self.choices or self.kind or self.context or self.task):
            question = _question_in_a_pools_prompt(text, turns, config)
            if question:
                return question
        choices = tuple(choice.strip() for choice in self.choices or ())
        query = Query("", "", text.strip(), "span", (), choices, self.context.strip())
        return _Question(query, self.kind, self.task, turns, is_raw=self.hop is None)

    def _need_for_a_server(self) -> tuple[str, str] | None:
        """A field that only a served member can honour, and what it asks for."""
        extra = self.model_extra or {}
        given = _asking_for_something(extra)
        for name in _FOR_SERVERS:
            is_turned_off = name in _SWITCHES and extra.get(_SWITCHES[name]) == "none"
            if name in given and not is_turned_off:
                return name, "this"
        for place, message in enumerate(self.messages):
            if message.beyond_text:
                return f"messages.{place}", message.beyond_text
        return None

    def _check_fields(self, config: CascadeConfig) -> None:
        """Refuses a field that this cascade cannot honour."""
        for name in _asking_for_something(self.model_extra):
            if name in _UNSUPPORTED:
                raise FieldError(name, "a cascade does not support this. Leave it out.")
        need = self._need_for_a_server()
        if need and not any(member.server for member in config.members.values()):
            field, what = need
            raise FieldError(
                field,
                f"only a member on a server can take {what}, and this pool has no served member. "
                "Leave it out, or serve a run that has one.",
            )

    def _body_to_pass_through(self) -> dict[str, Any] | None:
        """None for a request that any member can answer."""
        if not self._need_for_a_server():
            return None
        names = {"messages", "stop", *_FOR_SERVERS, *_SAMPLING}
        body = self.model_dump(include=names, exclude_unset=True)
        body["max_tokens"] = self._token_limit  # The member's client spells it as its server does.
        return {name: value for name, value in body.items() if value not in (None, [])}


def _parts_of(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    return [{"text": content or ""}]


def _asking_for_something(fields: dict[str, Any] | None) -> list[str]:
    """The names of the fields whose values are neither empty nor neutral."""
    return [
        name
        for name, value in (fields or {}).items()
        if value not in _EMPTY_VALUES + _NEUTRAL_VALUES.get(name, ())
    ]


def _has_its_own_token_limit(config: CascadeConfig, name: str) -> bool:
    """Whether a member's `server.extra` sets one, which then overrides the caller's."""
    member = config.members.get(name)
    if member is None or member.server is None:
        return False
    return any(member.server.extra.get(field) for field in _TOKEN_LIMITS)


def _up_to_the_last_question(turns: list[Turn]) -> list[Turn]:
    """Among tool calls and their results, agents judge the last thing that the user said."""
    for place in reversed(range(len(turns))):
        role, text = turns[place]
        if role == "user" and text:
            return turns[: place + 1]
    return [("user", "(no text)")]


def _question_in_a_pools_prompt(
    text: str, turns: list[Turn], config: CascadeConfig
) -> _Question | None:
    """The question in a whole prompt from a run that has this server as a member.

    Such a prompt must not be given an instruction twice. None if the text is not one.
    """
    instructions = {wording.instruction for wording in config.tasks.values()} - {""}
    parsed = unwrapped(text, instructions, config.prompt)
    if not parsed:
        return None
    query, style = parsed
    if style != config.prompt:
        raise InputError(
            f"This cascade answers with prompt={config.prompt}, not {style}. "
            "Run with that, or serve another run."
        )
    system = turns[0][1] if turns else ""
    wording = TaskWording(instruction=query.instruction, system=system)
    for task, tasks_wording in config.tasks.items():
        if tasks_wording == wording:
            kind = query.kind
            if query.instruction and not query.choices:
                kind = config.kinds[task]
            return _Question(query, kind, task, turns[1:], is_raw=False)
    return _Question(query, query.kind, None, turns, is_raw=False)
