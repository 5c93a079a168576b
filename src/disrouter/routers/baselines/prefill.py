"""A prefill router (arXiv:2603.20895): one small decoder's hidden states predict every model."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from pydantic.dataclasses import dataclass

from disrouter.config import STRICT
from disrouter.engines.identity import identify
from disrouter.errors import InputError
from disrouter.routers.baselines.embedding import Encoded, encode
from disrouter.routers.baselines.predictor import Predictor

_DEPTHS = (0.5, 0.75, 1.0)
_POOLINGS = ("last", "mean")
_COMPONENTS = (8, 32, 128)
# The ridge penalty on whitened components, in rows.
_PENALTY = 30.0


@dataclass(config=STRICT)
class Prefill(Predictor):
    """A router whose `encoder` is a decoder that reads the question, with a linear head on top."""

    encoder: str = "HuggingFaceTB/SmolLM2-135M-Instruct"

    def __post_init__(self) -> None:
        if identify(self.encoder).encoder_decoder:
            raise InputError(f"{self.encoder} is an encoder-decoder. Name a decoder-only model.")

    def encode(self, texts: Sequence[str]) -> Encoded:
        return encode("prefill", _pooled_states, texts, self.encoder, self.context)

    def variants(self) -> list[dict[str, str]]:
        return [
            {"depth": f"{depth:g}", "pooling": pooling, "components": str(components)}
            for depth, pooling, components in product(_DEPTHS, _POOLINGS, _COMPONENTS)
        ]

    def predict(self, known: np.ndarray, labels: np.ndarray, asked: np.ndarray) -> np.ndarray:
        """Principal component regression. Components are uncorrelated, so sizes share one fit."""
        mean_labels = labels.mean(0)
        predictions = []
        for view in range(known.shape[1]):
            states = known[:, view].astype(float)
            centre = states.mean(0)
            spread = states.std(0) + 1e-6
            scaled = (states - centre) / spread

            variances, axes = np.linalg.eigh(scaled.T @ scaled / len(scaled))
            largest_first = np.flatnonzero(variances > 1e-6)[::-1]
            kept = largest_first[: max(_COMPONENTS)]
            whiten = axes[:, kept] / np.sqrt(variances[kept])
            slopes = (scaled @ whiten).T @ (labels - mean_labels) / (len(scaled) + _PENALTY)

            components = (asked[:, view] - centre) / spread @ whiten
            for size in _COMPONENTS:
                predictions.append(mean_labels + components[:, :size] @ slopes[:size])
        return np.array(predictions, dtype=np.float32)


def _pooled_states(model: Any, tokens: Any, mask: Any) -> Any:
    """Rows × (depths × poolings) × width. Tokens are normalised, or the first would dominate."""
    import torch

    output = model(
        input_ids=tokens, attention_mask=mask, output_hidden_states=True, use_cache=False
    )
    layer_count = len(output.hidden_states) - 1  # The first states are the embeddings.
    lengths = mask.sum(1)
    views = []
    for depth in _DEPTHS:
        layer = max(round(depth * layer_count), 1)
        states = output.hidden_states[layer].float()
        states = torch.nn.functional.rms_norm(states, states.shape[-1:]).to(mask.device)
        last = states[torch.arange(len(states)), lengths - 1]
        mean = (states * mask[..., None]).sum(1) / lengths[:, None]
        views += [last, mean]
    return torch.stack(views, dim=1).half()
