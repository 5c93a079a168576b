"""One table across a sweep of `disrouter train` jobs."""

import math
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from disrouter.artifacts.training import TrainingRecord
from disrouter.report.listings import Listing, bounded


def training_table(records: Sequence[TrainingRecord]) -> pd.DataFrame:
    """A row for each job, named by what was swept. `best` marks each model's highest AUROC."""
    shared = set.intersection(*(set(record.overrides) for record in records))
    rows = []
    for record in records:
        swept = [override for override in record.overrides if override not in shared]
        row = {
            "job": " ".join(swept) or record.method,
            "model": record.model,
            "method": record.method,
            "verdict": record.verdict,
            "reason": record.reason,
            "adapter": record.adapter,
            "auroc": math.nan,
        }
        rows.append(row | record.metrics)
    table = pd.DataFrame(rows)
    usable = table[table["verdict"].isin(["better", "tie"])]
    best_rows = usable.groupby("model")["auroc"].idxmax()
    return table.assign(best=table.index.isin(best_rows))


def training_listing(table: pd.DataFrame) -> Listing:
    rows = []
    for row in table.to_dict("records"):
        verdict = row["verdict"].replace("tie", "not significant")
        if row["best"]:
            verdict += ", best"
        adapter = "" if row["verdict"] == "worse" else row["adapter"]
        aurocs = [bounded(row, name) for name in ("auroc", "control", "length")]
        rows.append([row["job"], verdict, adapter, *aurocs])
    headers = ["job", "verdict", "adapter", "AUROC", "untrained control", "length alone"]
    title = "Trainings, by AUROC within benchmarks on held-out rows, with 95% intervals"
    return Listing(title, headers, rows)


def training_sentences(table: pd.DataFrame) -> list[str]:
    """Names the best for each model, and says why any job failed."""
    sentences = []
    for row in table[table["best"]].to_dict("records"):
        address = f" It is {row['adapter']}." if row["adapter"] else ""
        sentences.append(
            f"The best for {Path(row['model']).name} on held-out rows is {row['job']}, with an "
            f"AUROC of {bounded(row, 'auroc')}: {row['reason']}.{address}"
        )
    if not sentences:
        sentences.append("No training gave a usable agent. See docs/training.md.")
    for row in table[table["verdict"] == "failed"].to_dict("records"):
        sentences.append(f"{row['job']} failed: {row['reason']}")
    return sentences
