"""Each member's chance of being right, given a query's text features and any of the confidences.

A confidence becomes a normal score, less what the text predicts of it: its residual. Residuals are
jointly normal, and each member's log-odds are linear in them. So one fit serves every set of
confidences, and says how far one more would move each chance.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, ndtri
from threadpoolctl import ThreadpoolController

# The prior deviation of each group of coefficients. Those that all members share are freer, since
# a decision turns on the differences between members, and noise in those is what loses.
_PRIORS = {
    "skill": 3.0,
    "text": 1.0,
    "text_by_member": 0.5,
    "own": 1.0,
    "own_in_topic": 0.2,
    "own_in_topic_by_member": 0.2,
    "others": 0.3,
    "others_by_member": 0.2,
    "others_in_topic": 0.1,
}
# Turns a share of members that are right into log-odds, near one half.
_EASE_SCALE = 4.0
_MOST_ITERATIONS = 150


class Posterior(NamedTuple):
    """The joint normal belief, for each query, about members' log-odds and their residuals."""

    # Queries × members: the log-odds' mean and variance, and the residuals' mean.
    mean: np.ndarray
    variance: np.ndarray
    expected: np.ndarray
    # Queries × members × members: each residual's covariance with the others, and with log-odds.
    with_residuals: np.ndarray
    with_odds: np.ndarray

    def take(self, rows: np.ndarray) -> "Posterior":
        return Posterior(*(part[rows] for part in self))

    def only(self, members: np.ndarray) -> "Posterior":
        """For the members that each query has in its row of `members`."""
        each = np.arange(len(members))[:, None]
        pairs = each[..., None], members[..., None], members[:, None]
        return Posterior(*(p[each, members] if p.ndim == 2 else p[pairs] for p in self))

    def move(self, rows: np.ndarray, member: int) -> np.ndarray:
        """The change in each mean, for one standard deviation of this member's residual."""
        deviation = np.sqrt(self.with_residuals[rows, member, member])
        return np.asarray(self.with_odds[rows, member] / deviation[:, None])

    def given(self, member: np.ndarray, residual: np.ndarray) -> "Posterior":
        """Conditioned on one member's residual for each query."""
        each = np.arange(len(member))
        among, odds = self.with_residuals[each, member], self.with_odds[each, member]
        variance = among[each, member][:, None]
        surprise = (residual - self.expected[each, member])[:, None] / variance
        slopes = (among / variance)[..., None]
        return Posterior(
            self.mean + surprise * odds,
            self.variance - odds**2 / variance,
            self.expected + surprise * among,
            self.with_residuals - slopes * among[:, None],
            self.with_odds - slopes * odds[:, None],
        )


