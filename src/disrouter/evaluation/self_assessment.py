"""Tables of how well each agent knows its limits."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from disrouter.evaluation.evidence import SelfAssessment
from disrouter.metrics.assessment import assess, reliability
from disrouter.metrics.scopes import Scopes


def assessment_tables(agents: Sequence[SelfAssessment], scopes: Scopes) -> dict[str, pd.DataFrame]:
    if not agents:
        return {}
    bins = [
        (agent.model, agent.agent, *row)
        for agent in agents
        for row in reliability(agent.confidence[_checked(agent)], agent.correct[_checked(agent)])
    ]
    return {
        "self_assessment": pd.DataFrame([row for agent in agents for row in _rows(agent, scopes)]),
        "reliability": pd.DataFrame(
            bins, columns=["model", "agent", "confidence", "accuracy", "n"]
        ),
    }


def _checked(agent: SelfAssessment) -> np.ndarray:
    return np.ones(len(agent.correct), dtype=bool) if agent.checked is None else agent.checked


def _rows(agent: SelfAssessment, scopes: Scopes) -> Iterator[dict[str, Any]]:
    """A group's rows are pooled; `auroc_within` is the mean of its benchmarks' own AUROCs."""
    checked = _checked(agent)
    each = {
        scope: assess(agent.confidence[rows], agent.correct[rows], checked[rows])
        for scope, rows in scopes.rows.items()
    }
    for scope, rows in scopes.rows.items():
        within = [each[name]["auroc"] for name in scopes.groups.get(scope, [scope])]
        defined = [value for value in within if not np.isnan(value)]
        sample = rows[checked[rows]]
        change = np.nan
        if agent.base_correct is not None:
            change = agent.correct[sample].mean() - agent.base_correct[sample].mean()
        yield {
            "model": agent.model,
            "agent": agent.agent,
            "scope": scope,
            "n": len(rows),
            **each[scope],
            "auroc_within": np.mean(defined) if defined else np.nan,
            "forced_accuracy_change": change,
            "n_forced": len(sample),
        }
