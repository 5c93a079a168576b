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

    reported, done = time.monotonic(), 0.0
    first: tuple[float, float] | None = None

    def advance(amount: float) -> None:
        nonlocal done, first, reported
        done += amount
        now = time.monotonic()
        # The rate leaves out the first step, which may also load a model or fit a readout.
        started, uncounted = first = first or (now, done)
        if now - reported >= LOG_EVERY_SECONDS and uncounted < done < total:
            reported = now
            left = timedelta(seconds=round((now - started) * (total - done) / (done - uncounted)))
            log.info("%s: %.0f%%, about %s left", stage, 100 * done / total, left)

    yield advance
