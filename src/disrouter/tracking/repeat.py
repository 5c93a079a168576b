"""What repeating a run takes: its logged config, and a comparison of then with now."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import yaml

from disrouter.artifacts.job import JOB_FILE
from disrouter.errors import InputError
from disrouter.invocation import Invocation
from disrouter.tracking.connection import Connection
from disrouter.tracking.search import job_run_of

_CONFIG = "config.yaml"
_LINKS = "config_links.yaml"
# The facts and tags that can move a figure, though the config is the same.
_COMPARED = (
    "data.fingerprint.",
    "data.rows.",
    "model.",
    "adapter.",
    "judge",
    "grader.version",
    "version.",
    "source.",
    "mlflow.source.git.commit",
    "user.git.commit",
)


class LoggedConfig(NamedTuple):
    """A job's verb and config, as in its `Invocation`."""

    verb: str
    config: dict[str, Any]
    links: dict[str, str]


def log_config(connection: Connection, run_id: str, invocation: Invocation) -> None:
    # A repeat gets a new name, and finds the tracking store before it can read this.
    config = {key: value for key, value in invocation.config.items() if key != "launch"}
    config["tracking"] = {key: value for key, value in config["tracking"].items() if key != "uri"}
    links = {k: v for k, v in invocation.links.items() if k not in ("launch", "tracking[uri]")}
    with connection.client() as client:
        for name, values in {_CONFIG: config, _LINKS: links}.items():
            client.log_text(
                run_id, yaml.safe_dump(values, sort_keys=False, allow_unicode=True), name
            )


def logged_config(connection: Connection, run_id: str) -> LoggedConfig:
    """That of a job's run, or of the job that a child run belongs to."""
    run = job_run_of(connection, run_id)
    with connection.client() as client, TemporaryDirectory() as folder:
        held = {file.path for file in client.list_artifacts(run.info.run_id)}
        texts = {
            name: Path(client.download_artifacts(run.info.run_id, name, folder)).read_bytes()
            for name in held & {_CONFIG, _LINKS, JOB_FILE}
        }
    if _LINKS in texts:
        config = yaml.safe_load(texts[_CONFIG])
        links = yaml.safe_load(texts[_LINKS])
        return LoggedConfig(run.data.tags["verb"], config, links)
    fix = "Name a run of `disrouter run` or `replay`."
    if JOB_FILE in texts:
        fix = f"Give its overrides instead: {shlex.join(json.loads(texts[JOB_FILE])['overrides'])}"
    raise InputError(f"Run {run_id} has no logged config. {fix}")


def differences(connection: Connection, run_id: str, now: Mapping[str, Any]) -> list[str]:
    """A line for each fact or tag in `now` that is not as it was in that run."""
    data = job_run_of(connection, run_id).data
    then = data.params | data.tags
    return [
        f"{name} was {then.get(name, 'unset')}, and is {now.get(name, 'unset')}"
        for name in sorted(then.keys() | now.keys())
        if name.startswith(_COMPARED) and then.get(name, "unset") != str(now.get(name, "unset"))
    ]
