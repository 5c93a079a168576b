"""Other tools' outcomes, read as those tools score them."""

import json
import re
import shutil
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import pandas as pd
import pytest

from disrouter.errors import InputError
from disrouter.outcomes.readers import runs
from disrouter.outcomes.readers.layouts import read_recording
from disrouter.outcomes.replay import ReplayTable

OUTPUTS = Path(__file__).parent / "tool_outputs"
FLAN, SMOL, CHAT = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct", "wren2.5:7b"
WREN, OWL = "mockllm/wren:1b", "mockllm/owl+ (70b)"
WIDE_MODELS = {"Org/Wren-7B": 0.001, "Owl (v2), large": 0.01}


STRICT = ["strict-match"]


def accuracies(recording):
    table = recording.table
    return table["correct"].astype(float).groupby([table["model"], table["benchmark"]]).mean()


def copied(name, folder):
    return Path(shutil.copytree(OUTPUTS / name, folder / name))


def without_repeats(name, folder):
    """Flan's and Owl's first runs on the colours were made again."""
    copy = copied(name, folder)
    for path in [*copy.glob("google*/*T19-24-53*"), *copy.glob("*T19-24-38*")]:
        path.unlink()
    return copy


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def wide():
    """RouterBench's layout. Wren's scores are 0, 1/4, 1/2 and 3/4 in turn, and Owl's are 1."""
    return pd.DataFrame(
        {"sample_id": n % 4, "prompt": str(["Be brief.", f"Why {n}?"]), "eval_name": "ab"[n // 4]}
        | dict(zip(WIDE_MODELS, (n % 4 / 4, 1.0), strict=True))
        | {f"{model}|model_response": str([f"It's {n}"]) for model in WIDE_MODELS}
        | {f"{model}|total_cost": price * (n + 1) for model, price in WIDE_MODELS.items()}
        | {"oracle_model_to_route_to": "no_model_correct"}
        for n in range(8)
    )


def write_results(folder, dataset, model, scores, time="20250102_000000", asked="", **header):
    """One file of LLMRouterBench's."""
    records = [
        {"index": n, "origin_query": f"{asked or dataset} {n}?", "prompt": f"{model}, answer."}
        | {"score": score, "prediction": ["x"], "ground_truth": 4, "raw_output": "so " * 500 + "x"}
        | {"prompt_tokens": 3, "completion_tokens": 2, "cost": len(model) / 1000}
        for n, score in enumerate(scores, 1)
    ]
    path = folder / "bench" / dataset / "test" / model / f"{dataset}-test-{model}-{time}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(header | {"records": records}))
    return path


def test_routerbenchs_table_reads_alike_in_every_format(tmp_path):
    table = wide()
    table.to_parquet(tmp_path / "t.parquet")
    table.astype(str).to_parquet(tmp_path / "as_advised.parquet")
    lists = [["Be brief.", f"Why {n}?"] for n in range(8)]
    table.assign(prompt=lists).to_parquet(tmp_path / "lists.parquet")
    table.to_csv(tmp_path / "t.csv", sep=";", decimal=",", encoding="utf-8-sig")
    table.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    for path in tmp_path.iterdir():
        read = ReplayTable(path, None)
        assert read.models == tuple(WIDE_MODELS)
        assert list(read.ids) == [f"{name}/{n}" for name in "ab" for n in range(4)]
        assert read.correct.tolist() == [[0, 1], [0.25, 1], [0.5, 1], [0.75, 1]] * 2
        assert read.questions[5] == "Why 5?"
        found = read.evidence(0, {"responses"}, "dollars").evaluation
        numbers = found.responses["Org/Wren-7B"].str.removeprefix("It's ").astype(int)
        assert found.paid[:, 1] == pytest.approx(0.01 * (numbers + 1))


def test_a_fault_in_a_wide_table_names_its_model_and_spares_other_pools(tmp_path):
    table, path = wide(), tmp_path / "t.csv"
    table.loc[2, "Org/Wren-7B"] = 7
    table.to_csv(path, index=False)
    with pytest.raises(InputError, match="model 'Org/Wren-7B', row 4: correct is '7"):
        ReplayTable(path, None).evidence(0, set())
    assert ReplayTable(path, None, ["Owl (v2), large"]).correct.all()
    table.drop(columns="Org/Wren-7B").to_csv(path, index=False)
    with pytest.raises(InputError, match="'org/wren-7b'"):
        ReplayTable(path, None)


def test_routerbenchs_subjects_are_one_benchmark(tmp_path):
    names = ["mmlu-anatomy"] * 3 + ["mmlu-law", "mtbench", "mtbench-math", "arc-challenge", "mbpp"]
    wide().assign(eval_name=names, sample_id=[0, 1, 2, 0, 0, 0, 0, 0]).to_csv(tmp_path / "t.csv")
    read = ReplayTable(tmp_path / "t.csv", None)
    assert list(read.benchmarks) == ["mmlu"] * 4 + ["mtbench"] * 2 + names[-2:]
    assert list(read.ids[2:4]) == ["mmlu-anatomy/2", "mmlu-law/0"]


@pytest.mark.parametrize("blank", [None, "nan"])
def test_an_id_on_two_half_empty_rows_is_one_query(tmp_path, blank):
    table, path = wide().assign(sample_id=range(8)).astype(str), tmp_path / "t.parquet"
    wrens, owls = ([name for name in table if name.startswith(model)] for model in WIDE_MODELS)
    other_half = table[2:4].assign(**dict.fromkeys([*owls, "prompt", "eval_name"], blank))
    halved = table.copy()
    halved.loc[[2, 3, 7], wrens] = blank
    pd.concat([halved, other_half]).to_parquet(path)
    read = ReplayTable(path, None)
    by_id = read.ids.argsort()
    assert read.correct[by_id].tolist() == [[n % 4 / 4, 1] for n in range(7)]
    assert list(read.questions[by_id]) == [f"Why {n}?" for n in range(7)]
    assert read.numbers("cost_usd")[by_id, 0] == pytest.approx([n / 1000 for n in range(1, 8)])
    assert re.search("1 of 8 .*Org/Wren-7B", read.notes[0])
    pd.concat([table, other_half]).to_parquet(path)
    with pytest.raises(InputError, match=r"'2' .*two rows.* 'Org/Wren-7B'"):
        ReplayTable(path, None)


def test_a_pickle_is_not_opened_and_the_advice_works(tmp_path, monkeypatch):
    wide().to_pickle(tmp_path / "t.pkl")
    with monkeypatch.context() as patch, pytest.raises(InputError) as refusal:
        patch.delattr(Path, "open")
        read_recording(tmp_path / "t.pkl")
    exec(str(refusal.value).partition("in Python: ")[2])
    assert accuracies(read_recording(tmp_path / "t.parquet"))["Org/Wren-7B", "a"] == 0.375


def test_llmrouterbench_is_read_as_its_own_loader_reads_it(tmp_path):
    for dataset in ("sums", "maps"):
        write_results(tmp_path, dataset, "large", [1.0] * 10)
        write_results(tmp_path, dataset, "wee", [0.5, None] * 5)
    write_results(tmp_path, "sums", "wee", [1.0] * 2, time="20250103_000000", demo=True)
    write_results(tmp_path, "code", "large", [1.0] * 10)
    (tmp_path / "bench/._sums.json").write_bytes(b"\0\5")
    (tmp_path / "bench/summary.json").write_text("[]")
    read = ReplayTable(tmp_path, None)
    found = read.evidence(0, set(), "dollars")
    assert found.evaluation.models == ("wee", "large") and read.ids[10] == "sums/test/1"
    assert sorted(read.correct.mean(0)) == [0.25, 1] and read.questions[10] == "sums 1?"
    assert (len(found.train), len(found.evaluation)) == (14, 6)
    assert found.evaluation.paid[0].tolist() == [0.003, 0.005]
    response = found.answers["base"].frames[0]["response"][0]
    assert len(response) == 1001 and response.endswith("so x")
    notes = " ".join(found.facts["notes"])
    assert re.search("demo runs.* as wrong: 10.* 10 of 30 .* all of code", notes)
    assert len(ReplayTable(tmp_path / "bench", None, ["large"]).ids) == 30


def test_runs_that_cannot_be_lined_up_are_refused(tmp_path, monkeypatch):
    write_results(tmp_path, "sums", "wee", [1, 0])
    write_results(tmp_path, "maps", "large", [1, 70])
    with pytest.raises(InputError, match=r"no query .*large, wee"):
        ReplayTable(tmp_path, None)
    with pytest.raises(InputError, match=r"maps-test-large-\w+.json, row 2: correct is '70'"):
        ReplayTable(tmp_path, None, ["large"]).evidence(0, set())
    path = write_results(tmp_path, "sums", "large", [1, 1], asked="other sums")
    with pytest.raises(InputError, match=r"'sums/test/1' .*json.*json"):
        read_recording(tmp_path)
    path.write_text(path.read_text()[:-9])
    with pytest.raises(InputError, match=rf"Cannot read .*{path.name} .* whole"):
        read_recording(tmp_path)
    path.unlink()
    copied("inspect_graded", tmp_path)
    with pytest.raises(InputError, match=r"LLMRouterBench.*Inspect"):
        read_recording(tmp_path)
    monkeypatch.setattr(runs, "_MOST_JSON_BYTES", 100)
    for tool in ("bench", "inspect_graded"):
        with pytest.raises(InputError, match="over the limit"):
            read_recording(tmp_path / tool)


@pytest.mark.parametrize("chosen", ["strict-match", "flexible-extract"])
def test_the_harness_samples_give_the_figures_that_it_reported(tmp_path, chosen):
    folder = without_repeats("lm_eval", tmp_path)
    with pytest.raises(
        InputError, match=r"strict-match 0\.\d+, flexible-extract .*lm_eval_filter="
    ):
        read_recording(folder)
    recording, reported = read_recording(folder, [chosen]), {}
    for path in folder.glob("*/results_*.json"):
        results = json.loads(path.read_text())
        for task, scores in results["results"].items():
            score = {"colours": "acc,none", "jar_sums": f"exact_match,{chosen}"}[task]
            reported[results["model_name"], task] = scores[score]
    assert accuracies(recording).to_dict() == pytest.approx(reported) and len(reported) == 5
    assert f"acc on colours; exact_match,{chosen} on jar_sums" in recording.notes[-1]
    read = ReplayTable(folder, {FLAN: 0.1, SMOL: 0.2}, None, [chosen])
    assert list(read.ids) == [f"{task}/{n}" for task in ("colours", "jar_sums") for n in range(6)]
    with pytest.raises(InputError, match=re.escape(f"'costs={{{SMOL}:COST,{FLAN}:COST,{CHAT}:")):
        ReplayTable(folder, None, None, [chosen]).evidence(0, set(), "dollars")


def test_a_harness_question_has_no_examples_and_no_answer(tmp_path):
    asked = (
        "Question: A shelf holds 1 jars, and 1 more are added. How many jars are there?\nAnswer:"
    )
    copy = without_repeats("lm_eval", tmp_path)
    for folder in (copy / "google__flan-t5-small", copy / "wren2.5__7b", OUTPUTS / "lm_eval_other"):
        table = read_recording(folder, STRICT).table.set_index("query_id")
        assert table.loc["jar_sums/0", "question"].partition("<|im_end|>")[0] == asked


def test_a_perplexity_is_no_score():
    recording = read_recording(OUTPUTS / "lm_eval_other", STRICT)
    assert list(accuracies(recording).index) == [(SMOL, "jar_sums"), (SMOL, "last_word")]
    assert re.search(
        "no metric from 0 to 1 .samples_prose.* acc on last", " ".join(recording.notes)
    )


def test_a_harness_sample_with_no_score_is_left_out_and_a_renamed_file_is_explained(tmp_path):
    (path,) = copied("lm_eval/wren2.5__7b", tmp_path).glob("samples_*")
    path.write_text(path.read_text().replace('"exact_match": 0.0', '"exact_match": NaN', 1))
    recording = read_recording(path, STRICT)
    assert accuracies(recording).item() == 2 / 5 and recording.notes[-1].endswith("wrong: 1.")
    with pytest.raises(InputError, match="samples_TASK_TIME"):
        read_recording(path.rename(tmp_path / "mine.jsonl"))


def test_shards_are_joined_and_runs_that_overlap_or_differ_are_refused_by_name(tmp_path):
    folder = copied("lm_eval", tmp_path)
    earlier, later = sorted(folder.glob("google*/samples_colours*"))
    with pytest.raises(InputError, match=f"{earlier.name} and .*{later.name} .* in common"):
        read_recording(folder, STRICT)
    lines = later.read_text().splitlines(keepends=True)
    earlier.write_text("".join(lines[:2]))
    later.write_text("".join(lines[2:]))
    settings = min(folder.glob("google*/results_*"))
    edit(settings, '"model_args": {', '"model_args": {"batch_size": 8,')
    joined = read_recording(folder, STRICT)
    assert len(joined.table.query("model == @FLAN and benchmark == 'colours'")) == 6
    assert accuracies(joined)[FLAN, "colours"] == pytest.approx(1 / 3)
    edit(settings, '"batch_size": 8', '"revision": "step100"')
    with pytest.raises(InputError, match=r"colours.*revision"):
        read_recording(folder, STRICT)
    earlier.unlink()
    edit(next(folder.glob("wren*/samples_*")), "strict-match", "lenient")
    with pytest.raises(InputError, match=r"strict-match.*exact_match,lenient"):
        read_recording(folder, [*STRICT, "lenient"])


def test_inspects_logs_give_the_figures_that_it_reported(tmp_path):
    folder = without_repeats("inspect", tmp_path)
    recording = read_recording(folder)
    # As Inspect printed them.
    reported = {(WREN, "jar_sums"): 0.5625, (WREN, "colours"): 1 / 3}
    reported |= {(OWL, "jar_sums"): 1, (OWL, "colours"): 1}
    assert accuracies(recording).to_dict() == pytest.approx(reported)
    read = ReplayTable(folder, None)
    assert len(read.ids) == 7 and "colours/4" not in set(read.ids)
    assert read.questions[0] == "What colour is a lemon?\nred\nyellow\ngreen"
    row = recording.table.set_index(["model", "query_id"]).loc[WREN, "jar_sums/2"]
    assert list(row[["correct", "tokens_in", "tokens_out"]]) == ["0.75", 8, 2]
    assert row["cost_usd"] == pytest.approx((8 * 1 + 2 * 2) / 1e6)
    assert re.search("did not finish.* after an error.*: 1.* 1 of 8 queries", " ".join(read.notes))


def test_inspects_headline_is_the_score_and_grading_costs_nothing():
    table = read_recording(OUTPUTS / "inspect_graded").table
    assert table["correct"].astype(float).tolist() == [1, 0.75]
    assert table["tokens_in"].tolist() == [5, 5]
    assert table["cost_usd"].tolist() == pytest.approx([7e-6] * 2)


def test_an_older_inspect_log_and_a_score_that_is_none(tmp_path):
    log = json.loads(next(OUTPUTS.glob("inspect/*.json")).read_text())
    del log["results"]["headline"]
    replies = [sample["output"].pop("completion") for sample in log["samples"]]

    def archived(grade):
        with ZipFile(tmp_path / "log.eval", "w", ZIP_DEFLATED) as archive:
            archive.writestr("header.json", json.dumps(log | {"samples": None}))
            log["samples"][0]["scores"]["choice"]["value"] = grade
            for sample in log["samples"]:
                archive.writestr(f"samples/{sample['id']}_epoch_1.json", json.dumps(sample))
        return read_recording(tmp_path / "log.eval")

    for grade, score in (("N", 0), ("P", 0.5), (True, 1), ("0.25", 0.25), ("No", 0)):
        assert accuracies(archived(grade)).item() == (3 + score) / 4
    assert list(archived("C").table["response"]) == replies and all(replies)
    for grade in ("good", 7, [1, 0]):
        with pytest.raises(InputError, match=r"sample 1 .*choice"):
            archived(grade)
