"""What a live cascade returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Answer:
    """A cascade's reply to one question, with its route.

    `path` lists the members visited, ending with `model`, the one that answered. `confidences` has
    those that gave one; the last need not.
    """

    text: str
    answer: str | None
    model: str
    path: list[str]
    cost: float
    confidences: dict[str, float]
    alpha: float
    prompt_tokens: int
    new_tokens: int
    cut: bool
    # With rejections, if every member that was asked has a price.
    cost_usd: float | None = None
    # Whether its passage lost its end, to fit the model.
    shortened: bool = False


@dataclass(frozen=True, kw_only=True)
class ForwardedAnswer(Answer):
    """A served member's reply to a request that was passed through, as that server gave it."""

    message: dict[str, Any]
    finish_reason: str
