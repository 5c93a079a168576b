"""vLLM in this process, for replies and verdicts. transformers trains, and the two take turns."""

import gc
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from importlib.util import find_spec
from itertools import count
from typing import TYPE_CHECKING, Any

from disrouter.engines import hardware
from disrouter.engines.adapter_check import adapts_the_head, check_adapter, require_check
from disrouter.engines.base import OpenBatch, in_order
from disrouter.engines.hf.codec import Codec
from disrouter.engines.hf.engine import HfEngine
from disrouter.engines.hf.sequence import SequenceState
from disrouter.engines.identity import download
from disrouter.errors import InputError, ServerError, first_line
from disrouter.store.adapters import CONFIG
from disrouter.support.hashing import derive_seed
from disrouter.support.progress import log
from disrouter.types import Adapter, Finish, Probe, Reply, Request, Verdict

if TYPE_CHECKING:
    from disrouter.engines.hf.model import LoadedModel

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# Left to itself, vLLM wants a KV cache for the model's whole context, which few cards can hold.
_USUAL_LENGTH = 4096
# Results go to the store this many at a time.
_BATCH = 256
# Arguments that change only speed and memory, and so are not part of a reply's key.
_SPEED_ARGUMENTS = {
    "gpu_memory_utilization",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "enforce_eager",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_chunked_prefill",
    "enable_prefix_caching",
}


