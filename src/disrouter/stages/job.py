"""What every stage of a job works with."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from disrouter.artifacts.job import clear_outputs
from disrouter.config import Settings
from disrouter.engines.judge import Judge
from disrouter.engines.stats import RunStats
from disrouter.invocation import Invocation
from disrouter.stages.adapter_training import Executor
from disrouter.stages.member import PoolMember
from disrouter.store import Store
from disrouter.support.files import PARTIAL_PREFIX
from disrouter.tracking.connection import USUAL_EXPERIMENT, Connection
from disrouter.tracking.registry import Registry
from disrouter.tracking.tracker import Tracker


@dataclass(frozen=True)
class MemberWork:
    """What a cluster's worker did for one member, and in which precision."""

    stats: RunStats
    dtype: str
    precision: str


@dataclass
class Job:
    """One job's settings and output folder, with the store and tracking, each opened on use."""

    settings: Settings
    folder: Path
    invocation: Invocation
    stats: RunStats = field(default_factory=RunStats)
    # For open-ended tasks. It stays in memory from member to member.
    judge: Judge | None = None
    # Whether other jobs of its sweep run at once on this machine, and share its GPUs.
    takes_turns: bool = False
    # By member: the work that a cluster has done for this job.
    done_elsewhere: dict[str, MemberWork] = field(default_factory=dict)

    @cached_property
    def store(self) -> Store:
        return Store(self.settings.store.dir)

    @cached_property
    def connection(self) -> Connection:
        return Connection(self.settings.tracking.uri, reached=self.invocation.in_sweep)

    @cached_property
    def tracker(self) -> Tracker:
        chosen = self.connection.chosen_experiment(self.settings.tracking.experiment)
        return Tracker(self.connection, chosen or USUAL_EXPERIMENT, self.settings, self.invocation)

    @cached_property
    def registry(self) -> Registry:
        tracker = self.tracker
        name = self.invocation.run_name()
        return Registry(self.connection, tracker.experiment, name, tracker.training_id)

    @cached_property
    def executor(self) -> Executor:
        """What does the work that the store lacks. `plan` puts a `DryRun` in its place."""
        return Executor(open_registry=lambda: self.registry)

    @contextmanager
    def loaded(self, member: PoolMember) -> Iterator[None]:
        """Lets a member's model load if a call needs it, and unloads it afterwards."""
        engine = member.model.engine
        on_gpu = engine.can_train and engine.device == "cuda"
        with ExitStack() as held:
            if self.takes_turns and on_gpu:
                held.enter_context(self.store.lock("gpu", member.name))
            try:
                yield
            finally:
                engine.unload()
                if self.takes_turns and self.judge:
                    self.judge.model.engine.unload()

    def take_over(self, work: dict[str, MemberWork]) -> None:
        """Counts a cluster's work as this job's, and has the job look it up in the same dtype."""
        self.done_elsewhere = work
        for done in work.values():
            self.stats.add(done.stats)
        engine = self.settings.engine
        # This machine may have no GPU, and so choose another dtype.
        device = "cpu" if engine.device == "cpu" else "auto"
        engine = engine.model_copy(update={"dtype": done.dtype, "device": device})
        self.settings = self.settings.model_copy(update={"engine": engine})

    @contextmanager
    def new_outputs(self) -> Iterator[Path]:
        """A folder for the job's files. They replace an earlier job's only once all are written."""
        with TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=self.folder) as scratch:
            yield Path(scratch)
            clear_outputs(self.folder, spared=self.settings.table)
            for path in Path(scratch).iterdir():
                path.replace(self.folder / path.name)

    def count_judge_calls(self) -> None:
        if self.judge:
            self.stats.judge_calls += self.judge.model.stats.model_calls
            self.judge.model.stats.model_calls = 0

    def write_stats(self) -> None:
        self.count_judge_calls()
        (self.folder / "work.json").write_text(json.dumps(self.stats.as_dict(), indent=2))
