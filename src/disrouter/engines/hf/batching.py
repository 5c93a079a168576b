"""Batches of similar length under a token budget."""

from collections.abc import Iterator, Sequence

import torch
from torch.nn.utils.rnn import pad_sequence


def by_length(
    lengths: Sequence[int], budget: int, rows: Sequence[int] | None = None, slack: float = 1.0
) -> Iterator[list[int]]:
    """Yields positions, longest first, so that a batch too big for memory fails at once.

    Item i fills `rows[i]` rows. A batch also ends where a row would be more than `slack` padding.
    """
    batch: list[int] = []
    batch_rows = 0
    for index in _longest_first(lengths):
        item_rows = rows[index] if rows else 1
        if batch:
            width = lengths[batch[0]]
            is_full = (batch_rows + item_rows) * width > budget
            is_too_short = lengths[index] < (1 - slack) * width
            if is_full or is_too_short:
                yield batch
                batch = []
                batch_rows = 0
        batch.append(index)
        batch_rows += item_rows
    if batch:
        yield batch


def packed(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Yields positions, longest first, for a model that reads rows unpadded."""
    batch: list[int] = []
    tokens = 0
    for index in _longest_first(lengths):
        if batch and tokens + lengths[index] > budget:
            yield batch
            batch = []
            tokens = 0
        batch.append(index)
        tokens += lengths[index]
    if batch:
        yield batch


def pad(
    rows: Sequence[Sequence[int]], device: torch.device, left: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Token ids and their mask. Only the mask marks padding: a pad token may be the end token."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    side = "left" if left else "right"
    ids = pad_sequence(tensors, batch_first=True, padding_side=side).to(device)
    ones = [torch.ones_like(tensor) for tensor in tensors]
    mask = pad_sequence(ones, batch_first=True, padding_side=side).to(device)
    return ids, mask


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])
