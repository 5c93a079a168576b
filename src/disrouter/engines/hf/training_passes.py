"""Fits a training step into memory, by gradient accumulation and then by gradient checkpointing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from transformers.modeling_layers import GradientCheckpointingLayer

from disrouter.engines import hardware
from disrouter.engines.hf.decoder_only import DecoderOnly
from disrouter.engines.hf.encoder_decoder import EncoderDecoder
from disrouter.errors import InputError
from disrouter.support.progress import log

# Smaller passes leave a GPU idle, which costs more than checkpointing does.
_EFFICIENT_TOKENS = 2048
_LEAST_TOKENS = 16


class TrainingPasses:
    """A plan that divides each training step into forward passes, whose gradients accumulate.

    With `recompute` as None, a pass is checkpointed only if its activations would not fit.
    """

    def __init__(self, model: Any, recompute: bool | None) -> None:
        self.model = model
        self.recompute = recompute
        # The tokens whose activations fit in memory without checkpointing.
        self._fitting_tokens = hardware.activation_tokens(model)
        # A pass has `_share` of `_budget` tokens. The share halves whenever memory runs out.
        self._budget = _EFFICIENT_TOKENS
        self._share = 1.0

    def split(
        self, network: DecoderOnly | EncoderDecoder, lengths: Sequence[int]
    ) -> Iterator[list[int]]:
        """Yields each pass's rows. Run its forward and backward before taking the next."""
        self._budget = min(network.training_tokens, max(self._fitting_tokens, _EFFICIENT_TOKENS))
        for rows in network.training_passes(lengths, int(self._share * self._budget)):
            recompute = self.recompute
            if recompute is None:
                tokens = sum(lengths[row] for row in rows)
                # After running out of memory, the estimate is not to be trusted.
                recompute = tokens > self._share**2 * self._fitting_tokens
            if recompute and self.model.supports_gradient_checkpointing:
                with _checkpointing(self.model):
                    yield rows
            else:
                yield rows

    def shrink(self) -> None:
        """Halves the tokens in a pass, after the device has run out of memory."""
        if self._share * self._budget < _LEAST_TOKENS:
            fix = "Set training.gradient_checkpointing=true, or lower engine.max_prompt_tokens"
            if self.recompute:
                fix = "Lower engine.max_prompt_tokens"
            raise InputError(f"One training example does not fit in the device's memory. {fix}.")
        self._share /= 2
        hardware.release_memory()
        log.warning("Out of memory; going on with %d tokens a pass", self._share * self._budget)


@contextmanager
def _checkpointing(model: Any) -> Iterator[None]:
    # transformers renamed these methods during version 5.
    if hasattr(model, "activation_checkpointing_enable"):
        enable = model.activation_checkpointing_enable
        disable = model.activation_checkpointing_disable
    else:
        enable = model.gradient_checkpointing_enable
        disable = model.gradient_checkpointing_disable
    enable({"use_reentrant": False})
    # A layer recomputes only while training. Setting its own flag alone leaves dropout off.
    layers = [
        module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)
    ]
    for layer in layers:
        layer.training = True
    try:
        yield
    finally:
        for layer in layers:
            layer.training = False
        disable()
        model.disable_input_require_grads()
