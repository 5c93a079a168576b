"""Divides a table's queries so that no question or passage is both fitted on and scored."""

from pathlib import Path

import numpy as np
import pandas as pd

from disrouter.errors import InputError
from disrouter.metrics.resampling import hold_out
from disrouter.progress import log

FIT_SHARE = 0.3
TRAIN, CALIBRATION, TEST = range(3)


def group_ids(
    ids: pd.Series, questions: pd.Series | None, passages: pd.Series | None
) -> np.ndarray:
    """A number for each query, which it shares with those of its passage or else its question."""
    groups = np.arange(len(ids))
    if questions is not None:
        codes, texts = pd.factorize(questions)
        words = texts.str.normalize("NFKC").str.lower().str.replace(r"\s+", " ", regex=True)
        same, distinct = pd.factorize(words.str.strip().str.rstrip(" ?.!"))
        # One text on every row is a placeholder, and nothing can be remembered by it.
        if len(distinct) > 1:
            groups = np.where((distinct != "")[same[codes]], len(ids) + same[codes], groups)
    if passages is not None:
        shared = 2 * len(ids) + pd.factorize(passages)[0]
        groups = np.where(passages != ids, shared, groups)
    return np.asarray(pd.factorize(groups)[0])


def random_split(path: Path, ids: pd.Series, groups: np.ndarray, seed: int) -> np.ndarray:
    """Each query's split, for a table that has none. The order of its rows does not matter."""
    by_id = ids.argsort().to_numpy()
    split = np.full(len(ids), TEST)
    split[by_id[hold_out(groups[by_id], FIT_SHARE, seed)[0]]] = TRAIN
    log.warning(
        "%s has no separate rows to fit on, so it is split by data.seed=%d: %.0f%% to fit, "
        "the rest to score",
        *(path.name, seed, 100 * (split == TRAIN).mean()),
    )
    return split


def without_leaks(path: Path, split: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    """The rows of each split, less those whose group is in a later one."""
    latest = np.zeros(groups.max() + 1, dtype=int)
    np.maximum.at(latest, groups, split)
    kept = split == latest[groups]
    if not (split == TEST).any():
        raise InputError(f"{path} has no rows to score. Give some the split 'test'.")
    if not (kept & (split != TEST)).any():
        raise InputError(
            f"{path}: every row to fit on repeats a question or passage that is scored. Remove the "
            "split column, and the table is divided so that none is shared."
        )
    if not kept.all():
        log.warning(
            "%s: left out %d of %d fitting rows, which repeat a held-out question or passage.",
            *(path.name, (~kept).sum(), (split != TEST).sum()),
        )
    return [np.flatnonzero(kept & (split == kind)) for kind in (TRAIN, CALIBRATION, TEST)]
