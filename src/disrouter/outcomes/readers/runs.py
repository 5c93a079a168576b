"""What the evaluation tools share: each file is a run of one model on one benchmark."""

import json
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import pandas as pd

from disrouter.errors import InputError, first_line
from disrouter.hashing import digest
from disrouter.outcomes.readers.recording import Recording, listed
from disrouter.routers.costs import USAGE
from disrouter.types import MOST_CHARACTERS

Row = dict[str, Any]
UNSCORED = "Samples with no score, as after an error, which are not counted as wrong"
# A JSON document is parsed whole, into several times its size.
_MOST_JSON_BYTES = 2 << 30
# Only a response's end is kept, since that holds its answer and whole ones may not fit in memory.
_KEPT_CHARACTERS = 1000
_TEXTS = ("response", "answer", "gold")
# Arguments of a model that say where and how fast it runs, and so leave it the same model.
_PLUMBING = {"base_url", "api_key", "token", "device", "batch_size", "num_concurrent"}
_PLUMBING |= {"max_connections", "max_retries", "timeout", "gpu_memory_utilization"}


@dataclass(frozen=True)
class Run:
    """One model's outcomes on one benchmark. `rows` comes from `outcome_rows`."""

    path: Path
    tool: str
    model: str
    benchmark: str
    rows: pd.DataFrame
    # Which of the benchmark's splits it is, where the tool runs them apart.
    part: str = ""
    # The benchmark that the tool reports it under, if it is one subject of several.
    group: str = ""
    # Which of the tool's scores was taken, if it has names for them.
    scored_by: str = ""
    # Two runs that differ in one of these are not shards of one run.
    settings: Mapping[str, Any] = field(default_factory=dict)
    # Why the run cannot be used, if so, as in "files that did not finish".
    unusable: str = ""
    # How many rows each remark is about, as in "answers have no score".
    remarks: Mapping[str, int] = field(default_factory=dict)
    fit_share: float = Recording.fit_share


def outcome_rows(rows: Iterable[Row]) -> pd.DataFrame:
    """A run's rows, made compact, under their `number`s in its file.

    `identity` is text that is equal in all models' runs if an id means the same question.
    `variant` is whatever the prompt held beside its `question`, such as options or a picture.
    """
    columns = defaultdict(list)
    for row in rows:
        for name in ("number", "query_id", "correct", *USAGE):
            columns[name].append(row.get(name))
        for name in ("question", "identity"):
            # Interned, so that all models share one copy.
            columns[name].append(sys.intern(_text(row[name])[:MOST_CHARACTERS]))
        columns["variant"].append(sys.intern(digest(row.get("variant"))))
        for name in _TEXTS:
            text = _text(row.get(name))
            is_long = len(text) > _KEPT_CHARACTERS
            columns[name].append(f"…{text[-_KEPT_CHARACTERS:]}" if is_long else text)
    numbers = columns.pop("number", [])
    kinds = dict.fromkeys(["query_id", "correct", *_TEXTS], "str") | dict.fromkeys(USAGE, "float")
    return pd.DataFrame(
        {name: pd.Series(own, numbers, kinds.get(name, object)) for name, own in columns.items()}
    )


def last_user_text(messages: Any) -> str:
    """A prompt that is text, or the text of a chat's last user message."""
    if isinstance(messages, str):
        return messages
    return message_text(next((m["content"] for m in reversed(messages) if m["role"] == "user"), ""))


def message_text(content: Any) -> str:
    """A message's content, which is text or a list of parts."""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part.get("type") == "text")


def read_json(path: Path) -> Any:
    check_size(path, path.stat().st_size)
    return json.loads(path.read_bytes())


def check_size(path: Path, size: int) -> None:
    if size > _MOST_JSON_BYTES:
        raise InputError(
            f"{path} holds JSON over the limit of {_MOST_JSON_BYTES >> 30} GiB. Use a sample of it."
        )


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turns a failure to read a tool's file into an error that names it."""
    wrong_shape = LookupError, TypeError, AttributeError
    damaged = ValueError, RecursionError, OSError, EOFError, BadZipFile, zlib.error
    try:
        yield
    except InputError:
        raise
    except (*wrong_shape, *damaged) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(
            f"Cannot read {path} ({why}). Check that it is whole and as its tool wrote it, or "
            "move it out of the folder."
        ) from error


