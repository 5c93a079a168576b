"""What a task declares: where its rows come from, its instruction and its grader."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, get_args

from disrouter.config import Data, TaskSettings
from disrouter.errors import InputError
from disrouter.grading import own_grader
from disrouter.tasks.hub_splits import HubSplit
from disrouter.types import Normaliser, PromptStyle, Query


@dataclass
class Rows:
    """A task's queries by split, before they are sampled."""

    test: list[Query] = field(default_factory=list)
    train: list[Query] = field(default_factory=list)
    calibration: list[Query] = field(default_factory=list)  # If empty, taken from `train`.
    scored_split: str = "test"  # The source's name for the split in `test`.
    shuffled: bool = False  # Whether some options are not in the source's order.


@dataclass(frozen=True)
class Task(ABC):
    """A source of questions, with its prompt and grader. Subclasses implement `read`."""

    name: str
    settings: TaskSettings = field(default_factory=TaskSettings)
    golds: bool = True  # False where a member's answers will stand in for the golds.

    synthetic: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.has_own_grader:
            own_grader(self.settings.grader)

    @abstractmethod
    def read(self, data: Data) -> Rows:
        """All of the task's rows. An out-of-domain task may skip its training rows."""

    def files(self, data: Data) -> list[Path]:
        """The local files that the rows come from, so that a cache can see them change."""
        own = [path for paths in self.settings.file.values() for path in paths]
        return own + [data.root / split.place for split in self._downloads() if data.root]

    def mirror(self, folder: Path, root: Path | None) -> bool:
        """Saves the task's hub splits in `folder`. Returns whether it has any."""
        splits = self._downloads()
        for split in splits:
            split.save(folder, root)
        return bool(splits)

    def _downloads(self) -> list[HubSplit]:
        return []

    @property
    def fitted_on(self) -> bool:
        return self.settings.domain != "out"

    @property
    def has_own_grader(self) -> bool:
        """Whether a user's function grades it, and not one of the ways to compare phrases."""
        return self.settings.grader not in ("", *get_args(Normaliser))

    def override(self, setting: str) -> str:
        """The command-line words that give this task a setting, for a message."""
        return f"+task.{self.name}.{setting}"

    def with_wording(self, queries: list[Query], style: PromptStyle) -> list[Query]:
        """The queries with this task's instruction, system prompt and grader; golds if wanted."""
        own = self.settings
        if own.instruction and style not in own.instruction:
            raise InputError(f"task.{self.name}.instruction has none for prompt={style}. Add it.")
        rule = "grader" if self.has_own_grader else "normaliser"
        changes = {"instruction": own.instruction.get(style), rule: own.grader}
        given: dict[str, Any] = {name: value for name, value in changes.items() if value}
        if own.system:  # A row of chat messages may have its own too.
            queries = [
                replace(q, system="\n\n".join(filter(None, (own.system, q.system))))
                for q in queries
            ]
        if not self.golds:
            given["golds"] = ()
        return [replace(query, **given) for query in queries] if given else queries
