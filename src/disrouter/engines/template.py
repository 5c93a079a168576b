"""The arguments of a model's chat template, found without loading its tokenizer."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from disrouter.engines.identity import ModelIdentity
from disrouter.errors import InputError
from disrouter.support.hub import hub_errors

_FILES = ("chat_template.jinja", "tokenizer_config.json")
# Thinking is off, since a verdict is read from the first token. The date is fixed (at Llama 3.1's
# built-in one), since a prompt with today's date would not match its stored reply.
_DEFAULTS = {"enable_thinking": False, "strftime_now": "2024-07-26"}
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


def template_arguments(identity: ModelIdentity, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, over the defaults that the template reads. A null leaves one to the template."""
    words: set[str] = set()
    if not identity.encoder_decoder:
        words = set(re.findall(r"\w+", _template(identity)))
    arguments = {name: value for name, value in _DEFAULTS.items() if name in words}
    arguments.update(given)
    arguments = {name: value for name, value in arguments.items() if value is not None}
    unread = set(arguments) - words
    # A model that `plan` could not look up has no revision, and no template to check.
    if unread and identity.revision:
        raise InputError(
            f"The chat template of {identity.name} does not read {min(unread)!r}. Remove it from "
            "chat_template_kwargs, or check its spelling."
        )
    _today(arguments)  # Checks the date's format.
    return arguments


def for_rendering(template: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The options for `apply_chat_template`, with the fixed date written into the template."""
    today = _today(arguments)
    if today:
        template = _ASKS_THE_DATE.sub(lambda call: json.dumps(today.strftime(call[2])), template)
    return {**arguments, "chat_template": template}


def _today(arguments: Mapping[str, Any]) -> datetime | None:
    given = arguments.get("strftime_now")
    if not given:
        return None
    try:
        return datetime.fromisoformat(str(given))
    except ValueError:
        raise InputError("Write chat_template_kwargs.strftime_now as 2024-07-26.") from None


def _template(identity: ModelIdentity) -> str:
    if not identity.revision:
        return ""
    for path in _files(identity):
        if path.suffix == ".jinja":
            return path.read_text(encoding="utf-8")
        with suppress(ValueError):  # Loading the tokenizer reports a damaged file.
            return str(json.loads(path.read_bytes()).get("chat_template"))
    return ""


def _files(identity: ModelIdentity) -> list[Path]:
    """The model's files that may hold its template, downloaded if need be."""
    if identity.is_folder:
        paths = [Path(identity.name, name) for name in _FILES]
        return [path for path in paths if path.is_file()]
    from huggingface_hub import snapshot_download

    if not _cached_files(identity):
        problem = f"Cannot fetch the chat template of {identity.name}"
        fix = "Check your connection; `disrouter mirror` readies an offline run."
        with hub_errors(problem, fix):
            snapshot_download(
                identity.name, revision=identity.revision, allow_patterns=list(_FILES)
            )
    return _cached_files(identity)


def _cached_files(identity: ModelIdentity) -> list[Path]:
    from huggingface_hub import try_to_load_from_cache

    paths = []
    for name in _FILES:
        path = try_to_load_from_cache(identity.name, name, None, identity.revision)
        if isinstance(path, str):
            paths.append(Path(path))
    return paths
