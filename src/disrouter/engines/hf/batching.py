"""Batches of similar length under a token budget."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence


def by_length(
    lengths: Sequence[int], budget: int, rows: Sequence[int] | None = None, slack: float = 1.0
) -> Iterator[list[int]]:
    """Yields positions, longest first, so that a batch too big for memory fails at once.

    Item i fills `rows[i]` rows. A batch also ends where a row would be more than `slack` padding.
    """
    batch: list[int] = []
    filled = 0
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        needed = rows[index] if rows else 1
        width = lengths[batch[0]] if batch else 0
        if batch and ((filled + needed) * width > budget or lengths[index] < (1 - slack) * width):
            yield batch
            batch, filled = [], 0
        batch.append(index)
        filled += needed
    if batch:
        yield batch


def packed(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Yields positions, longest first, for a model that reads rows unpadded."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if batch and sum(lengths[i] for i in (*batch, index)) > budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def pad(
    rows: Sequence[Sequence[int]], device: torch.device, left: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Token ids and their mask. Only the mask marks padding: a pad token may be the end token."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    padded = partial(pad_sequence, batch_first=True, padding_side="left" if left else "right")
    return padded(tensors).to(device), padded(list(map(torch.ones_like, tensors))).to(device)
