"""The verbs `report`, `ui` and `store`."""

import os
import re
import sys
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

from disrouter.cli.listening import listen, url
from disrouter.errors import InputError


def report(options: Namespace) -> None:
    from disrouter.artifacts.job import find_failures, find_jobs, missing_jobs
    from disrouter.artifacts.training import find_trainings
    from disrouter.report.groups import Selection
    from disrouter.report.page import write_report, write_training_report
    from disrouter.report.terminal import show_trainings
    from disrouter.tracking.connection import Connection, without_secrets
    from disrouter.tracking.search import download_sweep, download_trainings, find_failed_runs

    shown = Selection(listed(options.routers), list(map(_number, listed(options.alpha))))
    with TemporaryDirectory() as downloads:
        if options.sweep and Path(options.sweep).is_dir():
            folder = Path(options.sweep)
            jobs = find_jobs(folder)
            failures = find_failures(folder)
            trainings = [] if jobs else find_trainings(folder)
            if not (jobs or trainings):
                raise InputError(
                    f"{folder} holds no finished job. Name a folder under multirun/ or outputs/."
                )
        else:
            connection = Connection(options.tracking_uri, create=False)
            wanted = connection, options.sweep, Path(downloads), options.tracking_experiment
            trainings = download_trainings(*wanted)
            jobs = [] if trainings else download_sweep(*wanted)
            failures = find_failed_runs(connection, jobs, not options.sweep) if jobs else []
        if trainings:
            page = write_training_report(trainings, Path(options.out))
            show_trainings(trainings)
            print(f"\nWrote {page}, with trainings.csv beside it")
        else:
            # An address with a password stays out of the files.
            uri = options.tracking_uri
            tracking = [f"tracking.uri={uri}"] if uri and uri == without_secrets(uri) else []
            page = write_report(
                jobs, Path(options.out), tracking, missing_jobs(jobs, failures), shown
            )
            print(f"\nWrote {page}, with recommendations.json, tables and figures/ beside it")


def listed(text: str | None) -> list[str]:
    """The items of an option that is written as a,b or [a,b]."""
    items = (text or "").removeprefix("[").removesuffix("]").split(",")
    return list(dict.fromkeys(filter(None, map(str.strip, items))))


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"alpha holds {text!r}. Write numbers, as in alpha=[0.2,0.5].") from None


def ui(options: Namespace) -> None:
    from disrouter.tracking.connection import Connection, resolve_uri, without_secrets
    from disrouter.tracking.search import latest_experiment
    from disrouter.tracking.views import address_of_runs

    uri = resolve_uri(options.tracking_uri)
    is_on_a_server = uri.startswith("http")
    if not is_on_a_server:
        listen(options.host, options.port).close()
    experiment = latest_experiment(Connection(uri, create=False))
    if experiment is None:
        raise InputError(
            f"There are no runs in {without_secrets(uri)}. Run `disrouter run` first, or set "
            "tracking.uri."
        )
    if is_on_a_server:
        server = re.sub(r"(?<=://)[^/\s]*@", "", uri).rstrip("/")  # Without any password.
        print(f"The runs are on a server. Open\n\n  {server}{address_of_runs(experiment)}")
        return
    page = url(options.host, options.port) + address_of_runs(experiment)
    print(f"MLflow for {without_secrets(uri)}. Open\n\n  {page}\n", flush=True)
    _start_mlflow_ui(uri, options.host, options.port)


def _start_mlflow_ui(uri: str, host: str, port: int) -> None:
    """Replaces this process with MLflow's server."""
    command = [sys.executable, "-m", "mlflow", "ui", f"--host={host}", f"--port={port}"]
    command.append("--workers=1")
    settings = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    # Its log would offer the bare address, and bury ours under a line for each request.
    settings["MLFLOW_LOGGING_LEVEL"] = "WARNING"
    command.append("--uvicorn-opts=--log-level warning")
    os.execve(sys.executable, command, os.environ | settings)


def store(options: Namespace) -> None:
    from rich.filesize import decimal

    from disrouter.report.terminal import show
    from disrouter.store import Store, upkeep
    from disrouter.store.replies import salvage
    from disrouter.store.store import REPLIES

    root = Path(options.store_dir).expanduser()
    if not (root / REPLIES).exists():
        raise InputError(f"There is no store in {root}. Name its folder with store.dir=FOLDER.")
    if options.action == "repair":
        kept, backup = salvage(root / REPLIES)
        print(f"Kept {kept} replies. The old file is {backup.name}.")
    elif options.action == "prune":
        _prune(root, options.what, options.model, options.adapter)
    else:
        held = list(upkeep.contents(Store(root)))
        rows = [[h.kind, h.model, h.adapter, f"{h.count:,}", decimal(h.size)] for h in held]
        title = f"{root}: {decimal(sum(h.size for h in held))}"
        show(title, ["what", "model", "adapter", "items", "size"], rows, labels=3)


def _prune(root: Path, what: str | None, model: str | None, adapter: str | None) -> None:
    from rich.filesize import decimal

    from disrouter.store import Store, upkeep

    if what == "failed" and adapter is None:
        count = upkeep.prune_failed(Store(root), model)
        print(f"Removed {count:,} failed or empty replies. The next run asks for them again.")
        return
    if sum(given is not None for given in (what, model, adapter)) > 1:
        raise InputError("Give one of what=, model= and adapter=. Only what=failed takes a model.")
    if model is not None:
        freed = upkeep.prune_model(Store(root), model)
    elif adapter is not None:
        freed = upkeep.prune_adapter(Store(root), adapter)
    else:
        freed = upkeep.prune_folder(Store(root), what or "states")
    print(f"Freed {decimal(freed)}")
