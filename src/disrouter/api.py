"""`run` and `replay` for Python. They launch jobs as the command line does."""

import hashlib
import logging
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
from hydra.core.global_hydra import GlobalHydra

from disrouter.artifacts.job import find_jobs
from disrouter.cli.launch import launch
from disrouter.cli.overrides import quoted
from disrouter.errors import InputError, first_line
from disrouter.support.files import atomic

_GIVEN_TABLES = Path("outputs/tables")


@dataclass(frozen=True)
class Result:
    """A job's results.csv and decisions.parquet, with its MLflow run and its output folder.

    For a sweep, the tables hold every job's rows with a `run_id` column, and `run_id` is the first.
    """

    run_id: str
    folder: Path
    results: pd.DataFrame = field(repr=False)
    decisions: pd.DataFrame = field(repr=False)


def run(overrides: Sequence[str] = ()) -> Result:
    """`disrouter run`, with the words that would follow it."""
    return _launched("run", _words(overrides))


def replay(table: pd.DataFrame | str | Path | None, overrides: Sequence[str] = ()) -> Result:
    """`disrouter replay`. `table` may be None where `from_run` or a preset gives it."""
    if isinstance(table, pd.DataFrame):
        table = _saved(table)
    named = [] if table is None else [f"table={quoted(str(table))}"]
    return _launched("replay", [*named, *_words(overrides)])


def _words(overrides: Sequence[str]) -> list[str]:
    return shlex.split(overrides) if isinstance(overrides, str) else list(map(str, overrides))


def _saved(table: pd.DataFrame) -> Path:
    """Saves it under the digest of its contents, so that `from_run` finds it again."""
    try:
        content = table.reset_index(drop=not any(table.index.names)).to_parquet()
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The DataFrame cannot be saved ({first_line(error)}). Give each column one name and "
            "one type."
        ) from error
    path = _GIVEN_TABLES / f"{hashlib.sha256(content).hexdigest()[:12]}.parquet"
    with atomic(path) as scratch:
        scratch.write_bytes(content)
    return path.resolve()


def _launched(verb: str, words: Sequence[str]) -> Result:
    with _process_state_kept():
        launched = launch(verb, words)
    if launched is None:
        raise InputError("These options make Hydra print, and run no job. Leave them out.")
    jobs = [job for job in find_jobs(launched.folder) if job.launch[0] == launched.name]
    results = []
    decisions = []
    for job in jobs:
        marks = {"run_id": job.run_id} if launched.is_sweep else {}
        results.append(job.as_written("results").assign(**marks))
        decisions.append(job.rows("decisions").assign(**marks))
    return Result(
        jobs[0].run_id,
        launched.folder,
        pd.concat(results, ignore_index=True),
        pd.concat(decisions, ignore_index=True),
    )


@contextmanager
def _process_state_kept() -> Iterator[None]:
    """Undoes what Hydra and MLflow do to a process, which they expect to own."""
    with ExitStack() as undo:
        undo.callback(os.chdir, Path.cwd())
        undo.enter_context(patch.dict(os.environ))
        undo.enter_context(patch.object(sys, "argv", sys.argv))
        undo.enter_context(patch.object(GlobalHydra.instance(), "hydra", None))
        # `dictConfig` closes every handler on this list, the caller's files included.
        ours: list[Any] = []
        undo.enter_context(patch.object(logging, "_handlerList", ours))
        undo.callback(logging.shutdown, ours)
        undo.enter_context(patch.multiple(logging, _handlers={}, raiseExceptions=False))
        for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
            if isinstance(logger, logging.Logger):
                undo.callback(logger.setLevel, logger.level)
                undo.enter_context(patch.object(logger, "handlers", logger.handlers[:]))
                for name in ("propagate", "disabled"):
                    undo.callback(setattr, logger, name, getattr(logger, name))
        yield
