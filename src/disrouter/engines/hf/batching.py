"""Batches of similar length under a token budget."""

from collections.abc import Iterator, Sequence

import torch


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
    width = max(map(len, rows))
    ids = torch.zeros(len(rows), width, dtype=torch.long)
    mask = torch.zeros_like(ids)
    for index, row in enumerate(rows):
        columns = slice(width - len(row), width) if left else slice(len(row))
        ids[index, columns] = torch.tensor(row, dtype=torch.long)
        mask[index, columns] = 1
    return ids.to(device), mask.to(device)
