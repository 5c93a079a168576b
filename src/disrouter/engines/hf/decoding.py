"""The general token loop: a padded batch, which rows leave as they finish."""

from collections.abc import Sequence
from inspect import signature
from typing import Protocol

import torch

from disrouter.engines.hf.draft import Draft
from disrouter.engines.hf.sampling import choose


class Decoding(Protocol):
    logits: torch.Tensor

    def keep(self, rows: torch.Tensor) -> None: ...

    def step(self, tokens: torch.Tensor) -> None: ...


def advance(logits: torch.Tensor, drafts: Sequence[Draft]) -> torch.Tensor:
    """Gives each draft its next token, and returns the tokens."""
    if any(heat := [draft.request.temperature for draft in drafts]):
        draws = [float(draft.draws(1)[0]) for draft in drafts]
        tokens = choose(logits, logits.new_tensor(heat), logits.new_tensor(draws))
    else:
        tokens = logits.argmax(-1)
    scores = logits.gather(1, tokens[:, None])[:, 0].tolist()
    for draft, token, score in zip(drafts, tokens.tolist(), scores, strict=True):
        draft.score = score
        draft.extend([token])
    return tokens


def decode(decoding: Decoding, drafts: Sequence[Draft]) -> None:
    active = list(drafts)
    while True:
        tokens = advance(decoding.logits, active)
        staying = [row for row, draft in enumerate(active) if draft.finish is None]
        if not staying:
            return
        if len(staying) < len(active):
            decoding.keep(torch.tensor(staying))
            active, tokens = [active[row] for row in staying], tokens[staying]
        decoding.step(tokens)


def cache_argument(model: torch.nn.Module) -> str:
    """transformers renamed this argument during version 5."""
    return "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
