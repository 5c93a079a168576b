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
# A shorter field may be a label, which an example has too. Bytes measure all scripts about alike.
_MOST_LABEL_BYTES = 12


def recognises(path: Path) -> bool:
    return bool(_FILE.fullmatch(path.name))


def read(path: Path, filters: Sequence[str]) -> Run:
    task, time = _FILE.findall(path.name)[0]
    results: dict[str, Any] = next(map(read_json, sorted(path.parent.glob(f"*_{time}.json"))), {})
    by_filter = _by_filter(path)
    samples = next(iter(by_filter.values()), {})
    metric = _metric(list(samples.values()), results.get("higher_is_better", {}).get(task))
    named = [name for name in filters if name in by_filter]
    if named:
        samples = by_filter[named[0]]
    elif metric:
        _refuse_disagreement(path, by_filter, metric)
    first: Row = next(iter(samples.values()), {})
    scored = {number: own for number, own in samples.items() if _is_known(own.get(metric))}
    return Run(
        path,
        "lm-evaluation-harness",
        model=results.get("model_name") or path.absolute().parent.name,
        benchmark=task,
        group=_group(results, task),
        rows=outcome_rows(_row(number, own, metric) for number, own in scored.items()),
        scored_by=metric
        if first.get("filter", "none") == "none"
        else f"{metric},{first['filter']}",
        settings=_settings(results, task),
        unusable="" if metric else "samples with no metric from 0 to 1",
        remarks={UNSCORED: len(samples) - len(scored) if metric else 0},
    )


def _group(results: dict[str, Any], task: str) -> str:
    """The largest group with this task that the harness scores as one, as MMLU's subjects are.

    A suite whose tasks have different metrics is no one benchmark.
    """
    children = results.get("group_subtasks") or {}
    metrics = results.get("higher_is_better") or {}

    def tasks_of(name: str) -> list[str]:
        return [leaf for child in children.get(name, []) for leaf in tasks_of(child)] or [name]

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
            if line.strip():
                sample = json.loads(line)
                name = sample.get("filter", "none")
                if (name, sample["doc_id"]) not in seen:
                    seen.add((name, sample["doc_id"]))
                    by_filter.setdefault(name, {})[number] = sample
    return by_filter


def _refuse_disagreement(path: Path, by_filter: dict[str, dict[int, Row]], metric: str) -> None:
    scores = {
        name: {own["doc_id"]: own[metric] for own in samples.values() if _is_known(own.get(metric))}
        for name, samples in by_filter.items()
    }
    first, *others = scores.values()
    if any(other != first for other in others):
        means = [f"{name} {fmean(own.values()):.3f}" for name, own in scores.items() if own]
        raise InputError(
            f"The filters in {path} score its replies differently: {', '.join(means)}. Choose "
            "one with lm_eval_filter=NAME."
        )


def _metric(samples: list[Row], higher_is_better: dict[str, bool] | None) -> str:
    """Empty if there is none. A perplexity, or a statistic of the whole corpus, cannot serve."""
    for name in (higher_is_better or samples[0]) if samples else []:
        scores = [sample[name] for sample in samples if _is_known(sample.get(name))]
        is_gain = scores and name != "doc_id" and (higher_is_better or {}).get(name) is not False
        if is_gain and all(isinstance(own, int | float) and 0 <= own <= 1 for own in scores):
            return name
    return ""


def _is_known(score: Any) -> bool:
    return score is not None and score == score


def _settings(results: dict[str, Any], task: str) -> dict[str, Any]:
    config = results.get("config", {})
    arguments = config.get("model_args") or {}
    if isinstance(arguments, str):
        arguments = dict(pair.partition("=")[::2] for pair in arguments.split(",") if pair)
    return dict(arguments) | {
        "num_fewshot": results.get("n-shot", {}).get(task),
        "gen_kwargs": config.get("gen_kwargs"),
        "chat_template": results.get("chat_template_sha"),
        "system_instruction": results.get("system_instruction"),
    }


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
    """The prompt, from the line where the document's own text starts, so without examples.

    The harness draws other examples for each document, so they are no shared start. The document
    itself would show routers the answer.
    """
    prompt = sample["arguments"]["gen_args_0"]["arg_0"]
    if isinstance(prompt, list):  # A chat API's messages, as JSON.
        prompt = last_user_text(json.loads(prompt[0]) if isinstance(prompt[0], str) else prompt)
    fields = {value.strip() for value in sample["doc"].values() if isinstance(value, str)}
    fields.discard(str(sample["target"]).strip())
    asked = [text for text in fields if text in prompt and len(text.encode()) > _MOST_LABEL_BYTES]
    start = min(map(prompt.rfind, asked), default=0)
    return str(prompt[prompt.rfind("\n", 0, start) + 1 :])
