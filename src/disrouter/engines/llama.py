"""Llama and Qwen read prompts unpadded, and read a shared system prompt or passage once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import Cache

from disrouter.engines.batching import pad
from disrouter.engines.cache import new_cache
from disrouter.engines.codec import Tokens
from disrouter.engines.decoder_only import DecoderOnly
from disrouter.engines.prefix_tree import PrefixTree, Row, along, by_prefix

_FAMILIES = ("llama", "qwen2", "qwen3")
_ATTENTION = "disrouter"
KeysAndValues = list[tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class _Reading:
    tree: PrefixTree
    kept: KeysAndValues | None


class Llama(DecoderOnly):
    def __init__(self, model: Any, pass_tokens: int) -> None:
        super().__init__(model, pass_tokens)
        AttentionInterface.register(_ATTENTION, _attention)
        AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(_ATTENTION)

    @staticmethod
    def suits(config: Any) -> bool:
        """Tokens must meet only in plain causal attention, with no sliding window."""
        kinds = set(getattr(config, "layer_types", None) or ())
        return config.model_type in _FAMILIES and kinds <= {"full_attention"}

    def passes(self, prompts: Sequence[Tokens]) -> list[list[int]]:
        return list(by_prefix([p.followed_by() for p in prompts], self.pass_tokens))

    def logits(self, prompts: Sequence[Tokens], replies: Sequence[Sequence[int]]) -> torch.Tensor:
        rows = [p.followed_by(reply) for p, reply in zip(prompts, replies, strict=True)]
        return self._read_tree(rows, [len(reply) + 1 for reply in replies], None)[1]

    def read(self, prompts: Sequence[Tokens], owners: Sequence[int]) -> tuple[Cache, torch.Tensor]:
        paths, logits, passes, nodes = {}, {}, [], 0
        for batch in self.passes(prompts):
            kept: KeysAndValues = []
            rows = [prompts[index].followed_by() for index in batch]
            tree, last = self._read_tree(rows, [1] * len(rows), kept)
            for index, path, row in zip(batch, tree.paths, last, strict=True):
                paths[index], logits[index] = [nodes + node for node in path], row
            nodes += len(tree.tokens)
            passes.append(kept)
        padded, _ = pad([paths[owner] for owner in owners], self.model.device, left=True)
        cache = new_cache()
        for layer in range(len(passes[0])):
            keys, values = zip(*(kept.pop(0) for kept in passes), strict=True)
            cache.update(along(padded, torch.cat(keys)), along(padded, torch.cat(values)), layer)
        return cache, torch.stack([logits[owner] for owner in owners])

    def _read_tree(
        self, rows: Sequence[Row], counts: Sequence[int], kept: KeysAndValues | None
    ) -> tuple[PrefixTree, torch.Tensor]:
        """The logits after the last `counts[i]` tokens of each row i."""
        device = self.model.device
        tree = PrefixTree(rows, self.pass_tokens, device)
        wanted = [node for path, n in zip(tree.paths, counts, strict=True) for node in path[-n:]]
        hidden = self.model.get_decoder()(
            input_ids=torch.tensor([tree.tokens], device=device),
            position_ids=torch.tensor([tree.positions], device=device),
            # Given any mask of four dimensions, transformers builds none.
            attention_mask=torch.ones(1, 1, 1, 1, device=device),
            use_cache=False,
            reading=_Reading(tree, kept),
        ).last_hidden_state[0]
        chosen = hidden.index_select(0, torch.tensor(wanted, device=hidden.device))
        return tree, self.model.get_output_embeddings()(chosen).float().to(device)


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    reading: _Reading | None = None,
    **options: Any,
) -> Any:
    if reading is None:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if reading.kept is not None:
        reading.kept.append((key, value))
    return reading.tree.attend(query, key, value, options["scaling"])[None], None
