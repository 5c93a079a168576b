"""Lets programs and configs import a module, class or function by the name that it once had."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_IN_HF = (
    "batching codec decoding draft encoder_decoder flat_cache llama loading lora prefix_tree "
    "sampling slots states t5"
)
_BASELINES = (
    "automix embedding forc frugalgpt graph_network graphrouter routellm scorer scorer_network "
    "tuning"
)
# Each former module, and those that now hold its contents.
MODULES = {
    **{name: f"cli.{name}" for name in ("commands", "launch", "mirror")},
    **{f"engines.{name}": f"engines.hf.{name}" for name in _IN_HF.split()},
    **{f"routers.{name}": f"routers.baselines.{name}" for name in _BASELINES.split()},
    **{f"benchmarks.{n}": f"tasks.{n}" for n in ("catalogue", "load", "splits", "synthetic")},
    "benchmarks": "tasks",
    "benchmarks.sources": "tasks.catalogue",
    "benchmarks.user_file": "tasks.user_file",
    "agents.memory": "engines.memory",
    "agents.model": "engines.stored",
    "agents.prompts": "tasks.prompts agents.paper agents.calibrated",
    "agents.work": "engines.work",
    "engines.local": "engines.hf.model",
    "evaluation.replay": "evaluation.replay_table",
    "evaluation.routing": "evaluation.contest",
    "live.blueprint": "evaluation.blueprint",
    "metrics.recipe": "grading.recipe",
    "routers.registry": "routers.build",
    "store.files": "files",
    "training.card": "agents.card",
    "training.rl": "training.reinforcement",
    "training.trainer": "agents.trainer",
}
NAMES = {
    "LocalEngine": "LoadedModel",
    "Recording": "ReplayTable",
    "Routed": "Decisions",
    "Routing": "Contest",
    "confidence": "confidence_probe",
}


class _Forwarder(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        moved = name.startswith("disrouter.") and name.removeprefix("disrouter.") in MODULES
        return ModuleSpec(name, self, is_package=True) if moved else None

    def exec_module(self, module: ModuleType) -> None:
        for home in MODULES[module.__name__.removeprefix("disrouter.")].split():
            held = vars(import_module(f"disrouter.{home}"))
            # A package's own submodules would hide their former names.
            public = {k: v for k, v in held.items() if k[:2] != "__" and "__path__" not in held}
            vars(module).update(public)
            vars(module).update({old: held[new] for old, new in NAMES.items() if new in held})


sys.meta_path.append(_Forwarder())
