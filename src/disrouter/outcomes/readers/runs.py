"""What the evaluation tools share: each file is a run of one model on one benchmark."""

import json
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import pandas as pd

from disrouter.errors import InputError, first_line
from disrouter.outcomes.readers.recording import Recording, listed
from disrouter.routers.costs import USAGE
from disrouter.support.hashing import digest
from disrouter.types import MOST_CHARACTERS

Row = dict[str, Any]
UNSCORED = "Samples with no score, as after an error, which are not counted as wrong"
# A JSON document is parsed whole, into several times its size.
_MOST_JSON_BYTES = 2 << 30
# Only a response's end is kept, since that holds its answer and whole ones may not fit in memory.
_KEPT_CHARACTERS = 1000
_TEXTS = ("response", "answer", "gold")
# Arguments of a model that say where and how fast it runs, and so leave it the same model.
_PLUMBING = {
    "base_url",
    "api_key",
    "token",
    "device",
    "batch_size",
    "num_concurrent",
    "max_connections",
    "max_retries",
    "timeout",
    "gpu_memory_utilization",
}
# What reading a file raises if it has the wrong shape, and if it is damaged.
_WRONG_SHAPE = (LookupError, TypeError, AttributeError)
_DAMAGED = (ValueError, RecursionError, OSError, EOFError, BadZipFile, zlib.error)
_UNREADABLE = _WRONG_SHAPE + _DAMAGED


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
            if len(text) > _KEPT_CHARACTERS:
                text = f"…{text[-_KEPT_CHARACTERS:]}"
            columns[name].append(text)
    numbers = columns.pop("number", [])
    dtypes = dict.fromkeys(["query_id", "correct", *_TEXTS], "str") | dict.fromkeys(USAGE, "float")
    series = {}
    for name, values in columns.items():
        series[name] = pd.Series(values, index=numbers, dtype=dtypes.get(name, object))
    return pd.DataFrame(series)


def last_user_text(messages: Any) -> str:
    """A prompt that is text, or the text of a chat's last user message."""
    if isinstance(messages, str):
        return messages
    for message in reversed(messages):
        if message["role"] == "user":
            return message_text(message["content"])
    return ""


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
    try:
        yield
    except InputError:
        raise
    except _UNREADABLE as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(
            f"Cannot read {path} ({why}). Check that it is whole and as its tool wrote it, or "
            "move it out of the folder."
        ) from error


def combine(runs: Sequence[Run]) -> Recording:
    """One table from the usable runs. Shards of one model's run on one benchmark are joined."""
    first = runs[0]
    for run in runs:
        if run.tool != first.tool:
            raise InputError(
                f"{first.path} is from {first.tool}, and {run.path} from {run.tool}. "
                "Name a folder that holds only one tool's files."
            )
    usable = [run for run in runs if not run.unusable]
    if not usable:
        raise InputError(f"There are only {'; '.join(_unusable(runs))}. Add others.")
    usable.sort(key=lambda run: (run.benchmark, run.part, run.model))
    _refuse_repeats(usable)
    notes = [f"Left out: {files}." for files in _unusable(runs)]
    notes += _about_scores(usable)

    groups = {run.benchmark: run.group for run in usable if run.group}
    parts = []
    for run in usable:
        id_prefix = "/".join(name for name in (run.benchmark, run.part) if name)
        part = run.rows.assign(
            query_id=id_prefix + "/" + run.rows["query_id"],
            model=run.model,
            benchmark=groups.get(run.benchmark, run.benchmark),
            subject=run.benchmark,
            origin=str(run.path),
        )
        parts.append(part)
    table = _with_shared_questions(pd.concat(parts))

    blank = [name for name in ("question", *_TEXTS) if (table[name] == "").all()]
    blank += [name for name in USAGE if table[name].isna().all()]
    return Recording(
        table.drop(columns=blank),
        files=[run.path for run in usable],
        notes=notes,
        may_have_gaps=True,
        fit_share=first.fit_share,
    )


def _text(value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    # A reply that was cut may end in half of a character, which no table can hold.
    return str(value.encode(errors="replace").decode())


def _unusable(runs: Sequence[Run]) -> list[str]:
    """Each reason why runs cannot be used, with their files."""
    files = defaultdict(list)
    for run in runs:
        if run.unusable:
            files[run.unusable].append(run.path.name)
    return [f"{reason} ({listed(names, 2)})" for reason, names in files.items()]


def _refuse_repeats(runs: Sequence[Run]) -> None:
    """A later run may be a trial, and an earlier one a mistake, so neither is chosen."""
    shards: dict[tuple[str, str, str], list[Run]] = defaultdict(list)
    for run in runs:
        others = shards[run.benchmark, run.part, run.model]
        for other in others:
            both = f"{other.path} and {run.path} both hold {run.model!r} on {run.benchmark}"
            setting_names = set(other.settings) | set(run.settings)
            for name in sorted(setting_names - _PLUMBING):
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
        first = first_of.setdefault(run.benchmark, run)
        if first.scored_by != run.scored_by:
            raise InputError(
                f"{first.path} is scored by {first.scored_by}, and {run.path} by {run.scored_by}. "
                f"Run all models on one version of {run.benchmark}, or move one out of the folder."
            )
        for remark, count in run.remarks.items():
            remarks[remark] += count

    benchmarks_by_score = defaultdict(list)
    for benchmark, run in first_of.items():
        if run.scored_by:
            benchmarks_by_score[run.scored_by].append(benchmark)
    notes = []
    if benchmarks_by_score:
        taken = [f"{score} on {listed(names, 3)}" for score, names in benchmarks_by_score.items()]
        notes.append(f"The score is {'; '.join(taken)}.")
    for remark, count in remarks.items():
        if count:
            notes.append(f"{remark}: {count:,}.")
    return notes


class _Question(NamedTuple):
    """A query's question, as one file has it."""

    identity: str
    text: str
    origin: str


def _with_shared_questions(table: pd.DataFrame) -> pd.DataFrame:
    """Gives each query one text, and refuses an id that means different questions."""
    first_of: dict[str, _Question] = {}
    for query, identity, text, origin in zip(
        table["query_id"], table["identity"], table["question"], table["origin"], strict=True
    ):
        if not identity:  # A failed record may have lost its question.
            continue
        if query not in first_of:
            first_of[query] = _Question(identity, text, origin)
        first = first_of[query]
        if first.identity != identity:
            raise InputError(
                f"Query {query!r} is one question in {first.origin} and another in {origin}. Run "
                "all models on the same data in the same order, or move one file out of the folder."
            )
    texts = {query: question.text for query, question in first_of.items()}
    questions = [texts.get(query, "") for query in table["query_id"]]
    return table.drop(columns="identity").assign(question=pd.Series(questions, table.index, object))
