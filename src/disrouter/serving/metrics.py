"""A server's Prometheus metrics."""

import threading
from collections import Counter as Tally
from collections.abc import Iterable, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from disrouter.serving.answer import Answer

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """The counters of one server. None holds a user's text."""

    def __init__(self, members: Iterable[str]) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"disrouter_{name}", meaning, labels, registry=registry)

        def share(name: str, meaning: str) -> Gauge:
            return Gauge(f"disrouter_{name}_share", meaning, ["model"], registry=registry)

        self._requests = counter("requests", "Requests that ended", "endpoint")
        self._errors = counter("errors", "Requests that failed", "status")
        self._seconds = Histogram(
            "disrouter_request_seconds", "A request's latency", buckets=_SECONDS, registry=registry
        )
        self._cost = counter("cost", "The cost of the answers")
        self._dollars = counter("cost_usd", "Their dollars, where members have prices")
        self._tokens = counter("tokens", "The answering member's tokens", "direction")
        self._answers = counter("answers", "Queries that each member answered", "model")
        self._expected = counter("expected_answers", "As on the calibration rows", "model")
        self._shares = share("answer", "Its share so far"), share("expected", "As calibrated")
        self._lock, self._totals = threading.Lock(), (Tally[str](), Tally[str]())
        for member in members:
            self._answers.labels(member)

    def request(self, endpoint: str, status: int, seconds: float) -> None:
        self._requests.labels(endpoint).inc()
        self._seconds.observe(seconds)
        if status >= 400:
            self._errors.labels(status).inc()

    def answer(self, answer: Answer, expected: Mapping[str, float]) -> None:
        """`expected` has each member's share of the calibration rows, at its setting."""
        self._cost.inc(answer.cost)
        self._dollars.inc(answer.cost_usd or 0)
        self._tokens.labels("in").inc(answer.prompt_tokens)
        self._tokens.labels("out").inc(answer.new_tokens)
        series = (self._answers, self._expected), self._shares, self._totals
        with self._lock:
            for added, counter, gauge, total in zip(
                ({answer.model: 1}, expected), *series, strict=True
            ):
                for member, amount in added.items():
                    counter.labels(member).inc(amount)
                total.update(added)
                for member, amount in total.items():
                    gauge.labels(member).set(amount / total.total())

    def text(self) -> bytes:
        return generate_latest(self._registry)
