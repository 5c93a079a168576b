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
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any, cast

import hydra
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from disrouter import memo
from disrouter.cli.composition import compose, config_dirs, explain, links_of, resolved
from disrouter.cli.overrides import checked
from disrouter.cli.preflight import JOBS, SWEPT, TUNES, Launch, Preflight, Refusal, objective_of
from disrouter.config import CONF_DIR, Settings, validate
from disrouter.errors import InputError
from disrouter.invocation import Invocation, key_of
from disrouter.progress import log
from disrouter.verbs import OWN_KEYS, reads

_STARTED = "DISROUTER_STARTED"
_CUDA_GPUS, _LAUNCHERS_GPUS = "CUDA_VISIBLE_DEVICES", "DISROUTER_VISIBLE_DEVICES"


def launch(verb: str, arguments: Sequence[str]) -> Launch | None:
    """Runs a verb's job or sweep. None means that Hydra only printed something, as for --cfg."""
    flags = [argument for argument in arguments if "=" not in argument or argument[0] == "-"]
    overrides = [checked(argument) for argument in arguments if argument not in flags]
    name, keys = "replay" if verb == "replay" else "config", set(map(key_of, overrides))
    if {"-h", "--help"} & set(flags):
        # Hide the keys that this verb ignores. Hydra deletes only a key that has a value.
        unread = _unread_keys(verb, compose(name=name).model_dump())
        overrides += [step for key in unread for step in (f"++{key}=0", f"~{key}")]
    folders = config_dirs(flags)
    if "from_run" in keys:  # A key that is new to the defaults may not be new to that run.
        overrides = [re.sub(r"^\+(?=\w+\.)", "++", override) for override in overrides]
    if "launch" not in keys:
        overrides.append(f"launch={time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Makes Hydra raise, so that we can print briefly.
    if _CUDA_GPUS in os.environ:
        os.environ[_LAUNCHERS_GPUS] = os.environ[_CUDA_GPUS]
    logging.raiseExceptions = False  # On a full disk, each log line would print a traceback.
    started = time.time_ns()
    overrides.append(f"++hydra.job.env_set.{_STARTED}='{started}'")
    memo.forget()  # An earlier command's files or store may have changed since.
    sys.argv = [f"disrouter {verb}", *overrides, *flags]
    task = partial(job, verb)
    task.__module__, task.__name__ = __name__, verb  # type: ignore[attr-defined]
    Preflight.verb, Preflight.passed = verb, None
    stopped_by: Exception | None = None
    try:
        if "from_run" in keys:
            from disrouter.cli.from_run import register_runs

            register_runs(verb, overrides, folders)
        hydra.main(str(CONF_DIR), name, "1.3")(task)()
    except (Exception, Refusal) as raised:
        stopped_by = raised.args[0] if isinstance(raised, Refusal) else raised
        if isinstance(stopped_by, HydraException | OmegaConfBaseException):
            stopped_by = InputError(explain(stopped_by))
    launched = cast(Launch | None, Preflight.passed)
    if launched and launched.is_sweep and verb != "mirror":
        from disrouter.stages.sweep import finish_sweep

        # Not in a callback, which Hydra skips once a job has failed.
        finish_sweep(verb, launched.folder, (launched.name, started), launched.tracking_uri)
    if stopped_by:
        raise stopped_by
    return launched


def job(verb: str, config: DictConfig) -> float | None:
    """Runs one job, and returns the metric for Hydra's sweepers."""
    current = HydraConfig.get()
    if not current.job.chdir:
        os.chdir(current.runtime.cwd)  # A Ray worker starts elsewhere, and paths may be relative.
    invocation = _invocation(verb, config, current)
    settings = validate(invocation.config)
    if TUNES in current.job.env_set:
        objective = objective_of(settings, list(invocation.swept))
        settings = settings.model_copy(update={"objective": objective})
    _check_keys_have_effect(invocation, settings, current)
    if verb == "mirror":
        from disrouter.cli.mirror import mirror

        mirror(settings)
        return None
    _restore_visible_gpus()
    from disrouter import pipeline
    from disrouter.stages.context import JobContext
    from disrouter.stages.sweep import failure_recorded

    context = JobContext(settings, Path(current.runtime.output_dir), invocation)
    with _stopped_by_sigterm(), failure_recorded(context):
        return cast(float | None, getattr(pipeline, verb)(context))


def _invocation(verb: str, config: DictConfig, current: HydraConf) -> Invocation:
    told, in_sweep = current.job.env_set, current.mode == RunMode.MULTIRUN
    overrides = [own for own in current.overrides.task if key_of(own) != "launch"]
    given = {key_of(override): override.partition("=")[2] for override in overrides}
    return Invocation(
        verb,
        overrides,
        resolved(config),
        links_of(config),
        from_run=current.runtime.choices.get("from_run"),
        started=int(told[_STARTED]),
        number=current.job.num if in_sweep else None,
        jobs=int(told.get(JOBS, 0)),
        swept={key: given[key] for key in told.get(SWEPT, "").split() if key in given},
    )


def _check_keys_have_effect(asked: Invocation, settings: Settings, current: HydraConf) -> None:
    verb = asked.verb
    for owner, keys in OWN_KEYS.items():
        if misplaced := [key for key in keys if owner != verb and getattr(settings, key)]:
            raise InputError(f"{misplaced[0]} has no effect on `{verb}`. Use `disrouter {owner}`.")
    for key in map(key_of, asked.overrides):
        is_setting = key.partition(".")[0] in Settings.model_fields
        if (is_setting and not reads(verb, key)) or (key, verb) == ("pool", "replay"):
            log.warning("%s has no effect on `%s`, and is ignored.", key, verb)
    if not asked.in_sweep and verb != "mirror":
        if current.runtime.choices.get("cluster"):
            log.warning(
                "Only a sweep goes to the cluster, so this job runs here. Add -m to send it."
            )
        if current.sweeper.get("params"):
            log.warning("Only a sweep reads hydra.sweeper.params. Add -m to run its values.")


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


def _unread_keys(verb: str, values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in values.items():
        if not reads(verb, prefix + key):
            yield prefix + key
        elif isinstance(value, dict) and not prefix:
            yield from _unread_keys(verb, value, f"{key}.")
