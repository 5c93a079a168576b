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
    group_of_row, names = pd.factorize(pd.Series(groups))
    shuffled = np.random.default_rng(0).permutation(len(names))
    return np.asarray(shuffled[group_of_row] % count)


def hold_out(groups: Any, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """About `share` of the rows, and the rest, each shuffled. One group gives no rest."""
    group_of_row, names = pd.factorize(pd.Series(groups))
    shuffled = np.random.default_rng(seed).permutation(len(names))
    place_of_row = shuffled.argsort()[group_of_row]
    order = place_of_row.argsort(kind="stable")
    # The cut is at the end of a group, and leaves at least one on each side if it can.
    cuts = np.bincount(place_of_row).cumsum()
    if len(names) > 1:
        cuts = cuts[:-1]
    wanted = round(share * len(group_of_row))
    cut = cuts[abs(cuts - wanted).argmin()]
    return order[:cut], order[cut:]


def bootstrap(groups: Any, benchmarks: Any, repeat: int) -> np.ndarray:
    """The rows of one resample: each benchmark's groups, drawn with replacement."""
    rng = np.random.default_rng(repeat)
    benchmark_of_row, benchmark_names = pd.factorize(benchmarks)
    times_drawn = np.zeros(len(benchmark_of_row), dtype=int)
    for benchmark in range(len(benchmark_names)):
        in_benchmark = benchmark_of_row == benchmark
        group_of_row, names = pd.factorize(np.asarray(groups)[in_benchmark])
        equal_chances = np.full(len(names), 1 / len(names))
        times_by_group = rng.multinomial(len(names), equal_chances)
        times_drawn[in_benchmark] = times_by_group[group_of_row]
    return np.repeat(np.arange(len(times_drawn)), times_drawn)


def standard_error(
    values: np.ndarray, weights: np.ndarray, groups: np.ndarray, unseen: float = 0.0
) -> float:
    """The standard error of a weighted mean, clustered by group. `groups` are whole numbers from 0.

    A few rows that vary hide how far another might. So unless all are equal, the variance gets that
    of `unseen` more rows, which each move by 1, as correctness does.
    """
    centred = weights * (values - weights @ values)
    if abs(centred).max() < 1e-12:
        return 0.0
    variance = (np.bincount(groups, centred) ** 2).sum()
    typical_weight = (weights**2).sum() / weights.sum()
    return float(np.sqrt(variance + unseen * typical_weight**2))
