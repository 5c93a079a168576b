"""Holds a budget when the traffic is unlike the calibration rows, by watching the running bill."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

# In multiples of the budget: the debt at which only the cheapest member answers, and the most
# that quiet times can save up.
_MOST_DEBT = 5
_MOST_CREDIT = 1000


class Pacer:
    """The running bill of one budget. Threads may share it."""

    def __init__(self, budget: float, dearest: float) -> None:
        self._budget, self._reserve = budget, max(dearest - budget, 0.0)
        self._lock, self._debt, self._reserved = threading.Lock(), 0.0, 0.0

    @contextmanager
    def query(self) -> Iterator[float]:
        """Yields the pressure to spend less, from 0 to 1. A query under way counts as dear."""
        with self._lock:
            pressure = (self._debt + self._reserved) / (_MOST_DEBT * self._budget)
            self._reserved += self._reserve
        try:
            yield min(max(round(pressure, 9), 0.0), 1.0)
        finally:
            with self._lock:
                self._reserved -= self._reserve

    def pay(self, cost: float) -> None:
        with self._lock:
            self._debt = max(self._debt + cost - self._budget, -_MOST_CREDIT * self._budget)
