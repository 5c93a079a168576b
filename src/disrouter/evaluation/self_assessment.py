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
    rows: list[dict[str, Any]] = []
    bins = []
    for agent in agents:
        rows += _rows(agent, scopes)
        forced = _forced(agent)
        for confidence, accuracy, count in reliability(
            agent.confidence[forced], agent.correct[forced]
        ):
            bins.append((agent.model, agent.agent, confidence, accuracy, count))
    columns = ["model", "agent", "confidence", "accuracy", "n"]
    return {
        "self_assessment": pd.DataFrame(rows),
        "reliability": pd.DataFrame(bins, columns=columns),
    }


def _forced(agent: SelfAssessment) -> np.ndarray:
    return np.ones(len(agent.correct), dtype=bool) if agent.forced is None else agent.forced


def _rows(agent: SelfAssessment, scopes: Scopes) -> Iterator[dict[str, Any]]:
    """A group's rows are pooled, except in `auroc_within` and `auroc_length`."""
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
    """By scope: the mean of its benchmarks' AUROCs, and that mean's interval."""
    areas = {}
    variances = {}
    for name, rows in scopes.benchmarks.items():
        known = rows[_forced(agent)[rows]]
        areas[name] = auroc(score[known], agent.correct[known])
        variances[name] = auroc_variance(score[known], agent.correct[known], scopes.passages[known])
    found = {}
    for scope in scopes.rows:
        names = scopes.groups.get(scope, [scope])
        mean, low, high = mean_auroc([areas[n] for n in names], [variances[n] for n in names])
        found[scope] = {column: mean, f"{column}_low": low, f"{column}_high": high}
    return found