class VllmEngine(HfEngine):
    """An engine that generates with vLLM, and stops it whenever transformers needs the card."""

    gives_hidden_states = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if not find_spec("vllm"):
            raise InputError(
                "engine.backend=vllm needs its extra: pip install '.[vllm]' in a clone."
            )
        if self.identity.encoder_decoder:
            raise InputError(
                f"vLLM cannot run {self.identity.name}, an encoder-decoder. "
                "Use engine.backend=transformers."
            )
        keyed_arguments = {
            name: value
            for name, value in self.settings.vllm.items()
            if name not in _SPEED_ARGUMENTS
        }
        if "max_model_len" in keyed_arguments:  # An earlier release keyed replies by it.
            former = (*self.key_parts, "vllm", dict(keyed_arguments))
            self.former_key_parts = (former,)
        # The positions that vLLM is started with. It grows if a call needs more.
        self._length = keyed_arguments.pop("max_model_len", _USUAL_LENGTH)
        if type(self._length) is not int or self._length < 1:
            self._length = _USUAL_LENGTH
        self.key_parts += ("vllm", keyed_arguments)
        self._llm: Any = None
        # The highest LoRA rank that vLLM is started with. It grows if an adapter needs more.
        self._rank = 16
        self._reserved_bytes = 0.0
        # vLLM serves a cached adapter for an id that it has seen, so each digest has its own.
        self._loras: dict[str, Any] = {}
        self._ids = count(1)

    @property
    def precision(self) -> str:
        return f"{super().precision}, vLLM"

    @property
    def place(self) -> str:
        return f"{super().place}, vLLM"

    def generate(
        self, requests: Sequence[Request], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Reply]]:
        codec = self.codec
        seqs = []
        for request in requests:
            prompt = codec.encode(request.prompt, request.max_new_tokens)
            seqs.append(SequenceState(request, prompt, codec))
        longest = max(len(seq.prompt) + seq.request.max_new_tokens for seq in seqs)
        lora = self._start(adapter, longest)

        def take(index: int, output: Any) -> Reply | None:
            seq = seqs[index]
            _extend(seq, output)
            if not seq.finish:
                return None
            return seq.reply()

        calls = [(seq.prompt.followed_by(), _sampling_options(seq)) for seq in seqs]
        return self._run(calls, lora, take)

    def verdicts(
        self, probes: Sequence[Probe], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Verdict]]:
        prompts = [self.codec.encode(probe.prompt, 1) for probe in probes]
        longest = max(len(prompt) for prompt in prompts)
        lora = self._start(adapter, longest + 1)
        sides = [list(self.codec.sides(probe)) for probe in probes]

        def take(index: int, output: Any) -> Verdict | None:
            if not output.logprobs:
                return None
            yes, no = sides[index]
            logprobs = output.logprobs[0]
            log_odds = logprobs[yes].logprob - logprobs[no].logprob
            probability = (1 + math.tanh(log_odds / 2)) / 2  # A sigmoid that cannot overflow.
            return Verdict(probability, len(prompts[index]), prompts[index].shortened)

        calls = []
        for prompt, yes_and_no in zip(prompts, sides, strict=True):
            options = {"temperature": 0, "max_tokens": 1, "logprob_token_ids": yes_and_no}
            calls.append((prompt.followed_by(), options))
        return self._run(calls, lora, take)

    def loaded(self) -> "LoadedModel":
        self._stop()
        return super().loaded()

    def leave_room(self, size: float) -> None:
        self._reserved_bytes = size

    def hold(self, adapter: Adapter | None) -> None:
        self._start(adapter)

    def open_batch(self) -> OpenBatch | None:
        return None

    def unload(self) -> None:
        self._stop()
        super().unload()

    @cached_property
    def codec(self) -> Codec:
        from disrouter.engines.hf.loading import load_codec

        download(self.identity)
        return load_codec(self.identity, self.settings.max_prompt_tokens, self.template)

    def _run(
        self,
        calls: Sequence[tuple[Sequence[int], dict[str, Any]]],
        lora: Any,
        take: Callable[[int, Any], Any],
    ) -> Iterator[dict[int, Any]]:
        """Steps vLLM's loop, so that a request leaves it as soon as `take` has a result.

        A call is a prompt's tokens and its sampling options. `take` is given a call's position
        and all of its output so far.
        """
        from vllm import SamplingParams

        engine = self._llm.llm_engine
        done = {}
        open_requests = {str(next(self._ids)): index for index in range(len(calls))}
        try:
            for name, index in open_requests.items():
                tokens, options = calls[index]
                params = SamplingParams(detokenize=False, **options)
                engine.add_request(
                    name, {"prompt_token_ids": list(tokens)}, params, lora_request=lora
                )
            while open_requests:
                for output in self._step():
                    name = output.request_id
                    if name not in open_requests:
                        continue
                    result = take(open_requests[name], output.outputs[0])
                    if result:
                        done[open_requests.pop(name)] = result
                        if not output.finished:
                            engine.abort_request([name])
                if len(done) >= _BATCH or not open_requests:
                    yield done
                    done = {}
        finally:
            if open_requests:
                engine.abort_request(list(open_requests))

    def _step(self) -> list[Any]:
        """vLLM's next outputs. A failure raises, so that it is never stored as a short reply."""
        from vllm.v1.engine.exceptions import EngineDeadError

        try:
            outputs = list(self._llm.llm_engine.step())
        except (EngineDeadError, RuntimeError) as error:
            problem = first_line(error)
        else:
            ends = {output.outputs[0].finish_reason for output in outputs}
            if "error" not in ends:
                return outputs
            problem = "a request ended in an error"
        raise ServerError(
            f"vLLM failed on {self.identity.name} ({problem}). Read its log above. If it found "
            "NaNs in float16, use engine.dtype=bfloat16."
        )

    def _start(self, adapter: Adapter | None, length: int = 0) -> Any:
        """Readies vLLM for sequences of `length` tokens. Returns its request for the adapter."""
        if adapter:
            self._refuse_unservable(adapter)
            rank = json.loads((adapter.path / CONFIG).read_bytes())["r"]
            if rank > self._rank:
                self._rank = min((size for size in _RANKS if size >= rank), default=rank)
                self._stop()
        if length > self._length:
            self._length = 1 << (length - 1).bit_length()  # The next power of two.
            self._stop()
        if self._llm is None:
            super().unload()
            self._llm = self._build()
            self.on_load()
        if not adapter:
            return None
        return self._lora_request(adapter)

    def _refuse_unservable(self, adapter: Adapter) -> None:
        if adapts_the_head(adapter):
            raise InputError(
                f"The adapter in {adapter.path} adapts the output head, which vLLM cannot serve. "
                "Train it again, or use engine.backend=transformers."
            )
        require_check(self.identity.name, adapter)

    def _lora_request(self, adapter: Adapter) -> Any:
        """vLLM's request for an adapter, which is checked when it is first used."""

        def read_verdict(probe: Probe) -> Verdict:
            return in_order(self.verdicts([probe], adapter))[0]

        if adapter.digest not in self._loras:
            from vllm.lora.request import LoRARequest

            request = LoRARequest(adapter.digest, next(self._ids), str(adapter.path))
            self._loras[adapter.digest] = request
            check_adapter(self.identity.name, adapter, read_verdict)
        return self._loras[adapter.digest]

    def _build(self) -> Any:
        from disrouter.engines.hf.checks import check_no_adapter, check_weights

        positions = self.codec.positions  # The codec downloads the model.
        check_no_adapter(self.identity)
        check_weights(self.identity)
        log.info("Starting vLLM on %s", self.identity.name)
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        # Otherwise it goes on to choose tokens from logits that are NaN.
        os.environ.setdefault("VLLM_RAISE_ON_LOGIT_NANS", "1")
        # torch may already have started threads or CUDA here, which a fork would not survive.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        from vllm import LLM

        defaults = {
            "dtype": self.dtype,
            "enable_lora": True,
            "max_lora_rank": self._rank,
            "generation_config": "vllm",
            "load_format": "safetensors",
        }
        if self.device == "cuda":
            defaults["gpu_memory_utilization"] = hardware.vllm_memory_share(self._reserved_bytes)
        arguments: dict[str, Any] = self.identity.load_arguments | defaults | self.settings.vllm
        arguments["max_model_len"] = min(self._length, positions)
        if self.dtype != "float32":
            # In 16 bits, a verdict's log-odds would move in coarse steps.
            overrides = arguments.get("hf_overrides", {})
            arguments["hf_overrides"] = {"head_dtype": "float32"} | overrides
        try:
            return LLM(self.identity.name, **arguments)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"vLLM cannot start on {self.identity.name} ({first_line(error)}). Read its log "
                "above, and check engine.vllm. If the KV cache does not fit, lower "
                "engine.max_prompt_tokens."
            ) from error

    def _stop(self) -> None:
        if self._llm is not None:
            self._llm.llm_engine.engine_core.shutdown()
            self._llm = None
            gc.collect()
            hardware.release_memory()


