"""The columns of a table of outcomes. docs/replay.md says what each holds.

A signal is one agent's confidence, in one scenario if it has several, such as `sft/balance`. Its
columns start with its name, as in `sft/balance.confidence` and `sft/balance.correct`.
"""

import re
from collections.abc import Iterable

from disrouter.routers.costs import ON_A_BRANCH, USAGE
from disrouter.support.tables import column_name

OF_A_QUERY = (
    "query_id",
    "benchmark",
    "split",
    "question",
    "choices",
    "passage",
    "reference_member",
)
TEXTS = ("response", "answer", "gold")
AMOUNTS = (*USAGE, "compute")
# What a run's grader notes of an answer, from 0 to 1.
REMARKS = (
    "unreadable",
    "cut",
    "shortened",
    "followed_up",
    "gold_elsewhere",
    "refused",
    "f1",
    "containment",
)
OF_AN_ANSWER = (*TEXTS, "correct", *AMOUNTS, *REMARKS)
# How reading a confidence is paid for: the fields of a `Signal` that all of a member's rows share.
TERMS = ("charge", "shared", "prepays", "includes_answer")
_ABOUT_A_CONFIDENCE = AMOUNTS + tuple(ON_A_BRANCH.values()) + TERMS
_CONFIDENCE_DETAILS = tuple(f"confidence_{name}" for name in _ABOUT_A_CONFIDENCE)
OF_A_CONFIDENCE = ("confidence", *_CONFIDENCE_DETAILS)
# A signal that comes with no name before it. It is the calibrated agent's.
UNNAMED = "confidence"


def is_known(column: str) -> bool:
    _, dot, name = column.rpartition(".")
    if name in OF_AN_ANSWER or name in OF_A_CONFIDENCE:
        return True
    if dot:
        return False
    return name in OF_A_QUERY or name in ("model", "logprob", "soft_label")


def of_answer(source: str, name: str) -> str:
    """The column for the answers of a source: "base", or the signal of an agent that writes."""
    if source == "base":
        return name
    return column_name(f"{source}.{name}")


def of_confidence(signal: str, name: str = "") -> str:
    """The column for a signal's values or, by `name`, for one of its `AMOUNTS` or `TERMS`."""
    column = f"confidence_{name}" if name else "confidence"
    if signal == UNNAMED:
        return column
    return column_name(f"{signal}.{column}")


def signals_among(columns: Iterable[str], agent: str) -> list[str]:
    """The signals of one agent that these columns hold."""
    if agent == UNNAMED:
        return [agent] if "confidence" in columns else []
    pattern = re.compile(rf"{re.escape(column_name(agent))}(?P<scenario>/.+|)\.confidence")
    signals = []
    for column in columns:
        match = pattern.fullmatch(column)
        if match:
            signals.append(agent + match["scenario"])
    return signals
