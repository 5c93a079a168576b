"""Divides a table's queries so that no question or passage is both fitted on and scored."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from disrouter.errors import InputError
from disrouter.metrics.resampling import hold_out
from disrouter.outcomes.readers.recording import listed
from disrouter.support.progress import log

# Where a group of rows is in several splits, the one with the highest number keeps it.
UNUSED = -1
TRAIN = 0
CALIBRATION = 1
TEST = 2


def group_ids(
    ids: pd.Series, subjects: pd.Series, questions: pd.Series | None, passages: pd.Series | None
) -> np.ndarray:
    """A number for each query, which it shares with those of its passage or else its question."""
    # Single queries, questions and passages are numbered in three ranges that do not overlap.
    groups = np.arange(len(ids))
    if questions is not None:
        question, is_blank = _numbered_questions(questions)
        # One text on all of a subject's rows is an instruction, and no row can be remembered by it.
        by_subject = pd.Series(question).groupby(subjects.to_numpy())
        has_one_text = by_subject.transform("nunique") == 1
        has_several_rows = by_subject.transform("size") > 1
        stands_alone = (has_one_text & has_several_rows) | is_blank
        groups = np.where(stands_alone, groups, len(ids) + question)
    if passages is not None:
        passage, _ = pd.factorize(passages)
        groups = np.where(passages != ids, 2 * len(ids) + passage, groups)
    numbered_from_zero, _ = pd.factorize(groups)
    return np.asarray(numbered_from_zero)


def _numbered_questions(questions: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """A number for each question, whatever its case, spacing and end; and whether it is blank."""
    text_of_row, texts = pd.factorize(questions)
    texts = texts.str.normalize("NFKC").str.lower()
    texts = texts.str.replace(r"\s+", " ", regex=True)
    texts = texts.str.strip().str.rstrip(" ?.!")
    question_of_text, distinct = pd.factorize(texts)
    question = question_of_text[text_of_row]
    return question, (distinct == "")[question]


def random_split(
    ids: pd.Series, benchmarks: pd.Series, groups: np.ndarray, fit_share: float, seed: int
) -> np.ndarray:
    """Each query's split, for a table that has none. The order of its rows does not matter."""
    by_id = ids.argsort().to_numpy()
    split = np.full(len(ids), TEST)
    fitted, _ = hold_out(groups[by_id], fit_share, seed)
    split[by_id[fitted]] = TRAIN
    # By chance, a small benchmark may fall on one side. It would go unscored, or out of domain.
    codes, names = pd.factorize(benchmarks.iloc[by_id])
    for code in range(len(names)):
        rows = by_id[codes == code]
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
    unknown = [name for name in names if name not in known]
    if unknown:
        raise InputError(
            f"{unknown[0]!r} cannot be out of domain, since {path} has no such benchmark for this "
            f"pool. Choose from {listed(known, 100)}."
        )
    is_out = benchmarks.isin(names).to_numpy()
    if (split[~is_out] == TEST).all() and is_out.any():
        raise InputError(f"{path} would have no rows to fit on. Leave a benchmark in domain.")
    split = split.copy()
    for name in names:
        in_benchmark = (benchmarks == name).to_numpy()
        is_scored = split[in_benchmark] == TEST
        if is_random or not is_scored.any():
            split[in_benchmark] = TEST
        else:
            split[in_benchmark] = np.where(is_scored, TEST, UNUSED)
    return split


def without_leaks(path: Path, split: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    """The rows of each split, less those whose group is in a later one."""
    latest = np.zeros(groups.max() + 1, dtype=int)
    np.maximum.at(latest, groups, split)
    kept = split == latest[groups]
    fitting = (split == TRAIN) | (split == CALIBRATION)
    if not (split == TEST).any():
        raise InputError(f"{path} has no rows to score. Give some the split 'test'.")
    if not (kept & fitting).any():
        raise InputError(
            f"{path}: every row to fit on repeats a question or passage that is scored. Remove the "
            "split column, and the table is divided so that none is shared."
        )
    leaked = fitting & ~kept
    if leaked.any():
        log.warning(
            "%s: left out %d of %d fitting rows, which repeat a held-out question or passage.",
            path.name,
            leaked.sum(),
            fitting.sum(),
        )
    return [np.flatnonzero(kept & (split == kind)) for kind in (TRAIN, CALIBRATION, TEST)]
