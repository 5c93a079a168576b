"""Splits, folds and resamples of rows. Each keeps a group of rows together.

A group is the rows that share a passage or repeat a question. If they were divided, a router could
earn its score by remembering them.
"""

from typing import Any

import numpy as np
import pandas as pd

# Agresti and Coull's z²: the unseen rows, half high and half low, that a variance is given.
UNSEEN = 3.84


def folds(groups: Any, count: int) -> np.ndarray:
    """Each row's fold for cross-validation, from 0 to `count` − 1."""
    codes, names = pd.factorize(pd.Series(groups))
    return np.asarray(np.random.default_rng(0).permutation(len(names))[codes] % count)


def hold_out(groups: Any, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """About `share` of the rows, and the rest, each shuffled. One group gives no rest."""
    codes, names = pd.factorize(pd.Series(groups))
    places = np.random.default_rng(seed).permutation(len(names)).argsort()[codes]
    order, ends = places.argsort(kind="stable"), np.bincount(places).cumsum()
    cuts = ends[:-1] if len(names) > 1 else ends
    cut = cuts[abs(cuts - round(share * len(codes))).argmin()]
    return order[:cut], order[cut:]


def bootstrap(groups: Any, benchmarks: Any, repeat: int) -> np.ndarray:
    """The rows of one resample: each benchmark's groups, drawn with replacement."""
    rng, benchmark = np.random.default_rng(repeat), pd.factorize(benchmarks)[0]
    times = np.zeros(len(benchmark), dtype=int)
    for own in (benchmark == index for index in range(benchmark.max(initial=-1) + 1)):
        codes, names = pd.factorize(np.asarray(groups)[own])
        times[own] = rng.multinomial(len(names), np.full(len(names), 1 / len(names)))[codes]
    return np.repeat(np.arange(len(times)), times)


def standard_error(
    values: np.ndarray, weights: np.ndarray, groups: np.ndarray, unseen: float = 0.0
) -> float:
    """That of a weighted mean, clustered by group. `groups` are whole numbers from 0.

    A few rows that vary hide how far another might. So unless all are equal, the variance gets that
    of `unseen` more rows, which each move by 1, as correctness does.
    """
    centred = weights * (values - weights @ values)
    if abs(centred).max() < 1e-12:
        return 0.0
    typical = (weights**2).sum() / weights.sum()
    return float(np.sqrt((np.bincount(groups, centred) ** 2).sum() + unseen * typical**2))
