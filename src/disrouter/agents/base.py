"""What a kind of agent declares. Evaluation, `plan`, `train`, `ask` and `serve` all run it."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from disrouter.config import Settings
from disrouter.errors import InputError
from disrouter.grading import Grader, grade_all
from disrouter.store.store import Arrays
from disrouter.support.hashing import digest_code
from disrouter.tasks import prompts
from disrouter.training.labels import Label
from disrouter.training.linear_probe import Features, probe_confidence
from disrouter.types import (
    MOST_CANDIDATES,
    Adapter,
    Call,
    Prompt,
    PromptStyle,
    Query,
    Reply,
    Request,
    Result,
    Scenario,
    Verdict,
)

if TYPE_CHECKING:
    from disrouter.engines.hf.model import LoadedModel
    from disrouter.training.loop import Objective


@dataclass(frozen=True)
class Seat:
    """An agent's view of the pool member that it runs on: its prompt style, limits and adapter.

    A served member may have no adapter.
    """

    style: PromptStyle
    max_new_tokens: int
    encoder_decoder: bool
    adapter: Adapter | None = None
    scenario: Scenario | None = None
    seed: int = 0
    follow_up: int = 0
    # For an objective that rewards replies.
    grade: Grader = grade_all
    # For the same: the replies to the agent's `rollouts`.
    rollouts: Sequence[Reply] = ()
    # Whether a server writes the member's answers.
    is_served: bool = False

    @classmethod
    def of(
        cls,
        settings: Settings,
        encoder_decoder: bool,
        grade: Grader = grade_all,
        is_served: bool = False,
    ) -> "Seat":
        return cls(
            style=settings.prompt,
            max_new_tokens=settings.generation.limit(settings.prompt),
            encoder_decoder=encoder_decoder,
            seed=settings.seed,
            follow_up=settings.generation.follow_up_limit(settings.prompt),
            grade=grade,
            is_served=is_served,
        )

    def request(self, query: Query, prompt: Prompt | None = None) -> Request:
        """A greedy answer; by default, to the task's prompt."""
        prompt = prompt or prompts.answering(query, self.style)
        return prompts.request(prompt, query, self.max_new_tokens, self.follow_up)

    def samples(self, query: Query, count: int, temperature: float = 0.7) -> list[Request]:
        drawn = replace(self.request(query), temperature=temperature, seed=self.seed)
        return [replace(drawn, sample=sample) for sample in range(count)]


