"""The paper's agents. Told a scenario, they answer or say "I don't know".

Departures: LoRA in place of full tuning; the answer line comes from our extractor, not from a
stronger model; the scenario wording is ours.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from random import Random
from typing import TYPE_CHECKING, Annotated, Any, cast

import numpy as np
from pydantic import ConfigDict, Field, validate_call

from disrouter.agents.base import Agent, Seat, last_fifth, reward_recipe
from disrouter.config import Section, Settings
from disrouter.errors import InputError
from disrouter.grading.markers import OPENERS, REJECTION
from disrouter.support.hashing import derive_seed
from disrouter.tasks import prompts
from disrouter.training.labels import RAREST_BALANCED_SHARE, Label
from disrouter.types import Example, Probe, Prompt, Query, Request, Scenario

if TYPE_CHECKING:
    from disrouter.engines.hf.model import LoadedModel
    from disrouter.training.loop import Objective

SCENARIOS = (
    Scenario("Performance First", 0.2, "Answer only if you are sure"),
    Scenario("Balance", 0.5, "Answer if you are more likely right than wrong"),
    Scenario("Cost First", 0.8, "Answer if you have any real chance"),
)
_COLLAPSE_MARGIN = 0.02
# A training query in one scenario.
Case = tuple[Label, Scenario]


class ScenarioSettings(Section):
    """A scenario as a config gives it. A `Scenario` will do too."""

    model_config = ConfigDict(from_attributes=True)
    # It becomes part of MLflow's metric names.
    name: Annotated[str, Field(pattern=r"^\w([\w -]*\w)?$")]
    # At 1, a query that it never gets right would need an answer to imitate.
    alpha: Annotated[float, Field(ge=0, lt=1, strict=True)]
    advice: Annotated[str, Field(min_length=1)]


class SftAgent(Agent):
    """An agent that answers or says "I don't know", told a scenario: DiSRouter's SFT stage.

    It learns to reject where p < 1 − α, and elsewhere to give one of the model's right answers.
    """

    scenarios: Sequence[Scenario] = SCENARIOS
    own_answers = True
    needs_varied_labels = True
    threshold = 0.5
    version = 1

    @validate_call
    def __init__(self, *, scenarios: list[ScenarioSettings] | None = None) -> None:
        if scenarios is not None:
            self.scenarios = tuple(
                Scenario(given.name, given.alpha, given.advice) for given in scenarios
            )

    def configure(
        self, name: str, options: Mapping[str, Any], build: Callable[[str], Agent | None]
    ) -> None:
        if self.scenarios is SCENARIOS and self.starts_from:
            earlier = build(self.starts_from)
            if earlier and earlier.scenarios:
                self.scenarios = earlier.scenarios
        slugs = {scenario.slug for scenario in self.scenarios}
        alphas = {scenario.alpha for scenario in self.scenarios}
        count = len(self.scenarios)
        if count == 0 or len(slugs) < count or len(alphas) < count:
            raise InputError(
                f"agent.{name}.scenarios must list one or more, each with a name and an alpha of "
                "its own."
            )
        # An adapter's key holds the scenarios, wherever they came from, unless they are the usual.
        options = {key: value for key, value in options.items() if key != "scenarios"}
        if tuple(self.scenarios) != SCENARIOS:
            options["scenarios"] = [asdict(scenario) for scenario in self.scenarios]
        super().configure(name, options, build)

    def calls(self, seat: Seat, query: Query, response: str | None) -> list[Probe]:
        # Untrained, it has no fixed opener: anything but a rejection is an answer.
        opener = OPENERS[seat.style] if seat.adapter else ""
        return [Probe(in_scenario(seat, query), opener, REJECTION)]

    def request(self, seat: Seat, query: Query) -> Request:
        if not seat.adapter:
            return seat.request(query)
        return _forced(seat, query)

    def unforced(self, seat: Seat, query: Query) -> Request:
        return seat.request(query, in_scenario(seat, query))

    def objective(
        self, model: "LoadedModel", seat: Seat, labels: Sequence[Label], settings: Settings
    ) -> "Objective":
        from disrouter.training.imitation import imitate

        rng = Random(seat.seed)
        examples = []
        for label, scenario in balanced(labels, self.scenarios, settings.sft.examples, rng):
            prompt = in_scenario(replace(seat, scenario=scenario), label.query)
            reply = REJECTION if label.rejects(scenario) else rng.choice(label.targets)
            examples.append(Example(prompt, reply, label.query.id, scenario.slug, label.p))
        return imitate(model, examples, settings.sft.batch_size, settings.sft.learning_rate)

    def recipe(self, settings: Settings) -> dict[str, Any]:
        return {f"sft.{name}": value for name, value in settings.sft}

    def training_tokens(self, settings: Settings, rows: int, prompt: float, reply: float) -> float:
        return settings.sft.examples * (prompt + reply / 2)  # Half of the replies are rejections.


class RlAgent(SftAgent):
    """An agent that answers or says "I don't know", told a scenario: DiSRouter's SFT and RL.

    The reward is 1 if right, 0 if wrong, and (1 − α)^γ for a rejection. Balancing would move the
    threshold that this sets, so the examples are weighted back to their true shares.
    """

    starts_from = "sft"
    version = 3
    # Version 2 wrote each step's answers as it went.
    former_version = 2

    def rollouts(self, seat: Seat, labels: Sequence[Label], settings: Settings) -> list[Request]:
        requests = []
        for label, scenario in self._cases(seat, labels, settings):
            told = replace(seat, scenario=scenario)
            requests.append(_forced(told, label.query))
        return requests

    def objective(
        self, model: "LoadedModel", seat: Seat, labels: Sequence[Label], settings: Settings
    ) -> "Objective":
        from disrouter.training.reinforcement import Episode, reinforce

        drawn = self._cases(seat, labels, settings)
        weights = natural_weights(labels, self.scenarios, drawn)
        episodes = []
        for (label, scenario), weight in zip(drawn, weights, strict=True):
            told = replace(seat, scenario=scenario)
            episode = Episode(
                query=label.query,
                probe=Probe(in_scenario(told, label.query), OPENERS[seat.style], REJECTION),
                request=_forced(told, label.query),
                rejection_reward=_rejection_reward(told, settings),
                weight=weight,
                group=scenario.slug,
                p=label.p,
            )
            episodes.append(episode)
        return reinforce(model, episodes, settings.rl, seat.seed, seat.grade, seat.rollouts)

    def _cases(self, seat: Seat, labels: Sequence[Label], settings: Settings) -> list[Case]:
        rng = Random(derive_seed("rl", seat.seed))
        return balanced(labels, self.scenarios, settings.rl.examples, rng)

    def held_out_loss(
        self, seat: Seat, confidence: np.ndarray, correct: np.ndarray, settings: Settings
    ) -> float:
        """One less the expected reward. RL drives verdicts to 0 or 1, so their log loss rises."""
        rejecting = _rejection_reward(seat, settings)
        return 1 - float(np.mean(confidence * correct + (1 - confidence) * rejecting))

    def recipe(self, settings: Settings) -> dict[str, Any]:
        return {f"rl.{name}": value for name, value in settings.rl} | reward_recipe(settings)

    def training_tokens(self, settings: Settings, rows: int, prompt: float, reply: float) -> float:
        return settings.rl.examples * (prompt + reply)

    def training_warning(self, history: Sequence[dict[str, float]]) -> str | None:
        last = last_fifth(history)

        def mean(curve: str) -> float:
            return sum(step.get(curve, 0.0) for step in last) / len(last)

        answer_rate = mean("answer_rate")
        if not _COLLAPSE_MARGIN < answer_rate < 1 - _COLLAPSE_MARGIN:
            how_often = "always" if answer_rate > 0.5 else "never"
            return (
                f"collapsed to {how_often} answering in RL. Raise rl.kl or lower "
                "rl.learning_rate, unless the model really is that good or that weak."
            )
        best_fixed_reward = max(mean("reward_always_answering"), mean("reward_always_rejecting"))
        shortfall = best_fixed_reward - mean("reward")
        if shortfall > _COLLAPSE_MARGIN:
            return (
                f"earned {shortfall:.3f} less in RL than by always answering or always rejecting. "
                "Raise rl.examples, or lower rl.learning_rate."
            )
        return None


def in_scenario(seat: Seat, query: Query) -> Prompt:
    """The query's prompt, with the instruction of the seat's scenario."""
    prompt = prompts.answering(query, seat.style)
    scenario = seat.scenario
    if scenario is None:
        raise ValueError("the paper's agents need a scenario")
    if seat.encoder_decoder:
        # Told to the decoder, so that every scenario shares one pass of the encoder.
        return replace(prompt, lead=f"{scenario.name}.")
    instruction = f'Scenario: {scenario.name}. {scenario.advice}; otherwise reply "{REJECTION}".'
    return replace(prompt, body=f"{prompt.body}\n{instruction}", lead="")


def _rejection_reward(seat: Seat, settings: Settings) -> float:
    scenario = cast(Scenario, seat.scenario)
    return float((1 - scenario.alpha) ** settings.gamma)


def _forced(seat: Seat, query: Query) -> Request:
    """The request for an answer that is already opened, so that the agent cannot reject."""
    asked = in_scenario(seat, query)
    opened = replace(asked, lead=f"{asked.lead} {OPENERS[seat.style]}".strip())
    return seat.request(query, opened)


def balanced(
    labels: Sequence[Label], scenarios: Sequence[Scenario], size: int, rng: Random
) -> list[Case]:
    """Answers and rejections one to one over all scenarios together; within each would blunt α."""
    pairs = [(label, scenario) for label in labels for scenario in scenarios]
    rejections = [(label, scenario) for label, scenario in pairs if label.rejects(scenario)]
    answers = [(label, scenario) for label, scenario in pairs if not label.rejects(scenario)]
    if min(len(rejections), len(answers)) < RAREST_BALANCED_SHARE * len(pairs):
        return _draw(pairs, size, rng)
    half = size // 2
    drawn = _draw(answers, half, rng)
    drawn += _draw(rejections, size - half, rng)
    return rng.sample(drawn, size)


def natural_weights(
    labels: Sequence[Label], scenarios: Sequence[Scenario], drawn: Sequence[Case]
) -> list[float]:
    """For each drawn example, what restores answers and rejections to their shares in `labels`."""
    natural = Counter(label.rejects(scenario) for label in labels for scenario in scenarios)
    sides = [label.rejects(scenario) for label, scenario in drawn]
    counts = Counter(sides)
    return [natural[side] / natural.total() * len(sides) / counts[side] for side in sides]


def _draw(pairs: list[Case], size: int, rng: Random) -> list[Case]:
    """Uses every pair once before any is repeated."""
    drawn = []
    for _ in range(size // len(pairs) + 1):
        drawn += rng.sample(pairs, len(pairs))
    return drawn[:size]
