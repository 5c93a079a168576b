"""What does a job's missing work: model calls, and the training of adapters."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from disrouter.engines.executor import CallExecutor
from disrouter.pool.adapter_training import AdapterTraining
from disrouter.pool.member import TrainedAdapter
from disrouter.progress import log
from disrouter.store.adapters import Manifest, open_adapter
from disrouter.types import Adapter


class TrainingLog(Protocol):
    """Where one training's curves go."""

    def step(self, step: int, metrics: dict[str, float]) -> None: ...

    def finish(self, adapter: Adapter, manifest: Manifest) -> None: ...


class Tracker(Protocol):
    """Opens a log for each training."""

    def training(self, facts: dict[str, Any]) -> AbstractContextManager[TrainingLog]: ...


class Executor(CallExecutor):
    """The executor of a real job. `DryRun` is the one that only counts."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker

    def train(self, training: AdapterTraining) -> TrainedAdapter:
        with training.model.store.lock(training.key, training.stage):
            if training.folder.exists():  # Another job has just trained it.
                return TrainedAdapter(*open_adapter(training.folder))
            log.info("%s", training.stage)
            with self.tracker.training(training.facts) as curves:
                trained = training.run(curves.step)
                curves.finish(*trained)
        return trained
