"""Tables of how well each agent knows its limits."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from disrouter.metrics.assessment import assess, auroc, auroc_variance, mean_auroc, reliability
from disrouter.metrics.scopes import Scopes
from disrouter.outcomes.evidence import SelfAssessment


def assessment_tables(agents: Sequence[SelfAssessment], scopes: Scopes) -> dict[str, pd.DataFrame]:
    if not agents:
        return {}
    bins = [
        (agent.model, agent.agent, *row)
        for agent in agents
        for row in reliability(agent.confidence[_forced(agent)], agent.correct[_forced(agent)])
    ]
    return {
        "self_assessment": pd.DataFrame([row for agent in agents for row in _rows(agent, scopes)]),
        "reliability": pd.DataFrame(
            bins, columns=["model", "agent", "confidence", "accuracy", "n"]
        ),
    }


def _forced(agent: SelfAssessment) -> np.ndarray:
    return np.ones(len(agent.correct), dtype=bool) if agent.forced is None else agent.forced


def _rows(agent: SelfAssessment, scopes: Scopes) -> Iterator[dict[str, Any]]:
    """A group's rows are pooled, but for `auroc_within` and `auroc_length`."""
    forced = _forced(agent)
    within = _within("auroc_within", agent.confidence, agent, scopes)
    # The control: a shorter question as the surer one.
    shortness = np.full(len(forced), np.nan) if agent.lengths is None else -agent.lengths
    by_length = _within("auroc_length", shortness, agent, scopes)
    for scope, rows in scopes.rows.items():
        sample = rows[forced[rows]]
        yield {
            "model": agent.model,
            "agent": agent.agent,
            "scope": scope,
            "n": len(rows),
            **assess(agent.confidence[rows], agent.correct[rows], forced[rows]),
            **within[scope],
            **by_length[scope],
            "forced_accuracy_change": agent.accuracy_change(rows),
            "n_forced": len(sample),
            "note": agent.note,
            "follows_format": agent.follows_format,
        }


def _within(
    column: str, score: np.ndarray, agent: SelfAssessment, scopes: Scopes
) -> dict[str, dict[str, float]]:
    """By scope: the mean of its benchmarks' own AUROCs, and that mean's interval."""
    areas, variances = {}, {}
    for name, rows in scopes.benchmarks.items():
        own = rows[_forced(agent)[rows]]
        areas[name] = auroc(score[own], agent.correct[own])
        variances[name] = auroc_variance(score[own], agent.correct[own], scopes.passages[own])
    found = {}
    for scope in scopes.rows:
        names = scopes.groups.get(scope, [scope])
        mean, low, high = mean_auroc([areas[n] for n in names], [variances[n] for n in names])
        found[scope] = {column: mean, f"{column}_low": low, f"{column}_high": high}
    return found
