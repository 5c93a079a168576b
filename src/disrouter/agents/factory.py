"""Builds the kinds of agent that a config names."""

from collections.abc import Mapping
from typing import Any

from disrouter.agents.base import Agent
from disrouter.errors import InputError
from disrouter.support.instantiate import instantiate_as

Specs = Mapping[str, Mapping[str, Any]]


def build_agent(name: str, specs: Specs, stored: bool = False) -> Agent:
    if name not in specs:
        raise InputError(f"There is no agent {name!r}. Choose from {', '.join(specs)}.")
    agent = instantiate_as(f"agent.{name}", specs[name], Agent, stored)  # type: ignore[type-abstract]
    options = {key: value for key, value in specs[name].items() if key != "_target_"}
    charge = agent.charge or 0
    least_charge = 1 if agent.reads_answer else 0
    if not charge >= least_charge:  # Written so, it refuses NaN too.
        raise InputError(
            f"agent.{name} has the charge {agent.charge}. Make it at least 0, or at least 1 with "
            "`reads_answer`, since an answer that is written is paid for."
        )
    if agent.starts_from == name:
        raise InputError(f"agent.{name} starts from itself. Change its `starts_from`.")

    def build(other: str) -> Agent | None:
        if other not in specs:
            return None
        return build_agent(other, specs, stored)

    agent.configure(name, options, build)
    return agent
