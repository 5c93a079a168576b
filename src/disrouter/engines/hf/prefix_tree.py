"""Prefix sharing: a prefix that several rows have in common is computed once."""

from collections.abc import Iterator, Sequence

import torch
from torch.nn.functional import scaled_dot_product_attention

from disrouter.engines.hf.batching import by_length, pad
from disrouter.engines.hf.codec import shared_length

Row = tuple[int, ...]


class PrefixTree:
    """A trie of rows. `tokens` and `positions` are by node, and `paths[i]` lists row i's nodes."""

    def __init__(self, rows: Sequence[Row], group_tokens: int, device: torch.device) -> None:
        # Each node's number, by its parent's number and its token.
        nodes: dict[tuple[int, int], int] = {}
        self.paths: list[list[int]] = [[] for _ in rows]
        self.positions: list[int] = []
        # For rows of about one length: their paths, and where in these each new node first is.
        self._groups: list[tuple[torch.Tensor, torch.Tensor]] = []
        for group in by_length([len(row) for row in rows], group_tokens, slack=0.1):
            width = len(rows[group[0]])
            firsts = []
            for slot, index in enumerate(group):
                node = -1
                for position, token in enumerate(rows[index]):
                    node = nodes.setdefault((node, token), len(nodes))
                    self.paths[index].append(node)
                    if node == len(self.positions):  # It is new.
                        self.positions.append(position)
                        firsts.append(slot * width + position)
            paths, _ = pad([self.paths[index] for index in group], device)
            self._groups.append((paths, paths.new_tensor(firsts)))
        self.tokens = [token for _, token in nodes]

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Causal attention along every path. Tensors are nodes × heads × width."""
        mixed = []
        for paths, firsts in self._groups:
            # Padding is on the right, where no real token looks, so no mask is needed.
            q = along(paths, queries)
            k = along(paths, keys)
            v = along(paths, values)
            out = scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=scale, enable_gqa=True
            )
            mixed.append(out.transpose(1, 2).flatten(0, 1).index_select(0, firsts.to(out.device)))
        return torch.cat(mixed)


def along(paths: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    """Nodes × heads × width as rows × heads × tokens × width."""
    # Unlike indexing, index_select adds its gradients in a fixed order on a CPU.
    taken = states.index_select(0, paths.flatten().to(states.device))
    return torch.unflatten(taken, 0, paths.shape).transpose(1, 2)


def by_prefix(rows: Sequence[Row], budget: int) -> Iterator[list[int]]:
    """Yields the positions of rows that begin alike, as trees of at most `budget` nodes."""
    batch: list[int] = []
    nodes = 0
    previous: Row = ()
    for index in sorted(range(len(rows)), key=lambda index: rows[index]):
        row = rows[index]
        nodes += len(row) - shared_length(row, previous)
        if batch and nodes > budget:
            yield batch
            batch = []
            nodes = len(row)
        previous = row
        batch.append(index)
    if batch:
        yield batch
