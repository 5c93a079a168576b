"""Counts of what a job had to do, for work.json."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class RunStats:
    """A job's model calls, trainings and seconds for each stage."""

    # The keys of the calls whose results the job used, with repeats; and how many it had to make.
    used_calls: list[str] = field(default_factory=list)
    model_calls: int = 0
    adapters_trained: int = 0
    models_loaded: int = 0
    judge_calls: int = 0
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def stored_calls(self) -> int:
        return max(len(set(self.used_calls)) - self.model_calls, 0)

    def add(self, other: "RunStats") -> None:
        """Counts the work that another process did for this job."""
        self.model_calls += other.model_calls
        self.adapters_trained += other.adapters_trained
        self.models_loaded += other.models_loaded
        self.judge_calls += other.judge_calls
        for name, seconds in other.seconds.items():
            self.seconds[name] = self.seconds.get(name, 0.0) + seconds

    def count_load(self) -> None:
        self.models_loaded += 1

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Times a stage."""
        started = time.monotonic()
        try:
            yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0.0) + time.monotonic() - started

    @contextmanager
    def not_counting(self) -> Iterator[None]:
        """Leaves the counts of calls as they are."""
        used, made = len(self.used_calls), self.model_calls
        yield
        del self.used_calls[used:]
        self.model_calls = made

    def as_dict(self) -> dict[str, Any]:
        names = "model_calls stored_calls adapters_trained models_loaded judge_calls seconds"
        return {name: getattr(self, name) for name in names.split()}
