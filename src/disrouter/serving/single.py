"""The best single model, as a cascade that asks for no confidence."""

from collections.abc import Mapping
from functools import cached_property

from disrouter.agents import Agent, Seat
from disrouter.metrics.utility import Weights
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.chain import Step
from disrouter.routers.simple import BestSingle
from disrouter.types import Call, Query


class _BaseModel(Agent):
    """A member with no agent."""

    def calls(self, seat: Seat, query: Query, response: str | None) -> list[Call]:
        return []


class SingleModel(BestSingle, AgentRouter):
    """`best_single`, live."""

    method = ""

    @cached_property
    def agent(self) -> Agent:
        return _BaseModel()

    def step(self, question: str, confidences: Mapping[int, float], weights: Weights) -> Step:
        return Step(self.calibration.best_single(weights), answers=True)
