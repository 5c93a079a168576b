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
from disrouter.routers.mesh.beliefs import Beliefs, Posterior, chance
from disrouter.routers.mesh.question_reader import QuestionReader
from disrouter.store.store import Arrays

# Gauss-Hermite quadrature, for the expectation over a confidence that is not yet known.
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
_MOST_FITTED_ROWS = 20_000
# Queries × members², which bounds the memory of a batch.
_CELLS_AT_ONCE = 500_000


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
    # In a larger pool, a query stays among this many members: those that its text favours.
    shortlist = 8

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
        for rows in np.array_split(np.arange(count), 1 + count * members**2 // _CELLS_AT_ONCE):
            listed, belief = self._shortlisted(features[rows], weights)
            turn = 0
            while len(rows):
                place, answers = self._next(belief, listed, read[rows[:, None], listed], weights)
                member = listed[np.arange(len(rows)), place]
                order[rows, turn] = np.where(member == order[rows, turn - 1], -1, member)
                model[rows[answers]] = member[answers]
                rows, listed, member = rows[~answers], listed[~answers], member[~answers]
                read[rows, member] = True
                belief = belief.take(~answers).given(place[~answers], residuals[rows, member])
                turn += 1
        return signal.routes(model, read, self._source(self.agent.signal), order)

    def step(self, question: str, confidences: Mapping[int, float], weights: Weights) -> Step:
        features = self._text.of_texts([question])
        said = np.array([[confidences.get(i, np.nan) for i in range(len(self.calibration.models))]])
        listed, belief = self._shortlisted(features, weights)
        residuals = self._beliefs.residuals(features, said)[0, listed]
        known = ~np.isnan(said[0, listed])
        for place in np.flatnonzero(known):
            belief = belief.given(np.array([place]), residuals[:, place])
        places, answers = self._next(belief, listed, known, weights)
        return Step(int(listed[0, places[0]]), bool(answers[0]))

    def _shortlisted(self, features: np.ndarray, weights: Weights) -> tuple[np.ndarray, Posterior]:
        """Each query's members, cheapest first, and the belief about them before any is asked."""
        prior, rows = self._beliefs.prior(features), self.calibration
        promise = weights.utility(chance(prior.mean, prior.variance), rows.costs)
        ranked = np.argsort(-(promise + weights.bonuses(rows.models)).round(12), kind="stable")
        listed = np.sort(ranked[:, : self.shortlist])
        return listed, prior.only(listed) if self.shortlist < len(rows.models) else prior

    def _next(
        self, belief: Posterior, listed: np.ndarray, known: np.ndarray, weights: Weights
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each query, a place in its list, and whether that member answers or is asked."""
        rows, signal = self.calibration, self.signal(self.calibration, self.agent.signal)
        prices = weights.cost * rows.costs
        prepaid, fees = (signal.prepaid * prices)[listed], (signal.charges * prices)[listed]
        unpaid = (prices - weights.bonuses(rows.models))[listed] - prepaid * known
        now = (weights.accuracy * chance(belief.mean, belief.variance) - unpaid).round(12)
        worth, askable = np.full(listed.shape, -np.inf), self._beliefs.can_tell[listed] & ~known
        for place in np.flatnonzero(askable.any(0)).tolist():
            move = belief.move(able := askable[:, place], place)
            means = belief.mean[able] + _NODES[:, None, None] * move
            after = chance(means, belief.variance[able] - move**2)
            then = weights.accuracy * after - unpaid[able]
            then[..., place] += prepaid[able, place]
            expected = _NODE_WEIGHTS @ then.max(2) / _NODE_WEIGHTS.sum()
            worth[able, place] = expected - fees[able, place] - self.least_gain
        answers = worth.max(1) <= now.max(1)
        return np.where(answers, now.argmax(1), worth.argmax(1)), answers
