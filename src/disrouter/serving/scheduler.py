"""Shares one model in memory among the threads that serve requests."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from disrouter.engines.base import Engine, OpenBatch, in_order
from disrouter.errors import AbandonedError, InputError
from disrouter.types import Adapter, Call, Probe, Request, Result


@dataclass(eq=False)
class _Job:
    """One reply, or all of one query's verdicts."""

    calls: Sequence[Any]
    adapter: Adapter | None
    gone: Callable[[], bool]
    outcome: Sequence[Result] | BaseException | None = None


class Scheduler:
    """A queue of calls to one engine, which batches the replies of concurrent requests.

    It has no thread of its own: one waiting thread leads, and works for all until its own calls are
    done. Verdicts are read a query at a time, so a route never depends on who else is asking.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._changed = threading.Condition()
        self._led = False
        self._arrived: list[_Job] = []
        # Only the leading thread touches these.
        self._waiting: list[_Job] = []
        self._writing: dict[int, _Job] = {}
        self._batch: OpenBatch | None = engine.open_batch()

    def run(
        self, calls: Sequence[Call], adapter: Adapter | None, gone: Callable[[], bool]
    ) -> list[Result]:
        """The calls are all requests, or all probes."""
        parts = [calls] if isinstance(calls[0], Probe) else [[call] for call in calls]
        jobs = [_Job(part, adapter, gone) for part in parts]

        def finished() -> bool:
            return all(job.outcome is not None for job in jobs)

        with self._changed:
            self._arrived += jobs
            self._changed.wait_for(lambda: finished() or not self._led)
            leads = not finished()
            self._led |= leads
        if leads:
            self._lead(finished)
        results: list[Result] = []
        for outcome in (job.outcome or [] for job in jobs):
            if isinstance(outcome, BaseException):
                raise outcome
            results += outcome
        return results

    def _lead(self, finished: Callable[[], bool]) -> None:
        try:
            while not finished():
                self._turn()
        except BaseException as error:
            for job in (*self._waiting, *self._writing.values()):
                self._end(job, error)
            self._waiting, self._writing = [], {}
            if self._batch:
                self._batch.pause()
                self._batch = self.engine.open_batch()
            raise
        finally:
            if self._batch and not self._writing:
                self._batch.pause()
            with self._changed:
                self._led = False
                self._changed.notify_all()

    def _turn(self) -> None:
        with self._changed:
            self._waiting, self._arrived = [*self._waiting, *self._arrived], []
        # Verdicts first, and then requests in the order that they came.
        for job in sorted(self._waiting, key=lambda job: isinstance(job.calls[0], Request)):
            try:
                if not self._start(job):
                    break
            except (InputError, AbandonedError) as error:
                self._end(job, error)
        started = set(self._writing.values())
        self._waiting = [job for job in self._waiting if job.outcome is None and job not in started]
        if self._batch and self._writing:
            for ticket, reply in self._batch.step().items():
                self._end(self._writing.pop(ticket), [reply])
        elif self._waiting:
            self._write([job for job in self._waiting if job.adapter == self._waiting[0].adapter])

    def _start(self, job: _Job) -> bool:
        """False if the open batch has no room for it yet."""
        if job.outcome is not None:
            return True
        if job.gone():
            raise AbandonedError
        if isinstance(job.calls[0], Probe):
            if self._batch:
                self._batch.pause()
            self._end(job, in_order(self.engine.verdicts(job.calls, job.adapter)))
        elif self._batch:
            if (ticket := self._batch.admit(job.calls[0], job.adapter)) is None:
                return False
            self._writing[ticket] = job
        return True

    def _write(self, jobs: Sequence[_Job]) -> None:
        try:
            for batch in self.engine.generate([job.calls[0] for job in jobs], jobs[0].adapter):
                for index, reply in batch.items():
                    self._end(jobs[index], [reply])
        except InputError as error:
            # One caller's bad request must not fail the others.
            if len(jobs) == 1:
                self._end(jobs[0], error)
            for job in [job for job in jobs if job.outcome is None]:
                self._write([job])

    def _end(self, job: _Job, outcome: Sequence[Result] | BaseException) -> None:
        with self._changed:
            job.outcome = outcome if job.outcome is None else job.outcome
            self._changed.notify_all()
