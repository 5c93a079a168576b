"""Means, intervals and paired tests, per benchmark and per group of benchmarks."""

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from disrouter.metrics.resampling import UNSEEN

RESAMPLES = 2000
# A benchmark with more passages than this is resampled in as many blocks of them.
_MOST_BLOCKS = 2048
_ROUNDING = 1e-9
Interval = tuple[float, float]


class FitSpread(NamedTuple):
    """By scope, how far a mean fell and rose over this many refits, as a variance for each side."""

    variances: Mapping[str, np.ndarray]
    repeats: int


class Difference(NamedTuple):
    """A paired difference with its 95% interval, and its mark.

    The `outcome` is "better", "worse" or "tie"; or "untested", where a router was not refitted.
    """

    difference: float
    low: float
    high: float
    outcome: str


class Scopes:
    """The evaluation rows, grouped into scopes: each benchmark, in domain, out of domain, and all.

    A group's figure is the plain mean of its benchmarks, whatever their sizes. Questions on one
    passage are not independent, so intervals are a cluster bootstrap over `passages`.
    """

    def __init__(
        self, benchmarks: Any, out_of_domain: Collection[str] = (), passages: Any = None
    ) -> None:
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
        self._benchmark, self._sizes = codes, np.bincount(codes)
        # Sorted, so that the order of the rows changes no interval.
        own = np.arange(len(codes)) if passages is None else pd.factorize(passages, sort=True)[0]
        keys, self._passage = np.unique(codes * len(codes) + own, return_inverse=True)
        self._home = keys // max(len(codes), 1)
        # Scopes × benchmarks: each one's share.
        members = [self.groups.get(scope, [scope]) for scope in self.rows]
        inside = np.array([[name in own for name in self.benchmarks] for own in members])
        self._shares = inside / np.maximum(inside.sum(-1, keepdims=True), 1)

    @property
    def passages(self) -> np.ndarray:
        """Each row's passage, as a number."""
        return self._passage

    def means(self, values: np.ndarray) -> dict[str, float]:
        """NaN marks a query that a measure does not apply to."""
        known = ~np.isnan(values)
        counts = np.bincount(self._benchmark, known)
        each = np.bincount(self._benchmark, np.where(known, values, 0)) / np.maximum(counts, 1)
        shares = self._shares * (counts > 0)
        with np.errstate(invalid="ignore"):
            means = (shares @ each / shares.sum(1)).tolist()
        # To twelve digits, so that a long sum's rounding shows in no table.
        return {scope: float(f"{mean:.12g}") for scope, mean in zip(self.rows, means, strict=True)}

    def intervals_of(
        self, series: Iterable[np.ndarray], accuracy_weight: float = 1.0
    ) -> list[dict[str, Interval]]:
        """95% percentile intervals, resampling passages within each benchmark.

        A benchmark whose passages all score alike shows no spread, though the next one may differ
        by a right answer, which is worth `accuracy_weight`. It adds, on both sides, the share of
        such passages that could have gone unseen: Clopper and Pearson's bound for none in so many.
        """
        counts = np.bincount(self._home)
        blocks = np.minimum(counts, _MOST_BLOCKS)
        place = np.arange(len(self._home)) - (counts.cumsum() - counts)[self._home]
        starts = blocks.cumsum() - blocks
        block = (starts[self._home] + place % _MOST_BLOCKS)[self._passage]
        sums = np.stack([np.bincount(block), *(np.bincount(block, v) for v in series)], axis=1)
        drawn = np.stack(
            [
                _resamples(int(size), name) @ sums[start : start + size]
                for name, start, size in zip(self.benchmarks, starts, blocks, strict=True)
            ]
        )
        by_benchmark = drawn[..., 1:] / drawn[..., :1]
        means = np.tensordot(self._shares, by_benchmark, axes=1)
        low, middle, high = np.percentile(means, [2.5, 50, 97.5], axis=1)
        is_flat = np.ptp(by_benchmark, axis=1) < _ROUNDING
        margins = is_flat * accuracy_weight * (1 - 0.025 ** (1 / counts))[:, None]
        unseen = np.sqrt(self._shares**2 @ margins**2)
        low = middle - np.hypot(middle - low, unseen)
        high = middle + np.hypot(high - middle, unseen)
        bounds = np.stack([low, high]).T.round(12).tolist()
        return [dict(zip(self.rows, map(tuple, pairs), strict=True)) for pairs in bounds]

    def paired(
        self,
        differences: np.ndarray,
        accuracy_weight: float = 1.0,
        refits: FitSpread | None = None,
        comparisons: int = 1,
        may_differ: bool = False,
    ) -> dict[str, Difference]:
        """The mean of two routers' difference on each query, with a 95% interval.

        `differences` may have a row for each seed. `accuracy_weight` is what a right answer is
        worth. Where few queries differ, their spread says little: eight that each saved some cost
        hide how often a ninth would have lost its answer. So the variance gets that of a few such
        queries too. It gets that of the `refits` as well. The outcome has Bonferroni's correction
        for this many `comparisons`; the interval does not. Routers that `may_differ` on other
        queries get those few even where none differed here.
        """
        by_seed = np.atleast_2d(differences)
        pooled, size = by_seed.mean(0), self._sizes[self._benchmark]
        each = np.stack([np.bincount(self._benchmark, row / size) for row in by_seed])
        centred = (pooled - each.mean(0)[self._benchmark]) / size
        passages = np.bincount(self._home)
        spread = np.bincount(self._home, np.bincount(self._passage, centred) ** 2)
        rows = self._shares**2 @ (spread * passages / np.maximum(passages - 1, 1))
        moved = np.bincount(self._passage, (abs(by_seed) > 1e-12).any(0) / size)
        # The squared weight of the passage that a typical differing query is in.
        typical = self._shares**3 @ np.bincount(self._home, moved**3)
        typical /= self._shares @ np.bincount(self._home, moved) + 1e-300
        rows += UNSEEN * typical * max(accuracy_weight, abs(pooled).max() / 2) ** 2
        means, repeats = each @ self._shares.T, len(by_seed)
        seeds = means.var(0, ddof=1) / repeats if repeats > 1 else np.zeros_like(rows)
        # The side below, and then the side above.
        fits = np.array([refits.variances[s] if refits else np.zeros(2) for s in self.rows]).T
        if may_differ:
            one_query = self._shares**3 @ self._sizes**-2.0
            unseen = UNSEEN * one_query * accuracy_weight**2
            rows = np.where(rows + seeds + fits.min(0) < _ROUNDING**2, unseen, rows)
        total = rows + seeds + fits
        # Welch and Satterthwaite's degrees of freedom.
        by_seeds, by_fits = seeds / (total + 1e-300), fits / (total + 1e-300)
        degrees = 1 / (
            (1 - by_seeds - by_fits) ** 2 / np.maximum((self._shares > 0) @ (passages - 1), 1)
            + by_seeds**2 / max(repeats - 1, 1)
            + by_fits**2 / (refits.repeats if refits else 1)
        )
        centres, sides = means.mean(0), np.sqrt(total) * [[-1], [1]]
        plain, corrected = (
            (centres + stdtrit(degrees, 1 - 0.025 / count) * sides).T.tolist()
            for count in (1, max(comparisons, 1))
        )
        return {
            scope: Difference(mean, low, high, outcome(*wide))
            for scope, mean, (low, high), wide in zip(
                self.rows, centres.tolist(), plain, corrected, strict=True
            )
        }


