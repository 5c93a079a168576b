"""Progress and time left for long stages, on a terminal or in a log file."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

log = logging.getLogger("disrouter")
LOG_EVERY_SECONDS = 30


@contextmanager
def progress(stage: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances the stage by some amount of `total`."""
    console = Console(stderr=True)
    if console.is_terminal:
        with Progress(console=console, transient=True, speed_estimate_period=600) as bar:
            task = bar.add_task(escape(stage), total=total)
            yield lambda amount: bar.advance(task, amount)
        return

    yield _LoggedProgress(stage, total).advance


class _LoggedProgress:
    """A stage's progress, as a line in the log now and then."""

    def __init__(self, stage: str, total: float) -> None:
        self.stage = stage
        self.total = total
        self.done = 0.0
        self.logged_at = time.monotonic()
        # The rate leaves out the first step, which may also load a model or fit a readout.
        self.first_step_ended_at: float | None = None
        self.first_step_amount = 0.0

    def advance(self, amount: float) -> None:
        self.done += amount
        now = time.monotonic()
        if self.first_step_ended_at is None:
            self.first_step_ended_at = now
            self.first_step_amount = self.done
        is_due = now - self.logged_at >= LOG_EVERY_SECONDS
        if is_due and self.first_step_amount < self.done < self.total:
            self.logged_at = now
            elapsed = now - self.first_step_ended_at
            seconds_left = elapsed * (self.total - self.done) / (self.done - self.first_step_amount)
            time_left = timedelta(seconds=round(seconds_left))
            percent = 100 * self.done / self.total
            log.info("%s: %.0f%%, about %s left", self.stage, percent, time_left)
