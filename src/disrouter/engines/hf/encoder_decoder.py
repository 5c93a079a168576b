"""Forward passes of an encoder-decoder model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from disrouter.engines.hf import t5
from disrouter.engines.hf.batching import by_length, pad
from disrouter.engines.hf.codec import Tokens
from disrouter.engines.hf.decoding import cache_argument, decode
from disrouter.engines.hf.encoder_cache import encoded
from disrouter.engines.hf.head import HiddenStates, OutputHead
from disrouter.engines.hf.hidden_states import HiddenStateRecorder, recording
from disrouter.engines.hf.loading import is_quantised
from disrouter.engines.hf.lora import is_adapted
from disrouter.engines.hf.sequence import SequenceState, unfinished


class EncoderDecoder:
    """The network for models like T5. `states_dir` caches the frozen encoder's output on disk."""

    refills = 1

    def __init__(self, model: Any, pass_tokens: int, states_dir: Path | None = None) -> None:
        self.model = model
        self.head = OutputHead(model)
        self.pass_tokens = pass_tokens
        self.states_dir = states_dir
        self.encoder_adapted = False
        # The prompts that the frozen encoder read last, and its output for them.
        self._latest_prompts: Sequence[tuple[int, ...]] = []
        self._latest_states: list[torch.Tensor] = []
        self._cache_argument = cache_argument(model)
        # Loops over prompts save a CPU the padding, and would leave a GPU idle.
        self._t5_on_cpu = model.config.model_type == "t5" and model.device.type == "cpu"
        if model.config.model_type == "t5" and not is_quantised(model):
            t5.streamline(model)
        self._start_token = model.generation_config.decoder_start_token_id

    @property
    def training_tokens(self) -> int:
        if self.encoder_adapted:
            return self.pass_tokens // 2
        # A frozen encoder keeps no activations for the backward pass.
        return self.pass_tokens * 4

    def passes(self, prompts: Sequence[Tokens]) -> list[list[int]]:
        """One call of `read` takes any prompts, since it divides the encoder's work itself."""
        return [list(range(len(prompts)))]

    def training_passes(self, lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
        """The rows of a training batch, divided into passes of at most `budget` tokens."""
        return by_length(lengths, budget, slack=0.6)

    def read(self, prompts: Sequence[Tokens], replies: Sequence[Sequence[int]]) -> HiddenStates:
        """The final states after each prompt and after each token of its reply, row after row."""
        encoder_states = self._encode([prompt.prompt for prompt in prompts])
        rows = []
        for prompt, reply in zip(prompts, replies, strict=True):
            rows.append(self._decoder_row(prompt, reply))
        ids, filled = pad(rows, self.model.device)
        leads = torch.tensor([len(prompt.lead) for prompt in prompts])
        wanted = filled.bool().cpu() & (torch.arange(ids.shape[1]) >= leads[:, None])

        def forward() -> torch.Tensor:
            states, mask = _padded(encoder_states)
            return self.forward(ids, states, mask, cache=None)

        return self.head.inputs(forward, wanted)

    def write(self, seqs: Sequence[SequenceState], cache_tokens: int) -> Iterator[None]:
        """Finishes the sequences, and those that resume them, with one encoder pass each."""
        seqs = unfinished(seqs)
        while seqs:
            # Rows step together, so they must start from the same place in the decoder.
            by_start: dict[int, list[SequenceState]] = defaultdict(list)
            for seq in seqs:
                by_start[len(seq.prompt.lead) + len(seq.tokens)].append(seq)
            for alike in by_start.values():
                yield from self._write(alike)
            seqs = unfinished(seqs)

    def _write(self, seqs: Sequence[SequenceState]) -> Iterator[None]:
        fresh = [seq.prompt.prompt for seq in seqs if not seq.cached]
        encoded_now = iter(self._encode(fresh) if fresh else [])
        encoder_states = []
        for seq in seqs:
            if seq.cached:
                encoder_states.append(seq.kv_cache)
            else:
                encoder_states.append(next(encoded_now))
        rows = [self._decoder_row(seq.prompt, seq.tokens) for seq in seqs]
        ids, _ = pad(rows, self.model.device)
        with recording(self.model, any(seq.records for seq in seqs)) as recorder:
            yield from decode(_Decoding(self, recorder, ids, encoder_states), seqs)

    def _decoder_row(self, prompt: Tokens, reply: Sequence[int]) -> tuple[int, ...]:
        return (self._start_token, *prompt.lead, *reply)

    def release(self) -> bool:
        self.encoder_adapted = is_adapted(self.model.get_encoder())
        return False

    def forward(
        self, ids: torch.Tensor, states: torch.Tensor, mask: torch.Tensor, cache: Any
    ) -> torch.Tensor:
        logits: torch.Tensor = self.model(
            encoder_outputs=BaseModelOutput(last_hidden_state=states),
            attention_mask=mask,
            decoder_input_ids=ids,
            use_cache=cache is not None,
            **{self._cache_argument: cache},
        ).logits
        return logits.float()

    def _encode(self, prompts: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
        if self.encoder_adapted:
            states = encoded(prompts, self._run_encoder, self.pass_tokens, None)
        elif prompts == self._latest_prompts:
            states = self._latest_states  # An answer follows its verdict.
        else:
            with torch.no_grad():
                states = encoded(prompts, self._run_encoder, self.pass_tokens, self.states_dir)
            self._latest_prompts = prompts
            self._latest_states = states
        return [state.to(self.model.device) for state in states]

    def _run_encoder(self, prompts: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
        encoder = self.model.get_encoder()
        if self._t5_on_cpu:
            return t5.encode_packed(encoder, prompts)
        ids, mask = pad(prompts, self.model.device)
        states = encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return [state[: len(prompt)] for state, prompt in zip(states, prompts, strict=True)]


def _padded(states: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each prompt's encoder states as one batch, and its mask."""
    masks = [state.new_ones(len(state), dtype=torch.long) for state in states]
    return pad_sequence(states, batch_first=True), pad_sequence(masks, batch_first=True)


class _Decoding:
    """A batch's encoder states and the decoder's KV cache, between decode steps."""

    def __init__(
        self,
        network: EncoderDecoder,
        recorder: HiddenStateRecorder,
        ids: torch.Tensor,
        encoder_states: list[torch.Tensor],
    ) -> None:
        self.network = network
        self.recorder = recorder
        self.states, self.mask = _padded(encoder_states)
        self.cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        self._feed(ids)

    def keep(self, rows: torch.Tensor) -> None:
        self.cache.self_attention_cache.batch_select_indices(rows)
        self.cache.cross_attention_cache.batch_select_indices(rows)
        self.states = self.states[rows]
        self.mask = self.mask[rows]

    def step(self, tokens: torch.Tensor) -> None:
        self._feed(tokens[:, None].to(self.mask.device))

    def kv_cache(self, row: int) -> torch.Tensor:
        return self.states[row, : int(self.mask[row].sum())].clone()

    def _feed(self, ids: torch.Tensor) -> None:
        # These models have no `logits_to_keep`, so trim what enters the head instead. Given a
        # strided slice, torch would copy the head's weights once for each row.
        head = self.network.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, given: given[0][:, -1:].contiguous()):
            logits = self.network.forward(ids, self.states, self.mask, self.cache)
        self.logits = logits[:, 0]
        self.hidden = self.recorder.take()
