"""Builds the routers that a config names, and sums up what they need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from disrouter.agents import Agent
from disrouter.agents.calibrated import Control
from disrouter.agents.factory import Specs, build_agent
from disrouter.config import Settings
from disrouter.errors import InputError
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.base import Router
from disrouter.routers.self_routing import SelfRouter
from disrouter.support.instantiate import instantiate_as

# What a router may have in its `needs`, beside the agents' signals.
_SPLITS = ("calibration", "train")
_FIELDS = ("questions", "responses", "labels")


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
        wanted: set[str] = set()
        for router in routers.values():
            wanted.update(router.needs)

        agents = []
        for signal, name in _agents_by_signal(settings).items():
            if signal in wanted:
                agents.append(build_agent(name, settings.agent))

        makes_choices = settings.targets or settings.objective or settings.cost_by != "fixed"
        if makes_choices or any(agent.trains for agent in agents):
            wanted.add("calibration")
        # Where a log lacks the training rows, the calibration rows stand in for them.
        has_log = any(member.recorded for member in settings.pool.chosen.values())
        if has_log and "train" in wanted:
            wanted.add("calibration")

        return cls(
            splits=tuple(split for split in _SPLITS if split in wanted),
            agents=_with_control(agents, settings),
            every_answer=_may_take_rejected_answers(routers, agents),
            labels="labels" in wanted and "train" in wanted,
            targets=bool(settings.targets),
        )

    @classmethod
    def for_assessing(cls, agents: Sequence[Agent], settings: Settings) -> "Needs":
        """What judging these agents on the calibration rows takes."""
        assessed = list(agents)
        if settings.control:
            assessed.append(Control())
        return cls(splits=("calibration",), agents=tuple(assessed))

    @property
    def of_last_member(self) -> "Needs":
        """The last member always answers, so it needs no training and gives no confidence."""
        return Needs(self.splits, agents=())

    @property
    def trains(self) -> bool:
        return any(agent.trains or agent.starts_from for agent in self.agents)


def build_routers(settings: Settings) -> dict[str, Router]:
    routers = {
        name: build_router(name, settings.router_spec(name), settings.agent)
        for name in settings.routers
    }
    known = set(_SPLITS + _FIELDS) | set(_agents_by_signal(settings))
    for name, router in routers.items():
        unknown = set(router.needs) - known
        if unknown:
            raise InputError(
                f"{name} needs {min(unknown)!r}. Choose from {', '.join(sorted(known))}."
            )
    return routers


def build_router(name: str, spec: Mapping[str, Any], agents: Specs, stored: bool = False) -> Router:
    router = instantiate_as(f"router.{name}", spec, Router, stored)  # type: ignore[type-abstract]
    if isinstance(router, AgentRouter):
        router.use(build_agent(router.method, agents, stored))
    return router


def _agents_by_signal(settings: Settings) -> dict[str, str]:
    return {Agent.signal_of(name): name for name in settings.agent}


def keeps_to_verdicts(router: Router) -> bool:
    """Whether the router never takes an answer that its agent would reject."""
    if not isinstance(router, SelfRouter):
        return False
    kind = type(router)
    return kind.chain is SelfRouter.chain and kind.route is SelfRouter.route


def _may_take_rejected_answers(routers: Mapping[str, Router], agents: Sequence[Agent]) -> bool:
    signals_with_answers = {agent.signal for agent in agents if agent.own_answers}
    for router in routers.values():
        if signals_with_answers & set(router.needs) and not keeps_to_verdicts(router):
            return True
    return False


def _with_control(agents: list[Agent], settings: Settings) -> tuple[Agent, ...]:
    """The agents, and the control if any of them is to be compared with it."""
    if settings.control and any(agent.in_self_assessment for agent in agents):
        return (*agents, Control())
    return tuple(agents)
