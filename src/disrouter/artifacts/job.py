"""A job's output folder: job.json if it finished, and failure.json if it did not."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import pandas as pd
import pyarrow.parquet as pq

from disrouter.artifacts.score_name import as_read, score_name
from disrouter.errors import InputError
from disrouter.store.adapters import EXAMPLES, UNFORCED
from disrouter.support.files import atomic
from disrouter.support.spreadsheet import read_guarded_csv

FORMAT_VERSION = 2
JOB_FILE = "job.json"
FAILURE_FILE = "failure.json"
_TABLES = (
    "results.csv",
    "details.csv",
    "comparisons.csv",
    "curves.csv",
    "frontiers.csv",
    "models.csv",
    "self_assessment.csv",
    "reliability.csv",
    "audit.csv",
    "grading.csv",
    "targets.csv",
    "members.csv",
    "subsets.csv",
    "candidates.csv",
    "refits.csv",
    "thresholds.csv",
    "decisions.parquet",
    "examples.parquet",
    "confidences.parquet",
)
# All that a job may write. job.json marks a job as finished, so it is first to be cleared.
OUTPUTS = (JOB_FILE, *_TABLES, "outcomes.parquet", EXAMPLES, UNFORCED, "cascade.json", "work.json")
# The text columns that tell a table's rows apart.
NAME_COLUMNS = ["pool", "router", "against", "scope", "model", "agent", "target"]
_TEXT_COLUMNS = [*NAME_COLUMNS, "outcome", "members", "note"]


class _HasLaunch(Protocol):
    """The record of any kind of job."""

    @property
    def launch(self) -> tuple[str, int]: ...


Record = TypeVar("Record", bound=_HasLaunch)


@dataclass
class FinishedJob:
    """The output folder of a `run` or a `replay`, and the contents of its job.json."""

    folder: Path
    run_id: str
    facts: dict[str, Any]  # What describes the job: its pool, seed, data fingerprints and so on.
    overrides: list[str] = field(default_factory=list)
    # Each table's size in bytes, to detect a truncated CSV file, which may still parse.
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def launch(self) -> tuple[str, int]:
        """Its sweep's name, and when that was started, which formats 1 and 2 may not record."""
        return self.facts["sweep"], self.facts.get("sweep.started", 0)

    @property
    def score_name(self) -> str:
        return score_name(self.facts.get("reference"))

    def save(self) -> None:
        paths = [self.folder / name for name in _TABLES]
        self.sizes = {path.name: path.stat().st_size for path in paths if path.exists()}
        fields = {"format": FORMAT_VERSION} | vars(self)
        del fields["folder"]
        write_record(self.folder / JOB_FILE, fields)

    @classmethod
    def open(cls, folder: Path) -> "FinishedJob":
        with reading(folder / JOB_FILE) as path:
            fields = json.loads(path.read_bytes())
            version = fields.pop("format")
            if version > FORMAT_VERSION:
                raise InputError(f"The job in {folder} has format {version}. Upgrade disrouter.")
            return cls(folder, **fields)

    def table(self, name: str) -> pd.DataFrame:
        """One of its CSV files, in which the score is called accuracy."""
        return as_read(self.as_written(name), self.score_name)

    def as_written(self, name: str) -> pd.DataFrame:
        with reading(self.folder / f"{name}.csv") as path:
            if not path.exists() and path.name not in self.sizes:
                return pd.DataFrame()
            text = path.read_bytes()
            if len(text) < self.sizes.get(path.name, 0) or not text.endswith(b"\n"):
                raise ValueError("cut short")
            return read_guarded_csv(path, _TEXT_COLUMNS)

    def rows(self, name: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Reads one of the job's Parquet files. Any of `columns` that the file lacks is skipped."""
        with reading(self.folder / f"{name}.parquet") as path, path.open("rb") as file:
            stored = pq.ParquetFile(file)
            wanted = stored.schema_arrow.names
            if columns:
                wanted = [column for column in wanted if column in columns]
            return pd.DataFrame(stored.read(wanted).to_pandas())


@dataclass(frozen=True)
class Failure:
    """A job that stopped short, as saved in its failure.json and in its run's tags."""

    sweep: str
    started: int
    number: int
    name: str  # Its swept values.
    reason: str

    @property
    def launch(self) -> tuple[str, int]:
        return self.sweep, self.started

    def save(self, folder: Path) -> None:
        write_record(folder / FAILURE_FILE, asdict(self))

    def __str__(self) -> str:
        name = f" ({self.name})" if self.name else ""
        return f"Job {self.number}{name} failed: {self.reason}"


def write_record(path: Path, fields: dict[str, Any]) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(fields, indent=2), encoding="utf-8")


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Turns a failure to parse the file into an error that names it."""
    try:
        yield path
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
        raise InputError(
            f"{path} is missing, truncated or damaged. Run that job again; its model calls are "
            "in the store."
        ) from error


def clear_outputs(folder: Path, spared: Path | None = None) -> None:
    """Deletes an earlier job's files from the folder. Its MLflow run keeps copies of them."""
    paths = [folder / name for name in OUTPUTS]
    paths += folder.glob("figures/*.png")
    for path in paths:
        if spared is None or path.resolve() != spared.resolve():
            path.unlink(missing_ok=True)


def in_job_order(folder: Path, name: str) -> list[Path]:
    """The files of this name under a sweep's folder. Job 2's comes before job 10's."""
    return sorted(folder.glob(f"**/{name}"), key=lambda path: (len(str(path)), path))


def find_jobs(folder: Path) -> list[FinishedJob]:
    jobs = [FinishedJob.open(path.parent) for path in in_job_order(folder, JOB_FILE)]
    return of_latest_launch(jobs)


def of_latest_launch(records: Sequence[Record]) -> list[Record]:
    """Without the jobs of an earlier command that had the same `launch` name."""
    latest_starts = dict(sorted(record.launch for record in records))
    return [record for record in records if record.launch in latest_starts.items()]


def find_failures(folder: Path) -> list[Failure]:
    failures = []
    for path in folder.glob(f"**/{FAILURE_FILE}"):
        with reading(path):
            failures.append(Failure(**json.loads(path.read_bytes())))
    return sorted(failures, key=lambda failure: failure.number)


def missing_jobs(jobs: Sequence[FinishedJob], failures: Sequence[Failure]) -> list[str]:
    """A sentence for each job that the sweep lacks, and for any later attempt's failures."""
    sentences = []
    for launch in dict.fromkeys(job.launch for job in jobs):
        of_launch = [job for job in jobs if job.launch == launch]
        # A job that a scheduler queued again has both a failure and a result.
        finished = {job.facts.get("sweep.job") for job in of_launch}
        failed = {failure.number: failure for failure in failures if failure.launch == launch}
        expected = set(range(of_launch[0].facts.get("sweep.jobs", 0))) | set(failed)
        for number in sorted(expected - finished):
            unknown = f"Job {number} is missing: it was killed or deleted, or has not finished yet."
            sentences.append(str(failed.get(number, unknown)))
    newest_start = max(job.launch[1] for job in jobs)
    for failure in failures:
        if failure.started > newest_start:
            sentences.append(f"In a later attempt: {failure}")
    return sentences
