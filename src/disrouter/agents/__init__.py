"""Kinds of agent: how a pool member comes to know its limits, and how it tells them."""

from disrouter.agents.base import Agent, Features, Seat
from disrouter.agents.paper import RlAgent, SftAgent
from disrouter.types import Scenario

__all__ = ["Agent", "Features", "RlAgent", "Scenario", "Seat", "SftAgent"]
