"""A served member whose weights are also at hand."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from disrouter.config import Member
from disrouter.engines.hf.engine import HfEngine
from disrouter.engines.identity import ModelIdentity
from disrouter.engines.remote.engine import ServerEngine
from disrouter.types import Adapter, Probe, Reply, Request, Verdict

if TYPE_CHECKING:
    from disrouter.engines.hf.model import LoadedModel


class ServedWithWeights(ServerEngine):
    """An engine whose server writes the base model's replies, while its adapters run here."""

    can_train = True

    def __init__(self, name: str, member: Member, local: HfEngine) -> None:
        super().__init__(name, member)
        self.local = local
        self._served = self.identity
        self.identity = local.identity
        self.dtype = local.dtype
        self.lora_in_bf16 = local.lora_in_bf16
        self.weights_key = (local.identity.key, *local.key_parts, local.template)

    @property
    def stored_as(self) -> ModelIdentity:
        return self._served

    @property
    def parameters(self) -> float:
        return self.local.parameters

    def generate(
        self, requests: Sequence[Request], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Reply]]:
        return self.local.generate(requests, adapter) if adapter else super().generate(requests)

    def verdicts(
        self, probes: Sequence[Probe], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Verdict]]:
        return self.local.verdicts(probes, adapter) if adapter else super().verdicts(probes)

    def loaded(self) -> "LoadedModel":
        return self.local.loaded()

    def leave_room(self, size: float) -> None:
        self.local.leave_room(size)

    def hold(self, adapter: Adapter | None) -> None:
        self.local.hold(adapter)

    def unload(self) -> None:
        self.local.unload()
