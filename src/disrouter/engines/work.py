"""The tally of what a job had to do."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Work:
    model_calls: int = 0
    stored_calls: int = 0
    adapters_trained: int = 0
    models_loaded: int = 0
    judge_calls: int = 0
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def calls(self) -> int:
        return self.model_calls + self.stored_calls

    def count_load(self) -> None:
        self.models_loaded += 1

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Times a stage, less any stage timed inside it."""
        started, before = time.monotonic(), sum(self.seconds.values())
        try:
            yield
        finally:
            inner = sum(self.seconds.values()) - before
            self.seconds[name] = self.seconds.get(name, 0.0) + time.monotonic() - started - inner
