"""A transformers model in memory."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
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
from disrouter.support.progress import log
from disrouter.types import Adapter, Probe, Prompt, Reply, Request, Verdict

# Fastest first. A decoder-only model takes the first that suits it and passes its check.
PATHS = (Llama, Padded, Batched, DecoderOnly)
Result = TypeVar("Result")
# By the position of each one's request.
Sequences = dict[int, SequenceState]
# An item of work is one prompt with all that is asked of it. A `Run` takes a batch of items and the
# tokens that its cache may hold. It yields finished results: by item, then by request's position.
Run = Callable[[list[int], int], Iterator[dict[int, dict[int, Result]]]]
# A batch can take half an hour, so its finished replies go to the store this often.
HAND_OVER_SECONDS = 30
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
        self._fills_the_card = batch_tokens is None and model.device.type == "cuda"
        self._held_wrapper: Any = None
        self._needs_recheck = False
        self.training_passes = TrainingPasses(model, recompute=False)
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
            fitted = [self.codec.fitted(request) for request in requests]
            for batch in self.write(fitted):
                yield {index: seq.reply() for index, seq in batch.items()}

    def write(self, requests: Sequence[Request]) -> Iterator[dict[int, SequenceState]]:
        """`generate` as finished sequences, under whatever adapter is attached."""
        self.recheck()
        # An item of work is one prompt, with each of its replies as a list of stages.
        replies_to: dict[tuple[Prompt, int], list[list[int]]] = defaultdict(list)
        for stages in _stages_of_replies(requests):
            first = requests[stages[0]]
            replies_to[first.prompt, first.max_new_tokens].append(stages)
        items = list(replies_to.values())
        prompts = [self.codec.encode(prompt, limit) for prompt, limit in replies_to]
        lengths = []
        for prompt, replies in zip(prompts, items, strict=True):
            last_stages = [requests[stages[-1]] for stages in replies]
            lengths.append(max(positions_for(request, prompt) for request in last_stages))

        @torch.no_grad()
        def run(batch: list[int], cache_tokens: int) -> Iterator[dict[int, Sequences]]:
            pending: dict[int, Sequences] = {item: {} for item in batch}
            first_stages = []
            for item in batch:
                for stages in items[item]:
                    # From the last stage back, since each holds the one that resumes it.
                    then = None
                    for index in reversed(stages):
                        then = SequenceState(requests[index], prompts[item], self.codec, then)
                        pending[item][index] = then
                    first_stages.append(pending[item][stages[0]])
            handed_over = time.monotonic()
            for _ in self.network.write(first_stages, cache_tokens):
                if time.monotonic() - handed_over >= HAND_OVER_SECONDS:
                    handed_over = time.monotonic()
                    yield {item: pending.pop(item) for item in _complete(pending)}
            yield pending

        rows = [len(replies) for replies in items]
        try:
            yield from self._in_batches(
                lengths, rows, run, self.cache_tokens(), self.network.refills
            )
        finally:
            # The KV cache may fill the card, and a judge or a training may come next.
            if isinstance(self.network, Llama):
                self.network.batcher.free_cache()

    def cache_tokens(self) -> int:
        """The tokens that the KV cache may hold, given the memory that is free now."""
        if self._fills_the_card and isinstance(self.network, Llama):
            most_rows = self.network.config.most_rows
            return hardware.tokens_that_fill_the_card(self.model, most_rows)
        return self.batch_tokens

    def recheck(self) -> None:
        """Tests the network again after an adapter is attached, and falls back if that broke it."""
        if not self._needs_recheck or not isinstance(self.network, DecoderOnly):
            return
        problem = mismatch(self.network, self.codec)
        if problem:
            slower = PATHS[PATHS.index(type(self.network)) + 1 :]
            problems = {self.network.path: problem}
            self.network = self._first_that_works(slower, self.network.pass_tokens, problems)
        self._needs_recheck = False

    def verdicts(
        self, probes: Sequence[Probe], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Verdict]]:
        prompts = [self.codec.encode(probe.prompt) for probe in probes]

        @torch.no_grad()
        def run(batch: list[int], _: int) -> Iterator[dict[int, dict[int, Verdict]]]:
            verdicts = {}
            for part in self.network.passes([prompts[index] for index in batch]):
                rows = [batch[position] for position in part]
                pass_prompts = [prompts[index] for index in rows]
                pass_probes = [probes[index] for index in rows]
                margins = self.margins(pass_prompts, pass_probes)
                check_finite(margins)
                for index, probability in zip(rows, margins.sigmoid().tolist(), strict=True):
                    prompt = prompts[index]
                    verdicts[index] = {index: Verdict(probability, len(prompt), prompt.shortened)}
            yield verdicts

        lengths = [len(prompt) for prompt in prompts]
        with self.under(adapter):
            yield from self._in_batches(lengths, [1] * len(probes), run, self.batch_tokens)

    def margins(self, prompts: Sequence[Tokens], probes: Sequence[Probe]) -> torch.Tensor:
        """Each probe's log-odds of yes against no, from one forward pass."""
        no_replies = [()] * len(prompts)
        hidden = self.network.read(prompts, no_replies).values
        return self.network.head.margins(hidden, self.sides(probes))

    def sides(self, probes: Sequence[Probe]) -> torch.Tensor:
        """Probes × 2: the tokens that stand for yes and for no."""
        return torch.tensor([self.codec.sides(probe) for probe in probes])

    @contextmanager
    def adapted(self, adapter: Any, merge: bool = False) -> Iterator[Any]:
        """Attaches a stored adapter, or a fresh one for a LoRA config, and yields the wrapper."""
        try:
            with ExitStack() as stack:
                wrapper = stack.enter_context(lora.attached(self.model, adapter))
                if merge:
                    stack.enter_context(lora.merged(wrapper))
                self._weights_changed()
                yield wrapper
        finally:
            self._weights_changed()

    def hold(self, adapter: Adapter | None) -> None:
        """Attaches the only adapter that later calls will name, for the model's lifetime.

        An `adapted` left open would unload as Python exits, where PEFT's progress bar hangs.
        """
        if adapter and self._held_wrapper is None:
            self._held_wrapper = lora.attach(self.model, adapter)
            self._weights_changed()

    def under(self, adapter: Adapter | None, merge: bool = False) -> AbstractContextManager[Any]:
        """The model with this adapter on, or with none. A held adapter is never merged."""
        is_held = self._held_wrapper is not None
        if adapter and not is_held:
            return self.adapted(adapter, merge)
        if is_held and not adapter:
            disabled: AbstractContextManager[Any] = self._held_wrapper.disable_adapter()
            return disabled
        return nullcontext()

    def _weights_changed(self) -> None:
        self._needs_recheck = self.network.release()

    def _first_that_works(
        self,
        paths: Sequence[type[DecoderOnly]],
        pass_tokens: int,
        problems: dict[str, str] | None = None,
    ) -> DecoderOnly:
        """The first of these networks that suits the model and passes its self-test.

        `problems` says, by path, why any faster ones have been ruled out already.
        """
        name = self.model.name_or_path or "The model"
        problems = problems or {}
        for kind in paths:
            problem = kind.obstacle(self.model)
            if not problem:
                network = kind(self.model, pass_tokens)
                problem = mismatch(network, self.codec)
                if not problem:
                    break
                # The last path is transformers' own, so it stands as long as it runs.
                if kind is PATHS[-1] and not problem.startswith("it failed"):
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
        lengths: Sequence[int],
        rows: Sequence[int],
        run: Run[Result],
        cache_tokens: int,
        refills: int = 1,
    ) -> Iterator[dict[int, Result]]:
        """Runs items of work in batches of like length. Item i has `rows[i]` rows."""
        least_width = cache_tokens // _MOST_ROWS[self.model.device.type]
        widths = [max(length, least_width) for length in lengths]
        for batch in by_length(widths, cache_tokens * refills, rows):
            yield from self._within_memory(batch, run, cache_tokens)

    def _within_memory(
        self, batch: list[int], run: Run[Result], cache_tokens: int
    ) -> Iterator[dict[int, Result]]:
        """Runs a batch. Out of memory, it runs the rest in halves, with half the cache and pass."""
        left = list(batch)
        try:
            for finished in run(batch, cache_tokens):
                left = [item for item in left if item not in finished]
                if finished:
                    yield _by_request(finished)
            return
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise InputError(
                    "One prompt does not fit in the device's memory. Lower "
                    "engine.max_prompt_tokens or labels.samples, or use a smaller pool."
                ) from None
        # Outside the handler, whose traceback holds the failed pass's tensors.
        self.network.release()
        torch.cuda.empty_cache()
        log.warning("Out of memory; this batch goes on in halves.")
        usual_pass_tokens = self.network.pass_tokens
        self.network.pass_tokens //= 2
        middle = len(left) // 2
        try:
            for half in (left[:middle], left[middle:]):
                if half:
                    yield from self._within_memory(half, run, cache_tokens // 2)
        finally:
            self.network.pass_tokens = usual_pass_tokens


def _by_request(by_item: Mapping[int, Mapping[int, Result]]) -> dict[int, Result]:
    """The results of several items together, by the position of each one's request."""
    results: dict[int, Result] = {}
    for item_results in by_item.values():
        results.update(item_results)
    return results


def _complete(pending: Mapping[int, Sequences]) -> list[int]:
    """The items whose sequences are all complete."""
    complete = []
    for item, seqs in pending.items():
        if all(seq.is_complete for seq in seqs.values()):
            complete.append(item)
    return complete


def _stages_of_replies(requests: Sequence[Request]) -> list[list[int]]:
    """The requests' positions, in lists that each write one reply: its branches, pauses and end.

    Each stage resumes from the KV cache of the one before, so they share one prefill.
    """
    replies: list[list[int]] = []
    paused: dict[Request, list[int]] = {}

    def stage_order(index: int) -> tuple[bool, float]:
        """Branches come first, then pauses from the earliest on, then whole replies."""
        request = requests[index]
        stops_at = math.inf if request.stop_after is None else request.stop_after
        return not request.branch, stops_at

    for index in sorted(range(len(requests)), key=stage_order):
        request = requests[index]
        # Live queries that happen to be alike each need a KV cache of their own.
        if not request.session and request.trunk in paused:
            stages = paused.pop(request.trunk)
        else:
            stages = []
            replies.append(stages)
        stages.append(index)
        if request.stop_after is not None and not request.session:
            paused[request.trunk] = stages
    return replies
