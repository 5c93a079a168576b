"""Features of a question's text: its topic, and how easy it is for that topic."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from disrouter.metrics.resampling import folds
from disrouter.store.store import Arrays

_BUCKETS = 1 << 15
_MOST_CHARACTERS = 2000
_MOST_TOPICS = 32
_FOLDS = 5
_LEAST_ROWS = 4 * _FOLDS


def fit_text_features(
    questions: Sequence[str], benchmarks: Sequence[str], ease: Any, groups: Sequence[Any]
) -> Arrays:
    """Ridge regressions on TF-IDF. The topics that they learn to tell are these rows' benchmarks.

    `held_out` has each row's cross-fitted features: from the folds that did not see it.
    """
    from sklearn.linear_model import Ridge

    if len(set(groups)) < _LEAST_ROWS:
        return {}
    topic = _topic_numbers(benchmarks)
    topic_count = topic.max() + 1
    usual_ease = np.bincount(topic, ease) / np.bincount(topic)
    # A column for each topic, and then one for the ease beyond the topic's usual.
    wanted = np.column_stack([np.eye(topic_count)[topic], ease - usual_ease[topic]])
    penalties = np.append(np.ones(topic_count), 10.0)

    counts = _counts(questions)
    rows_with_word = np.bincount(counts.indices, minlength=_BUCKETS)
    rarity = np.log((1 + len(topic)) / (1 + rows_with_word)) + 1
    words = _weighted(counts, rarity)

    fold_of = folds(groups, _FOLDS)
    scores = np.zeros(wanted.shape)
    weights = np.zeros((_BUCKETS, len(penalties)))
    offsets = np.zeros(len(penalties))
    for fold in range(_FOLDS):
        held = fold_of == fold
        fit = Ridge(penalties).fit(words[~held], wanted[~held])
        scores[held] = fit.predict(words[held])
        weights = weights + fit.coef_.T / _FOLDS
        offsets = offsets + fit.intercept_ / _FOLDS
    to_topics = _fit_topic_odds(scores[:, :-1], topic)
    return {
        "rarity": rarity.astype(np.float32),
        "weights": weights.astype(np.float32),
        "offsets": offsets,
        "to_topics": to_topics,
        "held_out": _features(scores, to_topics),
    }


def _topic_numbers(benchmarks: Sequence[str]) -> np.ndarray:
    """Each row's topic, numbered from the largest. The smallest share the last number."""
    _, benchmark_of, sizes = np.unique(benchmarks, return_inverse=True, return_counts=True)
    largest_first = np.argsort(-sizes, kind="stable")
    ranks = np.argsort(largest_first)
    return np.asarray(np.minimum(ranks, _MOST_TOPICS - 1)[benchmark_of])


def _fit_topic_odds(scores: np.ndarray, topic: np.ndarray) -> np.ndarray:
    """The matrix that turns the topics' scores into their logits. Its last row is the intercept."""
    from sklearn.linear_model import LogisticRegression

    topic_count = scores.shape[1]
    to_topics = np.zeros((topic_count + 1, topic_count))
    if topic_count > 1:
        odds = LogisticRegression(C=10, class_weight="balanced", max_iter=300)
        odds.fit(scores, topic)
        # With two topics, scikit-learn gives only the second's column.
        to_topics[:, -len(odds.coef_) :] = np.vstack([odds.coef_.T, odds.intercept_])
    return to_topics


def text_features(fitted: Arrays, questions: Sequence[str]) -> np.ndarray:
    """Queries × features: the probability of each topic, and then the ease."""
    scores = _weighted(_counts(questions), fitted["rarity"]) @ fitted["weights"]
    return _features(scores + fitted["offsets"], fitted["to_topics"])


def no_text_features(count: int) -> np.ndarray:
    """The features where there is no text: one topic, and the usual ease."""
    return np.tile([1.0, 0.0], (count, 1))


def _features(scores: np.ndarray, to_topics: np.ndarray) -> np.ndarray:
    topics = softmax(scores[:, :-1] @ to_topics[:-1] + to_topics[-1], axis=1)
    return np.column_stack([topics, scores[:, -1]])


def _counts(questions: Sequence[str]) -> Any:
    from sklearn.feature_extraction.text import HashingVectorizer

    # Hashed, so that what is fitted holds none of the rows' words.
    hashing = HashingVectorizer(
        n_features=_BUCKETS, alternate_sign=False, norm=None, token_pattern=r"\w+|[^\w\s]"
    )
    return hashing.transform(question[:_MOST_CHARACTERS] for question in questions)


def _weighted(counts: Any, rarity: np.ndarray) -> Any:
    from sklearn.preprocessing import normalize

    words = counts.copy()
    words.data = (1 + np.log(words.data)) * rarity[words.indices]
    return normalize(words)
