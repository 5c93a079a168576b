"""Trains one adapter on planted labels, with no job around it."""

import world
from harness import compose

from disrouter.agents import Seat
from disrouter.agents.factory import build_agent
from disrouter.engines.hf.model import LoadedModel
from disrouter.engines.identity import identify
from disrouter.training.fit import fit_adapter
from disrouter.training.labels import Label
from disrouter.types import Adapter

BRIEF = ("prompt=direct", "generation.direct_max_new_tokens=6")


def load(models, name):
    return LoadedModel.load(identify(str(models[name])), "cpu", "float32")


def labels_with(shares):
    queries = world.questions(len(shares))
    return [Label(q, p, (f"Answer: {q.golds[0]}",)) for q, p in zip(queries, shares, strict=True)]


def fit(engine, method, labels, folder, *overrides, **options):
    settings = compose(*BRIEF, *overrides)
    agent, seat = (
        build_agent(method, settings.agent),
        Seat.of(settings, engine.codec.encoder_decoder),
    )
    history = fit_adapter(
        engine,
        lambda: agent.objective(engine, seat, labels, settings),
        settings,
        folder,
        folder.with_suffix(".checkpoint"),
        **options,
    )
    return Adapter(folder, folder.name), history
