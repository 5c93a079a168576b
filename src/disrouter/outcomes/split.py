"""Divides a table's queries so that no question or passage is both fitted on and scored."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from disrouter.errors import InputError
from disrouter.metrics.resampling import hold_out
from disrouter.outcomes.readers.recording import listed
from disrouter.progress import log

UNUSED, TRAIN, CALIBRATION, TEST = range(-1, 3)


def group_ids(
    ids: pd.Series, subjects: pd.Series, questions: pd.Series | None, passages: pd.Series | None
) -> np.ndarray:
    """A number for each query, which it shares with those of its passage or else its question."""
    groups = np.arange(len(ids))
    if questions is not None:
        codes, texts = pd.factorize(questions)
        words = texts.str.normalize("NFKC").str.lower().str.replace(r"\s+", " ", regex=True)
        same, distinct = pd.factorize(words.str.strip().str.rstrip(" ?.!"))
        question = same[codes]
        # One text on all of a subject's rows is an instruction, and no row can be remembered by it.
        by_subject = pd.Series(question).groupby(subjects.to_numpy())
        is_instruction = (by_subject.transform("nunique") == 1) & (by_subject.transform("size") > 1)
        stands_alone = is_instruction | (distinct == "")[question]
        groups = np.where(stands_alone, groups, len(ids) + question)
    if passages is not None:
        shared = 2 * len(ids) + pd.factorize(passages)[0]
        groups = np.where(passages != ids, shared, groups)
    return np.asarray(pd.factorize(groups)[0])


def random_split(
    ids: pd.Series, benchmarks: pd.Series, groups: np.ndarray, fit_share: float, seed: int
) -> np.ndarray:
    """Each query's split, for a table that has none. The order of its rows does not matter."""
    by_id = ids.argsort().to_numpy()
    split = np.full(len(ids), TEST)
    split[by_id[hold_out(groups[by_id], fit_share, seed)[0]]] = TRAIN
    # By chance, a small benchmark may fall on one side. It would go unscored, or out of domain.
    codes, names = pd.factorize(benchmarks.iloc[by_id])
    for rows in (by_id[codes == code] for code in range(len(names))):
        if (split[rows] == split[rows[0]]).all():
            fitted, scored = hold_out(groups[rows], fit_share, seed)
            split[np.isin(groups, groups[rows])] = TEST
            if len(scored):
                split[np.isin(groups, groups[rows[fitted]])] = TRAIN
    return split


def held_out_of_domain(
    path: Path, split: np.ndarray, benchmarks: pd.Series, names: Collection[str], is_random: bool
) -> np.ndarray:
    """The split with these benchmarks only scored. A recorded one's fitting rows become UNUSED."""
    known = sorted(benchmarks.unique())
    if unknown := [name for name in names if name not in known]:
        raise InputError(
            f"{unknown[0]!r} cannot be out of domain, since {path} has no such benchmark for this "
            f"pool. Choose from {listed(known, 100)}."
        )
    split, is_out = split.copy(), benchmarks.isin(names).to_numpy()
    if (split[~is_out] == TEST).all() and is_out.any():
        raise InputError(f"{path} would have no rows to fit on. Leave a benchmark in domain.")
    for own in ((benchmarks == name).to_numpy() for name in names):
        is_scored = split[own] == TEST
        split[own] = TEST if is_random or not is_scored.any() else np.where(is_scored, TEST, UNUSED)
    return split


def without_leaks(path: Path, split: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    """The rows of each split, less those whose group is in a later one."""
    latest = np.zeros(groups.max() + 1, dtype=int)
    np.maximum.at(latest, groups, split)
    kept, fitting = split == latest[groups], (split == TRAIN) | (split == CALIBRATION)
    if not (split == TEST).any():
        raise InputError(f"{path} has no rows to score. Give some the split 'test'.")
    if not (kept & fitting).any():
        raise InputError(
            f"{path}: every row to fit on repeats a question or passage that is scored. Remove the "
            "split column, and the table is divided so that none is shared."
        )
    if (leaked := fitting & ~kept).any():
        log.warning(
            "%s: left out %d of %d fitting rows, which repeat a held-out question or passage.",
            *(path.name, leaked.sum(), fitting.sum()),
        )
    return [np.flatnonzero(kept & (split == kind)) for kind in (TRAIN, CALIBRATION, TEST)]
