"""The calibrated agent, which is not in the paper, and its untrained control."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

from disrouter.agents.base import Agent, Seat, last_fifth
from disrouter.config import Settings
from disrouter.tasks import prompts
from disrouter.training.labels import Label
from disrouter.types import Probe, PromptStyle, Query

if TYPE_CHECKING:
    from disrouter.engines.hf.model import LoadedModel
    from disrouter.training.loop import Objective

# Three times the log loss of always saying one half.
_DIVERGED_LOSS = 2.08


def asked_if_able(query: Query) -> Probe:
    asking = "Can you answer this question correctly? Reply Yes or No."
    return Probe(prompts.about(query, asking), "Yes", "No")


def confidence_probe(query: Query, style: PromptStyle, encoder_decoder: bool) -> Probe:
    """An encoder-decoder reuses the encoder pass of its answer."""
    if not encoder_decoder:
        return asked_if_able(query)
    # After the bracket, the decoder's state is about the options and not about the reply's format.
    lead = "(" if query.choices else ""
    return Probe(replace(prompts.answering(query, style), lead=lead), "Yes", "No")


class CalibratedAgent(Agent):
    """An agent that gives the probability that its base model will answer rightly, read from
    Yes against No in the reply's first token. Turn its adapter off to get the answer itself.
    """

    learns_from_words = True
    needs_varied_labels = True
    version = 2
    # Version 1 had its readout in the output head.
    former_version = 1

    def calls(self, seat: Seat, query: Query, response: str | None) -> list[Probe]:
        if not seat.adapter:
            return [asked_if_able(query)]
        return [confidence_probe(query, seat.style, seat.encoder_decoder)]

    def objective(
        self, model: "LoadedModel", seat: Seat, labels: Sequence[Label], settings: Settings
    ) -> "Objective":
        from disrouter.training.log_score import predict

        queries = [label.query for label in labels]
        probes = [confidence_probe(query, seat.style, seat.encoder_decoder) for query in queries]
        shares = [label.p for label in labels]
        ids = [query.id for query in queries]
        schedule = dict(settings.calibrated)
        return predict(model, probes, shares, seed=seat.seed, query_ids=ids, **schedule)

    def diverged(self, history: Sequence[dict[str, float]]) -> bool:
        return fmean(step["loss"] for step in last_fifth(history)) > _DIVERGED_LOSS

    def recipe(self, settings: Settings) -> dict[str, Any]:
        return {f"calibrated.{name}": value for name, value in settings.calibrated}

    def training_tokens(self, settings: Settings, rows: int, prompt: float, reply: float) -> float:
        return (settings.calibrated.epochs + 1) * rows * prompt  # The readout takes one more pass.


class Control(Agent):
    """The untrained control: the base model, asked whether it can answer."""

    name = "control"
    threshold = 0.5

    def calls(self, seat: Seat, query: Query, response: str | None) -> list[Probe]:
        return [asked_if_able(query)]
