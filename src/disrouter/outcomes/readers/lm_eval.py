"""lm-evaluation-harness's samples_TASK_TIME.jsonl, with a row for each document and filter.

The score is the task's first metric from 0 to 1. Where its filters disagree, the user names one.
The results file with the same time has the model's name and settings.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from disrouter.errors import InputError
from disrouter.outcomes.readers.runs import (
    UNSCORED,
    Row,
    Run,
    check_size,
    last_user_text,
    outcome_rows,
    read_json,
)

_FILE = re.compile(r"samples_(?P<task>.+)_(?P<time>\d{4}-\d\d-\d\dT[\d.-]*\d).*\.(?i:jsonl)")
# A shorter field may be a label, which an example has too. Bytes count all scripts about alike.
_MOST_LABEL_BYTES = 12


def recognises(path: Path) -> bool:
    return bool(_FILE.fullmatch(path.name))


def read(path: Path, filters: Sequence[str]) -> Run:
    task, time = _FILE.findall(path.name)[0]
    results = _results(path.parent, time)
    by_filter = _by_filter(path)
    samples = next(iter(by_filter.values()), {})
    metric = _metric(list(samples.values()), results.get("higher_is_better", {}).get(task))
    named = [name for name in filters if name in by_filter]
    if named:
        samples = by_filter[named[0]]
    elif metric:
        _refuse_disagreement(path, by_filter, metric)

    first_sample: Row = next(iter(samples.values()), {})
    filter_name = first_sample.get("filter", "none")
    scored_by = metric if filter_name == "none" else f"{metric},{filter_name}"
    scored = {number: sample for number, sample in samples.items() if _is_known(sample.get(metric))}
    if metric:
        unusable = ""
        unscored = len(samples) - len(scored)
    else:
        unusable = "samples with no metric from 0 to 1"
        unscored = 0
    return Run(
        path,
        "lm-evaluation-harness",
        model=results.get("model_name") or path.absolute().parent.name,
        benchmark=task,
        group=_group(results, task),
        rows=outcome_rows(_row(number, sample, metric) for number, sample in scored.items()),
        scored_by=scored_by,
        settings=_settings(results, task),
        unusable=unusable,
        remarks={UNSCORED: unscored},
    )


def _results(folder: Path, time: str) -> Any:
    """The results file with this time in its name; empty if there is none."""
    files = sorted(folder.glob(f"*_{time}.json"))
    if not files:
        return {}
    return read_json(files[0])


def _group(results: dict[str, Any], task: str) -> str:
    """The largest group with this task that the harness scores as one, as MMLU's subjects are.

    A suite whose tasks have different metrics is no one benchmark.
    """
    children = results.get("group_subtasks") or {}
    metrics = results.get("higher_is_better") or {}

    def tasks_of(name: str) -> list[str]:
        leaves = []
        for child in children.get(name, []):
            leaves += tasks_of(child)
        return leaves or [name]

    groups = []
    for group in results.get("groups") or {}:
        tasks = tasks_of(group)
        if task in tasks and all(metrics.get(other) == metrics.get(task) for other in tasks):
            groups.append(group)
    nested = {child for group in groups for child in children.get(group, [])}
    return next((group for group in groups if group not in nested), "")


def _by_filter(path: Path) -> dict[str, dict[int, Row]]:
    """By filter, and then by line: one sample for each document."""
    check_size(path, path.stat().st_size)
    by_filter: dict[str, dict[int, Row]] = {}
    seen = set()
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            sample = json.loads(line)
            name = sample.get("filter", "none")
            if (name, sample["doc_id"]) not in seen:
                seen.add((name, sample["doc_id"]))
                by_filter.setdefault(name, {})[number] = sample
    return by_filter


def _refuse_disagreement(path: Path, by_filter: dict[str, dict[int, Row]], metric: str) -> None:
    scores = {}
    for name, samples in by_filter.items():
        scored = [sample for sample in samples.values() if _is_known(sample.get(metric))]
        scores[name] = {sample["doc_id"]: sample[metric] for sample in scored}
    first = next(iter(scores.values()))
    if any(by_document != first for by_document in scores.values()):
        means = []
        for name, by_document in scores.items():
            if by_document:
                means.append(f"{name} {fmean(by_document.values()):.3f}")
        raise InputError(
            f"The filters in {path} score its replies differently: {', '.join(means)}. Choose "
            "one with lm_eval_filter=NAME."
        )


def _metric(samples: list[Row], higher_is_better: dict[str, bool] | None) -> str:
    """The first metric from 0 to 1 in which higher is better; empty if there is none.

    A perplexity, or a statistic of the whole corpus, cannot serve.
    """
    if not samples:
        return ""
    directions = higher_is_better or {}
    for name in directions or samples[0]:
        if name == "doc_id" or directions.get(name) is False:
            continue
        scores = [sample[name] for sample in samples if _is_known(sample.get(name))]
        if scores and all(isinstance(score, int | float) and 0 <= score <= 1 for score in scores):
            return name
    return ""


def _is_known(score: Any) -> bool:
    """Whether it is neither None nor NaN."""
    return score is not None and score == score


def _settings(results: dict[str, Any], task: str) -> dict[str, Any]:
    config = results.get("config", {})
    arguments = config.get("model_args") or {}
    if isinstance(arguments, str):
        arguments = _parsed_arguments(arguments)
    return dict(arguments) | {
        "num_fewshot": results.get("n-shot", {}).get(task),
        "gen_kwargs": config.get("gen_kwargs"),
        "chat_template": results.get("chat_template_sha"),
        "system_instruction": results.get("system_instruction"),
    }


def _parsed_arguments(text: str) -> dict[str, str]:
    """As in pretrained=NAME,dtype=float32."""
    arguments = {}
    for pair in text.split(","):
        if pair:
            name, _, value = pair.partition("=")
            arguments[name] = value
    return arguments


def _row(number: int, sample: Row, metric: str) -> Row:
    row = {
        "number": number,
        "query_id": sample["doc_id"],
        "question": _question(sample),
        "identity": sample.get("doc_hash") or sample["doc"],
        "correct": sample[metric],
        "gold": sample["target"],
    }
    # A request for text has its settings second. One for a likelihood has an option there.
    if isinstance(sample["arguments"]["gen_args_0"].get("arg_1"), dict):
        row |= {"response": sample["resps"][0][0], "answer": sample["filtered_resps"][0]}
    else:
        row["variant"] = sorted(str(call.get("arg_1")) for call in sample["arguments"].values())
    return row


def _question(sample: Row) -> str:
    """The prompt, from the line where the document's text starts, so without examples.

    The harness draws other examples for each document, so they are no shared start. The document
    itself would show routers the answer.
    """
    prompt = sample["arguments"]["gen_args_0"]["arg_0"]
    if isinstance(prompt, list):  # A chat API's messages, as JSON.
        messages = json.loads(prompt[0]) if isinstance(prompt[0], str) else prompt
        prompt = last_user_text(messages)
    fields = {value.strip() for value in sample["doc"].values() if isinstance(value, str)}
    fields.discard(str(sample["target"]).strip())
    asked = [text for text in fields if text in prompt and len(text.encode()) > _MOST_LABEL_BYTES]
    start = min(map(prompt.rfind, asked), default=0)
    line_start = prompt.rfind("\n", 0, start) + 1
    return str(prompt[line_start:])
