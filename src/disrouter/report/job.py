"""A job's output folder."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import pandas as pd
import pyarrow.parquet as pq

from disrouter.errors import InputError
from disrouter.files import atomic
from disrouter.invocation import key_of
from disrouter.measure import Measure
from disrouter.member_names import split_members
from disrouter.spreadsheet import read_guarded_csv
from disrouter.store.adapters import EXAMPLES, UNFORCED

FORMAT_VERSION = 2
JOB_FILE = "job.json"
_TABLES = (
    "results details comparisons curves frontiers models self_assessment reliability audit grading "
    "targets members subsets candidates refits thresholds"
)
_MEASURED = (
    *(f"{name}.csv" for name in _TABLES.split()),
    *(f"{name}.parquet" for name in ("decisions", "examples", "confidences")),
)
# All that a job may write. job.json marks a job as finished, so it is first to be cleared.
OUTPUTS = (
    JOB_FILE,
    *_MEASURED,
    "outcomes.parquet",
    EXAMPLES,
    UNFORCED,
    "cascade.json",
    "work.json",
)
_KEYS = ["pool", "router", "against", "scope", "model", "agent", "target"]
_TEXT_COLUMNS = [*_KEYS, "outcome", "members", "note"]
# Jobs that differ only in these are parts, or repeats, of one measurement.
_WITHIN_A_GROUP = ("alpha", "routers", "pool.use", "seed", "budget", "keep")

FAILURE_FILE = "failure.json"


class _HasLaunch(Protocol):
    """The record of any kind of job."""

    @property
    def launch(self) -> tuple[str, int]: ...


Launched = TypeVar("Launched", bound=_HasLaunch)


@dataclass
class Job:
    """A finished job: its output folder, and the contents of its job.json."""

    folder: Path
    run_id: str
    facts: dict[str, Any]  # What describes the job: its pool, seed, data fingerprints and so on.
    overrides: list[str] = field(default_factory=list)
    # Each output's size in bytes, to detect a truncated CSV file, which may still parse.
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def launch(self) -> tuple[str, int]:
        """Its sweep's name, and when that was started, which formats 1 and 2 may not record."""
        return self.facts["sweep"], self.facts.get("sweep.started", 0)

    def save(self) -> None:
        written = [path for name in _MEASURED if (path := self.folder / name).exists()]
        self.sizes = {path.name: path.stat().st_size for path in written}
        fields = {"format": FORMAT_VERSION} | {n: v for n, v in vars(self).items() if n != "folder"}
        with atomic(self.folder / JOB_FILE) as scratch:
            scratch.write_text(json.dumps(fields, indent=2), encoding="utf-8")

    @classmethod
    def open(cls, folder: Path) -> "Job":
        with reading(folder / JOB_FILE) as path:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format")) > FORMAT_VERSION:
                raise InputError(f"The job in {folder} has format {version}. Upgrade disrouter.")
            return cls(folder, **fields)

    @property
    def measure(self) -> Measure:
        return Measure.of(self.facts.get("reference"))

    def table(self, name: str) -> pd.DataFrame:
        """One of its CSV files, under the code's own column names."""
        return self.measure.restored(self.as_written(name))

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
            held = [name for name in stored.schema_arrow.names if name in (columns or [name])]
            return pd.DataFrame(stored.read(held).to_pandas())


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
    for path in [*(folder / name for name in OUTPUTS), *folder.glob("figures/*.png")]:
        if not (spared and path.resolve() == spared.resolve()):
            path.unlink(missing_ok=True)


def find_jobs(folder: Path) -> list[Job]:
    paths = sorted(folder.glob(f"**/{JOB_FILE}"), key=lambda path: (len(str(path)), path))
    return of_latest_launch([Job.open(path.parent) for path in paths])


def of_latest_launch(jobs: Sequence[Launched]) -> list[Launched]:
    """Without the jobs of an earlier command that had the same `launch` name."""
    latest = dict(sorted(job.launch for job in jobs))
    return [job for job in jobs if job.launch in latest.items()]


@dataclass(frozen=True)
class Selection:
    """The routers and the values of α that a report shows. Empty means all."""

    routers: Sequence[str] = ()
    alphas: Sequence[float] = ()

    def of(self, table: pd.DataFrame) -> pd.DataFrame:
        for column, wanted in (("router", self.routers), ("alpha", self.alphas)):
            table = table[table[column].isin(wanted)] if wanted and column in table else table
        return table


