"""Static batching: the decode loop of a padded batch, which rows leave as they finish."""

from collections.abc import Iterator, Sequence
from inspect import signature
from typing import Any, Protocol

import torch

from disrouter.engines.hf.sampling import check_finite, choose
from disrouter.engines.hf.sequence import SequenceState


class Decoding(Protocol):
    """A batch after its prefill. `logits` and `hidden` are those of each row's last token."""

    logits: torch.Tensor
    hidden: torch.Tensor | None

    def keep(self, rows: torch.Tensor) -> None: ...

    def step(self, tokens: torch.Tensor) -> None: ...

    def kv_cache(self, row: int) -> Any:
        """What a later batch needs to resume this row."""


def advance(
    logits: torch.Tensor, hidden: torch.Tensor | None, seqs: Sequence[SequenceState]
) -> torch.Tensor:
    """Samples each sequence's next token, appends it, and returns the tokens."""
    temperatures = [seq.request.temperature for seq in seqs]
    if any(temperatures):
        uniforms = [float(seq.uniforms(1)[0]) for seq in seqs]
        tokens = choose(logits, logits.new_tensor(temperatures), logits.new_tensor(uniforms))
    else:
        tokens = logits.argmax(-1)
    chosen_logits = logits.gather(1, tokens[:, None])[:, 0]
    check_finite(chosen_logits)
    scores = chosen_logits.tolist()
    logprobs = []
    if hidden is not None:
        distributions = logits.log_softmax(-1, dtype=torch.float32)
        logprobs = distributions.gather(1, tokens[:, None])[:, 0].tolist()
    for row, (seq, token) in enumerate(zip(seqs, tokens.tolist(), strict=True)):
        seq.score = scores[row]
        if seq.awaits_candidates:
            seq.candidate_logprobs = distributions[row, seq.candidates].tolist()
        states = None if hidden is None else hidden[row:]
        seq.extend([token], logprobs[row : row + 1], states)
    return tokens


def decode(decoding: Decoding, seqs: Sequence[SequenceState]) -> Iterator[None]:
    """Finishes the sequences, and yields after each step."""
    active = list(seqs)
    while True:
        tokens = advance(decoding.logits, decoding.hidden, active)
        for row, seq in enumerate(active):
            if seq.finish and seq.is_continued:
                seq.kv_cache = decoding.kv_cache(row)
            else:
                seq.kv_cache = None
        staying = [row for row, seq in enumerate(active) if seq.finish is None]
        if not staying:
            return
        if len(staying) < len(active):
            decoding.keep(torch.tensor(staying))
            active = [active[row] for row in staying]
            tokens = tokens[staying]
        decoding.step(tokens)
        yield


def cache_argument(model: torch.nn.Module) -> str:
    """The name under which a model takes its KV cache. transformers changed it during version 5."""
    if "cache" in signature(model.forward).parameters:
        return "cache"
    return "past_key_values"
