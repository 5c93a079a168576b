"""Distributed self-routing for pools of language models."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"
__all__ = ["Cascade", "compute_metrics", "extract_answer", "is_correct", "replay", "run"]

_HOMES = {
    "Cascade": "disrouter.serving.cascade",
    "compute_metrics": "disrouter.grading.recipe",
    "extract_answer": "disrouter.grading",
    "is_correct": "disrouter.grading",
    "replay": "disrouter.api",
    "run": "disrouter.api",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that importing the package loads neither torch nor MLflow.
    if name not in _HOMES:
        raise AttributeError(f"module 'disrouter' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
