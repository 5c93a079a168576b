"""What a server can keep of each request. These hold users' text, so each is off by default."""

import json
import os
import stat
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from disrouter.errors import InputError
from disrouter.serving.request import Answer, RouteRequest
from disrouter.tracking.traces import Tracer

_OWNER_ONLY = 0o600


@dataclass(frozen=True)
class Record:
    """A request that has ended, with its answer or its error."""

    id: str
    # When it started and ended, in nanoseconds.
    times: tuple[int, int]
    request: RouteRequest
    answer: Answer | None
    error: str | None
    cost: float

    @property
    def inputs(self) -> dict[str, Any]:
        """The question as the agents saw it, under the column names that `run` reads."""
        query = self.request.query_for_confidence
        return {
            "question": query.question,
            "context": query.context,
            "choices": query.choices or None,
        }

    @property
    def outputs(self) -> dict[str, Any]:
        """The route and the reply, under names that `run` does not take for a gold answer."""
        if self.answer is None:
            return {"error": self.error, "cost": self.cost}
        return {
            "model": self.answer.model,
            "path": self.answer.path,
            "confidences": self.answer.confidences,
            "cost": self.cost,
            "alpha": self.answer.alpha,
            "response": self.answer.text,
        }


Recorder = Callable[[Record], None]


class RequestLog:
    """A JSON Lines file, which only its owner can read. It may be moved away at any time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        try:
            self._append(b"")  # So that a bad path fails now.
        except OSError as error:
            raise InputError(
                f"Cannot keep a private log in {path} ({error.strerror}). Name a file of your own."
            ) from None

    def __call__(self, record: Record) -> None:
        started = datetime.fromtimestamp(record.times[0] / 1e9, UTC)
        line = {"id": record.id, "time": started.isoformat(timespec="milliseconds")}
        line |= record.inputs
        line |= record.outputs
        self._append(json.dumps(line).encode() + b"\n")

    def _append(self, line: bytes) -> None:
        """Writes the whole line, or none of it."""
        with self._lock, open(self.path, "a+b", buffering=0, opener=_open_privately) as file:
            before = os.fstat(file.fileno())
            if not stat.S_ISREG(before.st_mode):  # Such as a pipe, which is not ours to change.
                _write_all(file, line)
                return
            if stat.S_IMODE(before.st_mode) != _OWNER_ONLY:
                self.path.chmod(_OWNER_ONLY)
            if line and before.st_size and not _ends_with_a_newline(file):
                line = b"\n" + line
            try:
                _write_all(file, line)
            except OSError:
                file.truncate(before.st_size)
                raise


def traced(tracer: Tracer) -> Recorder:
    """A recorder that sends each request to MLflow, with a span for each member on its path."""

    def send(record: Record) -> None:
        spans = []
        if record.answer:
            path = record.answer.path
            for place, member in enumerate(path, 1):
                confidence = record.answer.confidences.get(member)
                spans.append((member, {"confidence": confidence, "answered": place == len(path)}))
        tracer.send(record.times, record.inputs, record.outputs, spans)

    return send


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, _OWNER_ONLY)


def _ends_with_a_newline(file: BinaryIO) -> bool:
    """It may not, if a process was killed as it wrote."""
    file.seek(-1, os.SEEK_END)
    return file.read(1) == b"\n"


def _write_all(file: BinaryIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]
