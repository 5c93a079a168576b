"""The check before a command's first job, and what a sweep then tells its jobs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from disrouter.cli.composition import resolved
from disrouter.cli.overrides import quoted
from disrouter.config import Settings, validate
from disrouter.credentials import refuse_secrets, refuse_shared_key
from disrouter.errors import InputError
from disrouter.invocation import key_of

# Hydra hands these variables to each job, on any launcher.
SWEPT, JOBS, TUNES = "DISROUTER_SWEPT", "DISROUTER_JOBS", "DISROUTER_TUNES"


class Refusal(BaseException):
    """Carries an error out of a callback, where Hydra would turn an `Exception` into a warning."""


@dataclass(frozen=True)
class Launch:
    """A command that has passed the check."""

    name: str
    folder: Path
    is_sweep: bool
    tracking_uri: str | None


class Preflight(Callback):
    """A Hydra callback that checks every job's settings before anything is run or written."""

    # These two pass between `launch` and the callback, which Hydra builds.
    verb: ClassVar[str] = "run"
    passed: ClassVar[Launch | None] = None

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._check(config, is_sweep=False)

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._check(config, is_sweep=True)

    def _check(self, config: DictConfig, is_sweep: bool) -> None:
        try:
            refuse_secrets(OmegaConf.to_container(config))  # Hydra saves its own section too.
            settings = _check_sweep(config, self.verb) if is_sweep else validate(resolved(config))
        except Exception as error:
            raise Refusal(error) from None
        folder = Path(config.hydra.sweep.dir if is_sweep else config.hydra.run.dir).resolve()
        Preflight.passed = Launch(config.launch, folder, is_sweep, settings.tracking.uri)


def _check_sweep(config: DictConfig, verb: str) -> Settings:
    """Tries each swept value once, with every other key at its first value."""
    sweeper = config.hydra.sweeper
    written = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
    given = [*written, *OmegaConf.to_container(config.hydra.overrides.task)]  # type: ignore[misc]
    parsed = OverridesParser.create().parse_overrides(given)
    # As in Hydra's sweepers, the command line wins over `params`.
    overrides = list({override.get_key_element(): override for override in parsed}.values())
    swept = [own.key_or_group for own in overrides if own.is_sweep_override()]
    swept += list(sweeper.get("search_space") or {})
    choices = list(map(_values_to_try, overrides))
    first = [values[0] for values in choices]
    trials = {
        (*first[:place], value, *first[place + 1 :])
        for place, values in enumerate(choices)
        for value in values
    }
    checked = [_trial_settings(config, trial) for trial in sorted(trials)]
    refuse_shared_key(*(settings.servers for settings in checked))
    if len({settings.tracking.uri for settings in checked}) > 1:
        raise InputError("A sweep logs to one tracking.uri. Run one for each address.")
    if verb not in ("plan", "mirror"):
        from disrouter.tracking.connection import Connection

        # A wrong address fails here, and quickly, so that jobs can wait out an outage.
        with Connection(checked[0].tracking.uri).client() as client:
            client.get_experiment_by_name("Default")
    told: dict[str, object] = {SWEPT: " ".join(swept)}
    if sweeper._target_.endswith(".BasicSweeper"):
        told[JOBS] = math.prod(map(len, choices))
    else:
        _maximise(config)
        if verb != "train":
            for settings in checked:
                objective_of(settings, swept)
            told[TUNES] = True
    # Each job's config is composed again from these.
    with read_write(passed_on := config.hydra.overrides.hydra):
        passed_on.extend([f"++hydra.job.env_set.{n}={quoted(str(v))}" for n, v in told.items()])
    return checked[0]


def _values_to_try(override: Override) -> list[str]:
    key, value = override.get_key_element(), override.value()
    if isinstance(value, IntervalSweep):
        return [f"{key}={value.start}", f"{key}={value.end}"]
    if override.is_discrete_sweep():
        return [f"{key}={own}" for own in override.sweep_string_iterator()]
    return [str(override.input_line)]


def _trial_settings(config: DictConfig, overrides: Sequence[str]) -> Settings:
    of_hydra = OmegaConf.to_container(config.hydra.overrides.hydra)
    trial = hydra.compose(
        config.hydra.job.config_name,
        [*of_hydra, *overrides],  # type: ignore[misc]
        return_hydra_config=True,
    )
    refuse_secrets(OmegaConf.to_container(trial))
    for part in ("sweeper", "launcher"):
        if OmegaConf.to_container(trial.hydra[part]) != OmegaConf.to_container(config.hydra[part]):
            raise InputError(
                f"A swept preset sets hydra.{part}, which Hydra reads once for a whole sweep. "
                "Run one sweep for each of these presets."
            )
    return validate(resolved(trial))


def _maximise(config: DictConfig) -> None:
    """Optuna minimises by default, but more utility or AUROC is better."""
    asked = map(key_of, config.hydra.overrides.hydra)
    if "direction" in config.hydra.sweeper and "hydra.sweeper.direction" not in asked:
        with read_write(config.hydra.sweeper):
            config.hydra.sweeper.direction = "maximize"


def objective_of(settings: Settings, swept: Sequence[str]) -> str:
    """The router whose utility a tuner is given."""
    if settings.objective:
        return settings.objective
    named = {key.split(".")[1] for key in swept if key.startswith("router.")}
    if idle := named - set(settings.routers):
        raise InputError(f"router.{min(idle)} is swept, but `routers` does not name it. Add it.")
    # Other keys, such as `gamma`, may matter to any router but a reference such as the oracle.
    tunable = [
        name
        for name in settings.routers
        if not settings.router_spec(name)["_target_"].startswith("disrouter.routers.simple.")
    ]
    if len(candidates := sorted(named) or tunable or settings.routers) > 1:
        raise InputError(
            "The sweeper needs one router's utility, and it is unclear whose. Set objective= to "
            f"one of {', '.join(candidates)}."
        )
    return candidates[0]
