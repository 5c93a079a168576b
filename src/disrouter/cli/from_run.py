"""`from_run=ID`: an MLflow run's config, as a preset that further overrides can change."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from disrouter.cli.composition import compose_config
from disrouter.cli.overrides import quoted
from disrouter.errors import InputError
from disrouter.tracking.connection import Connection
from disrouter.tracking.repeat import logged_config

_SETS_TRACKING = ("experiment", "tracking.uri")


def register_runs(verb: str, overrides: Sequence[str], config_dirs: Sequence[Path]) -> None:
    """Makes each run that `from_run` names an option of that config group."""
    parsed = OverridesParser.create().parse_overrides(list(overrides))
    where = []
    for override in parsed:
        if override.key_or_group in _SETS_TRACKING and not override.is_sweep_override():
            where.append(str(override.input_line))
    folders = ",".join(quoted(f"file://{folder.resolve()}") for folder in config_dirs)
    fresh = compose_config([*where, f"hydra.searchpath=[{folders}]"])
    connection = Connection(fresh.tracking.uri, create=False)
    # Hydra would merge a new mapping, such as `costs`, into the run's, where it should replace it.
    keys = [override.key_or_group for override in parsed]
    replaced = [key for key in keys if OmegaConf.select(fresh, key, default=False) is None]
    for override in parsed:
        if override.key_or_group != "from_run":
            continue
        run_ids = override.sweep_iterator() if override.is_sweep_override() else [override.value()]
        for run_id in run_ids:
            _register(verb, connection, str(run_id), replaced)


def _register(verb: str, connection: Connection, run_id: str, replaced: Sequence[str]) -> None:
    logged = logged_config(connection, run_id)
    if (logged.verb == "replay") != (verb == "replay") or verb == "train":
        raise InputError(f"Repeat that run with `disrouter {logged.verb} from_run={run_id}`.")
    config = OmegaConf.create(_escaped(logged.config))
    # So that a new `gamma`, say, reaches the routers that took the old one.
    for key, link in logged.links.items():
        OmegaConf.update(config, key, link, merge=False)
    for key in replaced:
        OmegaConf.update(config, key, None, merge=False)
    values: Any = OmegaConf.to_container(config)
    # Its pool replaces the default one, where a merge would keep that one's members.
    ConfigStore.instance().store(f"of_{run_id}", values.pop("pool"), "pool")
    values["defaults"] = [{"override /pool": f"of_{run_id}"}]
    ConfigStore.instance().store(run_id, values, "from_run", package="_global_")


def _escaped(value: Any) -> Any:
    """Resolved text is literal, even where it looks like an interpolation."""
    if isinstance(value, dict):
        return {key: _escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return value.replace("${", r"\${") if isinstance(value, str) else value
