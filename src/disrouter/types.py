"""The domain types that every layer shares."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

if TYPE_CHECKING:
    import numpy as np

__all__ = ["Example", "Finish", "Probe", "Prompt", "Query", "Reply", "Request", "Verdict"]

# The names of the kinds of answer. `grading.answer_kind` gives each one's behaviour.
Kind = Literal["choice", "number", "span", "math", "judge"]
Normaliser = Literal["drop", "squad", "signs"]
PromptStyle = Literal["cot", "direct"]
Formula = Literal["paper", "blend"]
CostBy = Literal["fixed", "compute", "dollars"]

# The longest question, with its passage and options, that any entry point takes.
MOST_CHARACTERS = 100_000
# The most `candidates` that a request may have: one for each option's letter.
MOST_CANDIDATES = 26
# The scopes that average benchmarks.
GROUPS = ("in_domain", "out_of_domain", "all")
# The ways to lose utility against the oracle.
LOSSES = ("passed_on_needlessly", "answered_wrongly", "no_one_could")
# The ways to have `answered_wrongly`.
CAUSES = ("right_member_passed_on", "overconfident", "right_member_not_asked")


@dataclass(frozen=True)
class Query:
    """One question. `instruction`, `system` and `grader` are its task's, where that sets them."""

    id: str
    benchmark: str
    question: str
    kind: Kind
    golds: tuple[str, ...]
    choices: tuple[str, ...] = ()
    context: str = ""
    normaliser: Normaliser = "drop"
    instruction: str = ""
    system: str = ""
    grader: str = ""
    # Whether other questions have these words and other options, as "Which is true?" may.
    shares_stem: bool = False

    # These fields are in a digest only when set, so that adding them changed no stored key.
    DIGESTED_IF_SET: ClassVar = ("instruction", "system", "grader", "shares_stem")

    @property
    def is_judged(self) -> bool:
        return self.kind == "judge" and not self.grader


@dataclass(frozen=True)
class Prompt:
    """The text that a model is given: a `passage`, which may be shortened to fit, and a `body`.

    The reply is made to start with `lead`. `earlier` is what the model has already written, in a
    follow-up. `turns` are the roles and texts of a conversation so far.
    """

    body: str
    passage: str = ""
    lead: str = ""
    system: str = ""
    earlier: str = ""
    turns: tuple[tuple[str, str], ...] = ()

    DIGESTED_IF_SET: ClassVar = ("system", "earlier", "turns")

    @property
    def text(self) -> str:
        if not self.passage:
            return self.body
        return f"{self.passage}\n\n{self.body}"

    @property
    def messages(self) -> list[dict[str, str]]:
        messages = []
        if self.system:
            messages.append({"role": "system", "content": self.system})
        for role, text in self.turns:
            messages.append({"role": role, "content": text})
        messages.append({"role": "user", "content": self.text})
        return messages


@dataclass
class PausedReply:
    """A holder for a live query's paused reply and its KV cache, so that it can be resumed."""

    paused: Any = None


@dataclass(frozen=True)
class Request:
    """One reply to generate. `seed` and `sample` fix the draw when `temperature` is above 0.

    `kind` and `choices` repeat what the prompt asks for, so that a line can be read as its answer.
    `follow_up` is the tokens allowed for an answer line, if the reply ends without one.
    `free` turns the stop rule off, for a chat, so no answer line ends the reply. `watch` is given a
    live reply's text so far, and ends it by returning True.

    `logprobs` and `hidden_state` ask for those fields of the `Reply`. `stop_after` pauses the reply
    after that many tokens; with 0, the model only reads the prompt. `candidates` asks for the
    probability that the reply starts with each of these texts' first token.

    With `branch`, it is a side reply that opens with those words. It shares the prefill of the
    reply to the same prompt, and changes nothing in that reply.
    """

    prompt: Prompt
    max_new_tokens: int
    temperature: float = 0.0
    seed: int = 0
    sample: int = 0
    kind: Kind | None = None
    choices: tuple[str, ...] = ()
    follow_up: int = 0
    free: bool = False
    watch: Callable[[str], bool] | None = field(default=None, compare=False)
    logprobs: bool = False
    hidden_state: bool = False
    stop_after: int | None = None
    session: PausedReply | None = field(default=None, compare=False)
    candidates: tuple[str, ...] = ()
    branch: str = ""

    DIGESTED_IF_SET: ClassVar = (
        "follow_up",
        "free",
        "watch",
        "logprobs",
        "hidden_state",
        "stop_after",
        "session",
        "candidates",
        "branch",
    )

    @property
    def looks_inside(self) -> bool:
        """Whether it asks for anything but a whole reply's text."""
        is_partial = self.stop_after is not None
        return self.logprobs or self.hidden_state or is_partial or bool(self.candidates)

    @property
    def most_tokens(self) -> int:
        """The most that it writes, before it pauses or is cut."""
        if self.stop_after is None:
            return self.max_new_tokens
        return min(self.stop_after, self.max_new_tokens)

    @property
    def plain(self) -> "Request":
        """The request for the text alone. Requests that agree in it write the same tokens."""
        return replace(self, follow_up=0, logprobs=False, hidden_state=False, stop_after=None)

    @property
    def trunk(self) -> "Request":
        """The plain request that it branches from, or `plain` if it is no branch."""
        if self.branch:
            return replace(self.plain, branch="", candidates=())
        return self.plain


