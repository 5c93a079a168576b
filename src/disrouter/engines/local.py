"""The in-process engine, on transformers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import transformers

from disrouter.engines import cpu, hardware, t5
from disrouter.engines.batching import by_length
from disrouter.engines.codec import Codec, Tokens
from disrouter.engines.decoder_only import DecoderOnly
from disrouter.engines.decoding import decode
from disrouter.engines.draft import Draft
from disrouter.engines.encoder_decoder import EncoderDecoder
from disrouter.engines.identity import ModelIdentity
from disrouter.engines.llama import Llama
from disrouter.engines.loading import load_pretrained
from disrouter.errors import InputError
from disrouter.progress import log
from disrouter.types import Adapter, Finish, Probe, Reply, Request, Verdict

Result = TypeVar("Result")
# Caps the logits of one step, which outweigh the cache when prompts are short.
_MOST_ROWS = {"cpu": 192, "cuda": 2048}
_LEAST_PASS_TOKENS = 32


class LocalEngine:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        max_prompt_tokens: int | None = None,
        batch_tokens: int | None = None,
        states_dir: Path | None = None,
    ) -> None:
        self.model = model.eval().requires_grad_(False)
        self.codec = Codec(tokenizer, model, max_prompt_tokens)
        # Given the text so far after each token, for streaming one request.
        self.on_text: Callable[[str], None] | None = None
        self.batch_tokens = batch_tokens or hardware.batch_tokens(model)
        if model.device.type == "cpu":
            cpu.tune(model)
        else:
            # cuDNN's attention plans anew for each length, and every step has a new one.
            torch.backends.cuda.enable_cudnn_sdp(False)
        if model.config.model_type == "t5":
            t5.streamline(model)
        pass_tokens = hardware.pass_tokens(model.device.type)
        self.network: EncoderDecoder | DecoderOnly
        if model.config.is_encoder_decoder:
            self.network = EncoderDecoder(model, pass_tokens, states_dir)
        elif obstacle := Llama.obstacle(model):
            self._take_general_path(obstacle, pass_tokens)
        else:
            self.network = Llama(model, pass_tokens)
        self._checked = False
        self._check_fast_path()

    @classmethod
    def load(
        cls, identity: ModelIdentity, device: str, dtype: str, **options: Any
    ) -> "LocalEngine":
        kind = "AutoModelForSeq2SeqLM" if identity.encoder_decoder else "AutoModelForCausalLM"
        model, tokenizer = load_pretrained(getattr(transformers, kind), identity, device, dtype)
        return cls(model, tokenizer, **options)

    def generate(
        self, requests: Sequence[Request], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Reply]]:
        with self.adapted(adapter) if adapter else nullcontext():
            for batch in self.sample(requests):
                yield {index: self.reply(*written) for index, written in batch.items()}

    def reply(self, prompt: Tokens, tokens: list[int], finish: Finish) -> Reply:
        # Decoded with the lead, since a token's text can depend on what comes before it.
        lead = self.codec.decode(list(prompt.lead))
        text = self.codec.decode([*prompt.lead, *tokens])[len(lead) :]
        return Reply(text.strip(), finish, len(prompt), len(tokens), prompt.shortened)

    def sample(
        self, requests: Sequence[Request]
    ) -> Iterator[dict[int, tuple[Tokens, list[int], Finish]]]:
        """`generate` in tokens, under whatever adapter is attached."""
        self._check_fast_path()
        askers: dict[Any, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            askers[request.prompt, request.max_new_tokens].append(index)
        groups = list(askers.values())
        prompts = [self.codec.encode(prompt, limit) for prompt, limit in askers]
        lengths = [len(tokens) + limit for tokens, (_, limit) in zip(prompts, askers, strict=True)]

        def run(batch: list[int]) -> dict[int, tuple[Tokens, list[int], Finish]]:
            rows = [(slot, index) for slot, item in enumerate(batch) for index in groups[item]]
            drafts = {
                index: Draft(requests[index], prompts[batch[slot]], self.codec, self.on_text)
                for slot, index in rows
            }
            network, writing = self.network, list(drafts.values())
            if isinstance(network, Llama):
                network.loop.write(writing, self.batch_tokens, network.pass_tokens)
            else:
                owners = [slot for slot, _ in rows]
                decode(network.start([prompts[i] for i in batch], owners), writing)
            return {i: (d.prompt, d.tokens, cast(Finish, d.finish)) for i, d in drafts.items()}

        refills = self.network.pace.refills if isinstance(self.network, Llama) else 1
        # An encoder-decoder's rows step together from the end of their leads.
        leads = [len(p.lead) if self.codec.encoder_decoder else 0 for p in prompts]
        for lead in sorted(set(leads)):
            items = [item for item in range(len(prompts)) if leads[item] == lead]
            yield from self._in_batches(items, lengths, [len(g) for g in groups], run, refills)

    def judge(
        self, probes: Sequence[Probe], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Verdict]]:
        prompts = [self.codec.encode(probe.prompt) for probe in probes]

        def run(batch: list[int]) -> dict[int, Verdict]:
            margins = self.margins([prompts[i] for i in batch], [probes[i] for i in batch])
            return {
                index: Verdict(probability, len(prompts[index]), prompts[index].shortened)
                for index, probability in zip(batch, margins.sigmoid().tolist(), strict=True)
            }

        lengths = [len(prompt) for prompt in prompts]
        with self.adapted(adapter) if adapter else nullcontext():
            yield from self._in_batches(list(range(len(probes))), lengths, [1] * len(probes), run)

    def margins(self, prompts: Sequence[Tokens], probes: Sequence[Probe]) -> torch.Tensor:
        """Each probe's log-odds of yes against no."""
        passes = self.network.passes(prompts)
        logits = torch.cat(
            [self.network.logits([prompts[i] for i in rows], [()] * len(rows)) for rows in passes]
        )
        order = torch.tensor([index for rows in passes for index in rows])
        sides = torch.tensor([self.codec.sides(probe) for probe in probes])[order]
        chosen = logits.gather(1, sides.to(logits.device))
        return (chosen[:, 0] - chosen[:, 1])[order.argsort()]

    @contextmanager
    def adapted(self, source: Any) -> Iterator[Any]:
        """Attaches a stored adapter, or a fresh one for a LoRA config, and yields the wrapper."""
        from disrouter.engines.lora import attached

        try:
            with attached(self.model, source) as wrapper:
                self._adapter_changed()
                yield wrapper
        finally:
            self._adapter_changed()

    def attach(self, adapter: Adapter) -> Any:
        """Attaches an adapter for the engine's lifetime, and returns the wrapper.

        An `adapted` left open would unload as Python exits, where PEFT's progress bar hangs.
        """
        from disrouter.engines.lora import attach

        wrapper = attach(self.model, adapter)
        self._adapter_changed()
        return wrapper

    def _adapter_changed(self) -> None:
        if isinstance(self.network, EncoderDecoder):
            encoder = self.model.get_encoder()
            self.network.encoder_adapted = any("lora_" in n for n, _ in encoder.named_parameters())
        elif isinstance(self.network, Llama):
            self.network.release()
            # A graph with an adapter's layers in it is another graph.
            self._checked = self.network.pace.capture is None

    def _check_fast_path(self) -> None:
        if isinstance(self.network, Llama) and not self._checked:
            self._checked = True
            if fault := self.network.fault(self.codec):
                self._take_general_path(fault, self.network.pass_tokens)

    def _take_general_path(self, reason: str, pass_tokens: int) -> None:
        name = self.model.name_or_path or "The model"
        log.warning("%s takes the general path, which is slower: %s.", name, reason)
        self.network = DecoderOnly(self.model, pass_tokens)

    def shrink_passes(self) -> None:
        """Halves the tokens in one pass of training, whose gradients then accumulate over more."""
        if self.network.pass_tokens < _LEAST_PASS_TOKENS:
            raise InputError(
                "One training example does not fit in the device's memory. Set "
                "training.gradient_checkpointing=true, or lower engine.max_prompt_tokens."
            )
        self.network.pass_tokens //= 2
        torch.cuda.empty_cache()
        log.warning("Out of memory; going on with %d tokens a pass", self.network.training_tokens)

    def _in_batches(
        self,
        items: list[int],
        lengths: Sequence[int],
        rows: Sequence[int],
        run: Callable[[list[int]], Result],
        refills: int = 1,
    ) -> Iterator[Result]:
        """Runs the items, and halves the budget whenever the device runs out of memory.

        A batch is stored whole, so a resumed run forms the batches that an unbroken one would.
        """
        while items:
            floor = self.batch_tokens // _MOST_ROWS[self.model.device.type]
            widths = [max(lengths[item], floor) for item in items]
            plan = by_length(widths, self.batch_tokens * refills, [rows[item] for item in items])
            batches = [[items[position] for position in batch] for batch in plan]
            items = []
            for done, batch in enumerate(batches):
                try:
                    with torch.no_grad():
                        result = run(batch)
                except torch.OutOfMemoryError:
                    if len(batch) == 1:
                        raise InputError(
                            "One prompt does not fit in the device's memory. Lower "
                            "engine.max_prompt_tokens or labels.samples, or use a smaller pool."
                        ) from None
                    items = [item for later in batches[done:] for item in later]
                    break
                yield result
            if items:
                self.batch_tokens //= 2
                self.network.pass_tokens = min(self.network.pass_tokens, self.batch_tokens)
                if isinstance(self.network, Llama):
                    self.network.release()
                torch.cuda.empty_cache()
                log.warning("Out of memory; going on with %d tokens a batch", self.batch_tokens)
