"""What a server can keep of each request. These hold users' text, so each is off by default."""

import json
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from disrouter.serving.answer import Answer
from disrouter.serving.request import RouteRequest
from disrouter.tracking.traces import Tracer


@dataclass(frozen=True)
class Record:
    """A request that has ended, with its answer or its error. Times are in nanoseconds."""

    id: str
    started: int
    ended: int
    request: RouteRequest
    answer: Answer | None
    error: str | None

    @property
    def question(self) -> dict[str, Any]:
        """As the agents saw it, under the column names that `run` reads."""
        query = self.request.query_for_confidence
        return {
            "question": query.question,
            "context": query.context,
            "choices": query.choices or None,
        }

    @property
    def outcome(self) -> dict[str, Any]:
        """Under names that `run` does not take for a gold answer."""
        if (answer := self.answer) is None:
            return {"error": self.error}
        kept = {
            name: vars(answer)[name] for name in ("model", "path", "confidences", "cost", "alpha")
        }
        return kept | {"response": answer.text}


Recorder = Callable[[Record], None]


class RequestLog:
    """A JSON Lines file, which only its owner can read. It may be moved away at any time."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self._append("")  # So that a bad path fails now.

    def __call__(self, record: Record) -> None:
        when = datetime.fromtimestamp(record.started / 1e9, UTC).isoformat(timespec="milliseconds")
        line = {"id": record.id, "time": when} | record.question | record.outcome
        self._append(json.dumps(line) + "\n")

    def _append(self, text: str) -> None:
        def private(path: str, flags: int) -> int:
            return os.open(path, flags, 0o600)

        with self._lock, open(self.path, "a", encoding="utf-8", opener=private) as file:
            file.write(text)


def traced(tracer: Tracer) -> Recorder:
    def send(record: Record) -> None:
        path, said = record.outcome.get("path", []), record.outcome.get("confidences", {})
        stops = [
            (member, {"confidence": said.get(member), "answered": stop == len(path)})
            for stop, member in enumerate(path, 1)
        ]
        tracer.send((record.started, record.ended), record.question, record.outcome, stops)

    return send
