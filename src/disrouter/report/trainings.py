"""The record of a `disrouter train` job, and one table across a sweep of them."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pandas as pd

from disrouter.errors import InputError
from disrouter.files import atomic
from disrouter.report.job import of_latest_launch, reading
from disrouter.report.listings import Listing, bounded

FORMAT_VERSION = 1
TRAINING_FILE = "training.json"


@dataclass
class TrainingJob:
    """The result of one `disrouter train` job, as saved in training.json."""

    sweep: str
    started: int
    model: str
    method: str
    overrides: list[str]
    verdict: str = "failed"  # Or the outcome of its review on held-out rows, such as "better".
    reason: str = "it was interrupted"  # Why it has that verdict.
    metrics: dict[str, float] = field(default_factory=dict)  # The review's; NaN is not saved.
    adapter: str = ""  # The address in MLflow's model registry, if an adapter was trained.

    @property
    def launch(self) -> tuple[str, int]:
        return self.sweep, self.started

    def save(self, folder: Path) -> Path:
        fields = {"format": FORMAT_VERSION} | asdict(self)
        fields["metrics"] = {n: value for n, value in self.metrics.items() if not math.isnan(value)}
        with atomic(path := folder / TRAINING_FILE) as scratch:
            scratch.write_text(json.dumps(fields, indent=2), encoding="utf-8")
        return path

    @classmethod
    def open(cls, path: Path) -> "TrainingJob":
        with reading(path):
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format")) > FORMAT_VERSION:
                raise InputError(f"{path} has format {version}. Upgrade disrouter.")
            return cls(**fields)


def find_trainings(folder: Path) -> list[TrainingJob]:
    paths = sorted(folder.glob(f"**/{TRAINING_FILE}"), key=lambda path: (len(str(path)), path))
    return of_latest_launch(list(map(TrainingJob.open, paths)))


def training_table(jobs: Sequence[TrainingJob]) -> pd.DataFrame:
    """A row for each job, named by what was swept. `best` marks each model's highest AUROC."""
    shared = set.intersection(*(set(job.overrides) for job in jobs))
    columns = ("model", "method", "verdict", "reason", "adapter")
    table = pd.DataFrame(
        {
            "job": " ".join(o for o in job.overrides if o not in shared) or job.method,
            **{name: vars(job)[name] for name in columns},
            "auroc": math.nan,
            **job.metrics,
        }
        for job in jobs
    )
    usable = table[table["verdict"].isin(["better", "tie"])]
    return table.assign(best=table.index.isin(usable.groupby("model")["auroc"].idxmax()))


def training_listing(table: pd.DataFrame) -> Listing:
    rows = [
        [
            row["job"],
            row["verdict"].replace("tie", "not significant") + (", best" if row["best"] else ""),
            "" if row["verdict"] == "worse" else row["adapter"],
            *(bounded(row, name) for name in ("auroc", "control", "length")),
        ]
        for row in table.to_dict("records")
    ]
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
        sentences.append("No training gave a usable agent. See docs/troubleshooting.md.")
    failed = table[table["verdict"] == "failed"].to_dict("records")
    return sentences + [f"{row['job']} failed: {row['reason']}" for row in failed]
