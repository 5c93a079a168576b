"""The engine for a model in this process. It imports torch only when a call needs the weights."""

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from disrouter.config import EngineSettings, Member
from disrouter.engines import hardware
from disrouter.engines.base import Engine, OpenBatch
from disrouter.engines.identity import ModelIdentity, count_parameters, identify, is_downloaded
from disrouter.engines.inspection import inspect_model
from disrouter.engines.template import template_arguments
from disrouter.errors import InputError
from disrouter.store import Store
from disrouter.support.hashing import digest
from disrouter.support.progress import log
from disrouter.types import Adapter, Probe, Reply, Request, Verdict

if TYPE_CHECKING:
    from disrouter.engines.hf.model import LoadedModel


class HfEngine(Engine):
    """An engine that runs a model with transformers, and loads it on its first call."""

    can_train = True
    in_process = True
    gives_hidden_states = True

    def __init__(
        self,
        member: Member,
        settings: EngineSettings,
        states_dir: Callable[[str], Path] | None = None,
        on_load: Callable[[], None] = lambda: None,
        dry_run: bool = False,
        store: Store | None = None,
    ) -> None:
        """A `dry_run` can be planned where its GPU, or its model, is not at hand.

        With the `store` that will keep its replies, the model's files are inspected first.
        """
        self.member = member
        self.settings = settings
        self.states_dir = states_dir
        self.on_load = on_load
        if dry_run and settings.device == "cuda" and hardware.resolve_device("auto") == "cpu":
            self.device = "cuda"
            self.dtype = "bfloat16" if settings.dtype == "auto" else settings.dtype
        else:
            self.device = hardware.resolve_device(settings.device)
            self.dtype = hardware.resolve_dtype(settings.dtype, self.device, settings.backend)
        self.lora_in_bf16 = (self.dtype, settings.backend) == ("bfloat16", "transformers")
        try:
            self.identity = identify(member.model, member.revision)
        except InputError as error:
            if not (dry_run and member.parameters) or member.adapter:
                raise
            log.warning("%s The plan goes by its `parameters`, with nothing stored.", error)
            self.identity = ModelIdentity(member.model, "", {})
        self.template = template_arguments(self.identity, member.chat_template_kwargs)
        self.key_parts: tuple[Any, ...] = self.dtype, settings.max_prompt_tokens
        # A plan downloads nothing to inspect.
        if store and self.identity.revision and (not dry_run or is_downloaded(self.identity)):
            self.key_parts += inspect_model(self.identity, self.template, store)
        self._model: LoadedModel | None = None

    def generate(
        self, requests: Sequence[Request], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Reply]]:
        return self.loaded().generate(requests, adapter)

    def verdicts(
        self, probes: Sequence[Probe], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Verdict]]:
        return self.loaded().verdicts(probes, adapter)

    @cached_property
    def parameters(self) -> float:
        return self.member.parameters or count_parameters(self.identity)

    @property
    def precision(self) -> str:
        return f"{self.dtype} on {self.device}"

    @property
    def place(self) -> str:
        return f"{hardware.device_name(self.device)}, {self.dtype}"

    def loaded(self) -> "LoadedModel":
        if self._model is None:
            from disrouter.engines.hf.model import LoadedModel

            log.info("Loading %s on %s in %s", self.identity.name, self.device, self.dtype)
            key = digest(self.identity.key, self.dtype)
            self._model = LoadedModel.load(
                self.identity,
                self.device,
                self.dtype,
                max_prompt_tokens=self.settings.max_prompt_tokens,
                batch_tokens=self.settings.batch_tokens,
                states_dir=self.states_dir(key) if self.states_dir else None,
                template=self.template,
            )
            self.on_load()
        return self._model

    def hold(self, adapter: Adapter | None) -> None:
        self.loaded().hold(adapter)

    def open_batch(self) -> OpenBatch | None:
        from disrouter.engines.hf.llama import Llama
        from disrouter.engines.hf.open_batch import LiveBatch

        model = self.loaded()
        model.recheck()
        return LiveBatch(model, model.network) if isinstance(model.network, Llama) else None

    def unload(self) -> None:
        if self._model is not None:
            self._model = None
            gc.collect()
            hardware.release_memory()
