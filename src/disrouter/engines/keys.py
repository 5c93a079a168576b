"""The store's keys for one model's calls, and the earlier keys under which replies still serve."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from disrouter.engines.base import Engine
from disrouter.engines.stopping import STOP_RULE, ends_alike_today, stop_text
from disrouter.store.replies import Replies
from disrouter.store.results import Values
from disrouter.support.hashing import digest
from disrouter.types import Adapter, Call, Probe, Request

# What a request's key held under the first stop rule.
_FIRST_FIELDS = ("prompt", "max_new_tokens", "temperature", "seed", "sample")


class ModelKeys:
    """Digests of a model with all that its replies depend on, such as its dtype and template."""

    def __init__(self, engine: Engine, model: str, parts: tuple[Any, ...], served: bool) -> None:
        template = [engine.template] if engine.template else []
        self.current = digest(model, *parts, STOP_RULE, *template)
        self._rule_two = digest(model, *parts, 2, *template)
        # For what no stop rule can change, such as a verdict.
        self.lasting = digest(model, *parts, 1, *template)
        self._served = served
        self._verdicts = digest(self.lasting) if served else self.lasting
        self._lora_in_bf16 = engine.lora_in_bf16

    def of(self, call: Call, adapter: Adapter | None) -> str:
        """The key under which this call's result is stored."""
        adapter_digest = adapter.digest if adapter else None
        if isinstance(call, Request):
            return digest(self.current, adapter_digest, without_follow_up(call))
        if adapter and self._lora_in_bf16:
            return digest(self._verdicts, adapter_digest, call, "LoRA in bf16")
        return digest(self._verdicts, adapter_digest, call)

    def look_up(
        self, replies: Replies, calls: Mapping[str, Call], adapter: Adapter | None
    ) -> dict[str, Values]:
        """The stored results of calls, which are given by key."""
        found = replies.get(list(calls))
        adapter_digest = adapter.digest if adapter else None
        lacking = {key: call for key, call in calls.items() if key not in found}
        probes = {key: call for key, call in lacking.items() if isinstance(call, Probe)}
        requests = {key: call for key, call in lacking.items() if isinstance(call, Request)}
        found |= self._former_verdicts(replies, probes, adapter_digest)
        found |= self._former_replies(replies, requests, adapter_digest)
        if self._served and not adapter:
            # Formats 1 and 2 stored a server's reply with all that came after a rejection or loop.
            for key, call in calls.items():
                if key in found and isinstance(call, Request):
                    text, finish = stop_text(call, found[key]["text"])
                    if finish:
                        found[key] = found[key] | {"text": text, "finish": finish}
        return found

    def _former_verdicts(
        self, replies: Replies, probes: Mapping[str, Probe], adapter_digest: str | None
    ) -> dict[str, Values]:
        found = {}
        if self._served:
            keys = {
                digest(self.lasting, adapter_digest, probe): key for key, probe in probes.items()
            }
            for former, values in replies.get(list(keys)).items():
                # Format 1 stored one half for a served verdict that it could not read.
                if values.get("probability", 0.5) != 0.5:
                    found[keys[former]] = values
        if adapter_digest and self._lora_in_bf16:
            # Formats 1 to 4 computed an adapter's verdicts in fp32, which serves as well.
            keys = {
                digest(self._verdicts, adapter_digest, probe): key for key, probe in probes.items()
            }
            for former, values in replies.get(list(keys)).items():
                found[keys[former]] = values
        return found

    def _former_replies(
        self, replies: Replies, requests: Mapping[str, Request], adapter_digest: str | None
    ) -> dict[str, Values]:
        """Those stored under an earlier stop rule, which serve wherever today's would agree."""
        keys = {}
        for key, request in requests.items():
            if not request.looks_inside:
                first_fields = {name: vars(request)[name] for name in _FIRST_FIELDS}
                keys[digest(self.lasting, adapter_digest, first_fields)] = key
                keys[digest(self._rule_two, adapter_digest, request.plain)] = key
        stored = replies.get(list(keys))
        found = {}
        for former, key in keys.items():
            values = stored.get(former)
            if values and ends_alike_today(requests[key], values["text"], values["finish"]):
                found[key] = values
        return found


def without_follow_up(call: Call) -> Call:
    """The call as it is keyed, so that turning follow-ups on or off reuses the stored replies."""
    return replace(call, follow_up=0) if isinstance(call, Request) and call.follow_up else call
