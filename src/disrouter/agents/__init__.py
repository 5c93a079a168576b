"""Kinds of agent: how a pool member comes to know its limits, and how it tells them."""

from disrouter.agents.base import Agent, Seat
from disrouter.types import Scenario

__all__ = ["Agent", "Scenario", "Seat"]
