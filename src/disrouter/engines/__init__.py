"""What turns prompts into replies: a model in this process, or a server."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from disrouter.types import Adapter, Probe, Reply, Request, Verdict


class Engine(Protocol):
    """Both methods yield finished batches, as results by position in their input."""

    def generate(
        self, requests: Sequence[Request], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Reply]]: ...

    def judge(
        self, probes: Sequence[Probe], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Verdict]]: ...
