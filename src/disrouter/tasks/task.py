"""What a task declares: where its rows come from, its instruction and its grader."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, get_args

from disrouter.config import Data, TaskSettings
from disrouter.errors import InputError
from disrouter.grading import own_grader
from disrouter.types import Normaliser, PromptStyle, Query


@dataclass
class Rows:
    """Without `calibration` rows, some of `train` are set aside."""

    test: list[Query] = field(default_factory=list)
    train: list[Query] = field(default_factory=list)
    calibration: list[Query] = field(default_factory=list)
    scored_split: str = "test"


@dataclass(frozen=True)
class Task(ABC):
    name: str
    settings: TaskSettings = field(default_factory=TaskSettings)

    synthetic: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if (grader := self.settings.grader) and grader not in get_args(Normaliser):
            own_grader(grader)

    @abstractmethod
    def read(self, data: Data) -> Rows:
        """All of its rows. Out of domain, it need not read those to train on."""

    def files(self, data: Data) -> list[Path]:
        """Those whose change would change the rows."""
        return []

    def mirror(self, folder: Path, root: Path | None) -> bool:
        """Saves what it would download, and says whether there is any such thing."""
        return False

    @property
    def fitted_on(self) -> bool:
        return self.settings.domain != "out"

    def worded(self, queries: list[Query], style: PromptStyle) -> list[Query]:
        """The queries with this task's instruction, system prompt and grader."""
        own = self.settings
        if own.instruction and style not in own.instruction:
            raise InputError(f"task.{self.name}.instruction has none for prompt={style}. Add it.")
        rule = "normaliser" if own.grader in get_args(Normaliser) else "grader"
        changes = {
            "instruction": own.instruction.get(style),
            "system": own.system,
            rule: own.grader,
        }
        given: dict[str, Any] = {name: value for name, value in changes.items() if value}
        return [replace(query, **given) for query in queries] if given else queries
