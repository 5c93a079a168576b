"""Recorded prompts as routers read them: without the examples and instruction that all share."""

from os.path import commonprefix

import pandas as pd

# Up to this many shared characters of a line stay, since questions often open alike.
_MOST_KEPT = 40


def without_shared_start(prompts: pd.Series, subjects: pd.Series) -> pd.Series:
    """Each prompt from where it differs from the others of its subject.

    Routers read only a text's start, so examples there would make all questions look the same.
    """
    questions = prompts.copy()
    is_given = prompts != ""
    for _, texts in prompts[is_given].groupby(subjects[is_given]):
        shared = _shared_length(texts)
        if shared:
            questions.loc[texts.index] = texts.str.slice(shared)
    return questions


def _shared_length(texts: pd.Series) -> int:
    first = texts.min()
    last = texts.max()
    if first == last:
        return 0
    shared = commonprefix([first, last])  # noqa: RUF071
    last_line = shared.rpartition("\n")[2]
    if len(last_line) <= _MOST_KEPT:
        return len(shared) - len(last_line)
    return len(shared)
