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
from typing import TYPE_CHECKING, Any, cast

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from disrouter.cli.composition import compose, config_dirs, explain, links_of, resolved
from disrouter.cli.overrides import checked
from disrouter.cli.preflight import Launch, objective_of, preflight
from disrouter.config import CONF_DIR, Settings, validate
from disrouter.errors import InputError
from disrouter.invocation import KEYS_OF_ONE_VERB, Invocation, key_of, reads
from disrouter.support import memo
from disrouter.support.progress import log

if TYPE_CHECKING:
    from disrouter.stages.job import Job

_PRINTING_FLAGS = ("help", "hydra_help", "cfg", "info", "shell_completion")


def launch(verb: str, arguments: Sequence[str]) -> Launch | None:
    """Runs a verb's job or sweep. None means that Hydra only printed something, as for --cfg."""
    flags = [argument for argument in arguments if _is_flag(argument)]
    overrides = [checked(argument) for argument in arguments if not _is_flag(argument)]
    config_name = "replay" if verb == "replay" else "config"
    keys = set(map(key_of, overrides))
    if {"-h", "--help"} & set(flags):
        # Hide the keys that this verb ignores. Hydra deletes only a key that has a value.
        for key in _unread_keys(verb, compose(name=config_name).model_dump()):
            overrides += [f"++{key}=0", f"~{key}"]
    folders = config_dirs(flags)
    if "from_run" in keys:  # A key that is new to the defaults may not be new to that run.
        overrides = [re.sub(r"^\+(?=\w+\.)", "++", override) for override in overrides]
    if "launch" not in keys:
        overrides.append(f"launch={time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Makes Hydra raise, so that we can print briefly.
    logging.raiseExceptions = False  # On a full disk, each log line would print a traceback.
    memo.forget()  # An earlier command's files or store may have changed since.
    hydra_main = hydra.main(str(CONF_DIR), config_name, "1.3")
    sys.argv = [f"disrouter {verb}", *overrides, *flags]
    parsed = get_args_parser().parse_args()
    with _explained():
        if "from_run" in keys:
            from disrouter.cli.from_run import register_runs

            register_runs(verb, overrides, folders)
        if any(getattr(parsed, flag) for flag in _PRINTING_FLAGS):
            hydra_main(_task(verb, None))()
            return None
        launched = preflight(verb, parsed.config_name or config_name, parsed)
    sys.argv[1:1] = launched.more_overrides
    try:
        with _explained():
            hydra_main(_task(verb, launched))()
    except Exception:
        _finish(launched)  # The jobs that did not fail are summed up too.
        raise
    _finish(launched)
    return launched


def _is_flag(argument: str) -> bool:
    """Whether it is an option of Hydra's or that option's value, and so no override."""
    return argument.startswith("-") or not ("=" in argument or argument.startswith("~"))


def _task(verb: str, launched: Launch | None) -> Any:
    """The function that Hydra calls with each job's config."""
    task: Any = partial(run_job, launched)  # type: ignore[arg-type]
    task.__module__ = __name__
    task.__name__ = verb
    return task


@contextmanager
def _explained() -> Iterator[None]:
    """Turns Hydra's errors into short ones."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(explain(error)) from error


def _finish(launched: Launch) -> None:
    if launched.is_sweep and launched.verb != "mirror":
        from disrouter.stages.sweep import finish_sweep

        launch_id = launched.name, launched.started
        finish_sweep(launched.verb, launched.folder, launch_id, launched.tracking_uri)


def run_job(launched: Launch, config: DictConfig) -> float | None:
    """Runs one job, and returns the metric for Hydra's sweepers."""
    settings, invocation = _read_job(launched, config)
    _check_keys_have_effect(invocation, settings)
    if launched.verb == "mirror":
        from disrouter.cli.mirror import mirror

        mirror(settings)
        return None
    from disrouter import pipeline
    from disrouter.stages.job import Job
    from disrouter.stages.sweep import failure_recorded

    current = HydraConfig.get()
    job = Job(settings, Path(current.runtime.output_dir), invocation)
    if launched.is_sweep and os.environ.get("SUBMITIT_EXECUTOR") == "local":
        job.takes_turns = True
        _restore_visible_cards(launched.visible_cards)
    cluster = current.runtime.choices.get("cluster")
    with _stopped_by_sigterm(), failure_recorded(job):
        if cluster and launched.verb == "run" and not launched.is_sweep:
            from disrouter.cli.cluster import work_on_cluster

            work_on_cluster(job, partial(_open_worker, launched), is_local=cluster == "local")
        # One of pipeline.run, train, replay and plan.
        return cast(float | None, getattr(pipeline, launched.verb)(job))


def _open_worker(launched: Launch, config: DictConfig) -> "Job":
    """The job of a cluster's worker, which does one member's part of a run."""
    from disrouter.stages.job import Job

    settings, invocation = _read_job(launched, config)
    return Job(settings, Path(HydraConfig.get().runtime.output_dir), invocation)


def _read_job(launched: Launch, config: DictConfig) -> tuple[Settings, Invocation]:
    """The settings of the job that Hydra has started, and how it was asked for."""
    current = HydraConfig.get()
    # Paths are relative to where the command was given, wherever Hydra or Ray starts the job.
    os.chdir(current.runtime.cwd)
    overrides = [override for override in current.overrides.task if key_of(override) != "launch"]
    given = {key_of(override): override.partition("=")[2] for override in overrides}
    invocation = Invocation(
        launched.verb,
        overrides,
        resolved(config),
        links_of(config),
        from_run=current.runtime.choices.get("from_run"),
        started=launched.started,
        number=current.job.num if launched.is_sweep else None,
        jobs=launched.jobs,
        swept={key: given[key] for key in launched.swept if key in given},
    )
    settings = validate(invocation.config)
    if launched.is_tuned and launched.verb != "train":
        objective = objective_of(settings, list(invocation.swept))
        settings = settings.model_copy(update={"objective": objective})
    return settings, invocation


def _check_keys_have_effect(asked: Invocation, settings: Settings) -> None:
    verb = asked.verb
    current = HydraConfig.get()
    for owner, keys in KEYS_OF_ONE_VERB.items():
        misplaced = [key for key in keys if owner != verb and getattr(settings, key)]
        if misplaced:
            raise InputError(f"{misplaced[0]} has no effect on `{verb}`. Use `disrouter {owner}`.")
    for key in map(key_of, asked.overrides):
        is_setting = key.partition(".")[0] in Settings.model_fields
        if (is_setting and not reads(verb, key)) or (key, verb) == ("pool", "replay"):
            log.warning("%s has no effect on `%s`, and is ignored.", key, verb)
    if not asked.in_sweep and verb != "mirror":
        if current.runtime.choices.get("cluster") and verb != "run":
            log.warning("Only a run or a sweep goes to the cluster. Add -m to send this job.")
        if current.sweeper.get("params"):
            log.warning("Only a sweep reads hydra.sweeper.params. Add -m to run its values.")


def _restore_visible_cards(visible: str | None) -> None:
    """Undoes submitit's local executor hiding every GPU from a job that asked for none."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        return
    del os.environ["CUDA_VISIBLE_DEVICES"]
    if visible is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible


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
