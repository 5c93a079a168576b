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
    """A paired difference with its 95% interval, and its significance mark.

    The mark is "better", "worse" or "tie"; or "untested", where a router was not refitted. Its
    field is called `outcome`, as its column is in the tables that jobs have stored.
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
        benchmark_of_row, names = pd.factorize(pd.Series(benchmarks))
        self._benchmark_of_row = benchmark_of_row
        self._benchmark_sizes = np.bincount(benchmark_of_row)
        # The rows of each benchmark.
        self.benchmarks = {
            str(name): np.flatnonzero(benchmark_of_row == index) for index, name in enumerate(names)
        }
        # The benchmarks of each group that has any.
        groups = {
            "in_domain": [name for name in self.benchmarks if name not in out_of_domain],
            "out_of_domain": [name for name in self.benchmarks if name in out_of_domain],
            "all": list(self.benchmarks),
        }
        self.groups = {group: members for group, members in groups.items() if members}
        # The rows of each scope.
        self.rows = dict(self.benchmarks)
        for group, members in self.groups.items():
            self.rows[group] = np.concatenate([self.benchmarks[name] for name in members])

        # Passages are numbered by benchmark and then in sorted order, so that the order of the rows
        # changes no interval.
        row_count = len(benchmark_of_row)
        passage_codes = np.arange(row_count)
        if passages is not None:
            passage_codes, _ = pd.factorize(passages, sort=True)
        row_keys = benchmark_of_row * row_count + passage_codes
        passage_keys, self._passage_of_row = np.unique(row_keys, return_inverse=True)
        self._benchmark_of_passage = passage_keys // max(row_count, 1)

        # Scopes × benchmarks: each benchmark's share of each scope's mean.
        membership = []
        for scope in self.rows:
            members = self.groups.get(scope, [scope])
            membership.append([name in members for name in self.benchmarks])
        inside = np.array(membership)
        self._shares = inside / np.maximum(inside.sum(-1, keepdims=True), 1)

    @property
    def passages(self) -> np.ndarray:
        """Each row's passage, as a number."""
        return self._passage_of_row

    def means(self, values: np.ndarray) -> dict[str, float]:
        """Each scope's mean. NaN marks a query that has no such value, and is left out."""
        known = ~np.isnan(values)
        counts = np.bincount(self._benchmark_of_row, known)
        sums = np.bincount(self._benchmark_of_row, np.where(known, values, 0))
        by_benchmark = sums / np.maximum(counts, 1)
        shares = self._shares * (counts > 0)
        with np.errstate(invalid="ignore"):
            means = (shares @ by_benchmark / shares.sum(1)).tolist()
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
        by_benchmark = self._resampled_means(series)
        by_scope = np.tensordot(self._shares, by_benchmark, axes=1)
        low, middle, high = np.percentile(by_scope, [2.5, 50, 97.5], axis=1)

        is_flat = np.ptp(by_benchmark, axis=1) < _ROUNDING
        unseen_share = 1 - 0.025 ** (1 / self._passage_counts)
        margins = is_flat * accuracy_weight * unseen_share[:, None]
        unseen = np.sqrt(self._shares**2 @ margins**2)
        low = middle - np.hypot(middle - low, unseen)
        high = middle + np.hypot(high - middle, unseen)

        intervals = []
        for bounds in np.stack([low, high]).T.round(12).tolist():
            intervals.append(dict(zip(self.rows, map(tuple, bounds), strict=True)))
        return intervals

    @property
    def _passage_counts(self) -> np.ndarray:
        """How many passages each benchmark has."""
        return np.bincount(self._benchmark_of_passage)

    def _resampled_means(self, series: Iterable[np.ndarray]) -> np.ndarray:
        """Benchmarks × resamples × series."""
        benchmark = self._benchmark_of_passage
        passage_counts = self._passage_counts
        first_passages = passage_counts.cumsum() - passage_counts
        place_in_benchmark = np.arange(len(benchmark)) - first_passages[benchmark]

        block_counts = np.minimum(passage_counts, _MOST_BLOCKS)
        first_blocks = block_counts.cumsum() - block_counts
        block_of_passage = first_blocks[benchmark] + place_in_benchmark % _MOST_BLOCKS
        block_of_row = block_of_passage[self._passage_of_row]

        # For each block: its number of rows, and then its sum of each series.
        columns = [np.bincount(block_of_row)]
        for values in series:
            columns.append(np.bincount(block_of_row, values))
        block_sums = np.stack(columns, axis=1)

        by_benchmark = []
        for name, first, count in zip(self.benchmarks, first_blocks, block_counts, strict=True):
            by_benchmark.append(_resamples(int(count), name) @ block_sums[first : first + count])
        sums = np.stack(by_benchmark)
        return np.asarray(sums[..., 1:] / sums[..., :1])

    def paired(
        self,
        differences: np.ndarray,
        accuracy_weight: float = 1.0,
        refits: FitSpread | None = None,
        comparisons: int = 1,
        may_differ: bool = False,
    ) -> dict[str, Difference]:
        """The mean of two routers' difference on each query, with a 95% interval.

        The variance has three parts: from the rows, from the seeds if `differences` has a row for
        each, and from the `refits`. `accuracy_weight` is what a right answer is worth. Routers that
        `may_differ` on other queries get some variance even where none differed here. The mark has
        Bonferroni's correction for this many `comparisons`; the interval does not.
        """
        by_seed = np.atleast_2d(differences)
        seed_count = len(by_seed)
        sizes = self._benchmark_sizes[self._benchmark_of_row]
        # Seeds × benchmarks, and then seeds × scopes.
        benchmark_means = np.stack(
            [np.bincount(self._benchmark_of_row, values / sizes) for values in by_seed]
        )
        scope_means = benchmark_means @ self._shares.T

        row_variance = self._variance_from_rows(by_seed, benchmark_means, accuracy_weight)
        seed_variance = np.zeros_like(row_variance)
        if seed_count > 1:
            seed_variance = scope_means.var(0, ddof=1) / seed_count
        # Sides × scopes: the lower side, and then the upper.
        fit_variance = np.zeros((2, len(self.rows)))
        refit_count = 1
        if refits:
            fit_variance = np.array([refits.variances[scope] for scope in self.rows]).T
            refit_count = refits.repeats
        if may_differ:
            one_query = self._shares**3 @ self._benchmark_sizes**-2.0
            unseen = UNSEEN * one_query * accuracy_weight**2
            has_no_spread = row_variance + seed_variance + fit_variance.min(0) < _ROUNDING**2
            row_variance = np.where(has_no_spread, unseen, row_variance)
        variance = row_variance + seed_variance + fit_variance

        # Welch and Satterthwaite's degrees of freedom.
        seed_share = seed_variance / (variance + 1e-300)
        fit_share = fit_variance / (variance + 1e-300)
        row_degrees = np.maximum((self._shares > 0) @ (self._passage_counts - 1), 1)
        degrees = 1 / (
            (1 - seed_share - fit_share) ** 2 / row_degrees
            + seed_share**2 / max(seed_count - 1, 1)
            + fit_share**2 / refit_count
        )

        means = scope_means.mean(0)
        signed_errors = np.sqrt(variance) * [[-1], [1]]
        intervals = means + stdtrit(degrees, 1 - 0.025) * signed_errors
        corrected = means + stdtrit(degrees, 1 - 0.025 / max(comparisons, 1)) * signed_errors
        by_scope = {}
        for index, scope in enumerate(self.rows):
            low, high = intervals[:, index].tolist()
            mark = significance_mark(corrected[0, index], corrected[1, index])
            by_scope[scope] = Difference(float(means[index]), low, high, mark)
        return by_scope

    def _variance_from_rows(
        self, by_seed: np.ndarray, benchmark_means: np.ndarray, accuracy_weight: float
    ) -> np.ndarray:
        """For each scope, the variance of a mean difference over samples of passages.

        Where few queries differ, their spread says little: eight that each saved some cost hide how
        often a ninth would have lost its answer. So it gets the variance of a few such queries too.
        """
        differences = by_seed.mean(0)
        sizes = self._benchmark_sizes[self._benchmark_of_row]
        passage_counts = self._passage_counts
        centred = (differences - benchmark_means.mean(0)[self._benchmark_of_row]) / sizes
        by_passage = np.bincount(self._passage_of_row, centred)
        squares = np.bincount(self._benchmark_of_passage, by_passage**2)
        by_benchmark = squares * passage_counts / np.maximum(passage_counts - 1, 1)
        seen = self._shares**2 @ by_benchmark

        differs = (abs(by_seed) > 1e-12).any(0)
        differing_weight = np.bincount(self._passage_of_row, differs / sizes)
        # The squared weight of the passage that a typical differing query is in.
        cubes = self._shares**3 @ np.bincount(self._benchmark_of_passage, differing_weight**3)
        total = self._shares @ np.bincount(self._benchmark_of_passage, differing_weight)
        typical = cubes / (total + 1e-300)
        largest_move = max(accuracy_weight, abs(differences).max() / 2)
        return np.asarray(seen + UNSEEN * typical * largest_move**2)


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
    drawn = rng.integers(count, size=(RESAMPLES, count))
    # Each resample gets a separate range of numbers, so that one `bincount` counts them all.
    cells = drawn + count * np.arange(RESAMPLES)[:, None]
    times_drawn = np.bincount(cells.ravel(), minlength=cells.size)
    return times_drawn.reshape(cells.shape).astype(np.uint8)


def row_weights(benchmarks: Any) -> np.ndarray:
    """Weights, summing to 1, under which a mean over queries is the mean of benchmarks."""
    benchmark_of_row, names = pd.factorize(pd.Series(benchmarks))
    sizes = np.bincount(benchmark_of_row)[benchmark_of_row]
    return np.asarray(1 / (sizes * len(names)))


def scored_weights(benchmarks: pd.Series, unscored: Collection[str]) -> np.ndarray:
    """`row_weights` without the benchmarks that are only fitted on, unless they all are."""
    weights = row_weights(benchmarks)
    is_scored = ~benchmarks.isin(unscored).to_numpy()
    kept = weights * is_scored
    if not kept.any():
        return weights
    return np.asarray(kept / kept.sum())


def significance_mark(low: float, high: float) -> str:
    """The mark of a paired interval. A lead that is not significant is a tie."""
    if low > 1e-12:
        return "better"
    if high < -1e-12:
        return "worse"
    return "tie"
