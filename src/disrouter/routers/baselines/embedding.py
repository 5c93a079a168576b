"""Frozen sentence embeddings for the baselines."""

from collections.abc import Sequence

import numpy as np

from disrouter.engines.identity import identify
from disrouter.hashing import digest
from disrouter.progress import progress
from disrouter.routers.base import Context

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_MOST_TOKENS = 256


def embed(texts: Sequence[str], encoder: str, context: Context) -> tuple[np.ndarray, np.ndarray]:
    """Unit vectors by mean pooling, and the parameters × tokens that each took."""
    identity = identify(encoder)

    def compute() -> dict[str, np.ndarray]:
        import torch
        from transformers import AutoModel

        from disrouter.engines import hardware
        from disrouter.engines.hf.batching import by_length, pad
        from disrouter.engines.hf.loading import load_pretrained

        device = hardware.resolve_device(context.device)
        model, tokenizer = load_pretrained(AutoModel, identity, device, context.dtype)
        ids = tokenizer(list(texts), truncation=True, max_length=_MOST_TOKENS)["input_ids"]
        lengths = [len(row) for row in ids]
        vectors = torch.zeros(len(ids), model.config.hidden_size)
        with torch.no_grad(), progress("embedding queries", sum(lengths)) as advance:
            for batch in by_length(lengths, hardware.pass_tokens(device)):
                tokens, mask = pad([ids[index] for index in batch], model.device)
                states = model(input_ids=tokens, attention_mask=mask).last_hidden_state.float()
                vectors[batch] = torch.nn.functional.normalize(
                    (states * mask[..., None]).sum(1)
                ).cpu()
                advance(int(mask.sum()))
        return {
            "vectors": vectors.numpy(),
            "compute": np.array(lengths, float) * model.num_parameters(),
        }

    key = digest("embed", identity.key, list(texts), *{context.dtype} - {"float32"})
    stored = context.store.arrays(key, "embedding", compute)
    return stored["vectors"], stored["compute"]
