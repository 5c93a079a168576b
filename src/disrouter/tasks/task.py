"""What a task declares: where its rows come from, its instruction and its grader."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, get_args

from disrouter.config import Data, TaskSettings
from disrouter.errors import InputError
from disrouter.grading import load_grader
from disrouter.tasks.hub_splits import HubSplit
from disrouter.types import Normaliser, PromptStyle, Query


@dataclass
class Rows:
    """A task's queries by split, before they are sampled."""

    test: list[Query] = field(default_factory=list)
    train: list[Query] = field(default_factory=list)
    calibration: list[Query] = field(default_factory=list)  # If empty, taken from `train`.
    scored_split: str = "test"  # The data set's name for the split in `test`.
    shuffled: bool = False  # Whether some options are not in the data set's order.


@dataclass(frozen=True)
class Task(ABC):
    """A set of questions, with its prompt and grader. Subclasses implement `read`."""

    name: str
    settings: TaskSettings = field(default_factory=TaskSettings)
    golds: bool = True  # False where a member's answers will stand in for the golds.

    synthetic: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.has_user_grader:
            load_grader(self.settings.grader)

    @abstractmethod
    def read(self, data: Data) -> Rows:
        """All of the task's rows. An out-of-domain task may skip its training rows."""

    def files(self, data: Data) -> list[Path]:
        """The local files that the rows come from, so that a cache can see them change."""
        files: list[Path] = []
        for paths in self.settings.file.values():
            files += paths
        if data.root:
            files += [data.root / split.place for split in self._downloads()]
        return files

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
    def has_user_grader(self) -> bool:
        """Whether a user's function grades it, and not one of the ways to compare phrases."""
        return self.settings.grader not in ("", *get_args(Normaliser))

    def override(self, setting: str) -> str:
        """The command-line words that give this task a setting, for a message."""
        return f"+task.{self.name}.{setting}"

    def with_wording(self, queries: list[Query], style: PromptStyle) -> list[Query]:
        """The queries with this task's instruction, system prompt and grader; golds if wanted."""
        settings = self.settings
        if settings.instruction and style not in settings.instruction:
            raise InputError(f"task.{self.name}.instruction has none for prompt={style}. Add it.")
        changes: dict[str, Any] = {}
        if settings.instruction.get(style):
            changes["instruction"] = settings.instruction[style]
        if self.has_user_grader:
            changes["grader"] = settings.grader
        elif settings.grader:
            changes["normaliser"] = settings.grader
        if not self.golds:
            changes["golds"] = ()
        if changes:
            queries = [replace(query, **changes) for query in queries]
        if settings.system:
            queries = [_with_system(query, settings.system) for query in queries]
        return queries


def _with_system(query: Query, system: str) -> Query:
    """The query with the task's system prompt, ahead of any that its row's messages gave it."""
    if query.system:
        system = f"{system}\n\n{query.system}"
    return replace(query, system=system)
