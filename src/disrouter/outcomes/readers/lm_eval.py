"""lm-evaluation-harness's samples_TASK_TIME.jsonl, with a row for each document and filter.

The score is the first that the task lists: its first filter, and its first metric from 0 to 1.
The results file with the same time has the model's name and settings.
"""

import json
import re
from pathlib import Path
from typing import Any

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


def recognises(path: Path) -> bool:
    return bool(_FILE.fullmatch(path.name))


def read(path: Path) -> Run:
    task, time = _FILE.findall(path.name)[0]
    results: dict[str, Any] = next(map(read_json, sorted(path.parent.glob(f"*_{time}.json"))), {})
    samples = _of_first_filter(path)
    metric = _metric(list(samples.values()), results.get("higher_is_better", {}).get(task))
    first: Row = next(iter(samples.values()), {})
    scored = {number: own for number, own in samples.items() if _is_known(own.get(metric))}
    return Run(
        path,
        "lm-evaluation-harness",
        model=results.get("model_name") or path.absolute().parent.name,
        benchmark=task,
        rows=outcome_rows(_row(number, own, metric) for number, own in scored.items()),
        time=(time,),
        scored_by=metric
        if first.get("filter", "none") == "none"
        else f"{metric},{first['filter']}",
        settings=_settings(results, task),
        unusable="" if metric else "samples with no metric from 0 to 1",
        remarks={UNSCORED: len(samples) - len(scored) if metric else 0},
    )


def _of_first_filter(path: Path) -> dict[int, Row]:
    """By line. The harness writes all documents under one filter, and then under the next."""
    check_size(path, path.stat().st_size)
    firsts: dict[Any, tuple[int, Row]] = {}
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                sample = json.loads(line)
                firsts.setdefault(sample["doc_id"], (number, sample))
    wanted = next((sample.get("filter") for _, sample in firsts.values()), None)
    return {number: own for number, own in firsts.values() if own.get("filter") == wanted}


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
    return row


def _question(sample: Row) -> str:
    """The prompt, from the line where the document's own text starts, so without examples.

    The document itself would show routers the answer.
    """
    prompt = sample["arguments"]["gen_args_0"]["arg_0"]
    if isinstance(prompt, list):  # A chat API's messages, as JSON.
        prompt = last_user_text(json.loads(prompt[0]) if isinstance(prompt[0], str) else prompt)
    texts = [own.strip() for own in sample["doc"].values() if isinstance(own, str)]
    sentences = [
        own for own in texts if own.count(" ") > 1 and own != str(sample["target"]).strip()
    ]
    start = min((prompt.rfind(own) for own in sentences if own in prompt), default=0)
    return str(prompt[prompt.rfind("\n", 0, start) + 1 :])
