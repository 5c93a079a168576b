"""Recognises the layout of recorded outcomes, and hands them to its converter."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from disrouter.errors import InputError
from disrouter.outcomes import columns
from disrouter.outcomes.readers import inspect_logs, llmrouterbench, lm_eval, routerbench
from disrouter.outcomes.readers.recording import MOST_BYTES, Recording
from disrouter.outcomes.readers.runs import Run, combine, parsing, read_json
from disrouter.support.tables import read_columns, read_table

_REQUIRED = ["query_id", "model", "correct"]
_IN_A_HEADER = {*_REQUIRED, "sample_id", "eval_name"}
_PICKLES = {".pkl", ".pickle"}


def read_log(path: Path, filters: Sequence[str] = ()) -> Recording:
    """A recorded member's log, which need have no ids or grades."""
    return read_recording(path, filters, ["model"])


def read_recording(
    path: Path, filters: Sequence[str] = (), required: Sequence[str] = _REQUIRED
) -> Recording:
    """Reads a table, one file that an evaluation tool wrote, or a folder of such files.

    `filters` are those of lm-evaluation-harness to score by.
    """
    if not path.exists():
        raise InputError(f"{path} is not a file or folder. Check the path.")
    if path.is_dir() or _may_be_a_run(path):
        return _read_runs(path, filters)
    if path.suffix.lower() in _PICKLES:
        raise InputError(
            f"{path} is a pickle, which can run code when opened, so it is never read. If you "
            "trust it, save it as Parquet in Python: import pandas; pandas.read_pickle("
            f"{str(path)!r}).astype(str).to_parquet({str(path.with_suffix('.parquet'))!r})"
        )
    try:
        return Recording(read_table(path, required, columns.is_known, MOST_BYTES), [path])
    except InputError:
        _, header = read_columns(path, _IN_A_HEADER.__contains__, MOST_BYTES)
        if {"doc_id", "filtered_resps"} <= set(header):
            raise InputError(
                f"{path} holds samples of lm-evaluation-harness, whose file name gives their task. "
                "Keep its name, samples_TASK_TIME.jsonl, and give the folder with every model's."
            ) from None
        if not routerbench.recognises(header):
            raise
    return routerbench.read(path, header)


def _read_runs(path: Path, filters: Sequence[str]) -> Recording:
    files = [path]
    if path.is_dir():
        files = [file for file in _files_under(path) if _may_be_a_run(file)]
    runs = []
    for file in files:
        run = _read_run(file, filters)
        if run:
            runs.append(run)
    if runs:
        return combine(runs)
    raise InputError(
        f"{path} holds no results of LLMRouterBench, samples of lm-evaluation-harness (run it "
        "with --log_samples) or logs of Inspect. For a table, name its .csv, .tsv, .jsonl or "
        ".parquet file."
    )


def _files_under(folder: Path) -> Iterator[Path]:
    """In order, through links, and without hidden ones such as an editor's copies."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(files):
            if not name.startswith("."):
                yield Path(parent, name)


def _may_be_a_run(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".eval") or lm_eval.recognises(path)


def _read_run(path: Path, filters: Sequence[str]) -> Run | None:
    """None for a JSON file that holds no outcomes, such as a tool's summary."""
    with parsing(path):
        if lm_eval.recognises(path):
            return lm_eval.read(path, filters)
        if path.suffix.lower() == ".eval":
            return inspect_logs.read_archive(path)
        document = read_json(path)
        match document:
            case {"records": list()}:
                return llmrouterbench.read(path, document)
            case {"eval": {"task": _, "model": _}}:
                return inspect_logs.read(path, document, document.get("samples") or [])
        return None
