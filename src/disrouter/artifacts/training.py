"""training.json: the record of a `disrouter train` job."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path

from disrouter.artifacts.job import in_job_order, of_latest_launch, reading, write_record
from disrouter.errors import InputError

FORMAT_VERSION = 1
TRAINING_FILE = "training.json"


@dataclass
class TrainingRecord:
    """The result of one `disrouter train` job."""

    sweep: str
    started: int
    model: str
    method: str
    overrides: list[str]
    verdict: str = "failed"  # Or the judgement of its review on held-out rows, such as "better".
    reason: str = "it was interrupted"  # Why it has that verdict.
    metrics: dict[str, float] = field(default_factory=dict)  # The review's; NaN is not saved.
    adapter: str = ""  # The address in MLflow's model registry, if an adapter was trained.

    @property
    def launch(self) -> tuple[str, int]:
        return self.sweep, self.started

    def save(self, folder: Path) -> Path:
        known = {name: value for name, value in self.metrics.items() if not math.isnan(value)}
        fields = {"format": FORMAT_VERSION} | asdict(self) | {"metrics": known}
        path = folder / TRAINING_FILE
        write_record(path, fields)
        return path

    @classmethod
    def open(cls, path: Path) -> "TrainingRecord":
        with reading(path):
            fields = json.loads(path.read_bytes())
            version = fields.pop("format")
            if version > FORMAT_VERSION:
                raise InputError(f"{path} has format {version}. Upgrade disrouter.")
            return cls(**fields)


def find_trainings(folder: Path) -> list[TrainingRecord]:
    records = [TrainingRecord.open(path) for path in in_job_order(folder, TRAINING_FILE)]
    return of_latest_launch(records)