@dataclass
class JobGroup:
    """The jobs of a sweep that differ only in α, their routers, their targets or their seed."""

    # The pool with the overrides that set this group apart; and, as one of several, its number.
    full_label: str
    jobs: list[Job]
    label: str = ""
    shown: Selection = Selection()
    _tables: dict[str, pd.DataFrame] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self.label = self.label or self.full_label

    @property
    def keyed(self) -> str:
        """Its number, if it has one, with what that stands for."""
        return " = ".join(dict.fromkeys([self.label, self.full_label]))

    @property
    def facts(self) -> dict[str, Any]:
        return self.jobs[0].facts

    @property
    def measure(self) -> Measure:
        return self.jobs[0].measure

    @property
    def members(self) -> list[str]:
        return split_members(self.facts["pool"].partition(":")[2])

    @property
    def seeds(self) -> list[int]:
        return sorted({job.facts["seed"] for job in self.jobs})

    @property
    def notes(self) -> list[str]:
        """A sentence for each training that was skipped, or that is worse than its control."""
        return list(dict.fromkeys(note for job in self.jobs for note in job.facts.get("notes", [])))

    def by_seed(self, name: str) -> pd.DataFrame:
        """The jobs' tables as one, with a seed column. Of duplicate rows, the later is kept."""
        if name not in self._tables:
            tables = [job.table(name).assign(seed=job.facts["seed"]) for job in self.jobs]
            table = pd.concat([own for own in tables if len(own)] or tables, ignore_index=True)
            same = None if name == "reliability" else [*_keys_of(table), "seed"]
            self._tables[name] = table.drop_duplicates(same, keep="last")
        return self._tables[name]

    def table(self, name: str, scope: str | None = None) -> pd.DataFrame:
        """The jobs' tables as one, in which each number is the mean over seeds."""
        # A curve runs over its own values of α.
        shown = Selection(self.shown.routers) if name == "curves" else self.shown
        table = shown.of(self.by_seed(name))
        if scope and len(table):
            table = table[table["scope"] == scope]
        if name == "reliability" or not len(table) or len(self.seeds) == 1:
            return table[table["seed"] == self.seeds[0]].drop(columns="seed")
        repeats = table.drop(columns="seed").groupby(_keys_of(table), sort=False)
        pooled = repeats.first().assign(**repeats.mean(numeric_only=True).to_dict("series"))
        return pooled.reset_index()


def measure_of(groups: Sequence[JobGroup]) -> Measure:
    """For text that is about all of these groups."""
    return Measure(" or ".join(sorted({group.measure.name for group in groups})))


def _keys_of(table: pd.DataFrame) -> list[str]:
    return [name for name in (*_KEYS, "alpha", "value", "repeat") if name in table]


def group_jobs(jobs: Sequence[Job], shown: Selection | None = None) -> list[JobGroup]:
    shared = set.intersection(*(set(job.overrides) for job in jobs))
    groups: dict[tuple[str, str], list[Job]] = {}
    for job in jobs:
        own = [
            override
            for override in job.overrides
            if override not in shared and key_of(override) not in _WITHIN_A_GROUP
        ]
        label = " ".join([job.facts["pool"], *own])
        groups.setdefault((label, job.facts["data.fingerprint"]), []).append(job)
    labels = [label for label, _ in groups]
    full = [f"{name} on {rows}" if labels.count(name) > 1 else name for name, rows in groups]
    return [
        JobGroup(label, alike, f"pool {number}" if len(full) > 1 else "", shown or Selection())
        for number, (label, alike) in enumerate(zip(full, groups.values(), strict=True), 1)
    ]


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
        with atomic(folder / FAILURE_FILE) as scratch:
            scratch.write_text(json.dumps(asdict(self), indent=2), encoding="utf-8")

    def __str__(self) -> str:
        return f"Job {self.number}{f' ({self.name})' if self.name else ''} failed: {self.reason}"


def find_failures(folder: Path) -> list[Failure]:
    failures = []
    for path in folder.glob(f"**/{FAILURE_FILE}"):
        with reading(path):
            failures.append(Failure(**json.loads(path.read_bytes())))
    return sorted(failures, key=lambda failure: failure.number)


def missing_jobs(jobs: Sequence[Job], failures: Sequence[Failure]) -> list[str]:
    """A sentence for each job that the sweep lacks, and for any later attempt's failures."""
    said = []
    for launch in dict.fromkeys(job.launch for job in jobs):
        own = [job.facts for job in jobs if job.launch == launch]
        # A job that a scheduler queued again has both a failure and a result.
        finished = {facts.get("sweep.job") for facts in own}
        failed = {failure.number: failure for failure in failures if failure.launch == launch}
        expected = {*range(own[0].get("sweep.jobs", 0)), *failed}
        for number in sorted(expected - finished):
            unknown = f"Job {number} is missing: it was killed or deleted, or has not finished yet."
            said.append(str(failed.get(number, unknown)))
    newest = max(job.launch[1] for job in jobs)
    return said + [f"In a later attempt: {own}" for own in failures if own.started > newest]
