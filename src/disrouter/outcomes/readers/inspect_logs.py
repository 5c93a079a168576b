"""Inspect's logs: a JSON document with its `samples`, or an .eval archive with a file for each.

The score is the log's headline, which is its first scorer's unless the task names another. As in
Inspect's metrics, epochs are averaged, and a sample that ended in an error has no score.
"""

import fnmatch
import json
from collections import defaultdict
from collections.abc import Iterable
from copy import copy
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
        sample_files = fnmatch.filter(names, "samples/*.json")
        samples = (_archived_json(path, archive, name) for name in sample_files)
        return read(path, _archived_json(path, archive, header), samples)


def read(path: Path, log: dict[str, Any], samples: Iterable[Row]) -> Run:
    spec = log["eval"]
    results = log.get("results") or {}
    epochs_by_id: dict[Any, list[Row]] = defaultdict(list)
    scored_by = ""
    unscored = 0
    if log.get("status") == "success" and results.get("scores"):
        scorer, key = _headline(results)
        scored_by = scorer if key == scorer else f"{scorer}.{key}"
        for number, sample in enumerate(samples, 1):
            score = _score(path, sample, scorer, key)
            if score is None:
                unscored += 1
                continue
            row: Row = {"number": number, "correct": score}
            row.update(_usage(sample, spec["model"]))
            row.update(_texts(sample, scorer))
            epochs_by_id[sample["id"]].append(row)

    unusable = ""
    if not epochs_by_id:
        unusable = "logs that did not finish, or that hold no scored samples"
    repeated = sum(len(epochs) > 1 for epochs in epochs_by_id.values())
    return Run(
        path,
        "Inspect",
        model=spec["model"],
        benchmark=spec["task"],
        rows=outcome_rows(map(_averaged, epochs_by_id.values())),
        scored_by=scored_by,
        settings=_settings(spec),
        unusable=unusable,
        remarks={UNSCORED: unscored, "Outcomes that are a mean over epochs": repeated},
    )


def _headline(results: dict[str, Any]) -> tuple[str, str]:
    """The scorer whose score counts, and that score's key where it gives several."""
    headline = results.get("headline")
    if headline:
        return headline["scorer"], headline["score"]
    first = results["scores"][0]
    return first["scorer"], first["name"]


def _settings(spec: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for part in ("model_args", "model_generate_config", "task_args"):
        arguments = spec.get(part) or {}
        settings.update(arguments.items())
    settings["solver"] = spec.get("solver")
    return settings


def _archived_json(path: Path, archive: ZipFile, name: str) -> Any:
    entry = archive.getinfo(name)
    check_size(path, entry.file_size)
    if entry.compress_type != _ZIP_ZSTANDARD:
        return json.loads(archive.read(entry))
    # zipfile knows Zstandard only from Python 3.14, so it hands the bytes over as they are stored.
    stored = copy(entry)
    stored.compress_type = ZIP_STORED
    stored.file_size = entry.compress_size
    del stored.CRC
    with pa.CompressedInputStream(pa.BufferReader(archive.read(stored)), "zstd") as stream:
        return json.loads(stream.read(entry.file_size))


def _score(path: Path, sample: Row, scorer: str, key: str) -> float | None:
    """The sample's score from 0 to 1; None if it has none."""
    by_scorer = sample.get("scores") or {}
    value = (by_scorer.get(scorer) or {}).get("value")
    if isinstance(value, dict):
        value = value.get(key, value)
    if value is None or value != value:  # The latter is NaN.
        return None
    try:
        score = float(_GRADES.get(str(value).lower(), value))
        if 0 <= score <= 1:
            return score
    except (ValueError, TypeError):
        pass
    raise InputError(
        f"{path}: sample {sample['id']!r} has the score {str(value)[:40]!r} from {scorer}. It must "
        "be C, P, I, N or a number from 0 to 1. Score the log again with such a scorer: "
        "inspect score LOG --scorer NAME --action overwrite."
    )


def _usage(sample: Row, model: str) -> Row:
    """What the model used to answer. The sample's total includes its work as a grader."""
    usages = _usages_before_scoring(sample, model)
    if not usages:
        total = (sample.get("model_usage") or {}).get(model)
        if not total:
            return {}
        usages = [total]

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


def _usages_before_scoring(sample: Row, model: str) -> list[Row]:
    usages = []
    for event in sample.get("events") or []:
        if _starts_scoring(event):
            break
        if event.get("model") == model and event["output"].get("usage"):
            usages.append(event["output"]["usage"])
    return usages


def _starts_scoring(event: Row) -> bool:
    return (event["event"], event.get("type")) in (("span_begin", "scorers"), ("step", "scorer"))


def _texts(sample: Row, scorer: str) -> Row:
    attachments = sample.get("attachments") or {}

    def resolved(text: str) -> str:
        return str(attachments.get(text.removeprefix("attachment://"), text))

    asked = resolved(last_user_text(sample["input"]))
    options = sample.get("choices") or []
    gold = sample["target"]
    if not isinstance(gold, str):
        gold = ", ".join(gold)
    return {
        "query_id": str(sample["id"]),
        "question": "\n".join([asked, *options]),
        # Without the options, which may be shuffled.
        "identity": asked,
        "variant": _contents(sample["input"]),
        "response": resolved(_completion(sample["output"])),
        "answer": sample["scores"][scorer].get("answer"),
        "gold": gold,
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
    row = dict(epochs[0])
    for name in ("correct", *USAGE):
        numbers = [epoch[name] for epoch in epochs if epoch.get(name) is not None]
        if numbers:
            row[name] = fmean(numbers)
    return row
