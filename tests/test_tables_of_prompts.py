"""Recorded prompts in every layout: what routers read of them, and which count as one question."""

import json

import pandas as pd
import pytest

from disrouter.outcomes.replay import ReplayTable

COSTS = {"wren": 0.1, "heron": 0.9}
TIME = "2026-03-02T10-00-00.000001"


def long_table(folder, prompts, **columns):
    rows = [
        {"query_id": n, "benchmark": name, "question": prompt, "model": model, "correct": n % 2}
        | {column: cells[n] for column, cells in columns.items()}
        for name, texts in prompts.items()
        for n, prompt in enumerate(texts)
        for model in COSTS
    ]
    pd.DataFrame(rows).to_parquet(folder / "t.parquet")
    return folder / "t.parquet"


def routerbench(folder, prompts):
    rows = [
        {"sample_id": f"{name}.{n}", "eval_name": f"mmlu-{name}", "prompt": str([prompt])}
        | dict.fromkeys(COSTS, n % 2)
        for name, texts in prompts.items()
        for n, prompt in enumerate(texts)
    ]
    pd.DataFrame(rows).to_csv(folder / "t.csv", index=False)
    return folder / "t.csv"


def llmrouterbench(folder, prompts, options=None):
    for name, texts in prompts.items():
        records = [
            {"index": n, "origin_query": text, "score": n % 2}
            | {"prompt": text + str(options and sorted(options[n]))}
            for n, text in enumerate(texts)
        ]
        for model in COSTS:
            results = {"model_name": model, "dataset_name": name, "records": records}
            (folder / f"{name}-{model}.json").write_text(json.dumps(results))
    return folder


def inspect(folder, prompts):
    for name, texts in prompts.items():
        samples = [
            {"id": n, "input": text, "target": "7", "output": {"completion": "7"}}
            | {"scores": {"match": {"value": n % 2}}}
            for n, text in enumerate(texts)
        ]
        for model in COSTS:
            log = {"status": "success", "eval": {"task": name, "model": model}, "samples": samples}
            log["results"] = {"scores": [{"name": "match", "scorer": "match"}]}
            (folder / f"{name}-{model}.json").write_text(json.dumps(log))
    return folder


def harness(folder, prompts, options=None, documents=None, **results):
    for model in COSTS:
        (folder / model).mkdir()
        (folder / model / f"results_{TIME}.json").write_text(json.dumps(results))
        for name, texts in prompts.items():
            lines = []
            for n, text in enumerate(texts):
                offered = options[n] if options else ["A", "B"]
                calls = {
                    f"gen_args_{place}": {"arg_0": text, "arg_1": option}
                    for place, option in enumerate(offered)
                }
                document = {"text": documents[n] if documents else n}
                sample = {"doc_id": n, "doc": document, "target": "0", "arguments": calls}
                lines.append(json.dumps(sample | {"acc": n % 2}))
            (folder / model / f"samples_{name}_{TIME}.jsonl").write_text("\n".join(lines))
    return folder


@pytest.mark.parametrize("layout", [long_table, routerbench, llmrouterbench, inspect, harness])
@pytest.mark.parametrize(
    ("example", "question"),
    [
        ("Q: In {}, what is 1 + 1?\nA: 2\n\n", "Q: How many sweets are in jar {}?\nA:"),
        ("问题：{}的示例是多少？\n答案：二\n\n", "问题：第{}个罐子里有几颗糖？\n答案："),  # noqa: RUF001
        ("In {}, one and one make two. ", "{} and one make"),
    ],
)
def test_routers_read_a_prompt_without_its_subjects_examples(tmp_path, layout, example, question):
    asked = [question.format(n) for n in range(20)]
    prompts = {name: [example.format(name) * 5 + text for text in asked] for name in ("art", "law")}
    table = ReplayTable(layout(tmp_path, prompts), COSTS)
    assert list(table.questions) == asked * 2
    evidence = table.evidence(0, {"questions"})
    assert {*evidence.train.questions, *evidence.evaluation.questions} == set(asked)


def test_the_harness_draws_other_examples_for_each_document_in_any_script(tmp_path):
    documents = [f"第{n}个罐子里有几颗糖" for n in range(9)]
    prompts = [f"问 {documents[n - 1]}\n答 7\n\n问 {documents[n]}\n答" for n in range(9)]
    table = ReplayTable(harness(tmp_path, {"sums": prompts}, documents=documents), COSTS)
    assert list(table.questions) == [f"问 {text}\n答" for text in documents]


def test_a_runs_own_table_keeps_the_text_that_its_routers_read(tmp_path):
    asked = [f"Which is true?\n(A) {n}" for n in range(4)]
    path = long_table(tmp_path, {"quiz": asked}, unreadable=[0] * 4)
    assert list(ReplayTable(path, COSTS).questions) == asked


def test_the_harness_subjects_are_the_benchmark_that_it_scores_them_as(tmp_path):
    metrics = {"art": {"acc": True}, "law": {"acc": True}, "sums": {"acc": True, "f1": True}}
    children = {"suite": ["exam", "sums"], "letters": ["art", "law"], "exam": ["letters"]}
    prompts = {name: [f"{name} {n}?" for n in range(2)] for name in metrics}
    reported = {"groups": dict.fromkeys(children, 0.5), "higher_is_better": metrics}
    table = ReplayTable(harness(tmp_path, prompts, group_subtasks=children, **reported), COSTS)
    assert list(table.benchmarks) == ["exam"] * 4 + ["sums"] * 2
    assert list(table.ids[1:3]) == ["art/1", "law/0"]


@pytest.mark.parametrize(
    "layout", [harness, llmrouterbench, lambda *given: long_table(*given[:2], choices=given[2])]
)
def test_one_text_with_other_options_is_another_question(tmp_path, layout):
    options = [["tin", "gold"], ["gold", "tin"], ["oak", "elm"], ["tin", "gold"]]
    prompts = {"quiz": ["Which is true?"] * 3 + ["Which is false?"]}
    assert list(ReplayTable(layout(tmp_path, prompts, options), COSTS).groups) == [0, 0, 1, 2]


def test_one_text_with_another_picture_is_another_question(tmp_path):
    def shown(picture, text):
        parts = [{"type": "image", "image": picture}, {"type": "text", "text": text}]
        return [{"role": "user", "content": parts}]

    asked = [shown(name, "How many?") for name in ("a.png", "a.png", "b.png")]
    path = inspect(tmp_path, {"coins": [*asked, shown("a.png", "Whose?")]})
    assert list(ReplayTable(path, COSTS).groups) == [0, 0, 1, 2]


def test_one_text_on_all_of_a_benchmarks_rows_tells_no_question(tmp_path):
    prompts = {"coins": ["Count the coins."] * 3, "sums": ["1 + 1?", "1 + 1?", "2 + 2?"]}
    assert list(ReplayTable(long_table(tmp_path, prompts), COSTS).groups) == [0, 1, 2, 3, 3, 4]
