"""LLMRouterBench's results: bench/DATASET/SPLIT/MODEL/TIMESTAMP.json, each with its `records`.

As in LLMRouterBench's loader, demo runs are skipped, and a null score is 0.
"""

from pathlib import Path
from typing import Any

from disrouter.outcomes.readers.runs import Row, Run, outcome_rows

_FIT_SHARE = 0.7


def read(path: Path, results: dict[str, Any]) -> Run:
    records = results["records"]
    folders = ("", "", *path.absolute().parent.parts)  # Padded, for a file near the root.
    dataset, split, model = folders[-3:]
    unusable = ""
    if results.get("demo"):
        unusable = "demo runs"
    elif not records:
        unusable = "runs with no records"
    unscored = sum(record["score"] is None for record in records)
    return Run(
        path,
        "LLMRouterBench",
        model=results.get("model_name") or model,
        benchmark=results.get("dataset_name") or dataset,
        # The data set's split, such as test_1000. It does not say what routers fit on.
        part=results.get("split") or split,
        rows=outcome_rows(_row(number, record) for number, record in enumerate(records, 1)),
        unusable=unusable,
        remarks={"Answers with no score, which LLMRouterBench counts as wrong": unscored},
        fit_share=_FIT_SHARE,
    )


def _row(number: int, record: Row) -> Row:
    question = record.get("origin_query") or record.get("prompt")
    return {
        "number": number,
        "query_id": record["index"],
        "question": question,
        "identity": question,
        "variant": record.get("prompt"),
        "correct": 0 if record["score"] is None else record["score"],
        "response": record.get("raw_output"),
        "answer": record.get("prediction"),
        "gold": record.get("ground_truth"),
        "tokens_in": record.get("prompt_tokens"),
        "tokens_out": record.get("completion_tokens"),
        "cost_usd": record.get("cost"),
    }
