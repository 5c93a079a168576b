"""Shares one model in memory among the threads that serve requests."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from disrouter.engines.base import Engine, OpenBatch, in_order
from disrouter.errors import AbandonedError, InputError
from disrouter.types import Adapter, Call, Probe, Result


@dataclass(eq=False)
class _Order:
    """What a thread wants of the model: one reply, or all of one query's verdicts."""

    calls: Sequence[Any]
    adapter: Adapter | None
    # Is set when its caller stops waiting.
    gone: threading.Event
    # It ends with one of these.
    results: Sequence[Result] = field(default_factory=list)
    error: BaseException | None = None

    @property
    def is_done(self) -> bool:
        return bool(self.results or self.error)

    @property
    def is_for_verdicts(self) -> bool:
        return isinstance(self.calls[0], Probe)


class Scheduler:
    """A queue of calls to one engine, which batches the replies of concurrent requests.

    It has no thread of its own: one waiting thread leads, and works for all until its own calls are
    done. Verdicts are read a query at a time, so a route never depends on who else is asking.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._changed = threading.Condition()
        self._has_leader = False
        self._arrived: list[_Order] = []
        # Only the leading thread touches these. Those being written are by their batch's ticket.
        self._waiting: list[_Order] = []
        self._writing: dict[int, _Order] = {}
        self._batch: OpenBatch | None = engine.open_batch()

    def run(
        self, calls: Sequence[Call], adapter: Adapter | None, gone: threading.Event
    ) -> list[Result]:
        """The calls' results. They are all requests, or all probes."""
        if isinstance(calls[0], Probe):
            orders = [_Order(calls, adapter, gone)]
        else:
            orders = [_Order([call], adapter, gone) for call in calls]
        with self._changed:
            self._arrived += orders
            self._changed.wait_for(lambda: _are_done(orders) or not self._has_leader)
            leads = not _are_done(orders)
            if leads:
                self._has_leader = True
        if leads:
            self._lead(orders)
        results: list[Result] = []
        for order in orders:
            if order.error:
                raise order.error
            results += order.results
        return results

    def _lead(self, orders: Sequence[_Order]) -> None:
        """Works on everyone's orders until these are done."""
        try:
            while not _are_done(orders):
                self._step()
        except BaseException as error:
            self._fail_all(error)
            raise
        finally:
            if self._batch and not self._writing:
                self._batch.pause()
            with self._changed:
                self._has_leader = False
                self._changed.notify_all()

    def _step(self) -> None:
        """Starts the orders that there is room for, and then writes a little, or a whole batch."""
        with self._changed:
            self._waiting += self._arrived
            self._arrived = []
        # Verdicts first, and then replies in the order that they came.
        for order in sorted(self._waiting, key=lambda order: not order.is_for_verdicts):
            try:
                if not self._start(order):
                    break
            except (InputError, AbandonedError) as error:
                self._end(order, error=error)
        started = set(self._writing.values())
        self._waiting = [o for o in self._waiting if not o.is_done and o not in started]
        if self._batch and self._writing:
            for ticket, reply in self._batch.step().items():
                self._end(self._writing.pop(ticket), [reply])
        elif self._waiting:
            adapter = self._waiting[0].adapter
            self._write_whole([order for order in self._waiting if order.adapter == adapter])

    def _start(self, order: _Order) -> bool:
        """False if the open batch has no room for it yet."""
        if order.is_done:
            return True
        if order.gone.is_set():
            raise AbandonedError
        if order.is_for_verdicts:
            if self._batch:
                self._batch.pause()
            self._end(order, in_order(self.engine.verdicts(order.calls, order.adapter)))
        elif self._batch:
            ticket = self._batch.admit(order.calls[0], order.adapter)
            if ticket is None:
                return False
            self._writing[ticket] = order
        return True

    def _write_whole(self, orders: Sequence[_Order]) -> None:
        """For an engine with no open batch."""
        requests = [order.calls[0] for order in orders]
        try:
            for batch in self.engine.generate(requests, orders[0].adapter):
                for index, reply in batch.items():
                    self._end(orders[index], [reply])
        except InputError as error:
            if len(orders) == 1:
                self._end(orders[0], error=error)
            # One caller's bad request must not fail the others.
            for order in orders:
                if not order.is_done:
                    self._write_whole([order])

    def _fail_all(self, error: BaseException) -> None:
        for order in self._waiting + list(self._writing.values()):
            self._end(order, error=error)
        self._waiting = []
        self._writing = {}
        if self._batch:
            self._batch.pause()
            self._batch = self.engine.open_batch()

    def _end(
        self, order: _Order, results: Sequence[Result] = (), error: BaseException | None = None
    ) -> None:
        with self._changed:
            if not order.is_done:
                order.results = results
                order.error = error
            self._changed.notify_all()


def _are_done(orders: Sequence[_Order]) -> bool:
    return all(order.is_done for order in orders)
