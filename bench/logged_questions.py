"""Questions whose held-out rows a strong model's log covers, for a run with a recorded member.

The logs cover only the benchmarks' test files. So training rows come from the mirror's training
files, and a log's own `split` divides the test file into calibration and evaluation rows.
"""

from pathlib import Path

import pandas as pd
from omegaconf import OmegaConf

from disrouter.config import CONF_DIR
from disrouter.tasks.catalogue import BENCHMARKS, read_split

# By benchmark: the table that holds its log, and the strong model's name there.
LOGS = {
    "gsm8k": ("gsm8k_three_strong_cot", "gpt-4o-2024-08-06"),
    "arc": ("arc_qwen25_two_models_cot", "Qwen2.5-7B-Instruct"),
    "mmlu": ("mmlu_gpt4o_cot", "gpt-4o-2024-11-20"),
}
STRONG = "strong"


def write_inputs(benchmarks, mirror: Path, tables: Path, folder: Path, training=True) -> list[str]:
    """Writes each benchmark's questions, and log.parquet. Returns the overrides for the tasks."""
    folder.mkdir(parents=True, exist_ok=True)
    wording = OmegaConf.load(CONF_DIR / "experiment" / "cpu_cot.yaml").task
    logs = []
    overrides = []
    for benchmark in benchmarks:
        table, model = LOGS[benchmark]
        log = pd.read_parquet(tables / f"{table}.parquet")
        log = log[log["model"] == model]
        logs.append(log[["query_id", "question", "gold", "response", "answer", "correct"]])
        path = folder / f"{benchmark}.parquet"
        rows = questions(benchmark, mirror, log)
        if not training:
            rows = rows[rows["split"] != "train"]
        rows.to_parquet(path)
        instruction = wording.get(benchmark, wording.arc).instruction
        task = f"+task.logged_{benchmark}"
        overrides += [f"{task}.file={path}", f"{task}.instruction='{instruction}'"]
    pd.concat(logs).assign(model=STRONG).to_parquet(folder / "log.parquet")
    return overrides


def questions(benchmark: str, mirror: Path, log: pd.DataFrame) -> pd.DataFrame:
    splits = {}
    for row in log.dropna(subset="mirror_file").itertuples():
        query_id = f"{row.mirror_file.removesuffix('.parquet')}/{int(row.mirror_row)}"
        splits[query_id] = "calibration" if row.split == "train" else "test"
    queries = [query for query in read_split(benchmark, "test", mirror) if query.id in splits]
    for split in BENCHMARKS[benchmark].train_splits:
        queries += read_split(benchmark, split, mirror)
    table = pd.DataFrame(
        {
            "id": query.id,
            "benchmark": benchmark,
            "split": splits.get(query.id, "train"),
            "question": query.question,
            "choices": list(query.choices),
            "answer": f"({query.golds[0]})" if query.choices else query.golds[0],
        }
        for query in queries
    )
    return table if queries[0].choices else table.drop(columns="choices")
