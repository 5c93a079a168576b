"""Times whole commands: a stored sweep, ten times the evaluation rows, and large replay tables.

Overrides apply to the sweep: `data.root=<mirror>` for the ten benchmarks, and otherwise the
built-in synthetic tasks. Its first run takes up to an hour, unless `store.dir` already holds it.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from commands import measured

ALPHAS = ",".join(f"{step / 10:g}" for step in range(11))
POOLS = "pool.use=[small,base],[small,large],[base,large],[small,base,large]"
COSTS = {"a": 0.1, "b": 0.2, "c": 0.4, "d": 0.7, "e": 0.9}


def main():
    works = {"sweep": sweep, "rows": rows, "replay": replay}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", type=absolute)
    parser.add_argument("--work", nargs="+", choices=list(works), default=list(works))
    parser.add_argument("--eval-size", type=int, default=80, help="the usual rows for each task")
    parser.add_argument("--queries", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    for work in options.work:
        with TemporaryDirectory() as folder:
            works[work](folder, options)


def absolute(override):
    """The commands run in a scratch folder."""
    key, _, value = override.partition("=")
    return f"{key}={Path(value).resolve()}" if key in ("data.root", "store.dir") else override


def sweep(folder, options):
    mirrored = any(override.startswith("data.root=") for override in options.overrides)
    run = ["run", "experiment=cpu" if mirrored else "experiment=demo", *options.overrides]
    print("11 values of α by 4 pools, with the three agents and the simple baselines")
    print(f"  first run: {measured(folder, *run, 'pool.use=null')}", flush=True)
    for metrics in ("all", "overall"):
        for jobs, alphas in {44: ALPHAS, 4: f"[{ALPHAS}]"}.items():
            own = ["-m", f"alpha={alphas}", POOLS, f"tracking.child_metrics={metrics}"]
            usage = measured(folder, *run, *own, f"launch={metrics}{jobs}")
            print(
                f"  {jobs} jobs, {metrics} metrics: {usage}; {usage.work['model_calls']:,} model "
                f"calls; {usage.work['route']:.0f} s routing, {usage.work['score']:.0f} s scoring "
                f"and {usage.work['log']:.0f} s logging",
                flush=True,
            )
        print(f"  MLflow alone: {floor(folder, f'{metrics}4')}", flush=True)


def floor(folder, launch):
    """A bare client logs a sweep's child runs again, with three calls for each."""
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client = MlflowClient(f"sqlite:///{folder}/db/mlflow.db")
    experiment = client.get_experiment_by_name("disrouter").experiment_id
    runs = client.search_runs([experiment], f"tags.sweep = '{launch}' AND tags.kind = 'router'")
    again = client.create_experiment(launch, f"{folder}/artifacts")
    started = time.perf_counter()
    for data in (run.data for run in runs):
        run_id = client.create_run(again, tags=data.tags).info.run_id
        metrics = [Metric(name, value, 0, 0) for name, value in data.metrics.items()]
        client.log_batch(run_id, metrics, [Param(*pair) for pair in data.params.items()])
        client.set_terminated(run_id)
    seconds, count = time.perf_counter() - started, sum(len(run.data.metrics) for run in runs)
    return f"{seconds:.0f} s for {len(runs)} child runs and {count:,} metrics"


def rows(folder, options):
    print("Flan-T5 base and SmolLM2-135M answer the synthetic tasks, from an empty store")
    run = ["run", "experiment=demo", "pool=mixed", "pool.use=[s135m,base]", "routers=[oracle]"]
    run += ["generation.direct_max_new_tokens=8"]
    for size in (options.eval_size, 10 * options.eval_size):
        usage = measured(folder, *run, f"data.eval_size={size}", f"store.dir=store{size}")
        print(
            f"  {usage.work['model_calls']:,} replies: {usage}; "
            f"{usage.work['replies']:.0f} s in the models",
            flush=True,
        )


def replay(folder, options):
    print("Replay of a generated table of five models")
    costs = ",".join(f"{model}:{cost}" for model, cost in COSTS.items())
    run = ["replay", "table=table.parquet", f"costs={{{costs}}}"]
    for queries in options.queries:
        (own := Path(folder, str(queries))).mkdir()  # Each size pays for a new MLflow database.
        write_table(own / "table.parquet", queries)
        usage = measured(own, *run, "routers=[disrouter_calibrated,oracle,best_single]")
        print(f"  {queries:,} queries: {usage}", flush=True)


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


if __name__ == "__main__":
    main()
