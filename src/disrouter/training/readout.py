"""Logistic regression on soft labels, with its penalty cross-validated in a single solve."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

from disrouter.metrics.resampling import folds

_INVERSE_PENALTIES = (3e-4, 1e-3, 3e-3, 1e-2, 1e-1, 1.0)
_FOLDS = 5
_MOST_ITERATIONS = 300
# An eigenvalue under this share of the largest is rounding.
_ROUNDING = 1e-14


def fit_readout(
    states: torch.Tensor | np.ndarray,
    p: torch.Tensor | np.ndarray,
    groups: Sequence[Any],
    start: np.ndarray | None = None,
) -> torch.Tensor:
    """The vector whose product with a state, added to `start`, is the log-odds of p.

    LoRA has no bias. The states' large common mean does that job. It is solved on the host, since
    a 7B model's states take gigabytes that its card may lack.
    """
    states = torch.as_tensor(states).cpu().double()
    p = torch.as_tensor(p).to(states)
    spread = states.std(0, correction=0) + 1e-3 * states.abs().mean() + 1e-30
    scaled = states / spread
    # Along the principal axes the curvature is nearly diagonal, so a change of scale evens it out.
    variances, axes = _principal_axes(scaled)
    rotated = scaled @ axes
    penalties = 1 / p.new_tensor(_INVERSE_PENALTIES)
    scale = (variances[:, None, None] / 4 + penalties).rsqrt()
    # One fit for each penalty and fold, and for one more fold that holds nothing out.
    fold_of = torch.as_tensor(folds(groups, _FOLDS))
    held = (fold_of[:, None] == torch.arange(_FOLDS + 1))[:, :, None]
    free = p.new_zeros(len(variances), _FOLDS + 1, len(penalties), requires_grad=True)

    def losses() -> torch.Tensor:
        margins = torch.tensordot(rotated, free * scale, dims=1)
        return log_loss(margins, p[:, None, None].expand_as(margins), reduction="none")

    def objective() -> torch.Tensor:
        free.grad = None
        training_loss = (losses() * ~held).sum()
        penalty = (penalties * (free * scale).square()).sum() / 2
        total: torch.Tensor = training_loss + penalty
        total.backward()
        return total

    optimiser = torch.optim.LBFGS(
        [free],
        max_iter=_MOST_ITERATIONS,
        tolerance_grad=1e-4,
        history_size=20,
        line_search_fn="strong_wolfe",
    )
    optimiser.step(objective)
    with torch.no_grad():
        held_out_losses = (losses() * held).sum((0, 1))
        best = int(held_out_losses.argmin())
        weights = (free * scale)[:, -1, best]
        if start is not None:
            # `start` has no noise, so it is cancelled far more closely than p is fitted.
            weights = weights - rotated.T @ p.new_tensor(start) / (variances + 1)
        direction: torch.Tensor = axes @ weights / spread
    return direction


def _principal_axes(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum of squares along each axis that the rows span, and those axes as columns.

    They come from the smaller Gram matrix, which takes a fraction of an SVD's memory.
    """
    is_wide = rows.shape[1] > rows.shape[0]
    variances, vectors = torch.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
    spanned = variances > _ROUNDING * variances.max()
    variances = variances[spanned]
    vectors = vectors[:, spanned]
    if is_wide:
        return variances, rows.T @ (vectors / variances.sqrt())
    return variances, vectors
