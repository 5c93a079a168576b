"""The jobs of a sweep that did not finish."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from disrouter.files import atomic
from disrouter.report.job import Job, reading

FAILURE_FILE = "failure.json"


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