class Finish(StrEnum):
    """The reason that a reply ended."""

    END = "end"
    ANSWER = "answer"
    REJECTION = "rejection"
    LOOP = "loop"
    LENGTH = "length"
    # A server filtered the query, or found it too long.
    REFUSED = "refused"
    # It reached its request's `stop_after`.
    PAUSED = "paused"


@dataclass(frozen=True)
class Reply:
    """What a model wrote, and the tokens that it read and wrote to do so.

    `logprobs` has each written token's log-probability, before any temperature. `hidden_state` is
    layers × width: the residual stream at a few depths, as the mean of its values at the prompt's
    last token and at the last token read. The latter alone says little but which token that is.
    A branch's opening words count among its `new_tokens`.
    """

    text: str
    finish: Finish
    prompt_tokens: int
    new_tokens: int
    shortened: bool = False
    # The text and the counts then cover both calls.
    followed_up: bool = False
    logprobs: tuple[float, ...] | None = None
    hidden_state: "np.ndarray | None" = field(default=None, compare=False)
    # With `stop_after`: whether its engine can write on without reading the prompt again.
    resumable: bool = False
    # Its follow-up, where the engine has already written that from this reply's KV cache.
    continuation: "Reply | None" = None
    # One for each of the request's `candidates`.
    candidate_probabilities: tuple[float, ...] = ()

    @property
    def cut(self) -> bool:
        return self.finish in (Finish.LENGTH, Finish.LOOP)


@dataclass(frozen=True)
class Probe:
    """A yes-or-no question, read in one forward pass: would a reply start with `yes` or `no`?"""

    prompt: Prompt
    yes: str
    no: str
    # Whether a server's reply that is neither counts as a failed call, and not as one half.
    must_be_read: bool = False

    DIGESTED_IF_SET: ClassVar = ("must_be_read",)


@dataclass(frozen=True)
class Verdict:
    """A probe's result: the probability of its `yes` against its `no`."""

    probability: float
    prompt_tokens: int
    shortened: bool = False


@dataclass(frozen=True)
class Scenario:
    """A value of α that an agent is told of in its prompt."""

    name: str
    alpha: float
    advice: str

    @property
    def slug(self) -> str:
        return self.name.lower().replace(" ", "_")


class Example(NamedTuple):
    """One thing that an adapter is trained on: a prompt, and the reply that it is drawn towards.

    `p` is the query's label, and `scenario` is a scenario's `slug`.
    """

    prompt: Prompt
    target: str
    query_id: str = ""
    scenario: str = ""
    p: float = math.nan


OnText = Callable[[str], None]
Call = Request | Probe
Result = Reply | Verdict


def tokens_of(result: Result) -> tuple[float, float]:
    """The tokens read and the tokens written. NaN if a server reported no counts."""
    if isinstance(result, Reply):
        written = result.new_tokens
        refused = result.finish == Finish.REFUSED
    else:
        written = 1
        refused = not result.probability
    # A call that was turned away used none, so its count of 0 is true.
    if result.prompt_tokens or refused:
        return result.prompt_tokens, written
    return math.nan, math.nan


@dataclass(frozen=True)
class Adapter:
    """A PEFT adapter folder and the digest of its contents."""

    path: Path
    digest: str


def total_tokens(results: Sequence[Result]) -> tuple[float, float]:
    """The tokens read and the tokens written, summed over the results."""
    counts = [tokens_of(result) for result in results]
    total_read = sum(read for read, _ in counts)
    total_written = sum(written for _, written in counts)
    return total_read, total_written
