"""Hands `run`, `train`, `replay`, `plan` and `mirror` to Hydra."""

import logging
import os
import re
import signal
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any, ClassVar, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from disrouter import memo
from disrouter.cli.overrides import checked, quoted
from disrouter.config import CONF_DIR, Settings, validate
from disrouter.errors import InputError, first_line
from disrouter.progress import log
from disrouter.verbs import OWN_KEYS, reads

# The keys that a sweep varies. Hydra hands this variable to each job, on any launcher.
_SWEPT = "DISROUTER_SWEPT"
# Likewise the command's start time, which tells two uses of one `launch` name apart.
_STARTED = "DISROUTER_STARTED"
_CUDA_GPUS, _LAUNCHERS_GPUS = "CUDA_VISIBLE_DEVICES", "DISROUTER_VISIBLE_DEVICES"


def launch(verb: str, arguments: Sequence[str]) -> None:
    flags = [argument for argument in arguments if "=" not in argument or argument[0] == "-"]
    overrides = [checked(argument) for argument in arguments if argument not in flags]
    name = "replay" if verb == "replay" else "config"
    if {"-h", "--help"} & set(flags):
        # Hide the keys that this verb ignores. Hydra deletes only a key that has a value.
        unread = _unread_keys(verb, compose(name=name).model_dump())
        overrides += [step for key in unread for step in (f"++{key}=0", f"~{key}")]
    _refuse_shadowed(flags)
    if not any(override.startswith("launch=") for override in overrides):
        overrides.append(f"launch={time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Makes Hydra raise, so that we can print briefly.
    if _CUDA_GPUS in os.environ:
        os.environ[_LAUNCHERS_GPUS] = os.environ[_CUDA_GPUS]
    logging.raiseExceptions = False  # On a full disk, each log line would print a traceback.
    parsed = OverridesParser.create().parse_overrides(overrides)
    if swept := [item.get_key_element() for item in parsed if item.is_sweep_override()]:
        overrides.append(f"++hydra.job.env_set.{_SWEPT}={quoted(' '.join(swept))}")
    overrides.append(f"++hydra.job.env_set.{_STARTED}='{time.time_ns()}'")
    memo.forget()  # An earlier command's files or store may have changed since.
    sys.argv = [f"disrouter {verb}", *overrides, *flags]
    task = partial(job, verb)
    task.__module__, task.__name__ = __name__, verb  # type: ignore[attr-defined]
    Sweep.started = None
    try:
        hydra.main(str(CONF_DIR), name, "1.3")(task)()
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_explain(error)) from None
    finally:
        # Not in the callback, which Hydra skips if a job has failed.
        if verb == "train" and Sweep.started:
            from disrouter.stages.sweep import finish_training_sweep

            finish_training_sweep(*Sweep.started)


def job(verb: str, config: DictConfig) -> float | None:
    """Runs one job, and returns the metric for Hydra's sweepers."""
    current = HydraConfig.get()
    if not current.job.chdir:
        os.chdir(current.runtime.cwd)  # A Ray worker starts elsewhere, and paths may be relative.
    settings = settings_of(config)
    for owner, keys in OWN_KEYS.items():
        if misplaced := [key for key in keys if owner != verb and getattr(settings, key)]:
            raise InputError(f"{misplaced[0]} has no effect on `{verb}`. Use `disrouter {owner}`.")
    overrides = [o for o in current.overrides.task if not o.startswith("launch=")]
    for key in (override.partition("=")[0].lstrip("+~") for override in overrides):
        is_setting = key.partition(".")[0] in Settings.model_fields
        if (is_setting and not reads(verb, key)) or (key, verb) == ("pool", "replay"):
            log.warning("%s has no effect on `%s`, and is ignored.", key, verb)
    if verb == "mirror":
        from disrouter.cli.mirror import mirror

        mirror(settings)
        return None
    _restore_visible_gpus()
    from disrouter import pipeline
    from disrouter.stages.context import JobContext

    in_sweep = current.mode == RunMode.MULTIRUN
    if current.runtime.choices.get("cluster") and not in_sweep:
        log.warning("Only a sweep goes to the cluster, so this job runs here. Add -m to send it.")
    swept_keys = str(current.job.env_set.get(_SWEPT, "")).split()
    swept = [override for override in overrides if override.partition("=")[0] in swept_keys]
    folder, started = Path(current.runtime.output_dir), int(current.job.env_set[_STARTED])
    context = JobContext(settings, folder, overrides, in_sweep, swept, started)
    with _stopped_by_sigterm():
        return cast(float | None, getattr(pipeline, verb)(context))


