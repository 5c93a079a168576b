"""Routers: functions from what can be observed about queries to the model that answers each."""

from disrouter.metrics.utility import Weights
from disrouter.routers.base import Context, Observed, Outcomes, Router, Routes, Signal

__all__ = ["Context", "Observed", "Outcomes", "Router", "Routes", "Signal", "Weights"]
