"""Losses over the whole vocabulary, which never hold more than a few tokens' logits."""

from collections.abc import Callable, Sequence

import torch

from disrouter.engines.hf.codec import Tokens
from disrouter.engines.hf.head import OutputHead
from disrouter.engines.hf.model import LoadedModel

# 64 MB in fp32.
_CHUNK_LOGITS = 1 << 24


def reply_log_probs(
    model: LoadedModel, prompts: Sequence[Tokens], replies: Sequence[Sequence[int]]
) -> torch.Tensor:
    """log π(reply | prompt) for each row."""
    hidden = model.network.read(prompts, [reply[:-1] for reply in replies]).values
    tokens = torch.tensor([token for reply in replies for token in reply])

    def cross_entropy(logits: torch.Tensor, chunk: slice) -> torch.Tensor:
        wanted = tokens[chunk].to(logits.device)
        return torch.nn.functional.cross_entropy(logits, wanted, reduction="none")

    losses = _chunked(model.network.head, hidden, cross_entropy)
    return -sum_by_row(losses, list(map(len, replies)))


def kl_divergence(
    head: OutputHead, hidden: torch.Tensor, starting_hidden: torch.Tensor
) -> torch.Tensor:
    """KL(π ‖ π₀) at each position, from the final hidden states of the policy and of its start."""

    def divergence(logits: torch.Tensor, chunk: slice) -> torch.Tensor:
        log_probs = logits.log_softmax(-1)
        probs = log_probs.exp()
        log_ratios = log_probs - head(starting_hidden[chunk]).log_softmax(-1)
        return (probs * log_ratios).sum(-1)

    return _chunked(head, hidden, divergence)


def sum_by_row(values: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
    """Sums values that are given row after row, `counts[i]` of them for row i."""
    return torch.stack([row.sum() for row in values.split(list(counts))])


def _chunked(
    head: OutputHead, hidden: torch.Tensor, loss: Callable[[torch.Tensor, slice], torch.Tensor]
) -> torch.Tensor:
    """Each position's loss, with its gradient towards `hidden`.

    A position's loss depends on that position's state alone. So each chunk's gradient is taken at
    once, and its logits are dropped, as in a fused linear cross-entropy.
    """
    size = max(1, _CHUNK_LOGITS // head.model.config.get_text_config().vocab_size)
    values = []
    gradients = []
    with torch.enable_grad():
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            states = hidden[chunk].detach().requires_grad_()
            losses = loss(head(states), chunk)
            values.append(losses.detach().to(hidden.device))
            gradients.append(torch.autograd.grad(losses.sum(), states)[0])
    # This is zero, and carries the gradient.
    carrier = ((hidden - hidden.detach()).float() * torch.cat(gradients)).sum(-1)
    return torch.cat(values) + carrier
