"""Inspect's logs: a JSON document with its `samples`, or an .eval archive with a file for each.

The score is the log's headline, which is its first scorer's unless the task names another. As in
Inspect's own metrics, epochs are averaged, and a sample that ended in an error has no score.
"""

import fnmatch
import json
from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any
from zipfile import ZIP_STORED, ZipFile

import pyarrow as pa

from disrouter.errors import InputError
from disrouter.outcomes.readers.runs import (
    UNSCORED,
    Row,
    Run,
    check_size,
    last_user_text,
    message_text,
    outcome_rows,
)
from disrouter.routers.costs import USAGE

# Correct, partial, incorrect and no answer; then the words that Inspect also takes.
_GRADES = {"c": 1, "p": 0.5, "i": 0, "n": 0, "yes": 1, "true": 1, "no": 0, "false": 0}
_INPUT_TOKENS = ("input_tokens", "input_tokens_cache_read", "input_tokens_cache_write")
_ZIP_ZSTANDARD = 93


def read_archive(path: Path) -> Run:
    with ZipFile(path) as archive:
        names = dict.fromkeys(archive.namelist())
        # A run that is under way, or was killed, has no header yet.
        header = "header.json" if "header.json" in names else "_journal/start.json"
        samples = (_member(path, archive, name) for name in fnmatch.filter(names, "samples/*.json"))
        return read(path, _member(path, archive, header), samples)


def read(path: Path, log: dict[str, Any], samples: Iterable[Row]) -> Run:
    spec, results = log["eval"], log.get("results") or {}
    epochs: dict[Any, list[Row]] = defaultdict(list)
    scorer, key, failed = "", "", 0
    if log.get("status") == "success" and results.get("scores"):
        first = results["scores"][0]
        headline = results.get("headline") or {"scorer": first["scorer"], "score": first["name"]}
        scorer, key = headline["scorer"], headline["score"]
        for number, sample in enumerate(samples, 1):
            if (score := _score(path, sample, scorer, key)) is None:
                failed += 1
            else:
                own = {"number": number, "correct": score} | _usage(sample, spec["model"])
                epochs[sample["id"]].append(own | _texts(sample, scorer))
    repeated = sum(len(own) > 1 for own in epochs.values())
    return Run(
        path,
        "Inspect",
        model=spec["model"],
        benchmark=spec["task"],
        rows=outcome_rows(map(_averaged, epochs.values())),
        scored_by=scorer if key == scorer else f"{scorer}.{key}",
        settings={
            name: value
            for part in ("model_args", "model_generate_config", "task_args")
            for name, value in (spec.get(part) or {}).items()
        }
        | {"solver": spec.get("solver")},
        unusable="" if epochs else "logs that did not finish, or that hold no scored samples",
        remarks={
            UNSCORED: failed,
            "Outcomes that are a mean over epochs": repeated,
        },
    )


def _member(path: Path, archive: ZipFile, name: str) -> Any:
    entry = archive.getinfo(name)
    check_size(path, entry.file_size)
    if entry.compress_type != _ZIP_ZSTANDARD:
        return json.loads(archive.read(entry))
    # zipfile knows Zstandard only from Python 3.14, so it hands the bytes over as they are stored.
    stored = copy(entry)
    stored.compress_type, stored.file_size = ZIP_STORED, entry.compress_size
    del stored.CRC
    with pa.CompressedInputStream(pa.BufferReader(archive.read(stored)), "zstd") as stream:
        return json.loads(stream.read(entry.file_size))


def _score(path: Path, sample: Row, scorer: str, key: str) -> float | None:
    value = ((sample.get("scores") or {}).get(scorer) or {}).get("value")
    if isinstance(value, dict):
        value = value.get(key, value)
    if value is None or value != value:
        return None
    try:
        if 0 <= (score := float(_GRADES.get(str(value).lower(), value))) <= 1:
            return score
    except (ValueError, TypeError):
        pass
    raise InputError(
        f"{path}: sample {sample['id']!r} has the score {str(value)[:40]!r} from {scorer}. It must "
        "be C, P, I, N or a number from 0 to 1. Score the log again with such a scorer: "
        "inspect score LOG --scorer NAME --action overwrite."
    )


def _usage(sample: Row, model: str) -> Row:
    """What the model used to answer. The sample's own total includes its work as a grader."""
    answering = takewhile(lambda event: not _starts_scoring(event), sample.get("events") or [])
    calls = [event["output"].get("usage") for event in answering if event.get("model") == model]
    total = (sample.get("model_usage") or {}).get(model)
    if not (usages := [*filter(None, calls)] or [*filter(None, [total])]):
        return {}

    def used(name: str) -> float:
        return float(sum(usage.get(name) or 0 for usage in usages))

    tokens_in = sum(map(used, _INPUT_TOKENS))
    is_priced = all(usage.get("total_cost") is not None for usage in usages)
    return {
        "tokens_in": tokens_in,
        # Some providers count reasoning only in the total.
        "tokens_out": max(used("output_tokens"), used("total_tokens") - tokens_in),
        "cost_usd": used("total_cost") if is_priced else None,
    }


def _starts_scoring(event: Row) -> bool:
    return (event["event"], event.get("type")) in (("span_begin", "scorers"), ("step", "scorer"))


def _texts(sample: Row, scorer: str) -> Row:
    attachments = sample.get("attachments") or {}

    def resolved(text: str) -> str:
        return str(attachments.get(text.removeprefix("attachment://"), text))

    asked, target = resolved(last_user_text(sample["input"])), sample["target"]
    return {
        "query_id": str(sample["id"]),
        "question": "\n".join([asked, *(sample.get("choices") or [])]),
        # Without the options, which may be shuffled.
        "identity": asked,
        "variant": _contents(sample["input"]),
        "response": resolved(_completion(sample["output"])),
        "answer": sample["scores"][scorer].get("answer"),
        "gold": target if isinstance(target, str) else ", ".join(target),
    }


def _contents(messages: str | list[Row]) -> list[Any]:
    """What a chat holds beside its question: earlier turns, a system prompt and pictures."""
    if isinstance(messages, str):
        return []
    return [message["content"] for message in messages]


def _completion(output: Row) -> str:
    """Inspect 0.3.108 and earlier keep it only as the first choice's message."""
    if output.get("completion") or not output.get("choices"):
        return str(output.get("completion") or "")
    return message_text(output["choices"][0]["message"]["content"])


def _averaged(epochs: list[Row]) -> Row:
    """The first epoch's texts, with the means of all epochs' numbers."""
    numbers = {name: [epoch.get(name) for epoch in epochs] for name in ("correct", *USAGE)}
    known = {name: [n for n in own if n is not None] for name, own in numbers.items()}
    return epochs[0] | {name: fmean(own) for name, own in known.items() if own}
