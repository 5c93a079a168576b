"""One question on its way through a cascade: what is asked, who asks it, and what they get."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from disrouter.errors import AbandonedError, InputError
from disrouter.grading import LETTERS
from disrouter.metrics.utility import Weights
from disrouter.tasks.prompts import transcript
from disrouter.types import (
    MOST_CHARACTERS,
    Finish,
    Kind,
    OnText,
    Prompt,
    Query,
    Reply,
    Request,
    Result,
)

# A message's role and text.
Turn = tuple[str, str]
# A chat's reply, where the caller gives no limit and the run's is shorter.
_CHAT_TOKENS = 512


@dataclass(frozen=True)
class RouteRequest:
    """A question with its routing settings, as it passes from member to member."""

    query: Query
    alpha: float
    weights: Weights
    task: str | None = None
    max_new_tokens: int | None = None
    # The messages that came before the question.
    turns: tuple[Turn, ...] = ()
    # Whether the answering member gets the messages as they are, with no instruction.
    is_chat: bool = False
    # The confidences that other processes have gathered, and how many it has passed through.
    confidences: dict[str, float] = field(default_factory=dict)
    hops: int = 0
    # The budget that its bill counts against.
    budget: float | None = None
    # Whether the cheapest member answers with no routing, as it does when that budget is far over.
    is_rationed: bool = False
    # Whether only the choice of member is wanted, and no answer.
    route_only: bool = False
    # The body of a chat request with tools or the like, which goes as it is to a served member.
    passed_through: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        query = self.query
        if not query.question.strip():
            raise InputError("The question is empty. Ask something.")
        texts = [query.question, query.context, *query.choices]
        texts += [text for _, text in self.turns]
        if sum(map(len, texts)) > MOST_CHARACTERS:
            raise InputError(f"The question is over {MOST_CHARACTERS:,} characters. Shorten it.")
        if len(query.choices) == 1 or len(query.choices) > len(LETTERS):
            raise InputError(f"Give choices as a list of 2 to {len(LETTERS)} options.")
        if query.kind not in get_args(Kind) or (query.choices and query.kind != "choice"):
            kinds = ", ".join(get_args(Kind))
            raise InputError(f"kind must be chat or one of {kinds}; with choices, choice.")

    @property
    def is_plain_question(self) -> bool:
        """Whether the answer's prompt is the one that agents judge."""
        return not (self.turns or self.is_chat)

    @property
    def query_for_confidence(self) -> Query:
        """The query that agents judge. They know single questions, so turns are its passage."""
        passage = f"{transcript(self.turns)}\n\n{self.query.context}".strip()
        return replace(self.query, context=passage)

    def conversation(self, runs_limit: int) -> Request:
        """The call that writes a chat's reply."""
        prompt = Prompt(self.query.question, self.query.context, turns=self.turns)
        limit = self.max_new_tokens or max(runs_limit, _CHAT_TOKENS)
        return Request(prompt, limit, free=True)

    def after_turns(self, call: Request) -> Request:
        """The call with the earlier turns. The caller's system message replaces the task's."""
        prompt = replace(call.prompt, turns=self.turns)
        if any(role == "system" for role, _ in self.turns):
            prompt = replace(prompt, system="")
        return replace(call, prompt=prompt)


@dataclass(frozen=True)
class Caller:
    """Whoever waits for a request's answer."""

    # Is given the reply so far, as it is written.
    on_text: OnText | None = None
    stop: Sequence[str] = ()
    # Is set when they stop waiting.
    gone: threading.Event = field(default_factory=threading.Event)
    # Is given the results of each call as it ends, so that it is billed whatever happens next.
    on_results: Callable[[list[Result]], None] = field(default=lambda _: None)

    def quiet(self) -> "Caller":
        """The same caller, for a reply that is neither streamed to them nor cut at their stops."""
        return replace(self, on_text=None, stop=())

    def stopped(self, reply: Reply) -> Reply:
        """The reply up to the first stop string."""
        kept = self._before_stop(reply.text)
        if kept == reply.text:
            return reply
        return replace(reply, text=kept, finish=Finish.END)

    def watch(self, text: str) -> bool:
        """Streams the reply so far, and says whether to stop writing it."""
        if self._before_stop(text) != text:
            return True
        if self.on_text:
            # What may be the start of a stop string is held back.
            starts = [stop[:length] for stop in self.stop for length in range(len(stop))]
            held_back = max(filter(text.endswith, starts), key=len, default="")
            self.on_text(text.removesuffix(held_back).strip())
        return self.gone.is_set()

    def raise_if_gone(self) -> None:
        if self.gone.is_set():
            raise AbandonedError

    def _before_stop(self, text: str) -> str:
        places = [text.find(stop) for stop in self.stop if stop in text]
        return text[: min(places, default=len(text))]


@dataclass(frozen=True)
class Answer:
    """A cascade's reply to one question, with its route.

    `path` lists the members visited, ending with `model`, the one that answered. `confidences` has
    those that gave one; the last need not.
    """

    text: str
    answer: str | None
    model: str
    path: list[str]
    cost: float
    confidences: dict[str, float]
    alpha: float
    prompt_tokens: int
    new_tokens: int
    cut: bool
    # With rejections, if every member that was asked has a price.
    cost_usd: float | None = None
    # Whether its passage lost its end, to fit the model.
    shortened: bool = False
