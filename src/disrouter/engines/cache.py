"""A key-value cache that writes in place; the stock one copies itself for every token."""

import inspect
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer

_HEADROOM = 32


class _InPlaceLayer(DynamicLayer):
    _buffers: tuple[torch.Tensor, ...] = ()

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if not self._buffers or end > self._buffers[0].shape[2]:
            grown = tuple(
                new.new_empty(*new.shape[:2], end + _HEADROOM, new.shape[3])
                for new in (key_states, value_states)
            )
            for buffer, old in zip(grown, self._buffers, strict=False):
                buffer[:, :, :start] = old[:, :, :start]
            self._buffers = grown
        keys, values = self._buffers
        keys[:, :, start:end], values[:, :, start:end] = key_states, value_states
        self.keys, self.values = keys[:, :, :end], values[:, :, :end]
        return self.keys, self.values

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        length = self.get_seq_length()
        self._buffers = tuple(keep_rows(buffer, indices) for buffer in self._buffers)
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)


def keep_rows(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`tensor[rows]`, in place, copying only the rows that move."""
    rows = rows.to(tensor.device)
    (moved,) = (rows != torch.arange(len(rows), device=tensor.device)).nonzero(as_tuple=True)
    tensor[moved] = tensor[rows[moved]]
    return tensor[: len(rows)]


def new_cache() -> Cache:
    return Cache(layer_class_to_replicate=_InPlaceLayer)


def cache_argument(model: torch.nn.Module) -> str:
    """transformers renamed this argument during version 5."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
