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

    texts, p = [routed_text(label.query) for label in labels], np.array([x.p for x in labels])
    groups = [topic(label.query) for label in labels]
    fitted = fit_text_features(texts, [label.query.benchmark for label in labels], p, groups)
    if not fitted or not 0 < p.mean() < 1:
        return {"usual": p.mean(keepdims=True)}
    features, sides = np.tile(fitted.pop("held_out"), (2, 1)), np.repeat([1, 0], len(p))
    fit = LogisticRegression(C=100, max_iter=300).fit(features, sides, np.concatenate([p, 1 - p]))
    return fitted | {"odds": fit.coef_[0], "usual": fit.intercept_}


def assessor_confidence(assessor: Arrays, queries: Sequence[Query]) -> np.ndarray:
    if "odds" not in assessor:
        return np.full(len(queries), assessor["usual"][0])
    features = text_features(assessor, list(map(routed_text, queries)))
    return np.asarray(1 / (1 + np.exp(-(features * assessor["odds"]).sum(1) - assessor["usual"])))
