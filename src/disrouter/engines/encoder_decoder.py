"""Forward passes of an encoder-decoder model."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from disrouter.engines import t5
from disrouter.engines.batching import pad
from disrouter.engines.cache import cache_argument, keep_rows, new_cache
from disrouter.engines.codec import Tokens
from disrouter.engines.states import encoded

# The names of cross-attention's key and value layers.
READS_THE_PROMPT = re.compile(r"(EncDecAttention\.[kv]|encoder_attn\.[kv]_proj)$")


class EncoderDecoder:
    """`states_dir` keeps the unadapted encoder's output, which decoder adapters all share."""

    def __init__(self, model: Any, pass_tokens: int, states_dir: Path | None = None) -> None:
        self.model = model
        self.pass_tokens = pass_tokens
        self.states_dir = states_dir
        self.encoder_adapted = False
        self._latest: tuple[Sequence[tuple[int, ...]], list[torch.Tensor]] = ([], [])
        self._cache_argument = cache_argument(model)
        # Loops over prompts save a CPU the padding, and would leave a GPU idle.
        self._t5_on_cpu = model.config.model_type == "t5" and model.device.type == "cpu"
        self._start = model.generation_config.decoder_start_token_id

    @property
    def training_tokens(self) -> int:
        # A frozen encoder keeps no activations for the backward pass.
        return self.pass_tokens // 2 if self.encoder_adapted else self.pass_tokens * 4

    def passes(self, prompts: Sequence[Tokens]) -> list[list[int]]:
        """One call of `logits` takes any prompts, since it divides the encoder's work itself."""
        return [list(range(len(prompts)))]

    def logits(self, prompts: Sequence[Tokens], replies: Sequence[Sequence[int]]) -> torch.Tensor:
        """The logits after each prompt and after each token of its reply, row after row."""
        each = self._encode([p.prompt for p in prompts])
        rows = [(self._start, *p.lead, *reply) for p, reply in zip(prompts, replies, strict=True)]
        ids, filled = pad(rows, self.model.device)
        leads = torch.tensor([len(p.lead) for p in prompts])
        wanted = filled.bool().cpu() & (torch.arange(ids.shape[1]) >= leads[:, None])
        first = int(leads.min())
        logits = self.forward(ids, *_padded(each), None, ids.shape[1] - first, self.readers(each))
        return logits[wanted[:, first:]]

    def start(self, prompts: Sequence[Tokens], owners: Sequence[int]) -> "_Decoding":
        """Reads each prompt once. Row i continues prompt `owners[i]`. Leads have one length."""
        each = self._encode([prompts[owner].prompt for owner in owners])
        ids, _ = pad([(self._start, *prompts[owner].lead) for owner in owners], self.model.device)
        return _Decoding(self, ids, each)

    def readers(self, each: Sequence[torch.Tensor]) -> t5.Readers:
        return t5.readers(each) if self._t5_on_cpu and not torch.is_grad_enabled() else ()

    def forward(
        self,
        ids: torch.Tensor,
        states: torch.Tensor,
        mask: torch.Tensor,
        cache: Any,
        kept: int,
        readers: t5.Readers = (),
    ) -> torch.Tensor:
        arguments = {self._cache_argument: cache} | ({"readers": readers} if readers else {})
        # These models have no `logits_to_keep`, so trim what enters the head instead.
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, -kept:],)):
            logits: torch.Tensor = self.model(
                encoder_outputs=BaseModelOutput(last_hidden_state=states),
                attention_mask=mask,
                decoder_input_ids=ids,
                use_cache=cache is not None,
                **arguments,
            ).logits
        return logits.float()

    def _encode(self, prompts: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
        if self.encoder_adapted:
            states = encoded(prompts, self._run_encoder, self.pass_tokens, None)
        elif prompts == self._latest[0]:
            states = self._latest[1]  # An answer follows its verdict.
        else:
            with torch.no_grad():
                states = encoded(prompts, self._run_encoder, self.pass_tokens, self.states_dir)
            self._latest = (prompts, states)
        return [state.to(self.model.device) for state in states]

    def _run_encoder(self, prompts: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
        encoder = self.model.get_encoder()
        if self._t5_on_cpu:
            return t5.encode_packed(encoder, prompts)
        ids, mask = pad(prompts, self.model.device)
        states = encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return [state[: len(prompt)] for state, prompt in zip(states, prompts, strict=True)]


def _padded(each: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    masks = [state.new_ones(len(state), dtype=torch.long) for state in each]
    return pad_sequence(each, batch_first=True), pad_sequence(masks, batch_first=True)


class _Decoding:
    def __init__(
        self, network: EncoderDecoder, ids: torch.Tensor, each: list[torch.Tensor]
    ) -> None:
        self.network, self.each, self.readers = network, each, network.readers(each)
        self.states, self.mask = _padded(each)
        self.cache = EncoderDecoderCache(new_cache(), DynamicCache())
        self._feed(ids)

    def keep(self, rows: torch.Tensor) -> None:
        self.cache.self_attention_cache.batch_select_indices(rows)
        self.cache.cross_attention_cache.batch_select_indices(rows)
        self.states, self.mask = keep_rows(self.states, rows), keep_rows(self.mask, rows)
        self.each = [self.each[row] for row in rows.tolist()]
        self.readers = self.network.readers(self.each)

    def step(self, tokens: torch.Tensor) -> None:
        self._feed(tokens[:, None].to(self.mask.device))

    def _feed(self, ids: torch.Tensor) -> None:
        logits = self.network.forward(ids, self.states, self.mask, self.cache, 1, self.readers)
        self.logits = logits[:, 0]