class Agent(ABC):
    """A kind of agent: what to ask a member, and how to turn the results into a confidence.

    Subclass it and write `calls`. Add `objective` to train an adapter, or `features` to fit a
    linear probe. docs/extending.md has examples.
    """

    # Set from the config: NAME in `agent.NAME`, and the arguments beside its `_target_`.
    name = ""
    options: Mapping[str, Any] = {}

    # The multiple of a member's cost that reading its confidence incurs. With None, it is measured:
    # the tokens that its calls write, as a share of those in the member's answers.
    charge: float | None = 0.0
    # Whether the member answers first, and `calls` reads that. `charge` then covers the answer.
    reads_answer = False
    # Whether answers are written with the adapter on, from `request`.
    own_answers = False
    # It answers from this confidence on. With None, the rule is fitted on the calibration rows.
    threshold: float | None = None
    scenarios: Sequence[Scenario] = ()
    # Whether a served member with no weights learns this confidence from the questions' words.
    learns_from_words = False
    in_self_assessment = True
    # The rows that its linear probe is fitted on. A probe of a few numbers can use "calibration".
    probe_split = "train"

    # The kind whose adapter this one's training continues.
    starts_from: str | None = None
    # Whether its training is skipped where the model is always right, or always wrong.
    needs_varied_labels = False
    # Raise it when a change would give other weights. With None, any edit of the file does.
    version: int | None = None
    # An older version whose stored adapters are still accepted.
    former_version: int | None = None

    def configure(
        self, name: str, options: Mapping[str, Any], build: Callable[[str], "Agent | None"]
    ) -> None:
        """Takes its name and arguments from the config. `build` makes another kind from there."""
        vars(self).update(name=name, options=options)

    @abstractmethod
    def calls(self, seat: Seat, query: Query, response: str | None) -> Sequence[Call]:
        """What to ask the member, adapter on. `response` is its answer, with `reads_answer`."""

    def confidence(self, query: Query, results: Sequence[Result]) -> float:
        """From 0 to 1, given the result of each call. By default, the first call's verdict."""
        if not isinstance(results[0], Verdict):
            raise InputError(f"agent.{self.name} writes replies, so it must define `confidence`.")
        return results[0].probability

    def features(self, query: Query, replies: Sequence[Any]) -> Features:
        """In place of `confidence`: what a linear probe, fitted on `probe_split`, reads."""
        raise NotImplementedError

    def request(self, seat: Seat, query: Query) -> Request:
        """How the member answers, with `own_answers`."""
        return seat.request(query)

    def unforced(self, seat: Seat, query: Query) -> Request | None:
        """For a kind that is trained to answer or reject: the request that leaves it the choice."""
        return None

    def objective(
        self, model: "LoadedModel", seat: Seat, labels: Sequence[Label], settings: Settings
    ) -> "Objective":
        """How its adapter trains. A kind that does not define this has no adapter."""
        raise NotImplementedError

    def rollouts(self, seat: Seat, labels: Sequence[Label], settings: Settings) -> list[Request]:
        """The replies that `objective` needs from the adapter that it starts from.

        The run's back end writes them beforehand, in large batches and through the store.
        """
        return []

    def held_out_loss(
        self, seat: Seat, confidence: np.ndarray, correct: np.ndarray, settings: Settings
    ) -> float:
        """For the training's curves. By default, the log loss."""
        chance = np.where(correct, confidence, 1 - confidence)
        return float(-np.log(chance.clip(min=1e-7)).mean())

    def recipe(self, settings: Settings) -> dict[str, Any]:
        """The settings that `objective` reads, for the adapter's key. By default, all it may."""
        values = {}
        for section in ("sft", "rl", "calibrated"):
            for name, value in getattr(settings, section):
                values[f"{section}.{name}"] = value
        return values | reward_recipe(settings)

    def training_tokens(self, settings: Settings, rows: int, prompt: float, reply: float) -> float:
        """For `plan`, from the number of labels and the usual lengths."""
        return rows * (prompt + reply)

    def diverged(self, history: Sequence[dict[str, float]]) -> bool:
        """Whether a finished training's curves show that it blew up."""
        return False

    def training_warning(self, history: Sequence[dict[str, float]]) -> str | None:
        """A warning about a finished training, to follow the member's name."""
        return None

    @property
    def purpose(self) -> str:
        """For the adapter's model card."""
        docstring = inspect.cleandoc(type(self).__doc__ or "")
        first_paragraph = docstring.split("\n\n")[0]
        return " ".join(first_paragraph.split())

    @property
    def trains(self) -> bool:
        return type(self).objective is not Agent.objective

    @property
    def fits_linear_probe(self) -> bool:
        return type(self).features is not Agent.features

    @property
    def code_digest(self) -> str:
        """A digest of a user's code for this kind; empty for the packaged kinds."""
        return digest_code(type(self))

    @staticmethod
    def signal_of(name: str) -> str:
        """A kind's name in a router's `needs`. The calibrated agent's is a table's column too."""
        return "confidence" if name == "calibrated" else name

    @property
    def signal(self) -> str:
        return self.signal_of(self.name)

    @property
    def signals(self) -> dict[str, Scenario | None]:
        """Its keys in a router's `signals`: one for each scenario."""
        if not self.scenarios:
            return {self.signal: None}
        return {f"{self.signal}/{scenario.slug}": scenario for scenario in self.scenarios}

    def signal_at(self, alpha: float) -> str:
        """The signal of the scenario nearest α, the weight on cost. A tie goes to the lower."""
        by_alpha = {}
        for signal, scenario in self.signals.items():
            scenario_alpha = scenario.alpha if scenario else 0.0
            by_alpha[scenario_alpha] = signal
        nearest = min(sorted(by_alpha), key=lambda candidate: round(abs(candidate - alpha), 9))
        return by_alpha[nearest]

    @property
    def middle_signal(self) -> str:
        """The signal by which its training is judged."""
        return self.signal_at(0.5)

    def shown_name(self, signal: str) -> str:
        """Its name in the tables, with the scenario of this signal, as in `sft/balance`."""
        return self.name + signal.removeprefix(self.signal)

    def answer(self, seat: Seat, query: Query) -> tuple[Request, Adapter | None]:
        """The call that writes the member's answer."""
        if self.own_answers:
            return self.request(seat, _blinded(query)), seat.adapter
        return seat.request(query), None

    def validated_calls(self, seat: Seat, query: Query, response: str | None) -> list[Call]:
        calls = list(self.calls(seat, _blinded(query), response))
        if not all(isinstance(call, Call) for call in calls):
            raise InputError(f"agent.{self.name}: `calls` must return Requests and Probes.")
        requests = [call for call in calls if isinstance(call, Request)]
        if any(len(request.candidates) > MOST_CANDIDATES for request in requests):
            raise InputError(f"agent.{self.name}: give at most {MOST_CANDIDATES} `candidates`.")
        if self.charge == 0 and any(request.stop_after != 0 for request in requests):
            raise InputError(
                f"agent.{self.name} writes replies to find its confidence, and they are not free. "
                "Set its `charge`: 1 for each whole answer, or None to have it measured."
            )
        return calls

    def starts_answer(self, seat: Seat, query: Query, calls: Sequence[Call]) -> bool:
        """Whether its only call looks into the member's answer, or into the start of it."""
        call = _only_request(calls)
        if call is None or not call.looks_inside:
            return False
        answer, adapter = self.answer(seat, query)
        ends_alike = call.stop_after is not None or call.follow_up == answer.follow_up
        return ends_alike and call.plain == answer.plain and seat.adapter == adapter

    def branches_from_answer(self, seat: Seat, query: Query, calls: Sequence[Call]) -> bool:
        """Whether its only call is a side reply that shares the prefill of the member's answer."""
        call = _only_request(calls)
        if call is None or not call.branch or call.stop_after is None:
            return False
        answer, adapter = self.answer(seat, query)
        return call.trunk == answer.plain and seat.adapter == adapter

    def validated_features(self, query: Query, results: Sequence[Result]) -> Features:
        found = self.features(_blinded(query), results)
        if not _is_usable(found):
            raise InputError(
                f"agent.{self.name}: `features` must return Features with a hidden state or with "
                "finite values. Check that its calls ask for `hidden_state` or `logprobs`."
            )
        return found

    def validated_confidence(
        self, query: Query, results: Sequence[Result], probe: Arrays | None = None
    ) -> float:
        """`probe` is the member's fitted probe, for a kind that has `features`."""
        if probe:
            return probe_confidence(probe, self.validated_features(query, results))
        value = self.confidence(_blinded(query), results)
        if value is None or not 0 <= value <= 1:
            raise InputError(f"agent.{self.name} gave the confidence {value}. Return 0 to 1.")
        return float(value)


