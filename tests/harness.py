"""Runs the real command line in a folder of its own, with a user's pool and experiment files."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from itertools import count
from pathlib import Path
from urllib.error import URLError
from urllib.request import urlopen

import pytest
import uvicorn
import world
import yaml
from mlflow import MlflowClient

from disrouter.artifacts.job import find_jobs
from disrouter.cli import composition, main
from disrouter.engines.hf.model import LoadedModel

_launches = count()


def compose(*overrides, name="config"):
    return composition.compose(overrides, name)


def work_of(job):
    return json.loads((job.folder / "work.json").read_text())


def plan(workspace, *overrides):
    """What `disrouter plan` reports. It fails if a model is loaded."""
    name = f"plan{next(_launches)}"
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(LoadedModel, "load")
        workspace.command(*workspace.arguments("plan", *overrides), f"launch={name}")
    return json.loads((workspace.root / "outputs" / name / "plan.json").read_text())


class Workspace:
    def __init__(self, root, models):
        self.root, self.models = root, models
        root.mkdir(exist_ok=True)
        self.uri = f"sqlite:///{root}/mlruns/mlflow.db"
        members = {
            name: {"model": str(models[name]), "cost": cost} for name, cost in world.COSTS.items()
        }
        encoder = {"encoder": str(models["encoder"])}
        experiment = {
            "defaults": [{"override /pool": "tiny"}],
            "prompt": "direct",
            # Its 48 calibration rows would show few leads, and most tests need queries passed on.
            "safeguard": False,
            "fit_repeats": 2,
            "data": {"file": str(world.write_questions(root / "digits.csv"))},
            "generation": {"direct_max_new_tokens": 6},
            "labels": {"samples": 3, "temperature": 0.3},
            "sft": {"examples": 640, "learning_rate": 5e-3},
            "rl": {"examples": 48, "learning_rate": 2e-4},
            "calibrated": {"epochs": 6, "learning_rate": 5e-3},
            "training": {"checkpoint_every": 5},
            "scorer": {
                "model": str(models["encoder"]),
                "trained_layers": 1,
                "epochs": 4,
                "learning_rate": 3e-3,
            },
            "router": {
                "routellm": encoder,
                "knn": encoder,
                "graphrouter": encoder | {"epochs": 60},
            },
        }
        for group, values in {
            "pool": {"name": "tiny", "use": None, "members": members},
            "experiment": experiment,
        }.items():
            (root / "conf" / group).mkdir(parents=True)
            package = "# @package _global_\n" if group == "experiment" else ""
            (root / "conf" / group / "tiny.yaml").write_text(package + yaml.safe_dump(values))

    def command(self, *arguments):
        with contextlib.chdir(self.root):
            main([str(argument) for argument in arguments])

    def arguments(self, verb, *overrides):
        return [verb, "--config-dir", str(self.root / "conf"), "experiment=tiny", *overrides]

    def jobs(self, *arguments):
        name = f"test{next(_launches)}"
        self.command(*arguments, f"launch={name}")
        return find_jobs(self.root / ("multirun" if "-m" in arguments else "outputs") / name)

    def run(self, *overrides):
        return self.jobs(*self.arguments("run", *overrides))[0]

    def sweep(self, *overrides):
        return self.jobs(*self.arguments("run", "-m", *overrides))

    def spawn(self, *arguments, **options):
        command = [sys.executable, "-m", "disrouter", *arguments]
        return subprocess.Popen(command, cwd=self.root, text=True, **options)

    @property
    def mlflow(self):
        return MlflowClient(self.uri, self.uri)

    def runs(self, wanted):
        experiments = [experiment.experiment_id for experiment in self.mlflow.search_experiments()]
        return self.mlflow.search_runs(experiments, wanted)


@contextlib.contextmanager
def serving(app):
    """An ASGI app on a loopback port of its own. Yields its address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(
            uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1)
        )
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        while not server.started:
            time.sleep(0.01)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def program_serving(command, folder, **environment):
    """An installed server on a free loopback port. Yields its address once it is healthy."""
    with dead_port() as port:
        address = f"http://127.0.0.1:{port}"
    program = Path(sys.executable).parent / command[0]
    with subprocess.Popen(
        [program, *command[1:], "--host", "127.0.0.1", "--port", str(port)],
        cwd=folder,
        env=os.environ | environment,
        start_new_session=True,
    ) as server:
        try:
            for _ in range(600):
                assert server.poll() is None
                with contextlib.suppress(URLError), urlopen(f"{address}/health"):
                    break
                time.sleep(0.5)
            yield address
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)


@contextlib.contextmanager
def dead_port():
    """A loopback port that we hold, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]
