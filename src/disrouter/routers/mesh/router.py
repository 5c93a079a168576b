"""The mesh: ask another member only while the value of its information exceeds its price."""

from collections.abc import Mapping
from functools import cached_property
from typing import Self

import numpy as np
from pydantic.dataclasses import dataclass

from disrouter.agents import Agent
from disrouter.config import STRICT, Cost
from disrouter.metrics.utility import Weights
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.base import Context, Observed, Outcomes, Routes, Signal
from disrouter.routers.chain import Step
from disrouter.routers.mesh.beliefs import Beliefs, chance
from disrouter.routers.mesh.question_reader import QuestionReader
from disrouter.store.store import Arrays

# Gauss-Hermite quadrature, for the expectation over a confidence that is not yet known.
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
_MOST_FITTED_ROWS = 20_000
_ROWS_AT_ONCE = 20_000


@dataclass(config=STRICT)
class Mesh(AgentRouter):
    """A router in which a query may go to any member next, by one-step value of information.

    `least_gain` is the utility that a confidence must promise beyond its price. A free one still
    takes compute, and this keeps the mesh from asking everyone.
    """

    method: str = "calibrated"
    least_gain: Cost = 0.0005

    needs = frozenset({"calibration", "questions"})
    optional = frozenset({"questions", "confidence"})
    forward_only = False

    def use(self, agent: Agent) -> None:
        self._require_probabilities(agent)
        super().use(agent)

    @property
    def is_safeguarded(self) -> bool:
        return True

    def fit(self, train: Outcomes, calibration: Outcomes, context: Context) -> None:
        super().fit(train, calibration.numbered(), context)
        rows = self._rows(self.agent.signal)
        sample = np.sort(np.random.default_rng(0).permutation(len(rows))[:_MOST_FITTED_ROWS])
        if not self._text.is_fitted:
            self._text.fit(rows, sample, context.store)
        if len(sample) < len(rows):
            rows = rows.take(sample)
        said = self.signal(rows, self.agent.signal).values
        self._beliefs = Beliefs(self._text.of(rows), said, rows.correct)

    @cached_property
    def _text(self) -> QuestionReader:
        return QuestionReader()

    def inherit(self, original: Self) -> None:
        self._text = original._text

    def fitted_state(self) -> Arrays:
        return self._text.model

    def restore(self, state: Arrays) -> None:
        self._text = QuestionReader(state)

    def signal(self, rows: Observed, name: str) -> Signal:
        return rows.signals.get(name) or Signal(np.full((len(rows), len(rows.models)), np.nan))

    def route(self, queries: Observed, weights: Weights) -> Routes:
        signal, features = self.signal(queries, self.agent.signal), self._text.of(queries)
        residuals = self._beliefs.residuals(features, signal.values)
        count, members = residuals.shape
        model, read = np.full(count, -1), np.zeros((count, members), dtype=bool)
        order = np.full((count, members + 1), -1, dtype=np.int16)
        for turn in range(members + 1):
            waiting = np.flatnonzero(model < 0)
            # Queries that have asked the same members are worked out together.
            asked = np.unique(np.packbits(read[waiting], axis=1), axis=0, return_inverse=True)[1]
            for alike in (waiting[asked.ravel() == group] for group in np.unique(asked)):
                for rows in np.array_split(alike, -(-len(alike) // _ROWS_AT_ONCE)):
                    known = read[rows[0]].copy()
                    member, answers = self._next(features[rows], residuals[rows], known, weights)
                    model[rows[answers]] = member[answers]
                    read[rows[~answers], member[~answers]] = True
                    stays = member == order[rows, turn - 1]
                    order[rows, turn] = np.where(stays, -1, member)
        return signal.routes(model, read, self._source(self.agent.signal), order)

    def step(self, question: str, confidences: Mapping[int, float], weights: Weights) -> Step:
        features = self._text.of_texts([question])
        said = np.array([[confidences.get(i, np.nan) for i in range(len(self.calibration.models))]])
        residuals = self._beliefs.residuals(features, said)
        member, answers = self._next(features, residuals, ~np.isnan(said[0]), weights)
        return Step(int(member[0]), bool(answers[0]))

    def _next(
        self, features: np.ndarray, residuals: np.ndarray, known: np.ndarray, weights: Weights
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each query, a member, and whether it is to answer or to give its confidence."""
        signal = self.signal(self.calibration, self.agent.signal)
        posterior = self._beliefs.posterior(features, residuals, known)
        prices = weights.cost * self.calibration.costs
        unpaid = prices * (1 - signal.prepaid * known) - weights.bonuses(self.calibration.models)
        now = (weights.accuracy * chance(posterior.mean, posterior.variance) - unpaid).round(12)
        member, best, answers = now.argmax(1), now.max(1), np.ones(len(now), dtype=bool)
        for index, move in posterior.moves.items():
            after = chance(
                posterior.mean + _NODES[:, None, None] * move, posterior.variance - move**2
            )
            then = weights.accuracy * after - unpaid
            then[..., index] += signal.prepaid[index] * prices[index]
            worth = (
                _NODE_WEIGHTS @ then.max(2) / _NODE_WEIGHTS.sum()
                - signal.charges[index] * prices[index]
            )
            better = worth - self.least_gain > best
            member[better], best[better] = index, worth[better] - self.least_gain
            answers &= ~better
        return member, answers