def is_reused(call: Any, result: Any) -> bool:
    """Whether an answer takes over the work of the call that started it."""
    return call.stop_after is None or (isinstance(result, Reply) and result.resumable)


def reward_recipe(settings: Settings) -> dict[str, Any]:
    """What a training that writes replies and grades them depends on."""
    recipe: dict[str, Any] = {
        "gamma": settings.gamma,
        "max_new_tokens": settings.generation.limit(settings.prompt),
    }
    follow_up = settings.generation.follow_up_limit(settings.prompt)
    if follow_up:
        recipe["follow_up"] = follow_up
    if settings.judge.model:
        recipe["judge"] = settings.judge.model
    return recipe


def last_fifth(history: Sequence[dict[str, float]]) -> Sequence[dict[str, float]]:
    """The steps by which a finished training is judged."""
    return history[-max(1, len(history) // 5) :]


def _only_request(calls: Sequence[Call]) -> Request | None:
    """The one call, if there is just one and it is a request."""
    if len(calls) == 1 and isinstance(calls[0], Request):
        return calls[0]
    return None


def _is_usable(features: object) -> bool:
    if not isinstance(features, Features):
        return False
    if features.hidden_state is None and len(features.values) == 0:
        return False
    return all(math.isfinite(value) for value in features.values)


def _blinded(query: Query) -> Query:
    """Without what a live query lacks, so that no agent can lean on it."""
    return replace(query, id="", benchmark="", golds=())
