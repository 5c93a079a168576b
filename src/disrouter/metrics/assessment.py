"""How well a confidence, given before answering, predicts being right."""

import numpy as np
from scipy.stats import rankdata

BINS = 10


def auroc(confidence: np.ndarray, correct: np.ndarray) -> float:
    """The Mann-Whitney form. NaN where every answer is right, or every one wrong."""
    right, wrong = int(correct.sum()), int((~correct).sum())
    if not right or not wrong:
        return np.nan
    return float((rankdata(confidence)[correct].sum() - right * (right + 1) / 2) / (right * wrong))


def reliability(confidence: np.ndarray, correct: np.ndarray) -> list[tuple[float, float, int]]:
    """Mean confidence, accuracy and size of each occupied tenth of [0, 1]."""
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    groups = [bins == index for index in np.unique(bins)]
    return [(confidence[rows].mean(), correct[rows].mean(), int(rows.sum())) for rows in groups]


def assess(
    confidence: np.ndarray, correct: np.ndarray, checked: np.ndarray | slice = slice(None)
) -> dict[str, float]:
    """The agent counts as answering where its confidence is at least one half.

    Whatever depends on the answers that it would not give is measured on the `checked` rows alone.
    """
    given = correct[confidence >= 0.5]
    answer_rate = len(given) / len(correct)
    confidence, correct = confidence[checked], correct[checked]
    answers = confidence >= 0.5
    hits, either = (answers & correct).sum(), answers.sum() + correct.sum()
    gaps = [abs(said - was) * size for said, was, size in reliability(confidence, correct)]
    return {
        "auroc": auroc(confidence, correct),
        "f1": 2 * hits / either if either else np.nan,
        "calibration_error": sum(gaps) / len(correct),
        "answer_rate": answer_rate,
        "accuracy_when_answering": given.mean() if len(given) else np.nan,
        "forced_accuracy": correct.mean(),
    }
