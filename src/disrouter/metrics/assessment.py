"""How well a confidence, given before answering, predicts being right.

`correct` may hold scores from 0 to 1. An answer then counts as right with that weight, and as wrong
with the rest.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit, logit
from scipy.stats import rankdata

BINS = 10
_Z = 1.96


def auroc(confidence: np.ndarray, correct: np.ndarray) -> float:
    """The Mann-Whitney form. NaN where every answer is right, or every one wrong."""
    right = float(correct.sum())
    wrong = float((1 - correct).sum())
    if not right or not wrong:
        return np.nan
    rank_sum = rankdata(confidence) @ correct
    pairs_in_order = rank_sum - right * (right + 1) / 2
    return float(pairs_in_order / (right * wrong))


def within_auroc(confidence: np.ndarray, correct: np.ndarray, benchmarks: Any) -> float:
    """The mean of the AUROCs within benchmarks, over the groups that `auroc_groups` gives."""
    groups = auroc_groups(correct, benchmarks)
    return float(np.mean([auroc(confidence[rows], correct[rows]) for rows in groups]))


def auroc_groups(correct: np.ndarray, benchmarks: Any) -> list[np.ndarray]:
    """The rows of each benchmark with two of either outcome; if none has, all rows as one group."""
    names = np.asarray(benchmarks)
    groups = []
    for name in np.unique(names):
        rows = np.flatnonzero(names == name)
        if 2 <= correct[rows].sum() <= len(rows) - 2:
            groups.append(rows)
    return groups or [np.arange(len(names))]


def auroc_variance(confidence: np.ndarray, correct: np.ndarray, passages: np.ndarray) -> float:
    """DeLong's, with the questions on one passage as a cluster (Obuchowski, 1997)."""
    by_passage = np.bincount(passages, auroc_influence(confidence, correct))
    return float((by_passage**2).sum())


def auroc_influence(confidence: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """Each row's part in the AUROC's sampling error. NaN with under two rows of either outcome."""
    right = float(correct.sum())
    wrong = float((1 - correct).sum())
    if min(right, wrong) < 2:
        return np.full(len(correct), np.nan)
    # Each row's placement: the share of the other class that it is correctly ranked against.
    above_wrong = _weight_below(confidence, 1 - correct) / wrong
    below_right = 1 - _weight_below(confidence, correct) / right
    area = auroc(confidence, correct)
    as_right = correct * (above_wrong - area) / np.sqrt(right * (right - 1))
    as_wrong = (1 - correct) * (below_right - area) / np.sqrt(wrong * (wrong - 1))
    return np.asarray(as_right + as_wrong)


def _weight_below(confidence: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row, the weight of those with a lower confidence, and half that of its equals."""
    _, level = np.unique(confidence, return_inverse=True)
    at_level = np.bincount(level, weights)
    return np.asarray((at_level.cumsum() - at_level / 2)[level])


def mean_auroc(areas: Sequence[float], variances: Sequence[float]) -> tuple[float, float, float]:
    """The mean of the AUROCs that are defined, and its 95% interval, which is taken in log-odds."""
    defined = ~np.isnan(areas)
    if not defined.any():
        return np.nan, np.nan, np.nan
    mean = float(np.mean(areas, where=defined))
    error = np.sqrt(np.sum(variances, where=defined)) / defined.sum()
    if not (0 < mean < 1 and error > 0):
        return mean, np.nan, np.nan
    reach = _Z * error / (mean * (1 - mean))
    low = float(expit(logit(mean) - reach))
    high = float(expit(logit(mean) + reach))
    return mean, low, high


def reliability(confidence: np.ndarray, correct: np.ndarray) -> list[tuple[float, float, int]]:
    """Mean confidence, accuracy and size of each occupied tenth of [0, 1]."""
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    groups = [bins == index for index in np.unique(bins)]
    return [(confidence[rows].mean(), correct[rows].mean(), int(rows.sum())) for rows in groups]


def assess(
    confidence: np.ndarray, correct: np.ndarray, forced: np.ndarray | slice = slice(None)
) -> dict[str, float]:
    """The agent counts as answering where its confidence is at least one half.

    Whatever depends on the answers that it would not give is measured on the `forced` rows alone.
    """
    answered = correct[confidence >= 0.5]
    forced_confidence = confidence[forced]
    forced_correct = correct[forced]
    return {
        "auroc": auroc(forced_confidence, forced_correct),
        "f1": _f1(forced_confidence >= 0.5, forced_correct),
        "calibration_error": _calibration_error(forced_confidence, forced_correct),
        "answer_rate": len(answered) / len(correct),
        "accuracy_when_answering": answered.mean() if len(answered) else np.nan,
        "forced_accuracy": forced_correct.mean(),
    }


def _f1(answers: np.ndarray, correct: np.ndarray) -> Any:
    """The F1 of choosing to answer, as a prediction of being right."""
    hits = (answers * correct).sum()
    total = answers.sum() + correct.sum()
    if not total:
        return np.nan
    return 2 * hits / total


def _calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    gaps = []
    for mean_confidence, accuracy, size in reliability(confidence, correct):
        gaps.append(abs(mean_confidence - accuracy) * size)
    return sum(gaps) / len(correct)
