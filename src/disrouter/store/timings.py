"""How long this store's work took, from which `disrouter plan` estimates the rest."""

from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError


class Timing(BaseModel):
    """The size and duration of one piece of work on a model."""

    kind: str  # "replies", "verdicts" or a trained agent's name.
    device: str
    model: str
    parameters: float | None
    calls: int = 0
    prompts: int = 0  # Distinct prompts.
    characters: int = 0  # In the distinct prompts.
    read: float = 0  # Tokens.
    written: float = 0  # Tokens.
    limit: int = 0  # The most tokens that any call could write.
    seconds: float = 0


class Timings:
    """An append-only log of timings, as JSON Lines."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, timing: Timing) -> None:
        self.path.parent.mkdir(exist_ok=True)
        with FileLock(f"{self.path}.lock"), self.path.open("a", encoding="utf-8") as file:
            file.write(f"{timing.model_dump_json()}\n")

    def read(self) -> list[Timing]:
        if not self.path.exists():
            return []
        timings = []
        for line in self.path.read_bytes().splitlines():
            with suppress(ValidationError):  # A line that a kill cut short.
                timings.append(Timing.model_validate_json(line))
        return timings
