"""The general token loop: a padded batch, which rows leave as they finish."""

from collections.abc import Sequence
from typing import Protocol

import torch

from disrouter.engines.draft import Draft
from disrouter.engines.sampling import choose


class Decoding(Protocol):
    logits: torch.Tensor

    def keep(self, rows: torch.Tensor) -> None: ...

    def step(self, tokens: torch.Tensor) -> None: ...


def decode(decoding: Decoding, drafts: Sequence[Draft]) -> None:
    active = list(drafts)
    while True:
        logits, heat = decoding.logits, [draft.request.temperature for draft in active]
        if any(heat):
            draws = [float(draft.draws(1)[0]) for draft in active]
            tokens = choose(logits, logits.new_tensor(heat), logits.new_tensor(draws))
        else:
            tokens = logits.argmax(-1)
        for draft, token in zip(active, tokens.tolist(), strict=True):
            draft.extend([token])
        staying = _compact([draft.finish is None for draft in active])
        if not staying:
            return
        if len(staying) < len(active):
            decoding.keep(torch.tensor(staying))
            active, tokens = [active[slot] for slot in staying], tokens[staying]
        decoding.step(tokens)


def _compact(alive: list[bool]) -> list[int]:
    """The live slots, ordered so that the last ones fill the gaps and the rest stay put."""
    count = sum(alive)
    movers = [slot for slot in range(count, len(alive)) if alive[slot]]
    return [slot if alive[slot] else movers.pop() for slot in range(count)]
