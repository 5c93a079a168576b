"""Means and bootstrap intervals per benchmark and per group of benchmarks."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

RESAMPLES = 2000
_SEED = 0
# The distinct values, and how often each occurs.
_Tally = tuple[tuple[float, ...], tuple[int, ...]]


class Scopes:
    """A group's figure is the plain mean of its benchmarks, whatever their sizes."""

    def __init__(self, benchmarks: Any, out_of_domain: Collection[str] = ()) -> None:
        codes, names = pd.factorize(pd.Series(benchmarks))
        self.benchmarks = {str(name): np.flatnonzero(codes == i) for i, name in enumerate(names)}
        groups = {
            "in_domain": [name for name in self.benchmarks if name not in out_of_domain],
            "out_of_domain": [name for name in self.benchmarks if name in out_of_domain],
            "all": list(self.benchmarks),
        }
        self.groups = {group: members for group, members in groups.items() if members}
        self.rows = self.benchmarks | {
            group: np.concatenate([self.benchmarks[name] for name in members])
            for group, members in self.groups.items()
        }

    def means(self, values: np.ndarray) -> dict[str, float]:
        """NaN marks a query that a measure does not apply to."""
        each = {name: _mean(values[rows]) for name, rows in self.benchmarks.items()}
        return each | {
            group: _mean(np.array([each[name] for name in members]))
            for group, members in self.groups.items()
        }

    def intervals(self, values: np.ndarray) -> dict[str, tuple[float, float]]:
        """95% percentile intervals, resampling queries within each benchmark.

        For a paired interval, pass the two routers' difference on each query.
        """
        # So that A − B and B − A draw the same resamples, and agree on a borderline tie.
        sign = -1.0 if values.sum() < 0 else 1.0
        tallies = tuple((name, _tally(sign * values[r])) for name, r in self.benchmarks.items())
        groups = tuple((group, tuple(members)) for group, members in self.groups.items())
        return dict(_bootstrap(tallies, groups, sign))


def _mean(values: np.ndarray) -> float:
    missing = np.isnan(values)
    known = values[~missing] if missing.any() else values
    return float(known.mean()) if len(known) else np.nan


def _tally(values: np.ndarray) -> _Tally:
    distinct, counts = np.unique(values, return_counts=True)
    return tuple(distinct.tolist()), tuple(counts.tolist())


# The jobs of a sweep over α share their curves, and routers often tie.
@lru_cache(maxsize=4096)
def _bootstrap(
    tallies: tuple[tuple[str, _Tally], ...],
    groups: tuple[tuple[str, tuple[str, ...]], ...],
    sign: float,
) -> dict[str, tuple[float, float]]:
    rng, draws = np.random.default_rng(_SEED), {}
    # Utility takes few values, so drawing how often each occurs is the same bootstrap, at any size.
    for name, (distinct, counts) in tallies:
        size = sum(counts)
        sums = rng.multinomial(size, np.divide(counts, size), RESAMPLES) @ np.array(distinct)
        draws[name] = sign * (sums / size)
    draws |= {group: np.mean([draws[name] for name in names], axis=0) for group, names in groups}
    low, high = np.percentile(list(draws.values()), [2.5, 97.5], axis=1)
    return {scope: (float(a), float(b)) for scope, a, b in zip(draws, low, high, strict=True)}


def row_weights(benchmarks: Any) -> np.ndarray:
    """Weights, summing to 1, under which a mean over queries is the mean of benchmarks."""
    codes, names = pd.factorize(pd.Series(benchmarks))
    return np.asarray(1 / (np.bincount(codes)[codes] * len(names)))


def outcome(low: float, high: float) -> str:
    """Reads a paired interval. A lead within noise is a tie."""
    return "better" if low > 1e-12 else "worse" if high < -1e-12 else "tie"
