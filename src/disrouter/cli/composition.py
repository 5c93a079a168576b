"""From Hydra's config to validated settings, and from Hydra's errors to short ones."""

import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import setup_globals
from hydra.errors import ConfigCompositionException, MissingConfigException
from omegaconf import DictConfig, OmegaConf

from disrouter.config import CONF_DIR, Settings, validate
from disrouter.errors import InputError, first_line

# A reference to another key. One that calls a resolver, such as ${oc.env:HOME}, has a colon.
_LINK = re.compile(r"(?:[^$]*\$\{(?!hydra\.)[\w.-]+\})+[^$]*")


def compose_config(overrides: Sequence[str] = (), name: str = "config") -> DictConfig:
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        return hydra.compose(name, list(overrides))


def config_loader(arguments: Namespace) -> ConfigLoader:
    """The loader that Hydra makes for these arguments. Its public API cannot compose a sweep."""
    setup_globals()
    search_path = create_config_search_path(arguments.config_path or str(CONF_DIR))
    if arguments.config_dir:
        folder = Path(arguments.config_dir).resolve()
        if not folder.is_dir():
            raise InputError(f"There is no folder {folder}. Check --config-dir.")
        search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
    return ConfigLoaderImpl(search_path)


def compose(overrides: Sequence[str] = (), name: str = "config") -> Settings:
    """The settings that these overrides would give a job."""
    return validate(resolved(compose_config(overrides, name)))


def resolved(config: DictConfig) -> dict[str, Any]:
    """A job's keys, without Hydra's."""
    settings = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    return cast(dict[str, Any], OmegaConf.to_container(settings, resolve=True))


def links_of(config: DictConfig) -> dict[str, str]:
    """The keys whose values refer to other keys, as written."""

    def found(key: str, value: Any) -> Iterator[tuple[str, str]]:
        if isinstance(value, str) and _LINK.fullmatch(value):
            yield key, value
        elif isinstance(value, dict | list):
            for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from found(f"{key}[{name}]" if key else str(name), inner)

    return dict(found("", OmegaConf.to_container(config)))


def config_dirs(flags: Sequence[str]) -> list[Path]:
    """The user's folders of presets. Hydra would ignore one that has a packaged one's name."""
    words = [word for flag in flags for word in flag.split("=", 1)]
    folders = [Path(value) for flag, value in pairwise(words) if flag in ("--config-dir", "-cd")]
    for folder in folders:
        if folder.resolve() == CONF_DIR.resolve():
            continue
        for path in folder.glob("*/*.yaml"):
            if (CONF_DIR / path.relative_to(folder)).exists():
                raise InputError(
                    f"{path} has the name of a packaged config and would be ignored. Rename it."
                )
    return folders


def explain(error: BaseException) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        missing = error.missing_cfg_file or ""
        extra = re.match(r"hydra/\w+/(ray|submitit|optuna)", missing)
        if extra:
            return f"{missing} needs an extra: pip install '.[{extra[1]}]' in a clone."
        return f"There is no {missing}. Choose from {', '.join(error.options)}."
    unknown = re.search(r"Could not override '(.*)'", str(error))
    if isinstance(error, ConfigCompositionException) and unknown:
        return (
            f"{unknown[1]} is not a setting. See docs/configuration.md; a new member, "
            "router, agent or task, or a new key of one, starts with +."
        )
    if str(error).startswith("Ambiguous value"):
        return f"{first_line(error)}. Add -m to sweep over the values, or write a list as [a,b]."
    return f"{first_line(error)}. Settings are written key=value; see docs/configuration.md."
