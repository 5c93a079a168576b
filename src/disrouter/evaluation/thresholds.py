"""thresholds.csv: what each member's confidence is held against, for each router of agents."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from disrouter.evaluation.fitted_routers import FittedRouters
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.chain import Gate
from disrouter.routers.self_routing import SelfRouter

_COLUMNS = ["pool", "router", "alpha", "model", "agent", "rule", "answers_from", "answers_below"]
# Confidences crowd near 0 and 1, so they are tried at even steps in log-odds.
_TRIED = np.concatenate([[0], expit(np.linspace(-16, 16, 641)), [1]])


def threshold_table(fitted: FittedRouters, alphas: Sequence[float]) -> pd.DataFrame:
    """A `gate` answers from one confidence up, and may also answer below another."""
    routers = [name for name in fitted.names if isinstance(fitted.routers[name], AgentRouter)]
    rows = [row for alpha in alphas for name in routers for row in _rows(fitted, name, alpha)]
    return pd.DataFrame(rows, columns=_COLUMNS)


def _rows(fitted: FittedRouters, name: str, alpha: float) -> Iterator[tuple[Any, ...]]:
    router: Any = fitted.routers[name]
    weights = fitted.weights(name, alpha)
    chain = router.chain(weights) if isinstance(router, SelfRouter) and router.runs_live else None
    gates = dict(chain.gates) if chain else {}
    for index, model in enumerate(fitted.evidence.evaluation.models):
        rule = "no_fixed_threshold"
        bounds = np.nan, np.nan
        if index in gates:
            rule = "gate"
            bounds = _bounds(gates[index])
        elif chain:
            rule = "always_answers" if index == chain.final else "left_out"
        agent = router.agent.signal_at(weights.cost)
        yield fitted.evidence.pool, name, alpha, model, agent, rule, *bounds


def _bounds(gate: Gate) -> tuple[float, float]:
    """The confidence from which it answers, and that below which it does. Either may be NaN."""
    passes = np.flatnonzero(~gate(_TRIED))
    if not len(passes):
        return 0.0, np.nan
    first = passes[0]
    last = passes[-1]
    answers_from = np.nan
    if last + 1 < len(_TRIED):
        answers_from = _edge(gate, _TRIED[last], _TRIED[last + 1])
    answers_below = np.nan
    if first:
        answers_below = _edge(gate, _TRIED[first], _TRIED[first - 1])
    return answers_from, answers_below


def _edge(gate: Gate, passes: float, answers: float) -> float:
    """The confidence between these two at which the gate changes, by finer and finer grids."""
    for _ in range(4):
        tried = np.linspace(passes, answers, 200)
        place = int(gate(tried).argmax())
        passes = tried[place - 1]
        answers = tried[place]
    return round(float(answers), 9)