def _sampling_options(seq: SequenceState) -> dict[str, Any]:
    """The arguments of vLLM's `SamplingParams` for one sequence."""
    request = seq.request
    options: dict[str, Any] = {
        "temperature": request.temperature,
        "seed": None,
        "max_tokens": request.max_new_tokens,
        # The sequence ends a reply, by the rule of every engine.
        "ignore_eos": True,
    }
    if request.temperature:
        options["seed"] = derive_seed(request.prompt, request.seed, request.sample)
    if request.candidates:
        options["logprob_token_ids"] = list(seq.candidates)  # And the chosen token.
    elif request.looks_inside:
        options["logprobs"] = 0  # Those of the chosen tokens alone.
    return options


def _extend(seq: SequenceState, output: Any) -> None:
    """Gives a sequence the tokens of vLLM's output that it does not have yet."""
    seen = len(seq.tokens)
    tokens = output.token_ids[seen:]
    logprobs = []
    if seq.records:
        steps = zip(output.logprobs[seen:], tokens, strict=True)
        logprobs = [step[token].logprob for step, token in steps]
    if tokens and seq.awaits_candidates:
        first_step = output.logprobs[0]
        seq.candidate_logprobs = [first_step[token].logprob for token in seq.candidates]
    seq.extend(tokens, logprobs)
    seq.resumable = False
    if output.finish_reason and not seq.finish:
        seq.finish = Finish.LENGTH
