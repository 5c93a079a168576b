"""Chooses each row's next token without consulting the host, so that a CUDA graph can hold it."""

import torch

from disrouter.errors import NotFiniteError

_BLOCK = 128
# Keeps a draw below the last cumulative sum, past which there is no token.
_BELOW_ONE = 1 - 2**-22


def check_finite(logits: torch.Tensor) -> None:
    """Stops before a reply or a verdict that came from NaN or infinity is stored."""
    if not logits.isfinite().all():
        raise NotFiniteError(
            "The model's logits are not finite. In float16 it overflows, and needs "
            "engine.dtype=bfloat16 or float32. Otherwise its weights or its adapter are damaged."
        )


def choose(
    logits: torch.Tensor, temperatures: torch.Tensor, uniforms: torch.Tensor
) -> torch.Tensor:
    """Inverse-CDF sampling from each row's uniform number; greedy where the temperature is 0.

    It finds a block of tokens first, since a cumulative sum over a whole vocabulary is slow.
    """
    logits = torch.nn.functional.pad(logits, (0, -logits.shape[1] % _BLOCK), value=-torch.inf)
    top, greedy = logits.max(-1)
    blocks = logits.view(len(logits), -1, _BLOCK)

    def weigh(part: torch.Tensor) -> torch.Tensor:
        """exp((logit − top) / temperature): each token's probability, before normalising."""
        weights = part - top.float()[:, None, None]
        weights.div_(temperatures.clamp(min=1e-6)[:, None, None])
        return weights.exp_()

    # The block in which the draw falls.
    block_sums = weigh(blocks).sum(-1)
    running_sums = block_sums.cumsum(-1)
    draw = uniforms[:, None] * running_sums[:, -1:]
    block = _first_above(running_sums, draw)

    # The token within that block.
    block_logits = blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))
    running_in_block = weigh(block_logits)[:, 0].cumsum(-1)
    before_block = (running_sums - block_sums).gather(1, block)
    place = _first_above(running_in_block, (draw - before_block).clamp(min=0))
    return torch.where(temperatures > 0, (block * _BLOCK + place)[:, 0], greedy)


def _first_above(cumulative: torch.Tensor, draw: torch.Tensor) -> torch.Tensor:
    """In each row, the position of the first cumulative sum that exceeds the draw."""
    draw = draw.minimum(cumulative[:, -1:] * _BELOW_ONE)
    return (cumulative <= draw).sum(-1, keepdim=True)
