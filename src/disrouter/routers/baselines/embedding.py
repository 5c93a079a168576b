"""Frozen features of questions, and the base of the baselines that read them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from disrouter.engines.identity import identify
from disrouter.routers.base import Context, Observed, Outcomes
from disrouter.routers.baselines.tuning import LearnedRouter, questions
from disrouter.store.store import Arrays
from disrouter.support.hashing import digest
from disrouter.support.progress import progress

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_MOST_TOKENS = 256
# Given a model, token ids and their mask, makes a vector for each row.
Pooling = Callable[[Any, Any, Any], Any]
# The vectors of some texts, and the parameters × tokens that each took.
Encoded = tuple[np.ndarray, np.ndarray]


class EmbeddingRouter(LearnedRouter):
    """A baseline that reads each question through a frozen `encoder`, once for all its refits."""

    encoder: str

    def __post_init__(self) -> None:
        identify(self.encoder)

    def pretrained_models(self) -> list[str]:
        return [self.encoder]

    def inherit(self, original: Self) -> None:
        self._seen = original._seen

    def fit(self, train: Outcomes, calibration: Outcomes, context: Context) -> None:
        super().fit(train, calibration, context)
        for rows in (self.train, self.calibration):
            self.embedded(rows)

    def encode(self, texts: Sequence[str]) -> Encoded:
        return embed(texts, self.encoder, self.context)

    def embedded(self, rows: Observed) -> Encoded:
        texts = questions(rows)
        if not all(text in self._seen for text in texts):
            new_vectors, new_compute = self.encode(texts)
            for text, vector, used in zip(texts, new_vectors, new_compute, strict=True):
                self._seen[text] = (vector, used)
        pairs = [self._seen[text] for text in texts]
        vectors, compute = zip(*pairs, strict=True)
        return np.array(vectors), np.array(compute)

    @cached_property
    def _seen(self) -> dict[str, tuple[np.ndarray, float]]:
        """By text: its vector, and the compute that it took."""
        return {}


def embed(texts: Sequence[str], encoder: str, context: Context) -> Encoded:
    """Sentence embeddings: unit vectors by mean pooling."""

    def mean_pooled(model: Any, tokens: Any, mask: Any) -> Any:
        from torch.nn.functional import normalize

        states = model(input_ids=tokens, attention_mask=mask).last_hidden_state.float()
        return normalize((states * mask[..., None]).sum(1))

    return encode("embed", mean_pooled, texts, encoder, context)


def encode(name: str, pool: Pooling, texts: Sequence[str], model: str, context: Context) -> Encoded:
    """Runs the model on the texts. The result is stored under the `name` of the pooling."""
    identity = identify(model)

    def compute() -> Arrays:
        import torch
        from transformers import AutoModel

        from disrouter.engines import hardware
        from disrouter.engines.hf.batching import by_length, pad
        from disrouter.engines.hf.loading import load_pretrained

        device = hardware.resolve_device(context.device)
        network, tokenizer = load_pretrained(AutoModel, identity, device, context.dtype)
        # A decoder's tokenizer makes no token of an empty text.
        filled = [text or "." for text in texts]
        ids = tokenizer(filled, truncation=True, max_length=_MOST_TOKENS)["input_ids"]
        lengths = [len(row) for row in ids]
        vectors: dict[int, np.ndarray] = {}
        with torch.no_grad(), progress("embedding queries", sum(lengths)) as advance:
            for batch in by_length(lengths, hardware.pass_tokens(device)):
                tokens, mask = pad([ids[index] for index in batch], network.device)
                pooled = pool(network, tokens, mask).cpu().numpy()
                vectors.update(zip(batch, pooled, strict=True))
                advance(int(mask.sum()))
        return {
            "vectors": np.array([vectors[index] for index in range(len(ids))]),
            "compute": np.array(lengths, float) * network.num_parameters(),
        }

    if context.dtype == "float32":
        key = digest(name, identity.key, list(texts))
    else:
        key = digest(name, identity.key, list(texts), context.dtype)
    stored = context.store.arrays(key, "embedding", compute)
    return stored["vectors"], stored["compute"]
