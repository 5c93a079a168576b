"""Finds, before any long work, the agents that a pool's members cannot play."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from omegaconf import OmegaConf

from disrouter.agents import Agent
from disrouter.config import CONF_DIR, Settings
from disrouter.errors import InputError
from disrouter.pool.member import PoolMember
from disrouter.progress import log
from disrouter.routers import Router
from disrouter.routers.factory import Needs
from disrouter.types import Request


def obstacle(agent: Agent, members: Sequence[PoolMember]) -> str | None:
    """Why one of the members cannot give what this agent asks for, where one cannot."""
    for member in members:
        query = member.splits.evaluation[0]
        seat = replace(member.seat, scenario=next(iter(agent.signals.values())))
        calls = agent.validated_calls(seat, query, "Answer: A" if agent.reads_answer else None)
        for call in (*calls, agent.answer(seat, query)[0]):
            if isinstance(call, Request) and (reason := member.model.obstacle(call)):
                return reason
    return None


def supported(
    routers: Mapping[str, Router], members: Sequence[PoolMember], settings: Settings
) -> dict[str, Router]:
    """A router that the pool cannot serve is refused or, among the default routers, left out."""
    kept, chosen = dict(routers), settings.pool.chosen
    # The last member gives no confidence.
    asked = list(chosen)[:-1]
    recorded = [name for name in asked if chosen[name].recorded]
    for agent in Needs.of(routers, settings).agents:
        reason = obstacle(agent, [member for member in members if member.name in asked])
        fix = "run that member in this process with engine.backend=transformers"
        if recorded:
            reason = f"{recorded[0]} is recorded, and so gives no confidence"
            fix = "make that member the pool's most expensive"
        if reason:
            for name in [name for name, router in kept.items() if agent.signal in router.needs]:
                problem = f"{name} cannot run, since {reason}."
                if settings.routers != OmegaConf.load(CONF_DIR / "config.yaml").routers:
                    raise InputError(f"{problem} Leave it out of routers, or {fix}.")
                log.warning("%s It is left out.", problem)
                del kept[name]
    return kept
