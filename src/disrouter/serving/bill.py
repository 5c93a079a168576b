"""What each request costs, and the running total by which a budget is held."""

import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from disrouter.artifacts.cascade_file import CascadeConfig
from disrouter.routers.costs import MEASURES

# In multiples of the budget: the debt at which only the cheapest member answers, and the most
# that quiet times can save up.
_MOST_DEBT = 5
_MOST_CREDIT = 1000
_ROUNDING = 1e-9


@dataclass(eq=False)
class Bill:
    """What one request's calls have cost, whether or not its caller got an answer."""

    cost: float = 0.0
    # None if a member that was called has no price.
    cost_usd: float | None = 0.0
    # The usual cost of the answer that is being written, until that call ends.
    pending: float = 0.0
    is_answered: bool = False

    def add(self, cost: float, cost_usd: float | None) -> None:
        self.pending = 0.0
        self.cost += cost
        if cost_usd is None or self.cost_usd is None:
            self.cost_usd = None
        else:
            self.cost_usd += cost_usd

    def add_usage(self, config: CascadeConfig, used: Mapping[str, float], usual: float) -> None:
        """Adds calls that `used` this compute and these dollars, which are NaN where unknown.

        Their `usual` cost stands if the run's costs are fixed, or if a server reported no usage.
        """
        cost = usual
        dollars = used["cost_usd"]
        measure = MEASURES.get(config.cost_by)
        if measure and not math.isnan(used[measure]):
            cost = used[measure] / config.cost_unit
        elif config.cost_by == "dollars":
            dollars = usual * config.cost_unit
        self.add(float(cost), None if math.isnan(dollars) else float(dollars))


class Pacer:
    """The running total of one budget's bills. Threads may share it.

    Its debt is what the queries have cost beyond the budget. A negative debt is credit.
    """

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self._lock = threading.Lock()
        self._debt = 0.0
        self._open_bills: set[Bill] = set()

    @contextmanager
    def paying(self, bill: Bill) -> Iterator[None]:
        """Pays the bill when the block ends, however it ends."""
        with self._lock:
            self._open_bills.add(bill)
        try:
            yield
        finally:
            excess = bill.cost - self.budget
            if not bill.is_answered:  # Only an answer can save anything up.
                excess = max(excess, 0.0)
            with self._lock:
                self._open_bills.remove(bill)
                self._debt = max(self._debt + excess, -_MOST_CREDIT * self.budget)

    def pressure(self) -> float:
        """The need to spend less: 0 with no debt, and 1 with the most that is allowed."""
        with self._lock:
            debt = self._debt + sum(self._pending_excesses())
        pressure = round(debt / (_MOST_DEBT * self.budget), 9)
        return min(max(pressure, 0.0), 1.0)

    def reserve(self, bill: Bill, cost: float) -> bool:
        """Allows an answer that costs more than the router chose to spend, if there is no debt."""
        with self._lock:
            bill.pending = 0.0
            # A cheap answer under way may yet be refused, so its saving is not counted on.
            overruns = [excess for excess in self._pending_excesses() if excess > 0]
            if self._debt + sum(overruns) > _ROUNDING:
                return False
            bill.pending = cost
            return True

    def _pending_excesses(self) -> list[float]:
        """For each answer under way, how far its query is expected to go over the budget."""
        pending = [bill for bill in self._open_bills if bill.pending]
        return [bill.cost + bill.pending - self.budget for bill in pending]
