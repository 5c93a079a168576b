"""A linear probe: the chance of being right, from a hidden state and a few other numbers.

There are two stages. A ridge regression turns the state into one score, at the layer and penalty
with the least leave-one-out error. A logistic regression then weighs that score, as predicted for
held-out rows, with the other numbers. In one stage, the penalty that thousands of dimensions need
would silence those few.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from disrouter.metrics.resampling import folds
from disrouter.store.store import Arrays

# For each dimension of the state, whose columns are standardised.
_PENALTIES = np.logspace(-2, 3, 11)
_FOLDS = 10
# Turns a probability into log-odds, near one half.
_SCORE_SCALE = 4.0


class Features(NamedTuple):
    """What a probe reads of one query: a `Reply.hidden_state`, other numbers, or both."""

    hidden_state: np.ndarray | None = None
    values: Sequence[float] = ()


def fit_probe(features: Sequence[Features], correct: np.ndarray, groups: Sequence[Any]) -> Arrays:
    """With too few rows, or only one outcome, it gives every query the usual chance."""
    from sklearn.linear_model import LogisticRegression

    if len(set(groups)) < _FOLDS or correct.all() or not correct.any():
        usual_chance = (correct.sum() + 1) / (len(correct) + 2)
        return {"bias": np.array([logit(usual_chance)])}
    values = np.array([row.values for row in features], dtype=float)
    centre = values.mean(0)
    spread = _spread(values)
    probe: Arrays = {}
    if features[0].hidden_state is not None:
        states = np.array([row.hidden_state for row in features])
        probe, scores = _fit_ridge(states, correct.astype(float), groups)
        values = np.column_stack([values, scores])
        centre = np.append(centre, scores.mean())
        # Not standardised: a score that hardly varies has nothing to say, and must stay so.
        spread = np.append(spread, 1 / _SCORE_SCALE)
    fit = LogisticRegression().fit((values - centre) / spread, correct)
    weights = fit.coef_[0] / spread
    return probe | {"weights": weights, "bias": fit.intercept_ - weights @ centre}


def probe_confidence(probe: Arrays, features: Features) -> float:
    values = list(features.values) if "weights" in probe else []
    if "layer" in probe and features.hidden_state is not None:
        state = features.hidden_state[probe["layer"][0]]
        values.append(state.astype(float) @ probe["direction"] + probe["offset"][0])
    log_odds = np.dot(probe.get("weights", []), values) + probe["bias"][0]
    return float(expit(log_odds))


def _fit_ridge(
    states: np.ndarray, correct: np.ndarray, groups: Sequence[Any]
) -> tuple[Arrays, np.ndarray]:
    """The fit, and each row's cross-validated score. `states` is rows × layers × width."""
    from sklearn.linear_model import Ridge, RidgeCV
    from sklearn.model_selection import PredefinedSplit, cross_val_predict

    _, layers, width = states.shape
    fits = []
    for layer in range(layers):
        columns, _ = _scaled(states[:, layer])
        fits.append(RidgeCV(_PENALTIES * width).fit(columns, correct))
    best_layer = int(np.argmax([fit.best_score_ for fit in fits]))
    best = fits[best_layer]

    columns, spread = _scaled(states[:, best_layer])
    split = PredefinedSplit(folds(groups, _FOLDS))
    scores = cross_val_predict(Ridge(best.alpha_), columns, correct, cv=split)
    probe = {
        "layer": np.asarray([best_layer]),
        "direction": np.asarray(best.coef_ / spread),
        "offset": np.asarray([best.intercept_]),
    }
    return probe, scores


def _scaled(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns divided by their spread, and that spread."""
    columns = columns.astype(float)
    spread = _spread(columns)
    return columns / spread, spread


def _spread(columns: np.ndarray) -> np.ndarray:
    spread = columns.std(0)
    return np.where(spread > 1e-9, spread, 1.0)
