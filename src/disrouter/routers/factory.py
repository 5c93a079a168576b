"""Builds the routers that a config names, and sums up what they need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from disrouter.agents import Agent
from disrouter.agents.calibrated import Control
from disrouter.agents.factory import Specs, build_agent
from disrouter.config import Settings
from disrouter.errors import InputError
from disrouter.instantiate import instantiate_as
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.base import Router
from disrouter.routers.self_routing import SelfRouter

_SPLITS, _FIELDS = ("calibration", "train"), ("questions", "responses", "labels")


@dataclass(frozen=True)
class Needs:
    """The data that a job collects: base answers on `splits` and the scored rows, and `agents`."""

    splits: tuple[str, ...]
    agents: tuple[Agent, ...]
    # Whether some router may take an agent's answer where the agent itself would reject.
    every_answer: bool = False
    # Whether the training rows come with the agents' soft labels.
    labels: bool = False
    # Whether a `budget` or `keep` is to be met.
    targets: bool = False

    @classmethod
    def of(cls, routers: Mapping[str, Router], settings: Settings) -> "Needs":
        wanted = {need for router in routers.values() for need in router.needs}
        names = [name for signal, name in _signals(settings).items() if signal in wanted]
        agents = [build_agent(name, settings.agent) for name in names]
        writers = {agent.signal for agent in agents if agent.own_answers}
        every = any(writers & set(r.needs) and not keeps_to_verdicts(r) for r in routers.values())
        chooses = settings.targets or settings.objective or settings.cost_by != "fixed"
        # Where a log lacks the training rows, the calibration rows stand in for them.
        has_log = any(member.recorded for member in settings.pool.chosen.values())
        if chooses or any(agent.trains for agent in agents) or (has_log and "train" in wanted):
            wanted.add("calibration")
        splits = tuple(split for split in _SPLITS if split in wanted)
        labels, targets = {"labels", "train"} <= wanted, bool(settings.targets)
        return cls(splits, _with_control(agents, settings), every, labels, targets)

    @classmethod
    def for_assessing(cls, agents: Sequence[Agent], settings: Settings) -> "Needs":
        """What judging these agents on the calibration rows takes."""
        return cls(("calibration",), (*agents, Control()) if settings.control else tuple(agents))

    @property
    def of_last_member(self) -> "Needs":
        """The last member always answers, so it needs no training and gives no confidence."""
        return Needs(self.splits, ())

    @property
    def trains(self) -> bool:
        return any(agent.trains or agent.starts_from for agent in self.agents)


def build_routers(settings: Settings) -> dict[str, Router]:
    routers = {
        name: build_router(name, settings.router_spec(name), settings.agent)
        for name in settings.routers
    }
    known = {*_SPLITS, *_FIELDS, *_signals(settings)}
    for name, router in routers.items():
        if unknown := set(router.needs) - known:
            raise InputError(
                f"{name} needs {min(unknown)!r}. Choose from {', '.join(sorted(known))}."
            )
    return routers


def build_router(name: str, spec: Mapping[str, Any], agents: Specs, stored: bool = False) -> Router:
    router = instantiate_as(f"router.{name}", spec, Router, stored)  # type: ignore[type-abstract]
    if isinstance(router, AgentRouter):
        router.use(build_agent(router.method, agents, stored))
    return router


def _signals(settings: Settings) -> dict[str, str]:
    return {Agent.signal_of(name): name for name in settings.agent}


def keeps_to_verdicts(router: Router) -> bool:
    """Whether the router never takes an answer that its agent would reject."""
    plain = isinstance(router, SelfRouter) and type(router).chain is SelfRouter.chain
    return plain and type(router).route is SelfRouter.route


def _with_control(agents: list[Agent], settings: Settings) -> tuple[Agent, ...]:
    compared = settings.control and any(agent.in_self_assessment for agent in agents)
    return (*agents, Control()) if compared else tuple(agents)
