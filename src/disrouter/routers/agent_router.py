"""The base of the routers that are made of agents. Only these can be served."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from disrouter.agents import Agent
from disrouter.agents.factory import build_agent
from disrouter.config import PACKAGED_AGENTS
from disrouter.errors import InputError
from disrouter.metrics.utility import Weights
from disrouter.routers.base import Observed, Outcomes, Router, Signal
from disrouter.routers.chain import Step
from disrouter.store.store import Arrays


class AgentRouter(Router):
    """A router that reads one kind of agent's confidences, and can route a query step by step."""

    # The kind of agent, by its name in the config.
    method: str
    # Whether a query only ever moves to more expensive members.
    forward_only = True

    @cached_property
    def agent(self) -> Agent:
        """The packaged kind, until `use` gives the one from a job's config."""
        return build_agent(self.method, PACKAGED_AGENTS)

    def use(self, agent: Agent) -> None:
        """Sets the kind of agent, and adds its signal to `needs`."""
        self.agent = agent
        self.needs |= {agent.signal}
        if agent.threshold is None:
            self.needs |= {"calibration"}
        if agent.scenarios:
            self.refits_cheaply = False

    @property
    def runs_live(self) -> bool:
        """Whether `step` decides as `route` does."""
        return True

    @property
    def can_refit(self) -> bool:
        return type(self).refits_cheaply  # Scenarios limit its curve, but not its refits.

    @property
    def is_safeguarded(self) -> bool:
        """Whether it heeds the bonus that `Weights` may give to the best single model."""
        return False

    @abstractmethod
    def step(self, question: str, confidences: Mapping[int, float], weights: Weights) -> Step:
        """One query's next move, given the confidences that it has gathered, by member."""

    def signal(self, rows: Observed, name: str) -> Signal:
        """The signal at the price that this router pays for it."""
        return rows.signals[name]

    def fitted_state(self) -> Arrays:
        """What it learned from the questions, which a live cascade does not have."""
        return {}

    def restore(self, state: Arrays) -> None:
        """Called before `fit`, on the same queries."""

    def _require_probabilities(self, agent: Agent) -> None:
        if agent.threshold is not None or agent.scenarios:
            raise InputError(
                f"A {type(self).__name__.lower()} needs one probability from each member, and "
                f"{agent.name} gives a verdict or one for each scenario. Use method=calibrated."
            )

    def _answer_source(self, signal: str) -> str:
        """Whose answers count, as `Routes.source` names them."""
        if self.agent.own_answers:
            return signal
        return "base"

    def _fitting_rows(self, signal: str) -> Outcomes:
        """The calibration rows, with the outcomes of the answers that this kind would give."""
        rows = self.calibration
        if self.agent.own_answers:
            return replace(rows, correct=rows.own_correct[signal])
        return rows
