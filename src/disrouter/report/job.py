"""A job's output folder."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from disrouter.errors import InputError

FORMAT_VERSION = 1
JOB_FILE = "job.json"
_TEXT_COLUMNS = dict.fromkeys(
    ["pool", "router", "against", "scope", "model", "agent", "outcome"], "str"
)


@dataclass
class Job:
    folder: Path
    run_id: str
    facts: dict[str, Any]
    overrides: list[str] = field(default_factory=list)

    def save(self) -> None:
        fields = {
            "format": FORMAT_VERSION,
            "run_id": self.run_id,
            "facts": self.facts,
            "overrides": self.overrides,
        }
        (self.folder / JOB_FILE).write_text(json.dumps(fields, indent=2), encoding="utf-8")

    @classmethod
    def open(cls, folder: Path) -> "Job":
        fields = json.loads((folder / JOB_FILE).read_bytes())
        if (version := fields.pop("format")) > FORMAT_VERSION:
            raise InputError(f"The job in {folder} has format {version}. Upgrade disrouter.")
        return cls(folder, **fields)

    def table(self, name: str) -> pd.DataFrame:
        path = self.folder / f"{name}.csv"
        if not path.exists():
            return pd.DataFrame()
        return pd.read_csv(path, dtype=_TEXT_COLUMNS, keep_default_na=False, na_values=[""])


def find_jobs(folder: Path) -> list[Job]:
    paths = sorted(folder.glob(f"**/{JOB_FILE}"), key=lambda path: (len(str(path)), path))
    return [Job.open(path.parent) for path in paths]


@dataclass
class JobGroup:
    """The jobs of a sweep that differ only in α or in their routers."""

    label: str
    jobs: list[Job]

    @property
    def facts(self) -> dict[str, Any]:
        return self.jobs[0].facts

    def table(self, name: str, scope: str | None = None) -> pd.DataFrame:
        table = pd.concat([job.table(name) for job in self.jobs]).drop_duplicates()
        return table[table["scope"] == scope] if scope and len(table) else table


def group_jobs(jobs: Sequence[Job]) -> list[JobGroup]:
    shared = set.intersection(*(set(job.overrides) for job in jobs))
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        own = [
            override
            for override in job.overrides
            if override not in shared
            and override.partition("=")[0] not in ("alpha", "routers", "pool.use")
        ]
        groups.setdefault(" ".join([job.facts["pool"], *own]), []).append(job)
    return [JobGroup(label, members) for label, members in groups.items()]
