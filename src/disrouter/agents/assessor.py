"""An assessor: a member's chance of being right from the question's text, with no model call."""

from collections.abc import Sequence

import numpy as np

from disrouter.store.store import Arrays
from disrouter.tasks.prompts import routed_text
from disrouter.tasks.splits import topic
from disrouter.training.labels import Label
from disrouter.training.text_features import fit_text_features, text_features
from disrouter.types import Query


def fit_assessor(labels: Sequence[Label]) -> Arrays:
    """A logistic regression of the soft labels on held-out features of the words."""
    from sklearn.linear_model import LogisticRegression

    texts = [routed_text(label.query) for label in labels]
    benchmarks = [label.query.benchmark for label in labels]
    groups = [topic(label.query) for label in labels]
    p = np.array([label.p for label in labels])
    fitted = fit_text_features(texts, benchmarks, p, groups)
    if not fitted or not 0 < p.mean() < 1:
        return {"usual": p.mean(keepdims=True)}

    # Each row is given twice: as right with the weight p, and as wrong with the rest.
    features = np.tile(fitted.pop("held_out"), (2, 1))
    is_right = np.repeat([1, 0], len(p))
    weights = np.concatenate([p, 1 - p])
    fit = LogisticRegression(C=100, max_iter=300).fit(features, is_right, weights)
    return fitted | {"odds": fit.coef_[0], "usual": fit.intercept_}


def assessor_confidence(assessor: Arrays, queries: Sequence[Query]) -> np.ndarray:
    if "odds" not in assessor:
        return np.full(len(queries), assessor["usual"][0])
    features = text_features(assessor, [routed_text(query) for query in queries])
    log_odds = (features * assessor["odds"]).sum(1) + assessor["usual"]
    return np.asarray(1 / (1 + np.exp(-log_odds)))
