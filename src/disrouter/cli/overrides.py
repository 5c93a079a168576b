"""Checks the words of a command line for what Hydra would misread, or accept in silence."""

import os
import re
from collections import Counter
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, QuotedString
from hydra.errors import HydraException

from disrouter.errors import InputError
from disrouter.support.credentials import refuse_secrets
from disrouter.support.member_names import read_costs

_NAMES_A_PATH = re.compile(r"(?:^|\.)(?:table|file|root|dir|model|adapter)$")
_PLAIN_PATH = re.compile(r"[A-Za-z/.~][\w/.~-]*", re.ASCII)
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_MAPPING_PART = re.compile(rf"{_QUOTED}|[{{}}]|(?<=[{{,])\s*([^\s'\"{{}}\[\],:]+)\s*:")
_NEXT_MAPPING = re.compile(r"(?<=})\s*,\s*(?={)")
_PLAIN_KEY = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z][\w./+-]*", re.ASCII | re.IGNORECASE)


def checked(override: str) -> str:
    """Validates an override, and returns it with quotes around an existing path that needs them."""
    key, _, value = override.partition("=")
    name = key.lstrip("+~")
    is_path = _NAMES_A_PATH.search(name)
    pools = _NEXT_MAPPING.split(value)
    if name == "costs" and _has_awkward_names(pools):
        refuse_secrets(value, name)
        return f"{key}={','.join(map(quoted, pools))}"
    if is_path and not _PLAIN_PATH.fullmatch(value) and _exists(value):
        return f"{key}={quoted(value)}"
    try:
        (parsed,) = OverridesParser.create().parse_overrides([override])
    except HydraException:
        refuse_secrets(value, name)
        example = '[a,"b (1)"]' if value.startswith("[") else '"results (1).csv"'
        raise InputError(
            f"Cannot read the value of {key}. Check its brackets. Text that holds accents, commas, "
            f"brackets or = needs quotes inside the shell's own: '{key}={example}'."
        ) from None
    # Hydra quotes overrides in its errors, and saves them with the outputs.
    given = parsed.value()
    refuse_secrets(_plain(given.list if isinstance(given, ChoiceSweep) else given), name)
    _refuse_repeats(key, value)
    return override


def quoted(text: str) -> str:
    return '"' + re.sub(r'(")|(\$\{)', r"\\\g<0>", text) + '"'


def _plain(value: Any) -> Any:
    """A parsed value, with each quoted string as its text."""
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.text if isinstance(value, QuotedString) else value


def _has_awkward_names(pools: list[str]) -> bool:
    """Whether these values of `costs` must pass as text, since Hydra's keys cannot be quoted."""
    entries = [None if "${" in pool else read_costs(pool) for pool in pools]
    names = (name for costs in entries for name, _ in costs or [])
    return all(entries) and not all(map(_PLAIN_KEY.fullmatch, names))


def _exists(value: str) -> bool:
    # Unlike pathlib's, these raise nothing for text that is no path.
    return bool(value) and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111


def _refuse_repeats(key: str, value: str) -> None:
    """Refuses a mapping that has a key twice, since Hydra would silently keep the later."""
    mappings: list[Counter[str]] = []
    for part in _MAPPING_PART.finditer(value):
        if part[0] == "{":
            mappings.append(Counter())
        elif part[0] == "}" and mappings:
            mappings.pop()
        elif part[1] and mappings:
            mappings[-1][part[1]] += 1
            if mappings[-1][part[1]] > 1:
                raise InputError(f"{key} names {part[1]!r} twice. Remove one.")
