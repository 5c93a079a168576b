"""The ten benchmarks: where each lives, which splits it uses, and how a row becomes a query."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from disrouter.config import Data
from disrouter.errors import first_line
from disrouter.grading import LETTERS
from disrouter.tasks.hub_splits import HubSplit
from disrouter.tasks.task import Rows, Task
from disrouter.types import Query

Row = dict[str, Any]


@dataclass(frozen=True)
class Benchmark:
    """A built-in benchmark's place on the hub, and the converter for its rows."""

    hub_id: str
    configs: tuple[str, ...]
    convert: Callable[[Row], Row]
    eval_split: str
    train_splits: tuple[str, ...] = ("train",)
    # Set where the main branch holds only a loading script, which `datasets` refuses.
    parquet_revision: str | None = None


def _options(question: str, choices: Iterable[str], right: int, context: str = "") -> Row:
    options = tuple(choice.strip() for choice in choices)
    if not 0 <= right < len(options):
        raise ValueError(f"label {right} names no option")
    return {
        "question": question.strip(),
        "kind": "choice",
        "golds": (LETTERS[right],),
        "choices": options,
        "context": context.strip(),
    }


def _spans(question: str, context: str, spans: Iterable[str], normaliser: str) -> Row:
    return {
        "question": question.strip(),
        "kind": "span",
        "golds": tuple(dict.fromkeys(span.strip() for span in spans if span.strip())),
        "context": context.strip(),
        "normaliser": normaliser,
    }


def _gsm8k(row: Row) -> Row:
    gold = row["answer"].rpartition("####")[2].strip().replace(",", "")
    return {"question": row["question"].strip(), "kind": "number", "golds": (gold,)}


def _labelled(question_column: str, row: Row) -> Row:
    question = row[question_column]
    # Some rows label their options 1 to 4; the model always sees letters.
    right = row["choices"]["label"].index(row["answerKey"])
    return _options(question, row["choices"]["text"], right)


_arc = partial(_labelled, "question")
_openbookqa = partial(_labelled, "question_stem")


def _mmlu(row: Row) -> Row:
    return _options(row["question"], row["choices"], row["answer"])


def _race(row: Row) -> Row:
    return _options(row["question"], row["options"], LETTERS.index(row["answer"]), row["article"])


def _drop(row: Row) -> Row:
    return _spans(row["question"], row["passage"], row["answers_spans"]["spans"], "drop")


def _cosmosqa(row: Row) -> Row:
    choices = [row[f"answer{index}"] for index in range(4)]
    return _options(row["question"], choices, row["label"], row["context"])


def _squad(row: Row) -> Row:
    return _spans(row["question"], row["context"], row["answers"]["text"], "squad")


def _hellaswag(row: Row) -> Row:
    def unmark(text: str) -> str:
        text = re.sub(r"(?<![.!?]) \[title\]", ".", text)
        return " ".join(re.sub(r"\[(header|title|step|substeps)\]", "", text).split())

    context = unmark(f"{row['activity_label']}: {row['ctx']}")
    endings = map(unmark, row["endings"])
    return _options("How does this text most likely continue?", endings, int(row["label"]), context)


def _headqa(row: Row) -> Row:
    right = [answer["aid"] for answer in row["answers"]].index(int(row["ra"]))
    return _options(row["qtext"], [answer["atext"] for answer in row["answers"]], right)


BENCHMARKS = {
    "gsm8k": Benchmark("openai/gsm8k", ("main",), _gsm8k, "test"),
    "arc": Benchmark("allenai/ai2_arc", ("ARC-Easy", "ARC-Challenge"), _arc, "test"),
    # MMLU's auxiliary_train repeats other benchmarks, so it is not trained on.
    "mmlu": Benchmark("cais/mmlu", ("all",), _mmlu, "test", ("validation", "dev")),
    "race_high": Benchmark("ehovy/race", ("high",), _race, "test"),
    "openbookqa": Benchmark("allenai/openbookqa", ("main",), _openbookqa, "test"),
    "drop": Benchmark("ucinlp/drop", ("default",), _drop, "validation"),
    "cosmosqa": Benchmark(
        "allenai/cosmos_qa",
        ("default",),
        _cosmosqa,
        "validation",
        parquet_revision="refs/convert/parquet",
    ),
    "squad": Benchmark("rajpurkar/squad", ("plain_text",), _squad, "validation", ()),
    "hellaswag": Benchmark("Rowan/hellaswag", ("default",), _hellaswag, "validation", ()),
    "headqa": Benchmark("EleutherAI/headqa", ("en",), _headqa, "test", ()),
}


class BenchmarkTask(Task):
    """The task for one of `BENCHMARKS`, read from the hub or from a mirror."""

    def read(self, data: Data) -> Rows:
        eval_split = BENCHMARKS[self.name].eval_split
        rows = Rows(test=read_split(self.name, eval_split, data.root), scored_split=eval_split)
        for split in self._train_splits():
            rows.train += read_split(self.name, split, data.root)
        return rows

    def _downloads(self) -> list[HubSplit]:
        downloads = list(_hub_splits(self.name, BENCHMARKS[self.name].eval_split))
        for split in self._train_splits():
            downloads += _hub_splits(self.name, split)
        return downloads

    def _train_splits(self) -> tuple[str, ...]:
        if not self.fitted_on:
            return ()
        return BENCHMARKS[self.name].train_splits


def read_split(name: str, split: str, root: Path | None) -> list[Query]:
    queries: list[Query] = []
    for part in _hub_splits(name, split):
        queries += part.read(part.locate(root))
    return queries


def _hub_splits(name: str, split: str) -> Iterator[HubSplit]:
    """A split's parts: one for each of the benchmark's configs."""
    benchmark = BENCHMARKS[name]
    for config in benchmark.configs:
        stem = f"{name}/{split}"
        if len(benchmark.configs) > 1:
            stem = f"{name}/{config}/{split}"
        yield HubSplit(
            task=name,
            hub_id=benchmark.hub_id,
            config=config,
            split=split,
            revision=benchmark.parquet_revision,
            place=f"{stem}.parquet",
            check=partial(_convert, name, stem),
        )


def _convert(name: str, stem: str, table: pa.Table) -> list[Query]:
    convert = BENCHMARKS[name].convert
    queries = []
    for index, row in enumerate(table.to_pylist()):
        try:
            queries.append(Query(id=f"{stem}/{index}", benchmark=name, **convert(row)))
        # A missing column, or a value of the wrong type or out of range.
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"row {index}, {type(error).__name__}: {first_line(error)}") from error
    return queries
