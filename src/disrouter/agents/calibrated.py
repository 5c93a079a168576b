"""The calibrated agent, which is not in the paper, and its untrained control."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from disrouter.agents.base import Agent, Seat
from disrouter.config import Settings
from disrouter.store.adapters import invocation_tokens
from disrouter.tasks import prompts
from disrouter.training.labels import Label
from disrouter.types import Probe, PromptStyle, Query

if TYPE_CHECKING:
    from disrouter.engines.hf.model import LoadedModel
    from disrouter.training.loop import Objective

INVOCATION = "Can you answer this question correctly? Reply Yes or No."


def asked_if_able(query: Query) -> Probe:
    return Probe(prompts.about(query, INVOCATION), "Yes", "No")


def confidence_probe(
    query: Query, style: PromptStyle, encoder_decoder: bool, activated: bool
) -> Probe:
    """With a frozen encoder or an activated adapter, it shares its answer's prefill."""
    if activated:
        return Probe(replace(prompts.answering(query, style), lead=INVOCATION), "Yes", "No")
    if not encoder_decoder:
        return asked_if_able(query)
    # After the bracket, the decoder's state is about the options and not about the reply's format.
    lead = "(" if query.choices else ""
    return Probe(replace(prompts.answering(query, style), lead=lead), "Yes", "No")


class CalibratedAgent(Agent):
    """It gives the probability that the base model will answer rightly, as the odds of Yes against
    No in the reply's first token. Turn it off to get the answer itself.
    """

    learns_from_words = True
    invocation = INVOCATION
    version = 3
    # These adapt a decoder's whole prompt, and the first has its readout in the output head.
    former_versions = (2, 1)
    effort: Mapping[str, float] = {"cpu": 2.0, "cuda": 10}

    def calls(self, seat: Seat, query: Query, response: str | None) -> list[Probe]:
        seq2seq = seat.encoder_decoder and bool(seat.adapter)
        return [confidence_probe(query, seat.style, seq2seq, invocation_tokens(seat.adapter) > 0)]

    def objective(
        self, model: "LoadedModel", seat: Seat, labels: Sequence[Label], settings: Settings
    ) -> "Objective":
        from disrouter.training.log_score import predict

        form = seat.style, seat.encoder_decoder, model.activated is not None
        probes = [confidence_probe(label.query, *form) for label in labels]
        shares = [label.p for label in labels]
        return predict(model, probes, shares, seed=seat.seed, **dict(settings.calibrated))

    def recipe(self, settings: Settings) -> dict[str, Any]:
        return {f"calibrated.{name}": value for name, value in settings.calibrated}

    def training_tokens(self, settings: Settings, rows: int, prompt: float, reply: float) -> float:
        return (settings.calibrated.epochs + 1) * rows * prompt  # The readout takes one more pass.


class Control(Agent):
    """The untrained model, asked whether it can answer."""

    name = "control"
    threshold = 0.5

    def calls(self, seat: Seat, query: Query, response: str | None) -> list[Probe]:
        return [asked_if_able(query)]
