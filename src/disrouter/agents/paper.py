"""The paper's agents. Told a scenario, they answer or say "I don't know".

Departures: LoRA in place of full tuning; the answer line comes from our extractor, not from a
stronger model; the scenario wording is ours.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from disrouter.agents.base import Agent, Seat, reward_recipe
from disrouter.config import Settings
from disrouter.grading.markers import REJECTION
from disrouter.hashing import derive_seed
from disrouter.tasks import prompts
from disrouter.training.labels import RAREST_BALANCED_SHARE, Label
from disrouter.types import Probe, Prompt, Query, Request, Scenario

if TYPE_CHECKING:
    from disrouter.engines.hf.model import LoadedModel
    from disrouter.training.loop import Objective

SCENARIOS = (
    Scenario("Performance First", 0.2, "Answer only if you are sure"),
    Scenario("Balance", 0.5, "Answer if you are more likely right than wrong"),
    Scenario("Cost First", 0.8, "Answer if you have any real chance"),
)
_COLLAPSE_MARGIN = 0.02
Example = tuple[Label, Scenario]


class SftAgent(Agent):
    """An agent that answers or says "I don't know", in three scenarios: DiSRouter's SFT stage.

    The target is the rejection where p < 1 − α, and elsewhere one of its own right answers.
    """

    scenarios = SCENARIOS
    own_answers = needs_varied_labels = True
    threshold = 0.5
    version = 1

    def calls(self, seat: Seat, query: Query, response: str | None) -> list[Probe]:
        # Untrained, it has no fixed opener: anything but a rejection is an answer.
        opener = prompts.OPENERS[seat.style] if seat.adapter else ""
        return [Probe(in_scenario(seat, query), opener, REJECTION)]

    def request(self, seat: Seat, query: Query) -> Request:
        return _forced(seat, query) if seat.adapter else seat.request(query)

    def objective(
        self, model: "LoadedModel", seat: Seat, labels: Sequence[Label], settings: Settings
    ) -> "Objective":
        from disrouter.training.imitation import imitate

        rng = Random(seat.seed)
        examples = [
            (
                in_scenario(replace(seat, scenario=scenario), label.query),
                REJECTION if label.rejects(scenario) else rng.choice(label.targets),
            )
            for label, scenario in balanced(labels, settings.sft.examples, rng)
        ]
        return imitate(model, examples, settings.sft.batch_size, settings.sft.learning_rate)

    def recipe(self, settings: Settings) -> dict[str, Any]:
        return {f"sft.{name}": value for name, value in settings.sft}

    def training_tokens(self, settings: Settings, rows: int, prompt: float, reply: float) -> float:
        return settings.sft.examples * (prompt + reply / 2)  # Half of the targets are rejections.


class RlAgent(SftAgent):
    """An agent that answers or says "I don't know", in three scenarios: DiSRouter's SFT and RL.

    The reward is 1 if right, 0 if wrong, and (1 − α)^γ for a rejection. Balancing would move the
    threshold that this sets, so the examples are weighted back to their true shares.
    """

    starts_from = "sft"
    version = 3
    # Version 2 wrote each step's answers as it went.
    former_version = 2
    effort: Mapping[str, float] = {"cpu": 5.0, "cuda": 16}  # It writes too, and reads twice.

    def rollouts(self, seat: Seat, labels: Sequence[Label], settings: Settings) -> list[Request]:
        drawn = self._examples(seat, labels, settings)
        return [_forced(replace(seat, scenario=told), label.query) for label, told in drawn]

    def objective(
        self, model: "LoadedModel", seat: Seat, labels: Sequence[Label], settings: Settings
    ) -> "Objective":
        from disrouter.training.reinforcement import Episode, reinforce

        drawn = self._examples(seat, labels, settings)
        episodes = [
            Episode(
                label.query,
                Probe(in_scenario(told, label.query), prompts.OPENERS[seat.style], REJECTION),
                _forced(told, label.query),
                _rejection_reward(told, settings),
                weight,
                scenario.slug,
            )
            for (label, scenario), weight in zip(drawn, natural_weights(labels, drawn), strict=True)
            for told in [replace(seat, scenario=scenario)]
        ]
        return reinforce(model, episodes, settings.rl, seat.seed, seat.grade, seat.rollouts)

    def _examples(self, seat: Seat, labels: Sequence[Label], settings: Settings) -> list[Example]:
        return balanced(labels, settings.rl.examples, Random(derive_seed("rl", seat.seed)))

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
        last = history[-max(1, len(history) // 5) :]

        def mean(curve: str) -> float:
            return sum(step.get(curve, 0.0) for step in last) / len(last)

        if not _COLLAPSE_MARGIN < mean("answer_rate") < 1 - _COLLAPSE_MARGIN:
            return (
                f"collapsed to {'always' if mean('answer_rate') > 0.5 else 'never'} answering in "
                "RL. Raise rl.kl or lower rl.learning_rate, unless the model really is that good "
                "or that weak."
            )
        fixed = max(mean("reward_always_answering"), mean("reward_always_rejecting"))
        if fixed - mean("reward") > _COLLAPSE_MARGIN:
            return (
                f"earned {fixed - mean('reward'):.3f} less in RL than by always answering or "
                "always rejecting. Raise rl.examples or rl.learning_rate, or lower rl.kl."
            )
        return None


def in_scenario(seat: Seat, query: Query) -> Prompt:
    """The query's prompt, with the instruction of the seat's scenario."""
    prompt, scenario = prompts.answering(query, seat.style), seat.scenario
    if scenario is None:
        raise ValueError("the paper's agents need a scenario")
    if seat.encoder_decoder:
        # Told to the decoder, so that every scenario shares one pass of the encoder.
        return replace(prompt, lead=f"{scenario.name}.")
    instruction = f'Scenario: {scenario.name}. {scenario.advice}; otherwise reply "{REJECTION}".'
    return replace(prompt, body=f"{prompt.body}\n{instruction}", lead="")


def _rejection_reward(seat: Seat, settings: Settings) -> float:
    return float((1 - cast(Scenario, seat.scenario).alpha) ** settings.gamma)


def _forced(seat: Seat, query: Query) -> Request:
    """The request for an answer that is already opened, so that the agent cannot reject."""
    asked = in_scenario(seat, query)
    opened = replace(asked, lead=f"{asked.lead} {prompts.OPENERS[seat.style]}".strip())
    return seat.request(query, opened)


def balanced(labels: Sequence[Label], size: int, rng: Random) -> list[Example]:
    """Answers and rejections one to one over all scenarios together; within each would blunt α."""
    pairs = [(label, scenario) for label in labels for scenario in SCENARIOS]
    rejections = [(label, scenario) for label, scenario in pairs if label.rejects(scenario)]
    answers = [(label, scenario) for label, scenario in pairs if not label.rejects(scenario)]
    if min(len(rejections), len(answers)) < RAREST_BALANCED_SHARE * len(pairs):
        return _draw(pairs, size, rng)
    drawn = _draw(answers, size // 2, rng) + _draw(rejections, size - size // 2, rng)
    return rng.sample(drawn, size)


def natural_weights(labels: Sequence[Label], drawn: Sequence[Example]) -> list[float]:
    """For each drawn example, what restores answers and rejections to their shares in `labels`."""
    natural = Counter(label.rejects(s) for label in labels for s in SCENARIOS)
    sides = [label.rejects(scenario) for label, scenario in drawn]
    counts = Counter(sides)
    return [natural[side] / natural.total() * len(sides) / counts[side] for side in sides]


def _draw(pairs: list[Example], size: int, rng: Random) -> list[Example]:
    """Uses every pair once before any is repeated."""
    rounds = size // len(pairs) + 1
    return [pair for _ in range(rounds) for pair in rng.sample(pairs, len(pairs))][:size]
