"""Builds the kinds of agent that a config names."""

from collections.abc import Mapping
from typing import Any

from disrouter.agents.base import Agent
from disrouter.errors import InputError
from disrouter.instantiate import instantiate_as

Specs = Mapping[str, Mapping[str, Any]]


def build_agent(name: str, specs: Specs, stored: bool = False) -> Agent:
    if name not in specs:
        raise InputError(f"There is no agent {name!r}. Choose from {', '.join(specs)}.")
    agent = instantiate_as(f"agent.{name}", specs[name], Agent, stored)  # type: ignore[type-abstract]
    options = {key: value for key, value in specs[name].items() if key != "_target_"}
    if not (agent.charge or 0) >= agent.reads_answer:
        raise InputError(
            f"agent.{name} has the charge {agent.charge}. Make it at least 0, or at least 1 with "
            "`reads_answer`, since an answer that is written is paid for."
        )
    if agent.starts_from == name:
        raise InputError(f"agent.{name} starts from itself. Change its `starts_from`.")

    def build(other: str) -> Agent | None:
        return build_agent(other, specs, stored) if other in specs else None

    agent.configure(name, options, build)
    return agent
