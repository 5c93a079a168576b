"""The check of every job's settings, before a command runs or writes anything."""

import math
import os
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from disrouter.cli.composition import config_loader, resolved
from disrouter.config import Settings, validate
from disrouter.errors import InputError
from disrouter.invocation import key_of
from disrouter.support.credentials import refuse_secrets, refuse_shared_key

# What a tuner is told, unless the command line says otherwise. Optuna would minimise the utility,
# and would stop at the first trial that fails.
_TUNER_SETTINGS = {"direction": "maximize", "max_failure_rate": 1.0}


@dataclass(frozen=True)
class Launch:
    """A command that has passed the check. Each of its jobs is given this, on any launcher."""

    verb: str
    name: str
    folder: Path
    tracking_uri: str | None
    # When the command was given, in nanoseconds.
    started: int
    # $CUDA_VISIBLE_DEVICES where it was given.
    visible_cards: str | None
    is_sweep: bool = False
    # The keys that a sweep varies, and how many jobs it has; 0 if a tuner decides that.
    swept: Sequence[str] = ()
    jobs: int = 0
    # Overrides that Hydra needs beside the command's.
    more_overrides: Sequence[str] = ()

    @property
    def is_tuned(self) -> bool:
        return self.is_sweep and not self.jobs


def preflight(verb: str, config_name: str, arguments: Namespace) -> Launch:
    """Composes the command's config as Hydra will, from its parsed `arguments`, and checks it."""
    loader = config_loader(arguments)
    config = loader.load_configuration(config_name, arguments.overrides, RunMode.MULTIRUN)
    is_sweep = arguments.multirun or config.hydra.mode == RunMode.MULTIRUN
    if not is_sweep:
        config = loader.load_configuration(config_name, arguments.overrides, RunMode.RUN)
    refuse_secrets(OmegaConf.to_container(config))  # Hydra saves its own section too.
    launch = Launch(
        verb=verb,
        name=config.launch,
        folder=Path(config.hydra.sweep.dir if is_sweep else config.hydra.run.dir).resolve(),
        tracking_uri=None,
        started=time.time_ns(),
        visible_cards=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )
    if is_sweep:
        return _checked_sweep(launch, config, loader)
    return replace(launch, tracking_uri=validate(resolved(config)).tracking.uri)


def _checked_sweep(launch: Launch, config: DictConfig, loader: ConfigLoader) -> Launch:
    sweeper = config.hydra.sweeper
    overrides = _sweep_overrides(config, loader)
    swept = [override.key_or_group for override in overrides if override.is_sweep_override()]
    swept += list(sweeper.get("search_space") or {})
    values = [_values_to_try(override) for override in overrides]
    trials = [_trial_settings(config, trial, loader) for trial in _each_value_once(values)]
    refuse_shared_key(*(settings.servers for settings in trials))
    if len({settings.tracking.uri for settings in trials}) > 1:
        raise InputError("A sweep logs to one tracking.uri. Run one for each address.")
    launch = replace(launch, is_sweep=True, swept=swept, tracking_uri=trials[0].tracking.uri)
    if launch.verb not in ("plan", "mirror"):
        from disrouter.tracking.connection import Connection

        # A wrong address fails here, and quickly, so that jobs can wait out an outage.
        with Connection(launch.tracking_uri).client() as client:
            client.get_experiment_by_name("Default")
    if sweeper._target_.endswith(".BasicSweeper"):
        return replace(launch, jobs=math.prod(map(len, values)))
    if launch.verb != "train":
        for settings in trials:
            objective_of(settings, swept)
    return replace(launch, more_overrides=_tuner_overrides(config))


def _sweep_overrides(config: DictConfig, loader: ConfigLoader) -> list[Override]:
    """The sweeper's `params` and then the command line's, which win as they do in Hydra."""
    params = config.hydra.sweeper.get("params") or {}
    given = [f"{key}={value}" for key, value in params.items()]
    given += _as_written(config.hydra.overrides.task)
    parsed = OverridesParser.create(loader).parse_overrides(given)
    return list({override.get_key_element(): override for override in parsed}.values())


def _values_to_try(override: Override) -> list[str]:
    key = override.get_key_element()
    value = override.value()
    if isinstance(value, IntervalSweep):
        return [f"{key}={value.start}", f"{key}={value.end}"]
    if not override.is_discrete_sweep():
        return [str(override.input_line)]
    values = [f"{key}={text}" for text in override.sweep_string_iterator()]
    if not values:
        raise InputError(f"{override.input_line} gives no value to sweep over. Check it.")
    return values


def _each_value_once(values: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """Lists of overrides that try each key's values, with every other key at its first."""
    firsts = [choices[0] for choices in values]
    trials = set()
    for place, choices in enumerate(values):
        for choice in choices:
            trial = list(firsts)
            trial[place] = choice
            trials.add(tuple(trial))
    return sorted(trials)


def _trial_settings(config: DictConfig, overrides: Sequence[str], loader: ConfigLoader) -> Settings:
    trial = loader.load_sweep_config(config, list(overrides))
    refuse_secrets(OmegaConf.to_container(trial))
    for part in ("sweeper", "launcher"):
        if OmegaConf.to_container(trial.hydra[part]) != OmegaConf.to_container(config.hydra[part]):
            raise InputError(
                f"A swept preset sets hydra.{part}, which Hydra reads once for a whole sweep. "
                "Run one sweep for each of these presets."
            )
    return validate(resolved(trial))


def _tuner_overrides(config: DictConfig) -> list[str]:
    given = set(map(key_of, _as_written(config.hydra.overrides.hydra)))
    overrides = []
    for name, value in _TUNER_SETTINGS.items():
        key = f"hydra.sweeper.{name}"
        if name in config.hydra.sweeper and key not in given:
            overrides.append(f"{key}={value}")
    return overrides


def _as_written(overrides: Any) -> list[str]:
    """A list in the config, with no `${...}` in it resolved."""
    return list(map(str, OmegaConf.to_container(overrides) or []))


def objective_of(settings: Settings, swept: Sequence[str]) -> str:
    """The router whose utility a tuner is given."""
    if settings.objective:
        return settings.objective
    named = {key.split(".")[1] for key in swept if key.startswith("router.")}
    idle = named - set(settings.routers)
    if idle:
        raise InputError(f"router.{min(idle)} is swept, but `routers` does not name it. Add it.")
    # Other keys, such as `gamma`, may matter to any router except a simple one such as the oracle.
    tunable = [
        name
        for name in settings.routers
        if not settings.router_spec(name)["_target_"].startswith("disrouter.routers.simple.")
    ]
    candidates = sorted(named) or tunable or settings.routers
    if len(candidates) > 1:
        raise InputError(
            "The sweeper needs one router's utility, and it is unclear whose. Set objective= to "
            f"one of {', '.join(candidates)}."
        )
    return candidates[0]
