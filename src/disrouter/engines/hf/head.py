"""A model's output head, apart from its body, so that logits exist only where they are wanted."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch


class HiddenStates(NamedTuple):
    """What enters the output head at some positions of one forward pass."""

    values: torch.Tensor
    # The same positions, as rows of any of that pass's activations, flattened to tokens × width.
    positions: torch.Tensor


class OutputHead:
    """The map from final hidden states to fp32 logits, as the model's own forward pass has it."""

    def __init__(self, model: Any) -> None:
        self.model = model
        # While training in fp16: the factor on gradients that keeps small ones from underflowing.
        self.loss_scale = 1.0

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self._layer(hidden) if self._is_plain else self._through_model(hidden)
        scaled: torch.Tensor = logits.float()
        if self.loss_scale != 1 and scaled.requires_grad:
            scaled.register_hook(lambda gradient: gradient * self.loss_scale)
        return scaled

    def margins(self, hidden: torch.Tensor, sides: torch.Tensor) -> torch.Tensor:
        """Each row's first logit less its second, for the two tokens that `sides` gives it.

        Those two are computed in fp32. In bf16, a logit of 20 moves in steps of 0.125.
        """
        layer = getattr(self._layer, "base_layer", self._layer)
        sides = sides.to(layer.weight.device)

        def in_fp32(_: Any, given: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
            if output.dtype == torch.float32 or type(layer) is not torch.nn.Linear:
                return output
            rows = len(sides)
            weights = layer.weight[sides].float()
            states = given[0].view(rows, 1, -1).float()
            exact = (weights * states).sum(-1)
            if layer.bias is not None:
                exact = exact + layer.bias[sides]
            return output.float().view(rows, -1).scatter(1, sides, exact).view(output.shape)

        self._is_plain  # noqa: B018  Its trial pass must not meet the hook.
        with layer.register_forward_hook(in_fp32):
            logits = self(hidden)
        chosen = logits.gather(1, sides.to(logits.device))
        return chosen[:, 0] - chosen[:, 1]

    def inputs(self, forward: Callable[[], Any], wanted: torch.Tensor) -> HiddenStates:
        """Runs `forward` except its head. `wanted` marks positions, as rows × tokens."""
        positions = wanted.flatten().nonzero()[:, 0]
        seen = []

        def take(_: Any, given: tuple[torch.Tensor]) -> torch.Tensor:
            hidden = given[0]
            seen.append(hidden.flatten(0, 1).index_select(0, positions.to(hidden.device)))
            return hidden[:1, :1]  # The head gets one token, whose logits are not used.

        with self._layer.register_forward_pre_hook(take):
            forward()
        return HiddenStates(seen[0], positions)

    @property
    def _layer(self) -> Any:
        return self.model.get_output_embeddings()

    @cached_property
    @torch.no_grad()
    def _is_plain(self) -> bool:
        """Whether the layer's output is the logits. Gemma caps it, and Granite scales it."""
        seen: list[torch.Tensor] = []
        with (
            # Enlarged, so that a cap shows.
            self._layer.register_forward_pre_hook(lambda _, given: 30 * given[0]),
            self._layer.register_forward_hook(lambda _, __, out: seen.append(out.clone())),
        ):
            logits = self._one_token()
        return torch.equal(logits.float(), seen[0].to(logits.device).float())

    def _through_model(self, hidden: torch.Tensor) -> torch.Tensor:
        """Swaps the states into a pass over one token, which does the rest in the model's way."""
        with self._layer.register_forward_pre_hook(lambda *_: hidden[None]):
            return self._one_token()[0]

    def _one_token(self) -> torch.Tensor:
        ids = torch.ones(1, 1, dtype=torch.long, device=self.model.device)
        inputs = {"input_ids": ids}
        if self.model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = ids
        logits: torch.Tensor = self.model(**inputs, use_cache=False).logits
        return logits
