"""A pool member behind the store: a call is made once, and weights load only when one must be."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from disrouter.agents.work import Work
from disrouter.config import EngineSettings, Member
from disrouter.engines import Engine, hardware
from disrouter.engines.identity import ModelIdentity, count_parameters, identify
from disrouter.engines.stopping import STOP_RULE
from disrouter.hashing import digest
from disrouter.progress import log, progress
from disrouter.store import Store
from disrouter.types import Adapter, Finish, Probe, Reply, Request, Verdict

if TYPE_CHECKING:
    from disrouter.engines.local import LocalEngine


class StoredModel:
    def __init__(
        self,
        name: str,
        member: Member,
        settings: EngineSettings,
        store: Store,
        work: Work,
        keep_states: bool = False,
    ) -> None:
        self.name, self.member, self.settings = name, member, settings
        self.store, self.work, self.keep_states = store, work, keep_states
        self.device = hardware.resolve_device(settings.device)
        self.dtype = hardware.resolve_dtype(settings.dtype, self.device)
        if member.server:
            self.identity = ModelIdentity(member.model, member.revision or "", {})
            self.key = digest(self.identity.key, member.server.url.rstrip("/"), STOP_RULE)
        else:
            self.identity = identify(member.model, member.revision)
            self.key = digest(self.identity.key, self.dtype, settings.max_prompt_tokens, STOP_RULE)
        self._local: LocalEngine | None = None

    @cached_property
    def parameters(self) -> float:
        """NaN for a served model whose size the pool does not give."""
        if self.member.parameters or self.member.server:
            return self.member.parameters or math.nan
        return count_parameters(self.identity)

    @property
    def precision(self) -> str:
        return "served" if self.member.server else f"{self.dtype} on {self.device}"

    @property
    def engine(self) -> Engine:
        return self._remote if self.member.server else self.local

    @cached_property
    def _remote(self) -> Engine:
        from disrouter.engines.server import ServerEngine

        return ServerEngine(self.name, self.member)

    @property
    def local(self) -> "LocalEngine":
        if self._local is None:
            from disrouter.engines.local import LocalEngine

            log.info("Loading %s on %s in %s", self.identity.name, self.device, self.dtype)
            states = self.store.states_dir(digest(self.identity.key, self.dtype))
            self._local = LocalEngine.load(
                self.identity,
                self.device,
                self.dtype,
                max_prompt_tokens=self.settings.max_prompt_tokens,
                batch_tokens=self.settings.batch_tokens,
                states_dir=states if self.keep_states else None,
            )
            self.work.models_loaded += 1
        return self._local

    def unload(self) -> None:
        if self._local is not None:
            self._local = None
            gc.collect()
            hardware.release_memory()

    def generate(
        self, stage: str, requests: Sequence[Request], adapter: Adapter | None = None
    ) -> list[Reply]:
        values = self._through_store(
            stage, requests, adapter, lambda missing: self.engine.generate(missing, adapter)
        )
        return [Reply(**{**value, "finish": Finish(value["finish"])}) for value in values]

    def judge(
        self, stage: str, probes: Sequence[Probe], adapter: Adapter | None = None
    ) -> list[Verdict]:
        values = self._through_store(
            stage, probes, adapter, lambda missing: self.engine.judge(missing, adapter)
        )
        return [Verdict(**value) for value in values]

    def _through_store(
        self,
        stage: str,
        calls: Sequence[Request] | Sequence[Probe],
        adapter: Adapter | None,
        compute: Callable[[list[Any]], Iterator[Mapping[int, Reply | Verdict]]],
    ) -> list[dict[str, Any]]:
        stage = f"{self.name}: {stage}"
        keys = [digest(self.key, adapter and adapter.digest, call) for call in calls]
        by_key = dict(zip(keys, calls, strict=True))
        found = self.store.replies.get(keys)
        missing = [key for key in by_key if key not in found]
        if missing:
            with self.store.lock(digest(keys), stage):
                found |= self.store.replies.get(missing)
                missing = [key for key in missing if key not in found]
                self._compute(stage, missing, [by_key[key] for key in missing], compute)
            found |= self.store.replies.get(missing)
        self.work.stored_calls += len(by_key) - len(missing)
        return [found[key] for key in keys]

    def _compute(
        self,
        stage: str,
        keys: list[str],
        calls: list[Any],
        compute: Callable[[list[Any]], Iterator[Mapping[int, Reply | Verdict]]],
    ) -> None:
        if not calls:
            return
        log.info("%s, %d calls", stage, len(calls))
        # Long prompts go first, so a count of calls would overstate the time left.
        sizes = [len(call.prompt.text) + 200 for call in calls]
        with progress(stage, sum(sizes)) as advance:
            for batch in compute(calls):
                values = {keys[index]: vars(result) for index, result in batch.items()}
                self.store.replies.put(self.identity.name, values)
                self.work.model_calls += len(batch)
                advance(sum(sizes[index] for index in batch))