def chance(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The mean of the logistic of a normal variable, by MacKay's probit approximation."""
    return np.asarray(expit(mean / np.sqrt(1 + np.pi * np.maximum(variance, 0) / 8)))


class Beliefs:
    """A hierarchical logistic regression of every member's correctness, fitted by MAP."""

    def __init__(self, features: np.ndarray, confidences: np.ndarray, correct: np.ndarray) -> None:
        self._seen = np.sort(confidences, axis=0)
        # A member with no agent, or with one that always says the same, has nothing to tell.
        self.can_tell = self._seen[-1] > self._seen[0]
        given, scores = _scaled(features), self._scores(confidences)
        self._usual = np.linalg.solve(given.T @ given + np.eye(given.shape[1]), given.T @ scores)
        residuals = self.residuals(features, confidences)
        self._covariance = residuals.T @ residuals / len(scores) + 1e-6 * np.eye(len(self.can_tell))
        self._parts = _fit(given, residuals, correct)

    def residuals(self, features: np.ndarray, confidences: np.ndarray) -> np.ndarray:
        left = self._scores(confidences) - _scaled(features) @ self._usual
        return np.where(np.isnan(confidences), 0.0, left)

    def prior(self, features: np.ndarray) -> Posterior:
        """The belief from the text alone."""
        base, across, own, others = _terms(self._parts, _scaled(features))
        slopes = across + own[:, :, None] * np.eye(len(across)) + others[:, :, None]
        with_odds = self._covariance @ slopes
        variance = np.einsum("qij,qij->qj", slopes, with_odds)
        with_residuals = np.broadcast_to(self._covariance, slopes.shape)
        return Posterior(base, variance, np.zeros_like(base), with_residuals, with_odds)

    def _scores(self, confidences: np.ndarray) -> np.ndarray:
        ranks = [
            seen.searchsorted(said, "left") + seen.searchsorted(said, "right") + 1
            for seen, said in zip(self._seen.T, confidences.T, strict=True)
        ]
        shares = np.transpose(ranks) / (2 * len(self._seen) + 2)
        return np.asarray(ndtri(shares.clip(0.01, 0.99)) * self.can_tell)


@cache
def _thread_pools() -> ThreadpoolController:
    """NumPy's and SciPy's. On matrices this small they contend, and take five times as long."""
    return ThreadpoolController()


def _scaled(features: np.ndarray) -> np.ndarray:
    return np.column_stack([features[:, :-1], _EASE_SCALE * features[:, -1]])


def _terms(parts: dict[str, np.ndarray], given: np.ndarray) -> tuple[np.ndarray, ...]:
    """The log-odds at zero residuals, and their slopes: on each, on its own, and on their sum."""
    topics = given[:, :-1]
    return (
        parts["skill"] + given @ (parts["text"] + parts["text_by_member"]),
        np.diag(parts["own"]) + parts["others"] + parts["others_by_member"],
        topics @ (parts["own_in_topic"] + parts["own_in_topic_by_member"]),
        topics @ parts["others_in_topic"],
    )


def _fit(given: np.ndarray, residuals: np.ndarray, correct: np.ndarray) -> dict[str, np.ndarray]:
    """The most probable coefficients under `_PRIORS`."""
    topics, total = given[:, :-1], residuals.sum(1, keepdims=True)

    def gradients(errors: np.ndarray) -> dict[str, np.ndarray]:
        by_text, by_residual = given.T @ errors, residuals.T @ errors
        in_topic = topics.T @ (errors * residuals)
        return {
            "skill": errors.sum(0),
            "text": by_text.sum(1, keepdims=True),
            "text_by_member": by_text,
            "own": np.diag(by_residual),
            "own_in_topic": in_topic.sum(1, keepdims=True),
            "own_in_topic_by_member": in_topic,
            "others": by_residual.sum(1, keepdims=True),
            "others_by_member": by_residual,
            "others_in_topic": topics.T @ (errors.sum(1, keepdims=True) * total),
        }

    like = gradients(np.zeros(correct.shape))
    ends = np.cumsum([part.size for part in like.values()])

    def unpacked(free: np.ndarray) -> dict[str, np.ndarray]:
        pieces = zip(like, np.split(free, ends[:-1]), strict=True)
        return {name: _PRIORS[name] * piece.reshape(like[name].shape) for name, piece in pieces}

    def loss(free: np.ndarray) -> tuple[float, np.ndarray]:
        base, across, own, others = _terms(unpacked(free), given)
        odds = base + residuals @ across + own * residuals + others * total
        slopes = [_PRIORS[n] * g.ravel() for n, g in gradients(expit(odds) - correct).items()]
        softplus = np.maximum(odds, 0) + np.log1p(np.exp(-abs(odds)))  # `logaddexp` is slower.
        misfit = (softplus - correct * odds).sum()
        return misfit + free @ free / 2, np.concatenate(slopes) + free

    options = {"maxiter": _MOST_ITERATIONS}
    with _thread_pools().limit(limits=1):
        best = minimize(loss, np.zeros(ends[-1]), jac=True, method="L-BFGS-B", options=options)
    return unpacked(best.x)