def combine(runs: Sequence[Run]) -> Recording:
    """One table from the usable runs. Shards of one model's run on one benchmark are joined."""
    if other := next((run for run in runs if run.tool != runs[0].tool), None):
        raise InputError(
            f"{runs[0].path} is from {runs[0].tool}, and {other.path} from {other.tool}. "
            "Name a folder that holds only one tool's files."
        )
    notes = [f"Left out: {files}." for files in _unusable(runs)]
    if not (usable := [run for run in runs if not run.unusable]):
        raise InputError(f"There are only {'; '.join(_unusable(runs))}. Add others.")
    usable.sort(key=lambda run: (run.benchmark, run.part, run.model))
    _refuse_repeats(usable)
    notes += _about_scores(usable)
    groups = {run.benchmark: run.group for run in usable if run.group}
    parts = [
        run.rows.assign(
            query_id="/".join(filter(None, [run.benchmark, run.part])) + "/" + run.rows["query_id"],
            model=run.model,
            benchmark=groups.get(run.benchmark, run.benchmark),
            subject=run.benchmark,
            source=str(run.path),
        )
        for run in usable
    ]
    table = _with_shared_questions(pd.concat(parts))
    blank = [name for name in ("question", *_TEXTS) if (table[name] == "").all()]
    blank += [name for name in USAGE if table[name].isna().all()]
    files = [run.path for run in usable]
    return Recording(table.drop(columns=blank), files, notes, True, runs[0].fit_share)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        value = "" if value is None else json.dumps(value, ensure_ascii=False)
    # A reply that was cut may end in half of a character, which no table can hold.
    return str(value.encode(errors="replace").decode())


def _unusable(runs: Sequence[Run]) -> list[str]:
    files = defaultdict(list)
    for run in runs:
        if reason := run.unusable:
            files[reason].append(run.path.name)
    return [f"{reason} ({listed(names, 2)})" for reason, names in files.items()]


def _refuse_repeats(runs: Sequence[Run]) -> None:
    """A later run may be a trial, and an earlier one a mistake, so neither is chosen."""
    shards: dict[tuple[str, str, str], list[Run]] = defaultdict(list)
    for run in runs:
        others = shards[run.benchmark, run.part, run.model]
        for other in others:
            both = f"{other.path} and {run.path} both hold {run.model!r} on {run.benchmark}"
            for name in sorted({*other.settings, *run.settings} - _PLUMBING):
                if other.settings.get(name) != run.settings.get(name):
                    raise InputError(f"{both}, but differ in {name}. Move one out of the folder.")
            shared = other.rows["query_id"].isin(run.rows["query_id"]).sum()
            if shared:
                raise InputError(
                    f"{both}, with {shared:,} queries in common. Move one out of the folder."
                )
        others.append(run)


def _about_scores(runs: Sequence[Run]) -> list[str]:
    """Notes on which scores were taken. All models must have the same on one benchmark."""
    first_of: dict[str, Run] = {}
    remarks: dict[str, int] = defaultdict(int)
    for run in runs:
        if (first := first_of.setdefault(run.benchmark, run)).scored_by != run.scored_by:
            raise InputError(
                f"{first.path} is scored by {first.scored_by}, and {run.path} by {run.scored_by}. "
                f"Run all models on one version of {run.benchmark}, or move one out of the folder."
            )
        for remark, count in run.remarks.items():
            remarks[remark] += count
    benchmarks = defaultdict(list)
    for name, run in first_of.items():
        benchmarks[run.scored_by].append(name)
    taken = "; ".join(f"{by} on {listed(names, 3)}" for by, names in benchmarks.items() if by)
    counted = [f"{remark}: {count:,}." for remark, count in remarks.items() if count]
    return [f"The score is {taken}.", *counted] if taken else counted


def _with_shared_questions(table: pd.DataFrame) -> pd.DataFrame:
    """Gives each query one text, and refuses an id that means different questions."""
    first_of: dict[str, tuple[str, str, str]] = {}
    for query, *own in zip(
        *(table[name] for name in ("query_id", "identity", "question", "source")), strict=True
    ):
        # A failed record may have lost its question.
        if own[0] and (first := first_of.setdefault(query, tuple(own)))[0] != own[0]:
            raise InputError(
                f"Query {query!r} is one question in {first[2]} and another in {own[2]}. Run all "
                "models on the same data in the same order, or move one file out of the folder."
            )
    questions = [first_of[query][1] if query in first_of else "" for query in table["query_id"]]
    return table.drop(columns="identity").assign(question=pd.Series(questions, table.index, object))
