"""Llama and Qwen read prompts unpadded, and read a shared system prompt or passage once."""

from collections.abc import Iterable, Sequence
from random import Random
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from disrouter.engines.codec import Codec, Tokens
from disrouter.engines.decoder_only import DecoderOnly
from disrouter.engines.draft import Draft
from disrouter.engines.prefix_tree import PrefixTree, by_prefix
from disrouter.engines.slots import PACES, Mixer, SlotLoop
from disrouter.errors import first_line
from disrouter.types import Finish, Prompt, Request

_FAMILIES = ("llama", "qwen2", "qwen3")
_ATTENTION = "disrouter"
_CHECKED_PROMPT_TOKENS = (3, 6, 11, 20)
# The mean error in a logit that rounding explains, in standard deviations of the logits.
_TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 0.15}


class Llama(DecoderOnly):
    def __init__(self, model: Any, pass_tokens: int) -> None:
        super().__init__(model, pass_tokens)
        AttentionInterface.register(_ATTENTION, _attention)
        AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(_ATTENTION)
        self.pace = PACES[model.device.type]
        self._loop: SlotLoop | None = None

    @staticmethod
    def suits(config: Any) -> bool:
        """Tokens must meet only in plain causal attention, at positions that never rescale."""
        kinds = set(getattr(config, "layer_types", None) or ())
        rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
        return (
            config.model_type in _FAMILIES
            and kinds <= {"full_attention"}
            and rope not in ("dynamic", "longrope")
        )

    @classmethod
    def obstacle(cls, model: Any) -> str | None:
        """Why this model cannot run here, where it cannot."""
        if not cls.suits(model.config):
            return f"its architecture, {model.config.model_type}, is not plain Llama or Qwen"
        if len({weight.device for weight in model.parameters()}) > 1:
            return "it is spread over several devices"
        if model.device.type == "cuda" and model.dtype == torch.float32:
            return "flash attention needs engine.dtype=bfloat16"
        return None

    @property
    def loop(self) -> SlotLoop:
        if self._loop is None:
            self._loop = SlotLoop(self.model, self.pace, self._read)
        return self._loop

    def release(self) -> None:
        """Drops the cache and the graphs, which another adapter could not use."""
        self._loop = None

    def passes(self, prompts: Sequence[Tokens]) -> list[list[int]]:
        return list(by_prefix([p.followed_by() for p in prompts], self.pass_tokens))

    def logits(self, prompts: Sequence[Tokens], replies: Sequence[Sequence[int]]) -> torch.Tensor:
        rows = [p.followed_by(reply) for p, reply in zip(prompts, replies, strict=True)]
        tree = PrefixTree(rows, self.pass_tokens, self.model.device)
        ends = zip(tree.paths, replies, strict=True)
        wanted = [node for path, reply in ends for node in path[-len(reply) - 1 :]]
        hidden = self._read(tree, lambda _, *states: tree.attend(*states))
        chosen = hidden.index_select(0, torch.tensor(wanted, device=hidden.device))
        logits: torch.Tensor = self.model.get_output_embeddings()(chosen).float()
        return logits

    def _read(self, tree: PrefixTree, mixer: Mixer) -> torch.Tensor:
        device = self.model.device
        hidden: torch.Tensor = self.model.get_decoder()(
            input_ids=torch.tensor([tree.tokens], device=device),
            position_ids=torch.tensor([tree.positions], device=device),
            # Given any mask of four dimensions, transformers builds none.
            attention_mask=torch.ones(1, 1, 1, 1, device=device),
            use_cache=False,
            mixer=mixer,
        ).last_hidden_state[0]
        return hidden

    @torch.no_grad()
    def fault(self, codec: Codec) -> str | None:
        """Writes a few tokens, and says how they differ from a plain pass's, if they do."""
        rng, steps = Random(0), max(self.pace.look_every, 2)
        vocabulary = range(min(len(codec.tokenizer), self.model.config.vocab_size))
        drafts = [
            _Trial(
                Request(Prompt(""), steps), Tokens(tuple(rng.choices(vocabulary, k=n)), ()), codec
            )
            for n in _CHECKED_PROMPT_TOKENS
        ]
        try:
            self.loop.write(drafts, 1024, self.pass_tokens)
        except Exception as error:  # Whatever a kernel or a newer transformers raises.
            return f"the fast loop failed ({type(error).__name__}: {first_line(error)})"
        errors = []
        for draft, score in zip(reversed(drafts), self.loop.scores.tolist(), strict=False):
            ids = torch.tensor([draft.prompt.followed_by(draft.tokens[:-1])])
            plain = (
                self.model(ids.to(self.model.device), use_cache=False).logits[0, -steps:].float()
            )
            chosen = plain[range(steps), draft.tokens]
            missed = (plain.amax(-1) - chosen).mean()
            errors.append(float((missed + (chosen[-1] - score).abs()) / plain.std()))
        error_share = sum(errors) / len(errors)
        if error_share <= _TOLERANCES.get(self.model.dtype, _TOLERANCES[torch.bfloat16]):
            return None
        return f"the fast loop's logits are {error_share:.2f} deviations from a plain pass's"


class _Trial(Draft):
    """Ends only at its limit."""

    def extend(self, tokens: Iterable[int]) -> None:
        self.tokens += tokens
        if len(self.tokens) >= self.request.max_new_tokens:
            self.finish = Finish.LENGTH


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    mixer: Mixer | None = None,
    **options: Any,
) -> Any:
    if mixer is None:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return mixer(module.layer_idx, query, key, value, options["scaling"])[None], None