def _restore_visible_gpus() -> None:
    """Undoes submitit's local executor hiding every GPU from a job that asked for none."""
    hidden = os.environ.get("SUBMITIT_EXECUTOR") == "local" and os.environ.get(_CUDA_GPUS) == ""
    if hidden and _LAUNCHERS_GPUS in os.environ:
        os.environ[_CUDA_GPUS] = os.environ[_LAUNCHERS_GPUS]
    elif hidden:
        del os.environ[_CUDA_GPUS]


def _gpus_for_a_job() -> int:
    """The GPUs that a `cluster=ray` job asks for, since Ray hides them unless it asks."""
    from disrouter.engines.hardware import resolve_device

    return int(resolve_device("auto") == "cuda")


OmegaConf.register_new_resolver("gpus_for_a_job", _gpus_for_a_job, replace=True)


@contextmanager
def _stopped_by_sigterm() -> Iterator[None]:
    """Turns SIGTERM into an exit, so that runs are marked killed. A launcher's handler is kept."""

    def stop(*_: object) -> None:
        print("\nTerminated. The same command goes on from here.", file=sys.stderr)
        sys.exit(128 + signal.SIGTERM)

    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL or current_thread() is not main_thread():
        yield
        return
    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def compose(overrides: Sequence[str] = (), name: str = "config") -> Settings:
    """The settings that these overrides would give a job."""
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        return settings_of(hydra.compose(name, list(overrides)))


def settings_of(config: DictConfig) -> Settings:
    return validate(cast(dict[str, Any], OmegaConf.to_container(config, resolve=True)))


class Sweep(Callback):
    """A Hydra callback that checks swept values before the first job, and draws after the last."""

    # The folder and name of this process's sweep, once its values have passed the check.
    started: ClassVar[tuple[Path, str] | None] = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        choices = [
            [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
            if override.is_discrete_sweep()
            else [override.input_line]
            for override in OverridesParser.create().parse_overrides(
                cast(list[str], OmegaConf.to_container(config.hydra.overrides.task))
            )
            if not override.is_interval_sweep()
        ]
        # Try each swept value once, with every other key at its first value.
        first = [values[0] for values in choices]
        trials = {
            (*first[:i], value, *first[i + 1 :])
            for i, values in enumerate(choices)
            for value in values
        }
        try:
            for trial in sorted(trials):
                self._tracking = settings_of(
                    hydra.compose(config.hydra.job.config_name, list(map(str, trial)))
                ).tracking
        except (InputError, HydraException, OmegaConfBaseException) as error:
            # Hydra turns a callback's other exceptions into warnings.
            problem = error if isinstance(error, InputError) else _explain(error)
            raise SystemExit(f"error: {problem}") from None
        Sweep.started = Path(config.hydra.sweep.dir), config.launch

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        from disrouter.stages.sweep import finish_sweep

        finish_sweep(Path(config.hydra.sweep.dir), config.launch, self._tracking.uri)


def _unread_keys(verb: str, values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in values.items():
        if not reads(verb, prefix + key):
            yield prefix + key
        elif isinstance(value, dict) and not prefix:
            yield from _unread_keys(verb, value, f"{key}.")


def _refuse_shadowed(flags: Sequence[str]) -> None:
    """Refuses a user's config file with a packaged one's name, which Hydra would ignore."""
    words = [word for flag in flags for word in flag.split("=", 1)]
    for flag, value in pairwise(words):
        if flag in ("--config-dir", "-cd") and Path(value).resolve() != CONF_DIR.resolve():
            for path in Path(value).glob("*/*.yaml"):
                if (CONF_DIR / path.relative_to(value)).exists():
                    raise InputError(
                        f"{path} has the name of a packaged config and would be ignored. Rename it."
                    )


def _explain(error: BaseException) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        if extra := re.match(r"hydra/launcher/(ray|submitit)", error.missing_cfg_file or ""):
            return f"This cluster needs an extra: pip install '.[{extra[1]}]' in a clone."
        return f"There is no {error.missing_cfg_file}. Choose from {', '.join(error.options)}."
    unknown = re.search(r"Could not override '(.*)'", str(error))
    if isinstance(error, ConfigCompositionException) and unknown:
        return (
            f"{unknown[1]} is not a setting. See docs/configuration.md; a new member, "
            "router, agent or task, or a new key of one, starts with +."
        )
    if str(error).startswith("Ambiguous value"):
        return f"{first_line(error)}. Add -m to sweep over the values, or write a list as [a,b]."
    return f"{first_line(error)}. Settings are written key=value; see docs/configuration.md."