def widened(interval: Interval, mean: float, refits: FitSpread | None, scope: str) -> Interval:
    """An interval over the evaluation rows, with the spread of the refits added to each side."""
    if not (refits and refits.variances[scope].any()):
        return interval
    reach = stdtrit(refits.repeats, 0.975) * refits.variances[scope] ** 0.5
    below, above = np.hypot(np.subtract(interval, mean), reach).tolist()
    return mean - below, mean + above


@lru_cache(maxsize=64)
def _resamples(count: int, benchmark: str) -> np.ndarray:
    """Resamples × items: how often each is drawn."""
    rng = np.random.default_rng(list(benchmark.encode()))
    drawn = rng.integers(count, size=(RESAMPLES, count)) + count * np.arange(RESAMPLES)[:, None]
    return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(np.uint8)


def row_weights(benchmarks: Any) -> np.ndarray:
    """Weights, summing to 1, under which a mean over queries is the mean of benchmarks."""
    codes, names = pd.factorize(pd.Series(benchmarks))
    return np.asarray(1 / (np.bincount(codes)[codes] * len(names)))


def scored_weights(benchmarks: pd.Series, unscored: Collection[str]) -> np.ndarray:
    """`row_weights` without the benchmarks that are only fitted on, unless they all are."""
    weights = row_weights(benchmarks)
    kept = weights * ~benchmarks.isin(unscored).to_numpy()
    return np.asarray(kept / kept.sum() if kept.any() else weights)


def outcome(low: float, high: float) -> str:
    """Reads a paired interval. A lead within noise is a tie."""
    return "better" if low > 1e-12 else "worse" if high < -1e-12 else "tie"
