"""The token loop: rows sample independently and leave the batch as they finish."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch

from disrouter.engines.codec import Codec
from disrouter.engines.stopping import finish_of, may_complete
from disrouter.hashing import derive_seed
from disrouter.types import Finish, Request


class Decoding(Protocol):
    logits: torch.Tensor

    def keep(self, rows: torch.Tensor) -> None: ...

    def step(self, tokens: torch.Tensor) -> None: ...


def decode(
    decoding: Decoding,
    requests: Sequence[Request],
    codec: Codec,
    on_text: Callable[[str], None] | None = None,
) -> list[tuple[list[int], Finish]]:
    # One random stream per request, so that neither batching nor resuming changes a sample.
    streams = [np.random.default_rng(derive_seed(r.prompt, r.seed, r.sample)) for r in requests]
    written: list[list[int]] = [[] for _ in requests]
    finishes: dict[int, Finish] = {}
    active = list(range(len(requests)))
    while True:
        tokens = _choose(
            decoding.logits,
            [requests[row].temperature for row in active],
            [streams[row].random() for row in active],
        )
        for row, token in zip(active, tokens.tolist(), strict=True):
            written[row].append(token)
            if finish := _finish(written[row], requests[row], codec):
                finishes[row] = finish
            elif on_text:
                on_text(codec.decode(written[row]).strip())
        staying = _compact([row not in finishes for row in active])
        if not staying:
            return [(written[row], finishes[row]) for row in range(len(requests))]
        if len(staying) < len(active):
            decoding.keep(torch.tensor(staying))
            active, tokens = [active[slot] for slot in staying], tokens[staying]
        decoding.step(tokens)


def _choose(logits: torch.Tensor, temperatures: list[float], draws: list[float]) -> torch.Tensor:
    if not any(temperatures):
        return logits.argmax(-1)
    heat = logits.new_tensor(temperatures)
    cumulative = (logits / heat.clamp(min=1e-6)[:, None]).softmax(-1).cumsum(-1)
    thresholds = logits.new_tensor(draws)[:, None] * cumulative[:, -1:]
    sampled = torch.searchsorted(cumulative, thresholds)[:, 0]
    return sampled if all(temperatures) else torch.where(heat > 0, sampled, logits.argmax(-1))


def _finish(tokens: list[int], request: Request, codec: Codec) -> Finish | None:
    if tokens[-1] in codec.end_tokens:
        return Finish.END
    # Decoding every row's whole reply at every step would take longer than a GPU's step.
    text = codec.decode(tokens) if may_complete(codec.piece(tokens[-1])) else ""
    finish = finish_of(text, tokens)
    return finish or (Finish.LENGTH if len(tokens) >= request.max_new_tokens else None)


def _compact(alive: list[bool]) -> list[int]:
    """The live slots, ordered so that the last ones fill the gaps and the rest stay put."""
    count = sum(alive)
    movers = [slot for slot in range(count, len(alive)) if alive[slot]]
    return [slot if alive[slot] else movers.pop() for slot in range(count)]
