"""A server's Prometheus metrics."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from disrouter.serving.bill import Bill
from disrouter.serving.request import Answer

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class _Shares:
    """A count for each member, and each one's share of their sum."""

    def __init__(self, counts: Counter, shares: Gauge) -> None:
        self._counts = counts
        self._shares = shares
        self._totals: dict[str, float] = defaultdict(float)
        self._lock = threading.Lock()

    def add(self, amounts: Mapping[str, float]) -> None:
        with self._lock:
            for member, amount in amounts.items():
                self._counts.labels(member).inc(amount)
                self._totals[member] += amount
            whole = sum(self._totals.values())
            for member, total in self._totals.items():
                self._shares.labels(member).set(total / whole)


class Metrics:
    """The counters of one server. None holds a user's text."""

    def __init__(self, members: Iterable[str]) -> None:
        registry = CollectorRegistry()
        self._registry = registry

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"disrouter_{name}", meaning, labels, registry=registry)

        def share(name: str, meaning: str) -> Gauge:
            return Gauge(f"disrouter_{name}_share", meaning, ["model"], registry=registry)

        self._requests = counter("requests", "Requests that ended", "endpoint")
        self._errors = counter("errors", "Requests that failed", "status")
        self._seconds = Histogram(
            "disrouter_request_seconds", "A request's latency", buckets=_SECONDS, registry=registry
        )
        self._cost = counter("cost", "The cost of the members' calls")
        self._dollars = counter("cost_usd", "Their dollars, where members have prices")
        self._tokens = counter("tokens", "The answering member's tokens", "direction")
        answers = counter("answers", "Queries that each member answered", "model")
        for member in members:
            answers.labels(member)
        self._answered = _Shares(answers, share("answer", "Its share so far"))
        expected = counter("expected_answers", "As on the calibration rows", "model")
        self._expected = _Shares(expected, share("expected", "As calibrated"))

    def count_request(self, endpoint: str, status: int, seconds: float, bill: Bill) -> None:
        self._cost.inc(bill.cost)
        self._dollars.inc(bill.cost_usd or 0)
        self._requests.labels(endpoint).inc()
        self._seconds.observe(seconds)
        if status >= 400:
            self._errors.labels(status).inc()

    def count_answer(self, answer: Answer, expected_shares: Mapping[str, float]) -> None:
        """`expected_shares` has each member's share of the calibration rows, at its setting."""
        self._tokens.labels("in").inc(answer.prompt_tokens)
        self._tokens.labels("out").inc(answer.new_tokens)
        self._answered.add({answer.model: 1})
        self._expected.add(expected_shares)

    def text(self) -> bytes:
        return generate_latest(self._registry)
