"""Times `disrouter replay` on generated tables of five models, and reports its peak memory."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

COSTS = {"a": 0.1, "b": 0.2, "c": 0.4, "d": 0.7, "e": 0.9}


def write_table(path, queries):
    """Three in ten queries are for fitting. Each question is distinct and about 60 characters."""
    rng = np.random.default_rng(0)
    ids = pa.array(np.arange(queries)).cast(pa.string())
    shared = {
        "query_id": ids,
        "benchmark": pa.array(["x", "y", "z"]).take(rng.integers(3, size=queries)),
        "split": pa.array(["test", "train"]).take((rng.random(queries) < 0.3).astype(int)),
        "question": pc.binary_join_element_wise(
            "Which of the four options fits case number", ids, "best?", " "
        ),
        "gold": pa.repeat("A", queries),
    }
    difficulty, tables = rng.normal(size=queries), []
    for skill, model in zip(np.linspace(-0.5, 2, len(COSTS)), COSTS, strict=True):
        p = 1 / (1 + np.exp(difficulty + rng.normal(size=queries) - skill))
        correct = (rng.random(queries) < p).astype(int)
        own = {"model": pa.repeat(model, queries), "response": pa.array(["B", "A"]).take(correct)}
        tables.append(pa.table(shared | own | {"correct": correct, "logprob": np.log(p)}))
    pq.write_table(pa.concat_tables(tables), path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, nargs="+", default=[100_000, 1_000_000])
    costs = ",".join(f"{model}:{cost}" for model, cost in COSTS.items())
    command = [
        sys.executable,
        "-m",
        "disrouter",
        "replay",
        "table=table.parquet",
        f"costs={{{costs}}}",
    ]
    command += [
        "routers=[disrouter_calibrated,oracle,best_single]",
        "tracking.uri=sqlite:///mlflow.db",
    ]
    for queries in parser.parse_args().queries:
        with TemporaryDirectory() as folder:
            write_table(Path(folder, "table.parquet"), queries)
            started = time.perf_counter()
            process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - started
            if status:
                sys.exit("The replay failed.")
            print(
                f"{queries:>9,} queries: {seconds:5.1f} s, "
                f"peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB"
            )


if __name__ == "__main__":
    main()
