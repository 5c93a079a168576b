"""The two utility formulas, as weights on accuracy and on cost."""

from dataclasses import dataclass
from typing import Any

from disrouter.errors import InputError


@dataclass(frozen=True)
class Weights:
    """The terms of a utility: offset + `accuracy` × accuracy − `cost` × cost."""

    accuracy: float
    cost: float
    offset: float = 0.0

    @classmethod
    def of(cls, formula: str, alpha: float) -> "Weights":
        if not 0 <= alpha <= 1:
            raise InputError(f"alpha is {alpha}. Give a number from 0 to 1.")
        if formula == "paper":
            return cls(1.0, alpha)
        if formula == "blend":
            return cls(alpha, round(1 - alpha, 9), round(1 - alpha, 9))
        raise InputError(f"Unknown utility {formula!r}. Use 'paper' or 'blend'.")

    def utility(self, accuracy: Any, cost: Any) -> Any:
        return self.offset + self.accuracy * accuracy - self.cost * cost
