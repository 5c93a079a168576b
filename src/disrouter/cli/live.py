"""The verbs that use a run's cascade: `ask`, `serve` and `export`."""

import ipaddress
import logging
import os
import shlex
import socket
import sys
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from disrouter.cli.commands import listed
from disrouter.cli.listening import listen, url
from disrouter.errors import InputError
from disrouter.serving.cascade import Cascade
from disrouter.serving.export import export_cascade
from disrouter.serving.live_router import Aim, LiveRouter, one_aim
from disrouter.serving.records import Recorder, RequestLog, traced
from disrouter.serving.source import Source
from disrouter.store import Store
from disrouter.support.progress import log
from disrouter.tracking.connection import USUAL_EXPERIMENT, Connection
from disrouter.tracking.traces import Tracer

_KEY = "DISROUTER_API_KEY"


def ask(options: Namespace) -> None:
    choices = options.choices.split("|") if options.choices else None
    answer = _cascade(options).ask(
        options.question,
        choices=choices,
        context=options.context,
        kind=options.kind,
        task=options.task,
    )
    for place, name in enumerate(answer.path, 1):
        line = f"{name} answers" if place == len(answer.path) else f"{name} passes"
        if name in answer.confidences:
            line += f" (confidence {answer.confidences[name]:.2f})"
        print(line)
    if answer.shortened:
        log.warning("The passage was too long for %s, which did not read its end.", answer.model)
    dollars = "" if answer.cost_usd is None else f" (${answer.cost_usd:.3g})"
    print(f"cost {answer.cost:g}{dollars} at α = {answer.alpha:g}\n")
    print("".join(char for char in answer.text if char.isprintable() or char in "\n\t"))


def serve(options: Namespace) -> None:
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise InputError("Serving needs the `serve` extra: pip install '.[serve]' in a clone.")
    if options.queue < 1:
        raise InputError("queue must be at least 1.")
    key = os.environ.get(_KEY)
    if not key and not _is_loopback(options.host):
        raise InputError(
            f"Anyone who can reach {options.host!r} could use this server. Set ${_KEY} to a "
            "secret, which clients then send as their API key, or leave host= out."
        )
    listener = listen(options.host, options.port)
    address = f"{url(options.host, listener.getsockname()[1])}/v1"
    if (options.successor or "").rstrip("/").replace("localhost", "127.0.0.1") == address:
        raise InputError("The successor is this very server. Give the next member's address.")
    recorders: list[Recorder] = []
    if options.log:
        recorders.append(RequestLog(Path(options.log).expanduser()))
    import uvicorn

    from disrouter.serving.app import access_log, create_app

    cascade = _cascade(options, member=options.member, successor=options.successor)
    tracer = None
    if options.trace == "true":
        tracer = _tracer(options, cascade)
        recorders.append(traced(tracer))
    cascade.load()
    print(f"Serving {', '.join(cascade.members)} at {address}", flush=True)
    logging.basicConfig(format="%(asctime)s %(message)s", force=True)
    access_log.setLevel(logging.INFO)
    app = create_app(cascade, key, options.queue, recorders)
    if tracer:
        app.router.on_shutdown.append(tracer.flush)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def export(options: Namespace) -> None:
    aim = _aim(options)
    source = Source.of_run(options.run, options.tracking_uri, options.tracking_experiment)
    source = source.narrowed(listed(options.pool_use), aim)
    router = source.router(options.router)
    print(source.describe(router), file=sys.stderr)
    targets = {"budget": source.config.budget, "keep": source.config.keep}
    aim = aim or one_aim(targets) or Aim("alpha", source.config.alpha)
    with TemporaryDirectory() as unused:
        _warn_if_unmet(LiveRouter(source.config, router, 0, Store(Path(unused))), aim)
    folder = Path(options.to).expanduser()
    copy_models = options.copy_models == "true"
    store_dir = Path(options.store_dir).expanduser()
    address = export_cascade(source, folder, router, copy_models, store_dir)
    print(
        f"Wrote {folder}, for {aim.name}={aim.value:g}, and registered it as {address}. To use it:"
    )
    print(f"  disrouter ask 'QUESTION' {shlex.quote(f'folder={folder}')}")


def _aim(options: Namespace) -> Aim | None:
    return one_aim({name: getattr(options, name) for name in ("alpha", "budget", "keep")})


def _cascade(
    options: Namespace, member: str | None = None, successor: str | None = None
) -> Cascade:
    if options.folder and options.run:
        raise InputError("Give run or folder, not both.")
    aim = _aim(options)
    store_dir = None
    if options.folder:
        source = Source.of_folder(Path(options.folder).expanduser())
    else:
        source = Source.of_run(options.run, options.tracking_uri, options.tracking_experiment)
        store_dir = Path(options.store_dir)
    print(source.describe(source.router(options.router)), file=sys.stderr)
    source = source.narrowed(None, aim)
    cascade = Cascade.from_source(source, store_dir, options.router, member, successor)
    _warn_if_unmet(cascade.live_router, cascade.aim({}))
    return cascade


def _warn_if_unmet(router: LiveRouter, aim: Aim) -> None:
    warning = router.warning(aim)
    if warning:
        log.warning("%s", warning)


def _tracer(options: Namespace, cascade: Cascade) -> Tracer:
    connection = Connection(options.tracking_uri)
    experiment = connection.chosen_experiment(options.tracking_experiment) or USUAL_EXPERIMENT
    return Tracer(connection, experiment, {"run": cascade.config.run_id, "router": cascade.router})


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", None)
    except OSError:
        return True  # Listening will fail, and say why.
    return all(ipaddress.ip_address(address[4][0]).is_loopback for address in found)
