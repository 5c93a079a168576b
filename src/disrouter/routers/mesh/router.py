"""The mesh: ask another member only while the value of its information exceeds its price."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from pydantic.dataclasses import dataclass

from disrouter.agents import Agent
from disrouter.config import STRICT, Cost
from disrouter.metrics.utility import Weights
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.base import Context, Observed, Outcomes, Routes, Signal
from disrouter.routers.chain import Step
from disrouter.routers.mesh.beliefs import Beliefs, Posterior, chance
from disrouter.store.store import Arrays, Store
from disrouter.support.hashing import digest
from disrouter.training.text_features import fit_text_features, no_text_features, text_features

# Gauss-Hermite quadrature, for the expectation over a confidence that is not yet known.
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
_MOST_FITTED_ROWS = 20_000
# Queries × members², which bounds the memory of a batch.
_CELLS_AT_ONCE = 500_000


@dataclass(config=STRICT)
class Mesh(AgentRouter):
    """A router in which a query may go to any member next, by one-step value of information.

    `least_gain` is the utility that a confidence must be expected to add beyond its price. A free
    one still takes compute, and this keeps the mesh from asking everyone.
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
        rows = self._fitting_rows(self.agent.signal)
        shuffled = np.random.default_rng(0).permutation(len(rows))
        sample = np.sort(shuffled[:_MOST_FITTED_ROWS])
        if not self._text.is_fitted:
            self._text.fit(rows, sample, context.store)
        if len(sample) < len(rows):
            rows = rows.take(sample)
        confidences = self.signal(rows, self.agent.signal).values
        self._beliefs = Beliefs(self._text.of(rows), confidences, rows.correct)

    @cached_property
    def _text(self) -> "QuestionReader":
        return QuestionReader()

    def inherit(self, original: Self) -> None:
        self._text = original._text

    def fitted_state(self) -> Arrays:
        return self._text.model

    def restore(self, state: Arrays) -> None:
        self._text = QuestionReader(state)

    def signal(self, rows: Observed, name: str) -> Signal:
        """The signal, which is all NaN if a table has none. The mesh then goes by the text."""
        if name in rows.signals:
            return rows.signals[name]
        return Signal(np.full((len(rows), len(rows.models)), np.nan))

    def route(self, queries: Observed, weights: Weights) -> Routes:
        signal = self.signal(queries, self.agent.signal)
        features = self._text.of(queries)
        residuals = self._beliefs.residuals(features, signal.values)
        query_count, member_count = residuals.shape
        model = np.full(query_count, -1)
        read = np.zeros((query_count, member_count), dtype=bool)
        order = np.full((query_count, member_count + 1), -1, dtype=np.int16)

        batch_count = 1 + query_count * member_count**2 // _CELLS_AT_ONCE
        for rows in np.array_split(np.arange(query_count), batch_count):
            shortlists, belief = self._shortlisted(features[rows], weights)
            turn = 0
            while len(rows):
                known = read[rows[:, None], shortlists]
                place, answers = self._next(belief, shortlists, known, weights)
                member = shortlists[np.arange(len(rows)), place]
                # A member that answers straight after it was asked is on the path once.
                stays = member == order[rows, turn - 1]
                order[rows, turn] = np.where(stays, -1, member)
                model[rows[answers]] = member[answers]

                # The other queries read their member's confidence, and go on.
                asks = ~answers
                rows = rows[asks]
                shortlists = shortlists[asks]
                member = member[asks]
                read[rows, member] = True
                belief = belief.take(asks).given(place[asks], residuals[rows, member])
                turn += 1
        return signal.routes(model, read, self._answer_source(self.agent.signal), order)

    def step(self, question: str, confidences: Mapping[int, float], weights: Weights) -> Step:
        """One turn of `route`, on a batch of one query."""
        features = self._text.of_texts([question])
        members = range(len(self.calibration.models))
        gathered = np.array([[confidences.get(member, np.nan) for member in members]])
        shortlists, belief = self._shortlisted(features, weights)
        residuals = self._beliefs.residuals(features, gathered)[0, shortlists]
        known = ~np.isnan(gathered[0, shortlists])
        for place in np.flatnonzero(known):
            belief = belief.given(np.array([place]), residuals[:, place])
        places, answers = self._next(belief, shortlists, known, weights)
        return Step(member=int(shortlists[0, places[0]]), answers=bool(answers[0]))

    def _shortlisted(self, features: np.ndarray, weights: Weights) -> tuple[np.ndarray, Posterior]:
        """Each query's members, cheapest first, and the belief about them before any is asked."""
        rows = self.calibration
        prior = self._beliefs.prior(features)
        expected_utility = weights.utility(chance(prior.mean, prior.variance), rows.costs)
        with_bonus = expected_utility + weights.bonuses(rows.models)
        best_first = np.argsort(-with_bonus.round(12), kind="stable")
        shortlists = np.sort(best_first[:, : self.shortlist])
        if self.shortlist < len(rows.models):
            prior = prior.only(shortlists)
        return shortlists, prior

    def _next(
        self, belief: Posterior, shortlists: np.ndarray, known: np.ndarray, weights: Weights
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each query, a place in its shortlist, and whether that member answers or is asked.

        `known` says which of the listed members' confidences have been read.
        """
        rows = self.calibration
        signal = self.signal(rows, self.agent.signal)
        prices = weights.cost * rows.costs
        prepaid = (signal.prepaid * prices)[shortlists]
        fees = (signal.charges * prices)[shortlists]
        unpaid = (prices - weights.bonuses(rows.models))[shortlists] - prepaid * known

        chances = chance(belief.mean, belief.variance)
        value_of_answering = (weights.accuracy * chances - unpaid).round(12)

        # Asking is worth the best answer once that confidence is known, on average, less its fee.
        value_of_asking = np.full(shortlists.shape, -np.inf)
        askable = self._beliefs.can_tell[shortlists] & ~known
        for place in np.flatnonzero(askable.any(0)).tolist():
            can_ask = askable[:, place]
            move = belief.move(can_ask, place)
            # Nodes × queries × members.
            means = belief.mean[can_ask] + _NODES[:, None, None] * move
            chances_after = chance(means, belief.variance[can_ask] - move**2)
            values_after = weights.accuracy * chances_after - unpaid[can_ask]
            values_after[..., place] += prepaid[can_ask, place]
            expected = _NODE_WEIGHTS @ values_after.max(2) / _NODE_WEIGHTS.sum()
            value_of_asking[can_ask, place] = expected - fees[can_ask, place] - self.least_gain

        answers = value_of_asking.max(1) <= value_of_answering.max(1)
        places = np.where(answers, value_of_answering.argmax(1), value_of_asking.argmax(1))
        return places, answers


class QuestionReader:
    """A model of text features, fitted once for a job and shared by the mesh's refits.

    A calibration row gets its cross-fitted features, so that no refit is flattered by them.
    """

    def __init__(self, model: Arrays | None = None) -> None:
        self.model = model or {}
        self.is_fitted = False
        # The last questions that were read, with their features, for the next α.
        self._latest: tuple[pd.Series, np.ndarray] | None = None

    def fit(self, rows: Outcomes, sample: np.ndarray, store: Store) -> None:
        """Learns from a `sample` of the calibration rows, unless it was given a model."""
        if rows.questions is not None and not self.model:
            sampled = rows.take(sample)
            texts = rows.questions.iloc[sample].tolist()
            benchmarks = sampled.benchmarks.tolist()
            ease = sampled.correct.mean(1).tolist()
            groups = sampled.groups.tolist()
            key = digest("text features", texts, benchmarks, ease, groups)
            self.model = store.arrays(
                key, "mesh", lambda: fit_text_features(texts, benchmarks, ease, groups)
            )
        if len(sample) == len(rows) and self.model:
            self._of_calibration = self.model["held_out"]
        else:
            self._of_calibration = self._of_new(rows).copy()
            self._of_calibration[sample] = self.model.get("held_out", no_text_features(len(sample)))
        self.is_fitted = True

    def of(self, rows: Observed) -> np.ndarray:
        """Queries × features."""
        if rows.calibration_rows is None:
            return self._of_new(rows)
        return np.asarray(self._of_calibration[rows.calibration_rows])

    def of_texts(self, texts: Sequence[str]) -> np.ndarray:
        if not self.model:
            return no_text_features(len(texts))
        return text_features(self.model, texts)

    def _of_new(self, rows: Observed) -> np.ndarray:
        if not self.model:
            return no_text_features(len(rows))
        if rows.questions is None:
            mean_features = self.model["held_out"].mean(0)
            return np.tile(mean_features, (len(rows), 1))
        if self._latest is not None:
            questions, features = self._latest
            if questions.equals(rows.questions):
                return features
        features = self.of_texts(rows.questions.tolist())
        self._latest = (rows.questions, features)
        return features
