"""A transformers model in memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch

from disrouter.engines import hardware
from disrouter.engines.hf import lora
from disrouter.engines.hf.batching import by_length
from disrouter.engines.hf.codec import Codec, Tokens
from disrouter.engines.hf.decoder_only import Batched, DecoderOnly
from disrouter.engines.hf.encoder_decoder import EncoderDecoder
from disrouter.engines.hf.llama import Llama
from disrouter.engines.hf.loading import generator_class, load_pretrained
from disrouter.engines.hf.padded import Padded
from disrouter.engines.hf.sampling import check_finite
from disrouter.engines.hf.self_test import mismatch
from disrouter.engines.hf.sequence import SequenceState, positions_for
from disrouter.engines.hf.training_passes import TrainingPasses
from disrouter.engines.identity import ModelIdentity
from disrouter.errors import InputError
from disrouter.progress import log
from disrouter.types import Adapter, Probe, Reply, Request, Verdict

# Fastest first. A decoder-only model takes the first that suits it and passes its check.
PATHS = (Llama, Padded, Batched, DecoderOnly)
Result = TypeVar("Result")
# Caps the logits of one step, which outweigh the cache when prompts are short.
_MOST_ROWS = {"cpu": 192, "cuda": 2048}


class LoadedModel:
    """A model with its tokenizer, which writes replies and reads verdicts in batches that fit.

    Its `network` runs the forward passes, in the fastest way that suits the architecture.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        max_prompt_tokens: int | None = None,
        batch_tokens: int | None = None,
        states_dir: Path | None = None,
        template: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = model.eval().requires_grad_(False)
        self.codec = Codec(tokenizer, model, max_prompt_tokens, template)
        self.batch_tokens = batch_tokens or hardware.batch_tokens(model)
        self._held: Any = None
        self._checked = True
        self.training_passes = TrainingPasses(model, recompute=False)
        # cuDNN's attention plans anew for each length, and every step has a new one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        pass_tokens = hardware.pass_tokens(model.device.type)
        self.network: EncoderDecoder | DecoderOnly
        if model.config.is_encoder_decoder:
            self.network = EncoderDecoder(model, pass_tokens, states_dir)
        else:
            self.network = self._first_that_works(PATHS, pass_tokens)

    @classmethod
    def load(
        cls, identity: ModelIdentity, device: str, dtype: str, **options: Any
    ) -> "LoadedModel":
        model, tokenizer = load_pretrained(generator_class(identity), identity, device, dtype)
        return cls(model, tokenizer, **options)

    def generate(
        self, requests: Sequence[Request], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Reply]]:
        with self.under(adapter, merge=True):
            for batch in self.write(list(map(self.codec.fitted, requests))):
                yield {index: seq.reply() for index, seq in batch.items()}

    def write(self, requests: Sequence[Request]) -> Iterator[dict[int, SequenceState]]:
        """`generate` as finished sequences, under whatever adapter is attached."""
        self.recheck()
        askers: dict[Any, list[list[int]]] = defaultdict(list)
        for stages in _stages_of_replies(requests):
            askers[requests[stages[0]].prompt, requests[stages[0]].max_new_tokens].append(stages)
        groups = list(askers.values())
        prompts = [self.codec.encode(prompt, limit) for prompt, limit in askers]
        lengths = [
            max(positions_for(requests[stages[-1]], prompt) for stages in group)
            for prompt, group in zip(prompts, groups, strict=True)
        ]

        def run(batch: list[int]) -> dict[int, SequenceState]:
            seqs, firsts = {}, []
            for item in batch:
                for stages in groups[item]:
                    then = None
                    for index in reversed(stages):
                        then = SequenceState(requests[index], prompts[item], self.codec, then)
                        seqs[index] = then
                    firsts.append(seqs[stages[0]])
            self.network.write(firsts, self.batch_tokens)
            return seqs

        items, rows = list(range(len(groups))), list(map(len, groups))
        yield from self._in_batches(items, lengths, rows, run, self.network.refills)

    def recheck(self) -> None:
        """Tests the network again after an adapter is attached, and falls back if that broke it."""
        if not self._checked and isinstance(self.network, DecoderOnly):
            self._checked = True
            if problem := mismatch(self.network, self.codec):
                later, size = PATHS[PATHS.index(type(self.network)) + 1 :], self.network.pass_tokens
                self.network = self._first_that_works(later, size, {self.network.path: problem})

    def verdicts(
        self, probes: Sequence[Probe], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Verdict]]:
        prompts = [self.codec.encode(probe.prompt) for probe in probes]

        def run(batch: list[int]) -> dict[int, Verdict]:
            verdicts = {}
            for part in self.network.passes([prompts[index] for index in batch]):
                rows = [batch[position] for position in part]
                margins = self.margins([prompts[i] for i in rows], [probes[i] for i in rows])
                check_finite(margins)
                for index, p in zip(rows, margins.sigmoid().tolist(), strict=True):
                    verdicts[index] = Verdict(p, len(prompts[index]), prompts[index].shortened)
            return verdicts

        lengths = [len(prompt) for prompt in prompts]
        with self.under(adapter):
            yield from self._in_batches(list(range(len(probes))), lengths, [1] * len(probes), run)

    def margins(self, prompts: Sequence[Tokens], probes: Sequence[Probe]) -> torch.Tensor:
        """Each probe's log-odds of yes against no, from one forward pass."""
        hidden = self.network.read(prompts, [()] * len(prompts)).values
        return self.network.head.margins(hidden, self.sides(probes))

    def sides(self, probes: Sequence[Probe]) -> torch.Tensor:
        """Probes × 2: the tokens that stand for yes and for no."""
        return torch.tensor([self.codec.sides(probe) for probe in probes])

    @contextmanager
    def adapted(self, source: Any, merge: bool = False) -> Iterator[Any]:
        """Attaches a stored adapter, or a fresh one for a LoRA config, and yields the wrapper."""
        try:
            with (
                lora.attached(self.model, source) as wrapper,
                lora.merged(wrapper) if merge else nullcontext(),
            ):
                self._checked = not self.network.release()
                yield wrapper
        finally:
            self._checked = not self.network.release()

    def hold(self, adapter: Adapter | None) -> None:
        """Attaches the only adapter that later calls will name, for the model's lifetime.

        An `adapted` left open would unload as Python exits, where PEFT's progress bar hangs.
        """
        if adapter and self._held is None:
            self._held = lora.attach(self.model, adapter)
            self._checked = not self.network.release()

    def under(self, adapter: Adapter | None, merge: bool = False) -> AbstractContextManager[Any]:
        """The model with this adapter on, or with none. A held adapter is never merged."""
        if self._held is None:
            return self.adapted(adapter, merge) if adapter else nullcontext()
        return nullcontext() if adapter else self._held.disable_adapter()

    def _first_that_works(
        self,
        paths: Sequence[type[DecoderOnly]],
        pass_tokens: int,
        problems: dict[str, str] | None = None,
    ) -> DecoderOnly:
        name, problems = self.model.name_or_path or "The model", problems or {}
        for kind in paths:
            if not (problem := kind.obstacle(self.model)):
                network = kind(self.model, pass_tokens)
                problem = mismatch(network, self.codec)
                # The last path is transformers' own, so it stands as long as it runs.
                if not problem or (kind is PATHS[-1] and not problem.startswith("it failed")):
                    break
            problems[kind.path] = problem
        else:
            raise InputError(f"transformers cannot generate with {name}: {problem}. Use another.")
        if problems:
            reasons = " ".join(f"Not {path}: {why}." for path, why in problems.items())
            log.warning("%s takes a slower path, %s. %s", name, network.path, reasons)
        return network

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
                self.network.release()
                torch.cuda.empty_cache()
                log.warning("Out of memory; going on with %d tokens a batch", self.batch_tokens)


def _stages_of_replies(requests: Sequence[Request]) -> list[list[int]]:
    """The requests' positions, in lists that each write one reply: its branches, pauses and end.

    Each stage resumes from the KV cache of the one before, so they share one prefill.
    """
    replies: list[list[int]] = []
    paused: dict[Request, list[int]] = {}

    def turn(index: int) -> tuple[bool, float]:
        request = requests[index]
        return not request.branch, math.inf if request.stop_after is None else request.stop_after

    for index in sorted(range(len(requests)), key=turn):
        request = requests[index]
        # Live queries that happen to be alike each need a KV cache of their own.
        if request.session or not (stages := paused.pop(request.trunk, None)):
            replies.append(stages := [])
        stages.append(index)
        if request.stop_after is not None and not request.session:
            paused[request.trunk] = stages
    return replies
