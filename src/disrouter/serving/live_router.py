"""A stored router, fitted again, and the weights that it decides by for an α, budget or keep."""

from collections.abc import Mapping
from functools import cached_property, lru_cache, partial
from typing import NamedTuple, cast

from disrouter.artifacts.cascade_file import SINGLE, CascadeConfig, unpacked
from disrouter.artifacts.former_tradeoff import FormerTradeoff
from disrouter.errors import InputError
from disrouter.metrics.utility import Weights
from disrouter.routers import Context
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.factory import build_router
from disrouter.routers.fitted import FittedRouter
from disrouter.routers.mesh import Mesh
from disrouter.routers.tradeoff import Mix, Tradeoff, at_price
from disrouter.serving.single import SingleModel
from disrouter.store import Store
from disrouter.tasks.splits import unit_hash

_MOST_REMEMBERED = 64


class Aim(NamedTuple):
    """One of "alpha", "budget" and "keep", with its value."""

    name: str
    value: float


def one_aim(aims: Mapping[str, float | None]) -> Aim | None:
    """The aim that has a value, if one has. Two are refused."""
    given = [Aim(name, value) for name, value in aims.items() if value is not None]
    if len(given) > 1:
        raise InputError(f"Give {given[0].name} or {given[1].name}, not both.")
    return given[0] if given else None


class LiveRouter:
    """A cascade's router, fitted on its calibration rows for the members from `first` on."""

    def __init__(self, config: CascadeConfig, name: str, first: int, store: Store) -> None:
        self.config = config
        rows = config.calibration(first)
        build = partial(build_live_router, config, name)
        self.fitted = FittedRouter(name, build, rows, rows, Context(store), config.safeguard)
        self._mix = lru_cache(_MOST_REMEMBERED)(self._mix_for)
        self.expected_shares = lru_cache(_MOST_REMEMBERED)(self._shares_at)

    def weights(self, aim: Aim, question: str = "", pressure: float = 0.0) -> tuple[float, Weights]:
        """The α and the weights that meet the aim.

        A budget or keep is met by a mix of two values of α, and a hash of the question picks one.
        `pressure` moves a budget's mix that share of the way to the cheapest setting.
        """
        if aim.name == "alpha":
            return aim.value, self.fitted.guarded(Weights.of(self.config.utility, aim.value))
        mix = self._mix(aim)
        if pressure:
            mix = cast(Tradeoff, self._tradeoff).cheapened(mix, pressure)
        cheaper, costlier = mix.sides
        price, member = costlier if unit_hash(question, 0, "mix") < mix.share else cheaper
        # A price is the paper's α. The blend trades at that rate where (1−α)/α equals it.
        alpha = price if self.config.utility == "paper" else 1 / (1 + price)
        return alpha, at_price(self.fitted, price, member)

    def warning(self, aim: Aim) -> str | None:
        """Checks the aim, and says so if no setting is shown to meet it."""
        self.weights(aim)
        if aim.name == "alpha":
            return None
        return self._mix(aim).warning(aim.name, aim.value, len(self._tradeoff.rows))

    def _mix_for(self, aim: Aim) -> Mix:
        if aim.name == "keep" and not 0 < aim.value <= 1:
            raise InputError(f"keep is {aim.value}. Give a number above 0 and up to 1.")
        if not aim.value > 0:
            raise InputError(f"budget is {aim.value}. Give a number above 0.")
        rows = self.fitted.calibration
        cheapest = rows.costs.argmin()
        if aim.name == "budget" and aim.value < rows.costs[cheapest] - 1e-9:
            raise InputError(
                f"budget is {aim.value:g}, and the cheapest member, {rows.models[cheapest]}, "
                f"costs {rows.costs[cheapest]:.4g}. Give at least that."
            )
        return self._tradeoff.mix(aim.name, aim.value)

    def _shares_at(self, weights: Weights) -> dict[str, float]:
        """The share of the calibration rows that each member answers; empty if that is unknown."""
        if not self._has_calibration:
            return {}
        rows = self.fitted.calibration
        shares = rows.shares(self.fitted.route(rows, weights).model)
        return dict(zip(rows.models, shares.tolist(), strict=True))

    @property
    def _has_calibration(self) -> bool:
        router = cast(AgentRouter, self.fitted.router)
        read = router.agent.signals if router.agent.signal in router.needs else ()
        return bool(self.config.benchmarks) and set(read) <= set(self.config.signals)

    @cached_property
    def _tradeoff(self) -> Tradeoff | FormerTradeoff:
        config = self.config
        if not self._has_calibration:
            raise InputError(
                f"{self.fitted.name} has no calibration rows to choose by. Give alpha, or run "
                "again with budget or keep."
            )
        if config.is_former:
            return FormerTradeoff(self.fitted, config.unscored)
        return Tradeoff(
            self.fitted,
            config.target_confidence,
            config.evaluation_rows,
            config.unscored,
            with_members=config.mixes_members,
        )


def build_live_router(config: CascadeConfig, name: str) -> AgentRouter:
    """The stored router, not yet fitted."""
    if name == SINGLE:
        return SingleModel()
    router = build_router(name, config.routers[name], config.agents, stored=True)
    if not isinstance(router, AgentRouter):
        raise InputError(f"{name} is no longer a cascade of agents. Restore its class.")
    router.restore(unpacked(config.kept.get(name)))
    if isinstance(router, Mesh) and config.is_former:
        router.shortlist = len(config.members)
    return router
