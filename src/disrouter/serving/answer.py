"""What a live cascade returns."""

from dataclasses import dataclass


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
