"""The fast path for Llama and models built like it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from disrouter.engines.hf.batching import packed
from disrouter.engines.hf.codec import Tokens
from disrouter.engines.hf.continuous_batching import DEVICE_CONFIGS, AttentionFn, ContinuousBatcher
from disrouter.engines.hf.decoder_only import DecoderOnly
from disrouter.engines.hf.head import HiddenStates
from disrouter.engines.hf.loading import is_quantised
from disrouter.engines.hf.prefix_tree import PrefixTree, by_prefix
from disrouter.engines.hf.sequence import SequenceState

_FAMILIES = ("llama", "qwen2", "qwen3", "olmo2", "smollm3", "granite", "granitemoehybrid")
FLASH_DTYPES = (torch.bfloat16, torch.float16)
_ATTENTION = "disrouter"
# `_weight_first` is faster for a layer with this many weights or more, and this many rows or fewer.
_LARGE_WEIGHT = 200_000
_FEW_ROWS = 192


class Llama(DecoderOnly):
    """The network with prefix sharing and continuous batching.

    Prompts are read unpadded as a prefix tree, so a shared system prompt or passage is read once.
    """

    path = "continuous batching"

    def __init__(self, model: Any, pass_tokens: int) -> None:
        super().__init__(model, pass_tokens)
        AttentionInterface.register(_ATTENTION, _attention)
        AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(_ATTENTION)
        self.config = DEVICE_CONFIGS[model.device.type]
        self.refills = self.config.refills
        self.trial_steps = max(self.config.sync_every, 2)
        self._batcher: ContinuousBatcher | None = None
        if model.device.type == "cpu" and model.dtype == torch.float32 and not is_quantised(model):
            for layer in model.modules():
                if type(layer) is torch.nn.Linear and layer.weight.numel() >= _LARGE_WEIGHT:
                    layer.forward = partial(_weight_first, layer)  # type: ignore[method-assign]

    @staticmethod
    def suits(config: Any) -> bool:
        """Whether tokens meet only in plain causal attention, at positions that never rescale."""
        layer_types = set(getattr(config, "layer_types", None) or ())
        rope = getattr(config, "rope_parameters", None) or {}
        return (
            config.model_type in _FAMILIES
            and layer_types <= {"full_attention"}
            and rope.get("rope_type") not in ("dynamic", "longrope")
            # Granite 4 has one type for its dense models and for those with experts or no rotation.
            and not getattr(config, "num_local_experts", 0)
            and getattr(config, "position_embedding_type", "rope") == "rope"
        )

    @classmethod
    def obstacle(cls, model: Any) -> str | None:
        if not cls.suits(model.config):
            return f"its architecture, {model.config.model_type}, is not Llama or its plain kin"
        if len({weight.device for weight in model.parameters()}) > 1:
            return "it is spread over several devices"
        if model.device.type == "cuda" and model.dtype not in FLASH_DTYPES:
            return "flash attention needs a 16-bit engine.dtype"
        return None

    @property
    def batcher(self) -> ContinuousBatcher:
        if self._batcher is None:
            self._batcher = ContinuousBatcher(self.model, self.config, self._read)
        return self._batcher

    def release(self) -> bool:
        self._batcher = None
        return self.config.captures  # A graph with an adapter's layers is another graph.

    def write(self, seqs: Sequence[SequenceState], cache_tokens: int) -> Iterator[None]:
        return self.batcher.write(seqs, cache_tokens, self.pass_tokens)

    def passes(self, prompts: Sequence[Tokens]) -> list[list[int]]:
        rows = [prompt.followed_by() for prompt in prompts]
        return list(by_prefix(rows, self.pass_tokens))

    @property
    def training_tokens(self) -> int:
        """Nothing is padded, so a larger pass wastes nothing. It is lowered to what fits."""
        return self.pass_tokens * 2

    def training_passes(self, lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
        return packed(lengths, budget)

    def read(self, prompts: Sequence[Tokens], replies: Sequence[Sequence[int]]) -> HiddenStates:
        rows = [prompt.followed_by(reply) for prompt, reply in zip(prompts, replies, strict=True)]
        tree = PrefixTree(rows, self.pass_tokens, self.model.device)
        # The nodes of each prompt's last token, and of its reply.
        wanted = []
        for path, reply in zip(tree.paths, replies, strict=True):
            wanted += path[-len(reply) - 1 :]

        def attention_fn(
            layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
        ) -> torch.Tensor:
            return tree.attend(q, k, v, scale)

        hidden = self._read(tree, attention_fn)
        positions = torch.tensor(wanted, device=hidden.device)
        return HiddenStates(hidden.index_select(0, positions), positions)

    def _read(self, tree: PrefixTree, attention_fn: AttentionFn) -> torch.Tensor:
        device = self.model.device
        hidden: torch.Tensor = self.model.get_decoder()(
            input_ids=torch.tensor([tree.tokens], device=device),
            position_ids=torch.tensor([tree.positions], device=device),
            # Given any mask of four dimensions, transformers builds none.
            attention_mask=torch.ones(1, 1, 1, 1, device=device),
            use_cache=False,
            attention_fn=attention_fn,
        ).last_hidden_state[0]
        return hidden


def _weight_first(layer: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    """A linear layer. For a step's few rows, MKL on two threads is faster at W·xᵀ than at x·Wᵀ."""
    rows = x.reshape(-1, x.shape[-1])
    count = len(rows)
    if not 1 < count <= _FEW_ROWS:
        return torch.nn.functional.linear(x, layer.weight, layer.bias)
    # Rows beyond a multiple of four would take its slow kernel.
    rows = torch.nn.functional.pad(rows, (0, 0, 0, -count % 4))
    out = (layer.weight @ rows.T).T[:count].contiguous().view(*x.shape[:-1], -1)
    if layer.bias is None:
        return out
    return out + layer.bias


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    attention_fn: AttentionFn | None = None,
    **options: Any,
) -> Any:
    """The attention that transformers calls: the `attention_fn` passed down, or else plain SDPA."""
    if attention_fn is None:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    # From 1 × heads × tokens × width to tokens × heads × width.
    query = query[0].transpose(0, 1)
    key = key[0].transpose(0, 1)
    value = value[0].transpose(0, 1)
    mixed = attention_fn(module.layer_idx, query, key, value, options["scaling"])
    return mixed[None], None
