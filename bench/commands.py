"""Runs `disrouter` as a user would, and measures the whole process."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

DISROUTER = [sys.executable, "-m", "disrouter"]


@dataclass
class Usage:
    """`work` sums the jobs' work.json, with each stage's seconds under its name."""

    seconds: float
    peak_bytes: int
    work: Counter

    def __str__(self):
        return f"{self.seconds:.0f} s, peak {self.peak_bytes / 1e9:.2f} GB"


def measured(folder, *arguments):
    """Outputs and MLflow runs stay in `folder`."""
    before = _work_files(folder)
    started = time.perf_counter()
    command = [*DISROUTER, *arguments, "tracking.uri=sqlite:///db/mlflow.db"]
    with TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, resources = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read()[-2000:])
    usage = Usage(time.perf_counter() - started, resources.ru_maxrss * 1024, Counter())
    for path in _work_files(folder) - before:
        work = json.loads(path.read_text())
        usage.work.update(work.pop("seconds") | work)
    return usage


def _work_files(folder):
    return {
        path for name in ("outputs", "multirun") for path in Path(folder, name).rglob("work.json")
    }
