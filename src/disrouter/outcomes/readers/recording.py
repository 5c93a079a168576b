"""Recorded outcomes in the columns of a plain table, which every layout is converted to."""

from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

MOST_BYTES = 8 << 30


@dataclass(frozen=True)
class Recording:
    """A table with a row for each query and model, and the files that it was read from.

    The index is the row's number in its file. A converter may add three columns. `origin` says
    which file or model that is, for errors. `subject` is the part of a benchmark that was asked
    with one set of examples. `variant` is a digest of what the prompt held beside its `question`.
    """

    table: pd.DataFrame
    files: list[Path]
    # Each choice that was made in reading it, as a sentence for the run's report.
    notes: list[str] = field(default_factory=list)
    # Whether models were run apart, so that one may lack queries that another has.
    may_have_gaps: bool = False
    # The share of the queries to fit on, where the table has no split.
    fit_share: float = 0.3


def listed(names: list[str], most: int = 5) -> str:
    """The first few names, for a message."""
    shown = ", ".join(names[:most])
    if len(names) > most:
        return f"{shown} and {len(names) - most} more"
    return shown
