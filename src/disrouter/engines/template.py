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
from disrouter.hub import hub_errors

_FILES = ("chat_template.jinja", "tokenizer_config.json")
# Thinking is off, since a verdict is read from the first token. The date is fixed (at Llama 3.1's
# built-in one), since a prompt with today's date would not match its stored reply.
_DEFAULTS = {"enable_thinking": False, "strftime_now": "2024-07-26"}
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


def template_arguments(identity: ModelIdentity, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, over the defaults that the template reads. A null leaves one to the template."""
    words = set() if identity.encoder_decoder else set(re.findall(r"\w+", _template(identity)))
    arguments = {name: value for name, value in _DEFAULTS.items() if name in words} | dict(given)
    arguments = {name: value for name, value in arguments.items() if value is not None}
    # A model that `plan` could not look up has no revision, and no template to check.
    if identity.revision and (unread := set(arguments) - words):
        raise InputError(
            f"The chat template of {identity.name} does not read {min(unread)!r}. Remove it from "
            "chat_template_kwargs, or check its spelling."
        )
    _today(arguments)  # Checks the date's format.
    return arguments


def for_rendering(template: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The options for `apply_chat_template`, with the fixed date written into the template."""
    if today := _today(arguments):
        template = _ASKS_THE_DATE.sub(lambda call: json.dumps(today.strftime(call[2])), template)
    return {**arguments, "chat_template": template}


def _today(arguments: Mapping[str, Any]) -> datetime | None:
    try:
        given = arguments.get("strftime_now")
        return datetime.fromisoformat(str(given)) if given else None
    except ValueError:
        raise InputError("Write chat_template_kwargs.strftime_now as 2024-07-26.") from None


def _template(identity: ModelIdentity) -> str:
    for path in _files(identity) if identity.revision else []:
        if path.suffix == ".jinja":
            return path.read_text(encoding="utf-8")
        with suppress(ValueError):  # Loading the tokenizer reports a damaged file.
            return str(json.loads(path.read_bytes()).get("chat_template"))
    return ""


def _files(identity: ModelIdentity) -> list[Path]:
    if identity.is_folder:
        return [path for name in _FILES if (path := Path(identity.name, name)).is_file()]
    import huggingface_hub as hub

    def cached() -> list[Path]:
        paths = (
            hub.try_to_load_from_cache(identity.name, n, None, identity.revision) for n in _FILES
        )
        return [Path(path) for path in paths if isinstance(path, str)]

    if not cached():
        problem = f"Cannot fetch the chat template of {identity.name}"
        fix = "Check your connection; `disrouter mirror` readies an offline run."
        with hub_errors(problem, fix):
            hub.snapshot_download(
                identity.name, revision=identity.revision, allow_patterns=list(_FILES)
            )
    return cached()
