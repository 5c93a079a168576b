"""How long this store's work took, from which `disrouter plan` estimates the rest."""

from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError


class Timing(BaseModel):
    """`kind` is `replies`, `verdicts` or a trained agent's name. Lengths are in tokens."""

    kind: str
    device: str
    model: str
    parameters: float | None
    calls: int = 0
    # Of the distinct prompts.
    prompts: int = 0
    characters: int = 0
    read: float = 0
    written: float = 0
    limit: int = 0
    seconds: float = 0


class Timings:
    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, timing: Timing) -> None:
        self.path.parent.mkdir(exist_ok=True)
        with FileLock(f"{self.path}.lock"), self.path.open("a", encoding="utf-8") as file:
            file.write(f"{timing.model_dump_json()}\n")

    def read(self) -> list[Timing]:
        found = []
        for line in self.path.read_bytes().splitlines() if self.path.exists() else []:
            with suppress(ValidationError):  # A line that a kill cut short.
                found.append(Timing.model_validate_json(line))
        return found
