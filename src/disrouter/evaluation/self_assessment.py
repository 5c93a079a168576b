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
        for row in reliability(agent.confidence, agent.correct)
    ]
    return {
        "self_assessment": pd.DataFrame([row for agent in agents for row in _rows(agent, scopes)]),
        "reliability": pd.DataFrame(
            bins, columns=["model", "agent", "confidence", "accuracy", "n"]
        ),
    }


def _rows(agent: SelfAssessment, scopes: Scopes) -> Iterator[dict[str, Any]]:
    """A group's rows are pooled; `auroc_within` is the mean of its benchmarks' own AUROCs."""
    each = {
        scope: assess(agent.confidence[rows], agent.correct[rows])
        for scope, rows in scopes.rows.items()
    }
    for scope, rows in scopes.rows.items():
        within = [each[name]["auroc"] for name in scopes.groups.get(scope, [scope])]
        defined = [value for value in within if not np.isnan(value)]
        yield {
            "model": agent.model,
            "agent": agent.agent,
            "scope": scope,
            "n": len(rows),
            **each[scope],
            "auroc_within": np.mean(defined) if defined else np.nan,
            "forced_accuracy_change": agent.correct[rows].mean() - agent.base_correct[rows].mean(),
        }
