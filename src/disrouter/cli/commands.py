"""The verbs that work on finished runs and on the store."""

import os
import shlex
import socket
import sys
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from disrouter.errors import InputError
from disrouter.progress import log

if TYPE_CHECKING:
    from disrouter.serving.cascade import Cascade


def ask(options: Namespace) -> None:
    choices = options.choices.split("|") if options.choices else None
    answer = _cascade(options).ask(
        options.question,
        choices=choices,
        context=options.context,
        kind=options.kind,
        task=options.task,
    )
    for stop, name in enumerate(answer.path, 1):
        said = f" (confidence {answer.confidences[name]:.2f})" if name in answer.confidences else ""
        print(f"{name} {'answers' if stop == len(answer.path) else 'passes'}{said}")
    dollars = "" if answer.cost_usd is None else f" (${answer.cost_usd:.3g})"
    print(f"cost {answer.cost:g}{dollars} at α = {answer.alpha:g}\n")
    print("".join(char for char in answer.text if char.isprintable() or char in "\n\t"))


def serve(options: Namespace) -> None:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise InputError("Serving needs the `serve` extra: pip install '.[serve]' in a clone.")
    if options.queue < 1:
        raise InputError("queue must be at least 1.")
    listener = _listen(options)
    import uvicorn

    from disrouter.serving.app import create_app

    cascade = _cascade(options, member=options.member, successor=options.successor)
    cascade.load()
    key = os.environ.get("DISROUTER_API_KEY")
    if not key and options.host not in ("127.0.0.1", "localhost", "::1"):
        log.warning("Anyone who can reach this address can use it. Set DISROUTER_API_KEY.")
    port = listener.getsockname()[1]
    print(f"Serving {', '.join(cascade.members)} at {_url(options.host, port)}/v1", flush=True)
    config = uvicorn.Config(create_app(cascade, key, options.queue), log_level="warning")
    uvicorn.Server(config).run([listener])


def export(options: Namespace) -> None:
    from disrouter.serving.source import Source

    source = Source.of_run(options.run, options.tracking_uri, options.tracking_experiment)
    folder = Path(options.to).expanduser()
    address = source.export(folder, options.router, options.copy_models == "true")
    print(f"Wrote {folder}, and registered it as {address}. To use it:")
    print(f"  disrouter ask 'QUESTION' {shlex.quote(f'folder={folder}')}")


def report(options: Namespace) -> None:
    from disrouter.report.job import find_jobs
    from disrouter.report.page import write_report
    from disrouter.report.terminal import show_trainings
    from disrouter.report.trainings import find_trainings, write_training_report
    from disrouter.tracking.connection import Connection
    from disrouter.tracking.search import download_sweep, download_trainings

    with TemporaryDirectory() as downloads:
        if options.sweep and (folder := Path(options.sweep)).is_dir():
            jobs = find_jobs(folder)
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
        if trainings:
            page = write_training_report(trainings, Path(options.out))
            show_trainings(trainings)
            print(f"\nWrote {page}, with trainings.csv beside it")
        else:
            page = write_report(jobs, Path(options.out))
            print(f"\nWrote {page}, with table.md, table.tex, seeds.csv and figures/ beside it")


def ui(options: Namespace) -> None:
    from disrouter.tracking.connection import Connection, resolve_uri, without_secrets

    uri = resolve_uri(options.tracking_uri)
    if uri.startswith("http"):
        print(f"The runs are on a server. Open {without_secrets(uri)}")
        return
    _listen(options).close()
    Connection(uri)
    print(f"MLflow for {without_secrets(uri)} at {_url(options.host, options.port)}", flush=True)
    address = [f"--host={options.host}", f"--port={options.port}"]
    command = [sys.executable, "-m", "mlflow", "ui", *address, "--workers=1"]
    settings = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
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
        print(f"Kept {salvage(root / REPLIES)} replies. The old file is replies.damaged.")
    elif options.action == "prune":
        print(f"Freed {decimal(upkeep.prune(Store(root), options.what, options.model))}")
    else:
        held = list(upkeep.contents(Store(root)))
        rows = [[h.kind, h.model, f"{h.count:,}", decimal(h.size)] for h in held]
        title = f"{root}: {decimal(sum(h.size for h in held))}"
        show(title, ["what", "model", "items", "size"], rows, labels=2)


def _cascade(options: Namespace, **placement: Any) -> "Cascade":
    if options.folder and options.run:
        raise InputError("Give run or folder, not both.")
    aims = {name: getattr(options, name) for name in ("alpha", "budget", "keep")}
    from disrouter.serving.cascade import Cascade

    if options.folder:
        cascade = Cascade.from_folder(options.folder, router=options.router, **placement)
    else:
        cascade = Cascade.from_run(
            options.run,
            router=options.router,
            tracking_uri=options.tracking_uri,
            store_dir=options.store_dir,
            experiment=options.tracking_experiment,
            **placement,
        )
    cascade.weights_for(aims)  # Raises if they conflict or are out of range.
    vars(cascade).update({name: value for name, value in aims.items() if value is not None})
    if warning := cascade.unreachable_target():
        log.warning("%s", warning)
    return cascade


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _listen(options: Namespace) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Cannot listen on {options.host}:{options.port} ({error}). Choose another port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
