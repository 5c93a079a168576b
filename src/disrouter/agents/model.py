"""A pool member behind the store: a call is made once, and weights load only when one must be."""

import gc
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from disrouter.agents.work import Work
from disrouter.config import EngineSettings, Member
from disrouter.engines import Engine, hardware
from disrouter.engines.identity import ModelIdentity, count_parameters, identify
from disrouter.engines.stopping import STOP_RULE, outlasts_rule_one
from disrouter.hashing import digest
from disrouter.progress import log, progress
from disrouter.store import Store
from disrouter.store.timings import Timing
from disrouter.types import Adapter, Finish, Probe, Reply, Request, Verdict

if TYPE_CHECKING:
    from disrouter.engines.local import LocalEngine

Call = Request | Probe
Values = dict[str, Any]
Compute = Callable[[list[Any]], Iterator[Mapping[int, Reply | Verdict]]]
# What a request's key held under the first stop rule.
_FIRST_FIELDS = ("prompt", "max_new_tokens", "temperature", "seed", "sample")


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
        self.device, self.dtype = self._place()
        self.identity = self._identify()
        self.key = self._key_under(STOP_RULE)
        # For what no stop rule can change, such as a verdict.
        self.lasting_key = self._key_under(1)
        self._local: LocalEngine | None = None

    def _place(self) -> tuple[str, str]:
        device = hardware.resolve_device(self.settings.device)
        return device, hardware.resolve_dtype(self.settings.dtype, device)

    def _identify(self) -> ModelIdentity:
        if self.member.server:
            return ModelIdentity(self.member.model, self.member.revision or "", {})
        return identify(self.member.model, self.member.revision)

    def _key_under(self, rule: int) -> str:
        if self.member.server:
            return digest(self.identity.key, self.member.server.url.rstrip("/"), rule)
        return digest(self.identity.key, self.dtype, self.settings.max_prompt_tokens, rule)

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
        return list(map(_reply, values))

    def judge(
        self, stage: str, probes: Sequence[Probe], adapter: Adapter | None = None
    ) -> list[Verdict]:
        values = self._through_store(
            stage, probes, adapter, lambda missing: self.engine.judge(missing, adapter)
        )
        return [Verdict(**value) for value in values]

    def graded(self, parts: Sequence[Any], build: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """The table that `build` makes from this model's calls, which `parts` must determine."""
        key, work = digest(self.key, self.member.parameters, *parts), self.work
        table = self.store.graded.get(self.identity.name, key)
        if table is not None:
            work.stored_calls += table.attrs["calls"]
            return table
        before = work.model_calls + work.stored_calls
        table = build()
        table.attrs["calls"] = work.model_calls + work.stored_calls - before
        self._keep(key, table)
        return table

    def _keep(self, key: str, table: pd.DataFrame) -> None:
        self.store.graded.put(self.identity.name, key, table)

    def timing(self, kind: str, calls: Sequence[Call] = (), **measured: Any) -> Timing:
        server, texts = self.member.server, {call.prompt.text for call in calls}
        device = (
            digest(server.url) if server else f"{hardware.device_name(self.device)}, {self.dtype}"
        )
        return Timing(
            kind=kind,
            device=device,
            model=self.identity.name,
            parameters=None if math.isnan(self.parameters) else self.parameters,
            calls=len(calls),
            prompts=len(texts),
            characters=sum(map(len, texts)),
            limit=getattr(calls[0], "max_new_tokens", 0) if calls else 0,
            **measured,
        )

    def _keys(self, calls: Sequence[Call], adapter: Adapter | None) -> list[str]:
        own = adapter and adapter.digest
        return [
            digest(self.key if isinstance(call, Request) else self.lasting_key, own, call)
            for call in calls
        ]

    def _stored(self, calls: Mapping[str, Call], adapter: Adapter | None) -> dict[str, Values]:
        """By key. Replies stored under the first stop rule serve wherever today's would agree."""
        found, own = self.store.replies.get(list(calls)), adapter and adapter.digest
        earlier = {
            digest(self.lasting_key, own, {name: vars(call)[name] for name in _FIRST_FIELDS}): key
            for key, call in calls.items()
            if key not in found and isinstance(call, Request)
        }
        for key, value in self.store.replies.get(list(earlier)).items():
            if outlasts_rule_one(_reply(value)):
                found[earlier[key]] = value
        return found

    def _through_store(
        self, stage: str, calls: Sequence[Call], adapter: Adapter | None, compute: Compute
    ) -> list[Values]:
        stage, keys = f"{self.name}: {stage}", self._keys(calls, adapter)
        by_key = dict(zip(keys, calls, strict=True))
        found = self._stored(by_key, adapter)
        missing = [key for key in by_key if key not in found]
        if missing:
            with self.store.lock(digest(keys), stage):
                found |= self.store.replies.get(missing)
                missing = [key for key in missing if key not in found]
                self._compute(stage, missing, [by_key[key] for key in missing], compute, adapter)
            found |= self.store.replies.get(missing)
        self.work.stored_calls += len(by_key) - len(missing)
        return [found[key] for key in keys]

    def _compute(
        self,
        stage: str,
        keys: list[str],
        calls: list[Call],
        compute: Compute,
        adapter: Adapter | None,
    ) -> None:
        if not calls:
            return
        log.info("%s, %d calls", stage, len(calls))
        # Long prompts go first, so a count of calls would overstate the time left.
        sizes = [len(call.prompt.text) + 200 for call in calls]
        batches = compute(calls)  # Loads the model, which is not timed.
        started, written = time.monotonic(), 0
        read: dict[str, int] = {}
        with progress(stage, sum(sizes)) as advance:
            for batch in batches:
                values = {keys[index]: vars(result) for index, result in batch.items()}
                self.store.replies.put(self.identity.name, values)
                self.work.model_calls += len(batch)
                advance(sum(sizes[index] for index in batch))
                read |= {calls[i].prompt.text: result.prompt_tokens for i, result in batch.items()}
                written += sum(value.get("new_tokens", 0) for value in values.values())
        kind = "replies" if isinstance(calls[0], Request) else "verdicts"
        measured = {"read": sum(read.values()), "written": written, "adapted": bool(adapter)}
        seconds = time.monotonic() - started
        self.store.timings.add(self.timing(kind, calls, seconds=seconds, **measured))


def _reply(value: Values) -> Reply:
    return Reply(**{**value, "finish": Finish(value["finish"])})
