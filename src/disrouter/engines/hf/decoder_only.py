"""Any decoder-only model, through its plain forward pass and transformers' own `generate`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from disrouter.engines.hf.batching import by_length, pad
from disrouter.engines.hf.codec import Tokens
from disrouter.engines.hf.decoding import advance
from disrouter.engines.hf.head import HiddenStates, OutputHead
from disrouter.engines.hf.hidden_states import HiddenStateRecorder, recording
from disrouter.engines.hf.sequence import SequenceState, unfinished


class DecoderOnly:
    """The network for any decoder-only model, and the base of the faster ones.

    It writes one reply at a time through `generate`, so it assumes nothing about the architecture.
    """

    path = "`generate`, one reply at a time"
    # A batch holds this many times what the cache does.
    refills = 1
    # The tokens that its self-test writes.
    trial_steps = 2

    def __init__(self, model: Any, pass_tokens: int) -> None:
        self.model = model
        self.pass_tokens = pass_tokens
        self.head = OutputHead(model)

    @classmethod
    def obstacle(cls, model: Any) -> str | None:
        """Why this model cannot take this path, where it cannot."""
        return None

    @property
    def training_tokens(self) -> int:
        return self.pass_tokens // 2

    def release(self) -> bool:
        """Drops what it keeps between calls, and says whether it must then be checked again."""
        return False

    def passes(self, prompts: Sequence[Tokens]) -> list[list[int]]:
        """The prompts' positions, divided into calls of `read` that fit."""
        return list(by_length([len(prompt) for prompt in prompts], self.pass_tokens, slack=0.1))

    def training_passes(self, lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
        """The rows of a training batch, divided into passes of at most `budget` tokens."""
        return by_length(lengths, budget, slack=0.6)

    def read(self, prompts: Sequence[Tokens], replies: Sequence[Sequence[int]]) -> HiddenStates:
        """The final states after each prompt and after each token of its reply, row after row."""
        rows = [prompt.followed_by(reply) for prompt, reply in zip(prompts, replies, strict=True)]
        # On the right, padding is unseen by any causal model.
        ids, mask = pad(rows, self.model.device)
        starts = ids.new_tensor([len(prompt) - 1 for prompt in prompts])
        wanted = mask.bool() & (torch.arange(ids.shape[1], device=ids.device) >= starts[:, None])
        forward = partial(self.model, input_ids=ids, attention_mask=mask, use_cache=False)
        return self.head.inputs(forward, wanted)

    def write(self, seqs: Sequence[SequenceState], cache_tokens: int) -> Iterator[None]:
        """Finishes the sequences, and those that go on from them. It yields now and then."""
        seqs = unfinished(seqs)
        while seqs:
            with recording(self.model, any(seq.records for seq in seqs)) as recorder:
                yield from self._write(seqs, recorder)
            seqs = unfinished(seqs)

    def _write(
        self, seqs: Sequence[SequenceState], recorder: HiddenStateRecorder
    ) -> Iterator[None]:
        for seq in seqs:
            self._generate([seq], recorder)
            yield

    def _generate(self, seqs: Sequence[SequenceState], recorder: HiddenStateRecorder) -> None:
        """`generate` runs the model, while the sequences choose the tokens and when to stop."""
        ids, mask = pad([seq.row for seq in seqs], self.model.device, left=True)
        # A recurrent state cannot be wound back or regrouped, so each row is read from its start.
        for seq in seqs:
            seq.cached = 0
            seq.resumable = False

        def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            """Logits that leave `generate` no choice but the tokens that the sequences took."""
            rows = [row for row, seq in enumerate(seqs) if seq.finish is None]
            chosen = torch.zeros_like(logits)
            hidden = recorder.take()
            if hidden is not None:
                hidden = hidden[rows]
            tokens = advance(logits[rows], hidden, [seqs[row] for row in rows])
            chosen[rows, tokens] = 1
            return chosen

        def finished(*_: Any, **__: Any) -> torch.Tensor:
            return ids.new_full((len(seqs),), all(seq.finish for seq in seqs)).bool()

        # Without the checkpoint's own penalties, beams or sampling, which no other path applies.
        checkpoint_config = self.model.generation_config
        self.model.generation_config = GenerationConfig()
        try:
            self.model.generate(
                input_ids=ids,
                attention_mask=mask,
                max_new_tokens=max(seq.request.max_new_tokens for seq in seqs),
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([finished]),
            )
        finally:
            self.model.generation_config = checkpoint_config


class Batched(DecoderOnly):
    """The network that calls `generate` on a batch, for a model that ignores left padding."""

    path = "`generate`"

    def _write(
        self, seqs: Sequence[SequenceState], recorder: HiddenStateRecorder
    ) -> Iterator[None]:
        self._generate(seqs, recorder)
        yield
