"""One question on its way through a cascade."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from disrouter.errors import InputError
from disrouter.grading import LETTERS
from disrouter.metrics.utility import Weights
from disrouter.tasks.prompts import transcript
from disrouter.types import MOST_CHARACTERS, Kind, Prompt, Query, Request

# A chat's reply, where the caller gives no limit and the run's is shorter.
_CHAT_TOKENS = 512


@dataclass(frozen=True)
class RouteRequest:
    """A question with its routing settings, as it passes from member to member.

    `turns` came before the question. In a `chat`, the answering member gets no instruction.
    """

    query: Query
    alpha: float
    weights: Weights
    task: str | None = None
    max_new_tokens: int | None = None
    turns: tuple[tuple[str, str], ...] = ()
    chat: bool = False
    # The confidences that other processes have gathered, and how many it has passed through.
    confidences: dict[str, float] = field(default_factory=dict)
    hops: int = 0
    # The budget whose running bill it is on.
    budget: float | None = None
    # Whether the cheapest member answers with no routing, as it does when that bill is far over.
    is_rationed: bool = False
    # Whether only the choice of member is wanted, and no answer.
    route_only: bool = False
    # A chat request with tools or the like, which goes as it is to a served member.
    passed_through: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        query = self.query
        texts = query.question, query.context, *query.choices, *(text for _, text in self.turns)
        if not query.question.strip():
            raise InputError("The question is empty. Ask something.")
        if sum(map(len, texts)) > MOST_CHARACTERS:
            raise InputError(f"The question is over {MOST_CHARACTERS:,} characters. Shorten it.")
        if len(query.choices) == 1 or len(query.choices) > len(LETTERS):
            raise InputError(f"Give choices as a list of 2 to {len(LETTERS)} options.")
        if query.kind not in get_args(Kind) or (query.choices and query.kind != "choice"):
            kinds = ", ".join(get_args(Kind))
            raise InputError(f"kind must be chat or one of {kinds}; with choices, choice.")

    @property
    def query_for_confidence(self) -> Query:
        """The query that agents judge. They know single questions, so earlier turns are its
        passage.
        """
        passage = f"{transcript(self.turns)}\n\n{self.query.context}".strip()
        return replace(self.query, context=passage)

    def conversation(self, longest: int) -> Request:
        """The request for a chat's reply."""
        prompt = Prompt(self.query.question, self.query.context, turns=self.turns)
        return Request(prompt, self.max_new_tokens or max(longest, _CHAT_TOKENS), free=True)

    def after_turns(self, request: Request) -> Request:
        """The request with the earlier turns. The caller's system message replaces the task's."""
        own = any(role == "system" for role, _ in self.turns)
        system = "" if own else request.prompt.system
        return replace(request, prompt=replace(request.prompt, turns=self.turns, system=system))


def wiring_problem(expected: str | None, held: Sequence[str] | None) -> str | None:
    """What is wrong, if a process does not hold the member that its predecessor takes it for."""
    if expected is None or held is None or list(held) == [expected]:
        return None
    return f"It holds {', '.join(held)}, and the run's next member is {expected}"
