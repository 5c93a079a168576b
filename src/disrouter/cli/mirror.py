"""`disrouter mirror`: downloads all that a run needs, so that it can be made offline."""

import re
import shlex
from pathlib import Path
from tempfile import TemporaryFile

from hydra.core.hydra_config import HydraConfig

from disrouter.cli.overrides import quoted
from disrouter.config import Settings
from disrouter.engines.identity import download, identify
from disrouter.errors import InputError
from disrouter.invocation import key_of
from disrouter.routers.factory import build_routers
from disrouter.support.progress import log
from disrouter.tasks.load import chosen_tasks


def mirror(settings: Settings) -> None:
    from huggingface_hub import constants

    if settings.dir is None:
        raise InputError("Name the folder for the benchmarks: disrouter mirror dir=DIR.")
    tasks = chosen_tasks(settings.benchmarks, settings.data, settings.task)
    folder = _writable(settings.dir)
    # Every model is looked up first, so that a wrong name fails before the long downloads.
    members = [
        member.model_copy(update={"model": member.weights_here})
        for member in (*settings.pool.chosen.values(), settings.judge.member)
        if member and member.weights_here
    ]
    models = [identify(member.model, member.revision) for member in members]
    for router in build_routers(settings).values():
        models += map(identify, router.pretrained_models())
    on_hub = {model.key: model for model in models if not model.is_folder}

    root = settings.data.root and settings.data.root.resolve()
    names = [task.name for task in tasks if task.mirror(folder, root)]
    for key, model in on_hub.items():
        log.info("Fetching %s", key)
        download(model)
    print(
        f"\nBenchmarks in {folder}: {', '.join(names) or 'none needed'}\n"
        f"Models in {constants.HF_HUB_CACHE}: "
        f"{', '.join(model.name for model in on_hub.values()) or 'none needed'}\n"
        f"On a machine that has both folders, run:\n  {_command(folder, constants.HF_HUB_CACHE)}"
    )


def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to dir={folder} ({error.strerror}). Choose a folder that you can write."
        ) from error
    return folder.resolve()


def _command(folder: Path, cache: str) -> str:
    """The command that runs this job's overrides offline."""
    words = ["disrouter", "run"]
    if HydraConfig.initialized():
        job = HydraConfig.get()
        for source in job.runtime.config_sources:
            if source.provider == "command-line":
                words += ["--config-dir", source.path]
        replaced = ("dir", "data.root", "launch")
        words += [o for o in job.overrides.task if key_of(o) not in replaced]
    root = str(folder)
    if not re.fullmatch(r"[\w/.-]+", root, re.ASCII):  # Hydra's grammar needs quotes for the rest.
        root = quoted(root)
    command = shlex.join([*words, f"data.root={root}"])
    return f"HF_HUB_OFFLINE=1 HF_HUB_CACHE={shlex.quote(cache)} {command}"
