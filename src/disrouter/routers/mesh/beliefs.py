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
# "self" is the slope on a member's residual for that member, and "others" for every member.
_PRIORS = {
    "skill": 3.0,
    "text": 1.0,
    "text_by_member": 0.5,
    "self": 1.0,
    "self_in_topic": 0.2,
    "self_in_topic_by_member": 0.2,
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
        return Posterior._make(part[rows] for part in self)

    def only(self, members: np.ndarray) -> "Posterior":
        """For the members that each query has in its row of `members`."""
        queries = np.arange(len(members))[:, None]
        pairs = (queries[..., None], members[..., None], members[:, None])
        return Posterior(
            mean=self.mean[queries, members],
            variance=self.variance[queries, members],
            expected=self.expected[queries, members],
            with_residuals=self.with_residuals[pairs],
            with_odds=self.with_odds[pairs],
        )

    def move(self, rows: np.ndarray, member: int) -> np.ndarray:
        """The change in each mean, for one standard deviation of this member's residual."""
        deviation = np.sqrt(self.with_residuals[rows, member, member])
        return np.asarray(self.with_odds[rows, member] / deviation[:, None])

    def given(self, member: np.ndarray, residual: np.ndarray) -> "Posterior":
        """Conditioned on one member's residual for each query."""
        queries = np.arange(len(member))
        with_residuals = self.with_residuals[queries, member]
        with_odds = self.with_odds[queries, member]
        variance = with_residuals[queries, member][:, None]
        surprise = (residual - self.expected[queries, member])[:, None] / variance
        slopes = (with_residuals / variance)[..., None]
        return Posterior(
            mean=self.mean + surprise * with_odds,
            variance=self.variance - with_odds**2 / variance,
            expected=self.expected + surprise * with_residuals,
            with_residuals=self.with_residuals - slopes * with_residuals[:, None],
            with_odds=self.with_odds - slopes * with_odds[:, None],
        )


def chance(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The mean of the logistic of a normal variable, by MacKay's probit approximation."""
    return np.asarray(expit(mean / np.sqrt(1 + np.pi * np.maximum(variance, 0) / 8)))


class Beliefs:
    """A hierarchical logistic regression of every member's correctness, fitted by MAP."""

    def __init__(self, features: np.ndarray, confidences: np.ndarray, correct: np.ndarray) -> None:
        self._sorted_confidences = np.sort(confidences, axis=0)
        # A member with no agent, or with one that always says the same, has nothing to tell.
        self.can_tell = self._sorted_confidences[-1] > self._sorted_confidences[0]

        # A ridge regression of the normal scores on the text.
        text = _scaled(features)
        scores = self._normal_scores(confidences)
        gram = text.T @ text + np.eye(text.shape[1])
        self._scores_from_text = np.linalg.solve(gram, text.T @ scores)

        residuals = self.residuals(features, confidences)
        jitter = 1e-6 * np.eye(len(self.can_tell))
        self._covariance = residuals.T @ residuals / len(scores) + jitter
        self._coefficients = _fit(text, residuals, correct)

    def residuals(self, features: np.ndarray, confidences: np.ndarray) -> np.ndarray:
        """Queries × members; 0 where there is no confidence."""
        predicted = _scaled(features) @ self._scores_from_text
        residuals = self._normal_scores(confidences) - predicted
        return np.where(np.isnan(confidences), 0.0, residuals)

    def prior(self, features: np.ndarray) -> Posterior:
        """The belief from the text alone."""
        terms = _terms(self._coefficients, _scaled(features))
        identity = np.eye(len(terms.on_each))
        slopes = terms.on_each + terms.on_self[:, :, None] * identity + terms.on_sum[:, :, None]
        with_odds = self._covariance @ slopes
        return Posterior(
            mean=terms.base,
            variance=np.einsum("qij,qij->qj", slopes, with_odds),
            expected=np.zeros_like(terms.base),
            with_residuals=np.broadcast_to(self._covariance, slopes.shape),
            with_odds=with_odds,
        )

    def _normal_scores(self, confidences: np.ndarray) -> np.ndarray:
        """The normal quantile of each confidence's rank among its member's fitting rows."""
        twice_ranks = []
        for fitted, given in zip(self._sorted_confidences.T, confidences.T, strict=True):
            below = fitted.searchsorted(given, "left")
            at_most = fitted.searchsorted(given, "right")
            twice_ranks.append(below + at_most + 1)
        shares = np.transpose(twice_ranks) / (2 * len(self._sorted_confidences) + 2)
        return np.asarray(ndtri(shares.clip(0.01, 0.99)) * self.can_tell)


@cache
def _thread_pools() -> ThreadpoolController:
    """NumPy's and SciPy's. On matrices this small they contend, and take five times as long."""
    return ThreadpoolController()


def _scaled(features: np.ndarray) -> np.ndarray:
    """The text features, which are the topics and then the ease, with the ease in log-odds."""
    topics = features[:, :-1]
    ease = features[:, -1]
    return np.column_stack([topics, _EASE_SCALE * ease])


class _Terms(NamedTuple):
    """The members' log-odds on some queries, as a linear function of the residuals."""

    # Queries × members: the log-odds at zero residuals.
    base: np.ndarray
    # Members × members: the slope on each residual, whatever the query.
    on_each: np.ndarray
    # Queries × members: what the topic adds to the slope on that member's residual.
    on_self: np.ndarray
    # Queries × 1: what the topic adds to the slope on the sum of the residuals.
    on_sum: np.ndarray


def _terms(coefficients: dict[str, np.ndarray], text: np.ndarray) -> _Terms:
    topics = text[:, :-1]
    on_text = coefficients["text"] + coefficients["text_by_member"]
    on_each = (
        np.diag(coefficients["self"]) + coefficients["others"] + coefficients["others_by_member"]
    )
    self_in_topic = coefficients["self_in_topic"] + coefficients["self_in_topic_by_member"]
    return _Terms(
        base=coefficients["skill"] + text @ on_text,
        on_each=on_each,
        on_self=topics @ self_in_topic,
        on_sum=topics @ coefficients["others_in_topic"],
    )


def _fit(text: np.ndarray, residuals: np.ndarray, correct: np.ndarray) -> dict[str, np.ndarray]:
    """The most probable coefficients under `_PRIORS`.

    The optimiser sees them as one vector, `free`, in units of their prior deviations.
    """
    topics = text[:, :-1]
    residual_sum = residuals.sum(1, keepdims=True)

    def gradients(errors: np.ndarray) -> dict[str, np.ndarray]:
        by_text = text.T @ errors
        by_residual = residuals.T @ errors
        in_topic = topics.T @ (errors * residuals)
        return {
            "skill": errors.sum(0),
            "text": by_text.sum(1, keepdims=True),
            "text_by_member": by_text,
            "self": np.diag(by_residual),
            "self_in_topic": in_topic.sum(1, keepdims=True),
            "self_in_topic_by_member": in_topic,
            "others": by_residual.sum(1, keepdims=True),
            "others_by_member": by_residual,
            "others_in_topic": topics.T @ (errors.sum(1, keepdims=True) * residual_sum),
        }

    # Each group of coefficients has the shape of its gradient.
    zeros = gradients(np.zeros(correct.shape))
    ends = np.cumsum([group.size for group in zeros.values()])

    def unpacked(free: np.ndarray) -> dict[str, np.ndarray]:
        coefficients = {}
        for name, piece in zip(zeros, np.split(free, ends[:-1]), strict=True):
            coefficients[name] = _PRIORS[name] * piece.reshape(zeros[name].shape)
        return coefficients

    def loss_and_gradient(free: np.ndarray) -> tuple[float, np.ndarray]:
        base, on_each, on_self, on_sum = _terms(unpacked(free), text)
        odds = base + residuals @ on_each + on_self * residuals + on_sum * residual_sum
        softplus = np.maximum(odds, 0) + np.log1p(np.exp(-abs(odds)))  # `logaddexp` is slower.
        log_loss = (softplus - correct * odds).sum()
        by_group = gradients(expit(odds) - correct)
        pieces = [_PRIORS[name] * gradient.ravel() for name, gradient in by_group.items()]
        return log_loss + free @ free / 2, np.concatenate(pieces) + free

    start = np.zeros(ends[-1])
    options = {"maxiter": _MOST_ITERATIONS}
    with _thread_pools().limit(limits=1):
        best = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    return unpacked(best.x)
