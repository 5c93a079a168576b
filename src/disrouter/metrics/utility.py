"""The two utility formulas, as weights on accuracy and on cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from disrouter.errors import InputError

# A bonus that no utility outweighs.
_OUTRIGHT = 1e9


@dataclass(frozen=True)
class Weights:
    """The terms of a utility: offset + `accuracy` × accuracy − `cost` × cost.

    The safeguard names the best single model as the `favourite`. The chain and the mesh then add
    `bonus` to what its answer is worth as they decide. No score includes it.
    """

    accuracy: float
    cost: float
    offset: float = 0.0
    favourite: str = ""
    bonus: float = 0.0

    DIGESTED_IF_SET: ClassVar = ("favourite", "bonus")

    @classmethod
    def of(cls, formula: str, alpha: float) -> "Weights":
        if not 0 <= alpha <= 1:
            raise InputError(f"alpha is {alpha}. Give a number from 0 to 1.")
        if formula == "paper":
            return cls(accuracy=1.0, cost=alpha)
        if formula == "blend":
            cost_weight = round(1 - alpha, 9)
            return cls(accuracy=alpha, cost=cost_weight, offset=cost_weight)
        raise InputError(f"Unknown utility {formula!r}. Use 'paper' or 'blend'.")

    def utility(self, accuracy: Any, cost: Any) -> Any:
        return self.offset + self.accuracy * accuracy - self.cost * cost

    def only_for(self, member: str) -> "Weights":
        """These weights with no routing: this member's base model answers every query."""
        return replace(self, favourite=member, bonus=_OUTRIGHT)

    @property
    def only_member(self) -> str:
        """The member that `only_for` named; empty if the router decides."""
        if self.bonus == _OUTRIGHT:
            return self.favourite
        return ""

    def bonuses(self, models: Sequence[str]) -> list[float]:
        return [self.bonus if model == self.favourite else 0.0 for model in models]
