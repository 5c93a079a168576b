"""A plan on the terminal."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from disrouter.invocation import key_of
from disrouter.report.terminal import show

# A run of these sizes times every stage. Its replies are among the larger run's, which reuses them.
_TRIAL = {
    "data.train_size": 8,
    "data.calibration_size": 4,
    "data.eval_size": 4,
    "sft.examples": 96,
    "rl.examples": 48,
    "tracking.experiment": "timing",
}


def show_plan(plan: Mapping[str, Any], pool: str, overrides: Sequence[str]) -> None:
    if not plan["stages"]:
        print(f"\n{pool}: every reply and adapter is in the store, so no pool model will load.")
        return
    rows = []
    for stage in plan["stages"]:
        work = f"training ({stage['kind']})" if stage["adapters"] else stage["kind"]
        calls = f"{stage['calls']:,}" if stage["calls"] else ""
        time = _duration(stage["seconds"]) if stage["timed"] else ""
        rows.append([stage["member"], work, calls, f"{stage['tokens']:,.0f}", time])
    show(f"{pool} on {plan['device']}", ["member", "work", "calls", "tokens", "time"], rows, 2)
    bound = "at most " if plan["model_calls_is_bound"] else ""
    print(
        f"\nLeft to do: {bound}{plan['model_calls']:,} model calls and {plan['adapters']} "
        f"trainings.\nEstimated: {plan['tokens']:,} tokens, {plan['memory_gb']:.1f} GB of memory "
        f"and {plan['disk_gb']:.2f} GB of disk."
    )
    if plan["seconds"] is not None:
        print(f"About {_duration(plan['seconds'])}, besides loading, the baselines and scoring.")
        return
    kept = [override for override in overrides if key_of(override) not in _TRIAL]
    trial = [f"{key}={value}" for key, value in _TRIAL.items()]
    print(
        "Some of this work has not been timed on this device. To time it, make this small run "
        f"there, and then plan again:\n  {shlex.join(['disrouter', 'run', *kept, *trial])}"
    )


def _duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{seconds:.0f} s"
