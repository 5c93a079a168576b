"""Spreads one run over a cluster: each member's model work is a job for Hydra's launcher."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, configure_log
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from disrouter import pipeline
from disrouter.cli.overrides import quoted
from disrouter.config import Settings
from disrouter.engines import hardware
from disrouter.engines.memory import check_fits
from disrouter.errors import DisrouterError, InputError, first_line
from disrouter.stages.job import Job, MemberWork
from disrouter.support.progress import log

OpenJob = Callable[[DictConfig], Job]
_GOES_ON = "The same command goes on; finished work is kept."


def work_on_cluster(job: Job, open_job: OpenJob, is_local: bool) -> None:
    """Fills the store with the members' work, so that the job then calls no model.

    `open_job` makes a worker's job from its config. A local cluster's workers share this machine.
    """
    names = pipeline.members_with_weights(job)
    if not names:
        return
    cards: list[str] = []
    threads = None
    if is_local:
        threads = max((os.cpu_count() or 1) // len(names), 1)
        cards = local_cards(job.settings)
        if not cards:  # All of them will be in memory at once.
            members = {name: job.settings.pool.members[name] for name in names}
            check_fits(members, job.settings.engine, together=True)
    folder = job.folder / "members"
    log.info("Sending %s to the cluster. Their logs are in %s", ", ".join(names), folder)
    task = partial(_work_on_one_member, open_job, names, cards)
    returned = _launch(task, names, folder, threads)
    job.take_over(_work_of(names, returned))


def local_cards(settings: Settings) -> list[str]:
    on_gpu = hardware.resolve_device(settings.engine.device) == "cuda"
    return hardware.visible_cards() if on_gpu else []


def _work_on_one_member(
    open_job: OpenJob, names: Sequence[str], cards: Sequence[str], config: DictConfig
) -> MemberWork:
    name = names[HydraConfig.get().job.num]
    job = open_job(config)
    with _one_card(job, cards):
        return pipeline.run_member(job, name)


@contextmanager
def _one_card(job: Job, cards: Sequence[str]) -> Iterator[None]:
    """Waits for one of a local cluster's cards, and hides the others. CUDA has not started yet."""
    if not cards:
        yield
        return
    with job.store.lock_any([f"card-{card}" for card in cards]) as place:
        os.environ[hardware.CUDA_CARDS] = cards[place]
        yield


def _launch(
    task: Callable[[DictConfig], MemberWork],
    names: Sequence[str],
    folder: Path,
    threads: int | None,
) -> Sequence[JobReturn]:
    """Runs the task once for each member, with this job's config, and waits for them all."""
    current: Any = HydraConfig.get()
    given: Any = OmegaConf.to_container(current.overrides)
    for_hydra = [*given["hydra"], f"hydra.sweep.dir={quoted(str(folder))}"]
    loader = GlobalHydra.instance().config_loader()
    config = loader.load_configuration(
        current.job.config_name, for_hydra + given["task"], RunMode.RUN
    )
    launcher = Plugins.instance().instantiate_launcher(
        hydra_context=HydraContext(loader, Callbacks(config)), task_function=task, config=config
    )
    jobs = [[*given["task"], f"hydra.sweep.subdir={quoted(name)}"] for name in names]
    try:
        with _threads_for_workers(threads):
            return launcher.launch(jobs, initial_job_idx=0)
    except Exception as error:  # Each launcher has its own, for a worker that was killed.
        raise DisrouterError(
            f"A worker ended with no result ({first_line(error)}). See {folder}. {_GOES_ON}"
        ) from error
    finally:
        configure_log(current.job_logging, current.verbose)  # Ray's launcher sets up its own.


@contextmanager
def _threads_for_workers(threads: int | None) -> Iterator[None]:
    """Shares the cores among local workers. Each would otherwise use them all, and crawl."""
    if threads is None or "OMP_NUM_THREADS" in os.environ:
        yield
        return
    os.environ["OMP_NUM_THREADS"] = str(threads)
    try:
        yield
    finally:
        del os.environ["OMP_NUM_THREADS"]


def _work_of(names: Sequence[str], returned: Sequence[JobReturn]) -> dict[str, MemberWork]:
    """What each member's job did. It raises an error that names every one that failed."""
    work = {}
    failures = []
    for name, result in zip(names, returned, strict=True):
        try:
            work[name] = result.return_value
        except Exception as error:  # It is the worker's.
            reason = str(error) if isinstance(error, DisrouterError) else repr(error)
            failures.append(f"{name}: {reason}")
    if failures:
        raise DisrouterError("\n  ".join([f"Some members failed. {_GOES_ON}", *failures]))
    dtypes = sorted({done.dtype for done in work.values()})
    if len(dtypes) > 1:
        raise InputError(f"The workers' devices chose {' and '.join(dtypes)}. Set engine.dtype.")
    return work
