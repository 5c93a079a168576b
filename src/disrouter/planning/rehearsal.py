"""Walks a run's own stages with stand-ins that note missing work instead of doing it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import pandas as pd

from disrouter.agents.model import Call, Compute, StoredModel, Values
from disrouter.agents.prompts import answering
from disrouter.benchmarks.splits import Splits
from disrouter.config import Settings
from disrouter.engines import hardware
from disrouter.engines.identity import ModelIdentity
from disrouter.errors import InputError
from disrouter.evaluation.recording import Recorder
from disrouter.progress import log
from disrouter.store.adapters import Manifest, open_adapter
from disrouter.store.timings import Timing
from disrouter.training.labels import Label, label
from disrouter.training.trainer import Observer, Trainer
from disrouter.types import Adapter, Finish, Method, Reply, Request, Verdict

_REPLY = vars(Reply("", Finish.END, 0, 0))
# An agent that answers everything needs the most replies.
_VERDICT = vars(Verdict(1.0, 0))
_UNTRAINED = Path("untrained")


@dataclass
class Pending:
    """The pool's missing work, by member. `bounded` says that the run may make fewer calls."""

    work: list[tuple[str, Timing]] = field(default_factory=list)
    bounded: bool = False
    # Members with one model share their calls and adapters.
    noted: set[int] = field(default_factory=set)

    def is_new(self, *parts: object) -> bool:
        before = len(self.noted)
        self.noted.add(hash(parts))
        return len(self.noted) > before


class RehearsedModel(StoredModel):
    def __init__(self, pending: Pending, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.pending = pending
        # Whether some base answers are unwritten, and whether calls are being made from such.
        self.answers_missing = self.guessing = False
        self._has_replies = self.store.replies.has(self.identity.name)

    def _place(self) -> tuple[str, str]:
        """A GPU's run can be planned on a machine that has none."""
        if self.settings.device == "cuda" and hardware.resolve_device("auto") == "cpu":
            return "cuda", "bfloat16" if self.settings.dtype == "auto" else self.settings.dtype
        return super()._place()

    def _identify(self) -> ModelIdentity:
        try:
            return super()._identify()
        except InputError as error:
            if not self.member.parameters or self.member.adapter:
                raise
            log.warning("%s The plan goes by its `parameters`, with nothing stored.", error)
            return ModelIdentity(self.member.model, "", {})

    def _keep(self, key: str, table: pd.DataFrame) -> None:
        """A table may hold stand-ins, so none is kept."""

    def _through_store(
        self, stage: str, calls: Sequence[Call], adapter: Adapter | None, compute: Compute
    ) -> list[Values]:
        found: dict[Call, Values] = {}
        untrained = adapter is not None and adapter.path == _UNTRAINED
        if self._has_replies and not untrained and not self.guessing:
            by_key = dict(zip(self._keys(calls, adapter), calls, strict=True))
            found = {by_key[key]: value for key, value in self._stored(by_key, adapter).items()}
        missing = [call for call in calls if call not in found]
        if not missing:
            return [found[call] for call in calls]
        writes = isinstance(missing[0], Request)
        self.answers_missing |= writes and adapter is None
        self.pending.bounded |= self.guessing
        own = adapter and adapter.digest
        # A guessed call stands for one that may differ from every other.
        if new := [c for c in missing if self.guessing or self.pending.is_new(self.key, own, c)]:
            kind = "replies" if writes else "verdicts"
            self.pending.work.append((self.name, self.timing(kind, new, adapted=bool(own))))
        return [found.get(call, _REPLY if writes else _VERDICT) for call in calls]


class RehearsedTrainer(Trainer):
    model: RehearsedModel

    def __init__(self, model: RehearsedModel, splits: Splits, settings: Settings) -> None:
        # Nothing is trained, so nothing is reported.
        super().__init__(model, splits, settings, cast(Observer, None))

    @cached_property
    def labels(self) -> list[Label]:
        return label(self.labeller, self.splits.train, self.settings)

    def _reported(
        self, key: str, folder: Path, method: Method, start: Adapter | None
    ) -> tuple[Adapter, Manifest]:
        if folder.exists():
            return open_adapter(folder)
        model, settings = self.model, self.settings
        if model.pending.is_new(key):
            limit = settings.generation.limit(settings.prompt)
            asked = [Request(answering(q, settings.prompt), limit) for q in self.splits.train]
            model.pending.work.append((model.name, model.timing(method, asked)))
        manifest = Manifest(method, "", "", settings.prompt, settings.lora.layers, {}, [], [], 0, 0)
        return Adapter(_UNTRAINED, key), manifest


class Rehearsal(Recorder):
    model: RehearsedModel

    def _agent_of(self, method: Method, every_answer: bool) -> None:
        before = len(self.model.pending.work)
        super()._agent_of(method, every_answer)
        kinds = {work.kind for _, work in self.model.pending.work[before:]}
        decides = method != "calibrated" and not every_answer and not self._sample.all()
        self.model.pending.bounded |= decides and {"verdicts", "replies"} <= kinds

    def _check_own_answers(self) -> None:
        self.model.guessing = self.model.answers_missing
        super()._check_own_answers()
