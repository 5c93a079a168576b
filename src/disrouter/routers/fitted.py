"""A router with its fitting rows, which can say how it does on rows that it has not seen."""

import gc
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from disrouter.errors import InputError
from disrouter.metrics.resampling import bootstrap, folds, standard_error
from disrouter.metrics.utility import Weights
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.base import Context, Outcomes, Router, Routes, RouteScores
from disrouter.routers.simple import BestSingle, Oracle

_FOLDS = 5
# The safeguard: the best single model gets a bonus of _BONUS / √rows on every query, unless the
# router's cross-fitted lead over it is more than _STANDARD_ERRORS.
_BONUS = 2.0
_STANDARD_ERRORS = 2.33
_MOST_REMEMBERED = 64
# With more calibration rows than this, a chain or mesh has too few parameters to overfit.
_MANY_ROWS = 50_000


class _Fold(NamedTuple):
    """Some of the calibration rows, their places among all, and a router fitted on the others."""

    places: np.ndarray
    rows: Outcomes
    fitted: "FittedRouter"


@dataclass(eq=False)
class FittedRouter:
    """A router fitted on `train` and `calibration`, which `build` can make again for other rows.

    Evaluation and serving both route through this. It hides the outcomes, checks the routes, holds
    the safeguard, and gives a user's code a copy of every array.
    """

    name: str
    build: Callable[[], Router]
    train: Outcomes
    calibration: Outcomes
    context: Context
    safeguard: bool = False
    # For a refit: the fit on all the rows and members.
    original: "FittedRouter | None" = None

    def __post_init__(self) -> None:
        has_one_split = self.train is self.calibration
        self.calibration = self.calibration.numbered()
        if has_one_split:
            self.train = self.calibration
        self.router = self.build()
        if self.original:
            self.router.inherit(self.original.router)
        train, calibration = self._isolated((self.train, self.calibration))
        self.router.fit(train, calibration, self.context)
        self._guarded = lru_cache(_MOST_REMEMBERED)(self._with_safeguard)
        self._cross_fitted = lru_cache(_MOST_REMEMBERED)(self._cross_fit)

    @property
    def learns(self) -> bool:
        """Whether its routes depend on the fitting rows."""
        return bool(self.router.needs & {"train", "calibration"})

    @property
    def is_best_single(self) -> bool:
        return type(self.router).route is BestSingle.route

    def guarded(self, weights: Weights) -> Weights:
        """The weights that the router decides by: these, with the safeguard's bonus if any."""
        heeds_bonus = isinstance(self.router, AgentRouter) and self.router.is_safeguarded
        if self.safeguard and heeds_bonus and not self._has_ample_rows:
            return self._guarded(weights)
        return weights

    def with_bonus(self, weights: Weights) -> Weights:
        rows = self.calibration
        bonus = _BONUS * weights.accuracy / len(rows) ** 0.5
        best_single = rows.models[rows.best_single(weights)]
        return replace(weights, favourite=best_single, bonus=bonus)

    def route(self, rows: Outcomes, weights: Weights) -> Routes:
        """The routes under exactly these weights, which the caller may have `guarded`."""
        if weights.only_member in rows.models:
            member = rows.models.index(weights.only_member)
            return Routes.direct(np.full(len(rows), member), len(rows.models))
        queries = rows if type(self.router) is Oracle else rows.blinded()
        decided = self.router.route(self._isolated(queries), weights)
        return self._checked(self._isolated(decided), rows)

    def _checked(self, decided: Routes | np.ndarray, rows: Outcomes) -> Routes:
        """What the router returned, as `Routes`, unless that cannot be right."""
        model = np.asarray(decided.model if isinstance(decided, Routes) else decided)
        if (
            model.shape != (len(rows),)
            or model.dtype.kind not in "iu"
            or model.min() < 0
            or model.max() >= len(rows.models)
        ):
            raise InputError(
                f"{self.name}.route must return one model index, from 0 to "
                f"{len(rows.models) - 1}, for each query."
            )
        if not isinstance(decided, Routes):
            return Routes.direct(model, len(rows.models))
        charged_for_answer = decided.charged[np.arange(len(rows)), model]
        if (charged_for_answer < 1).any():
            raise InputError(f"{self.name}.route must charge in full for the model that answers.")
        return decided

    def held_out(self, weights: Weights) -> RouteScores:
        """Its scores on `held_out_rows`, each from a fit that did not see that row if it can."""
        return self._cross_fitted(weights)

    @cached_property
    def held_out_rows(self) -> Outcomes:
        """The calibration rows, less any that a router which is fitted only once trained on."""
        if self.router.can_refit or self._is_user_defined:
            return self.calibration
        return self.router.calibration

    @property
    def is_held_out(self) -> bool:
        """Whether `held_out` is out of sample. A user's router that is fitted once is not."""
        if self.learns and self._is_user_defined:
            return bool(self._folds)
        return True

    def refit(self, repeat: int) -> "FittedRouter":
        """The router fitted on a bootstrap resample of its rows."""

        def resampled(rows: Outcomes) -> Outcomes:
            return rows.take(bootstrap(rows.groups, rows.benchmarks, repeat))

        calibration = resampled(self.calibration)
        if self.train is self.calibration:
            return self._fitted_on(calibration, calibration)
        return self._fitted_on(resampled(self.train), calibration)

    def only(self, members: Sequence[int]) -> "FittedRouter":
        """The router fitted for a smaller pool."""
        calibration = self.calibration.only(members)
        if self.train is self.calibration:
            return self._fitted_on(calibration, calibration)
        return self._fitted_on(self.train.only(members), calibration)

    def _fitted_on(self, train: Outcomes, calibration: Outcomes) -> "FittedRouter":
        if len(calibration) > _MANY_ROWS:
            gc.collect()  # Earlier fits are in reference cycles, each with its copy of the rows.
        context = self.context
        if self._is_user_defined:
            # Its keys may not name its rows, and would then find the original fit.
            context = replace(context, store=context.store.without_arrays())
        return replace(self, train=train, calibration=calibration, context=context, original=self)

    @cached_property
    def _folds(self) -> list[_Fold]:
        """The folds for cross-fitting. The best single model has none: it counts as chosen."""
        rows = self.calibration
        can_refit = self.learns and self.router.can_refit
        if self.is_best_single or self._has_ample_rows or not can_refit:
            return []
        fold_of_row = folds(rows.groups, _FOLDS)
        if not fold_of_row.any():  # All rows are in one group.
            return []
        fitted_folds = []
        for fold in np.unique(fold_of_row):
            places = np.flatnonzero(fold_of_row == fold)
            other_rows = rows.take(np.flatnonzero(fold_of_row != fold))
            train = other_rows if self.train is rows else self.train
            fitted_folds.append(
                _Fold(places, rows.take(places), self._fitted_on(train, other_rows))
            )
        return fitted_folds

    def _cross_fit(self, weights: Weights) -> RouteScores:
        if not self._folds:
            rows = self.held_out_rows
            return rows.score(self.route(rows, weights))
        correct = np.zeros(len(self.calibration))
        cost = np.zeros(len(self.calibration))
        for fold in self._folds:
            scores = fold.rows.score(fold.fitted.route(fold.rows, weights))
            correct[fold.places] = scores.correct
            cost[fold.places] = scores.cost
        return RouteScores(correct, cost)

    def _with_safeguard(self, weights: Weights) -> Weights:
        rows = self.calibration
        if self.original and self.original.calibration.models == rows.models:
            # A resample takes its rows' scores from the original, to save cross-fitting again.
            earned = self.original.held_out(weights).utility(weights)[rows.calibration_rows]
        else:
            earned = self.held_out(weights).utility(weights)
        lead = earned - rows.utilities(weights)[:, rows.best_single(weights)]
        error = standard_error(lead, rows.row_weights, rows.groups, unseen=1)
        is_significant = rows.row_weights @ lead > _STANDARD_ERRORS * error + 1e-12
        if is_significant:
            return weights
        return self.with_bonus(weights)

    @property
    def _has_ample_rows(self) -> bool:
        has_few_parameters = isinstance(self.router, AgentRouter) and not self._is_user_defined
        return has_few_parameters and len(self.calibration) > _MANY_ROWS

    @property
    def _is_user_defined(self) -> bool:
        return not type(self.router).__module__.startswith("disrouter.")

    def _isolated(self, value: Any) -> Any:
        """A copy for a user's router, so that an edit in place reaches no other router."""
        if self._is_user_defined:
            return deepcopy(value)
        return value
