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
        # `lasting` is for what no stop rule can change, such as a verdict.
        self.current, self._rule_two, self.lasting = (
            digest(model, *parts, rule, *template) for rule in (STOP_RULE, 2, 1)
        )
        self._served = served
        self._verdicts = digest(self.lasting) if served else self.lasting
        self._lora_in_bf16 = engine.lora_in_bf16

    def of(self, call: Call, adapter: Adapter | None) -> str:
        """The key under which this call's result is stored."""
        own = adapter and adapter.digest
        if isinstance(call, Request):
            return digest(self.current, own, without_follow_up(call))
        if adapter and self._lora_in_bf16:
            return digest(self._verdicts, own, call, "LoRA in bf16")
        return digest(self._verdicts, own, call)

    def look_up(
        self, replies: Replies, calls: Mapping[str, Call], adapter: Adapter | None
    ) -> dict[str, Values]:
        """The stored results of calls, which are given by key."""
        found, own = replies.get(list(calls)), adapter and adapter.digest
        if adapter and self._lora_in_bf16:
            # Formats 1 to 4 computed an adapter's verdicts in fp32, which serves as well.
            in_fp32 = {
                digest(self._verdicts, own, call): key
                for key, call in calls.items()
                if key not in found and isinstance(call, Probe)
            }
            found |= {in_fp32[old]: values for old, values in replies.get(list(in_fp32)).items()}
        if self._served:
            # Format 1 stored one half for a served verdict that it could not read.
            former = {digest(self.lasting, own, c): k for k, c in calls.items() if k not in found}
            verdicts = replies.get(list(former)).items()
            found |= {former[old]: v for old, v in verdicts if v.get("probability", 0.5) != 0.5}
        # Replies stored under an earlier stop rule serve wherever today's would agree.
        earlier = {
            digest(model, own, fields): (key, call)
            for key, call in calls.items()
            if key not in found and isinstance(call, Request) and not call.looks_inside
            for model, fields in (
                (self.lasting, {name: vars(call)[name] for name in _FIRST_FIELDS}),
                (self._rule_two, call.plain),
            )
        }
        held = replies.get(list(earlier))
        for old, (key, request) in earlier.items():
            if old in held and ends_alike_today(request, held[old]["text"], held[old]["finish"]):
                found[key] = held[old]
        if self._served and not adapter:
            # Formats 1 and 2 stored a server's reply with all that came after a rejection or loop.
            for key, call in calls.items():
                if key in found and isinstance(call, Request):
                    text, finish = stop_text(call, found[key]["text"])
                    found[key] = found[key] | ({"text": text, "finish": finish} if finish else {})
        return found


def without_follow_up(call: Call) -> Call:
    """The call as it is keyed, so that turning follow-ups on or off reuses the stored replies."""
    return replace(call, follow_up=0) if isinstance(call, Request) and call.follow_up else call
