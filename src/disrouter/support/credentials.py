"""Keeps secrets out of the settings, which are logged, and a server's key from other servers."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Protocol
from urllib.parse import urlsplit

from disrouter.errors import InputError

DEFAULT_KEY_ENV = "DISROUTER_SERVER_KEY"
_SECRET_WORD = r"secrets?|pass(?:word|wd|phrase)|authorization|auth|credentials?|cookie|bearer|jwt"
# The fields whose names say that they are secret. Each is matched in snake case.
_SECRET_NAME = re.compile(
    rf"(?:^|_)(?:{_SECRET_WORD}"
    r"|(?:api|access|secret|private|subscription|auth|master|server)_?keys?"
    r"|(?:access|api|auth|oauth|bearer|refresh|session|security|secret|private|id|hf|hub)_?token"
    r")$|^token$"
)
# These may be innocent, as `pad_token` and `sort_key` are, so their values decide.
_DOUBTFUL_NAME = re.compile(r"(?:^|_)(?:token|(?<!cache_)key)$")
_RANDOM = r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}"
# Secrets that are known by their looks, under any name.
_SECRET_TEXT = re.compile(
    # A user name alone is no secret, except over HTTP, where a token often takes its place.
    r"://[^/\s:]*:[^/\s]*@|(?i:https?)://[^/\s]*@"
    r"|(?i:[?&](?:\w*(?:key|token|secret|password)|pwd|sig)=[^&\s])"
    rf"""|(?i:api[_-]?key|access[_-]?token)["']?\s*[:=]\s*["']?[\w-]{{0,80}}?{_RANDOM}"""
    rf"|(?<![\w-])(?:sk-|hf_|gsk_|xai-|nvapi-|pplx-|ghp_|Bearer )[\w.-]{{0,80}}?{_RANDOM}"
    r"|(?<![\w-])(?:AIza[\w-]{30}|AKIA[0-9A-Z]{16}|eyJ[\w-]{10,}\.eyJ)"
)
# Hydra saves one as it is written. What it stands for is checked once that is known.
_INTERPOLATION = re.compile(r"\$\{.*\}")
# The mappings whose keys are names that a user chose. A member may be called `auth`.
_NAMED_BY_USERS = {"pool.members", "task", "router", "agent", "costs"}
# A shorter value, such as "EMPTY", may well be in an innocent setting too.
_SHORTEST_KEY = 12


class ServerWithKey(Protocol):
    """A server, and the variable that holds its key."""

    @property
    def url(self) -> str: ...

    @property
    def key_env(self) -> str: ...


def refuse_secrets(settings: Any, key: str = "") -> None:
    """Raises, without quoting it, if there is a secret at any depth of the value of this key."""
    known_secrets = _secrets_in_environment()
    root = key.split(".") if key else []
    for path, value in _leaves(settings, root):
        if any(_holds_secret(name, known_secrets) for name in path):
            raise _refusal("The name of a setting")
        setting = ".".join(path)
        text = str(value)
        is_key_env = path[-1:] == ["key_env"]
        if not is_key_env and _holds_secret(text, known_secrets):
            raise _refusal(setting)
        if value is None or isinstance(value, bool) or _INTERPOLATION.fullmatch(text):
            continue
        if is_key_env and not _names_a_variable(text):
            raise InputError(
                f"{setting} takes the name of a variable, such as MY_KEY, and not the key, "
                "which would reach the logs. Put the key in that variable."
            )
        for depth, name in enumerate(path):
            parent = ".".join(path[:depth])
            if parent not in _NAMED_BY_USERS and _is_secret_field(name, text):
                raise _refusal(setting)


def refuse_shared_key(*jobs: Mapping[str, ServerWithKey | None]) -> None:
    """Raises if these jobs' servers, by name, would take the default key to two hosts or ports."""
    hosts = {}
    for servers in jobs:
        for name, server in servers.items():
            if server and server.key_env == DEFAULT_KEY_ENV:
                host = urlsplit(server.url).netloc.lower()
                hosts[host] = name
    if len(hosts) > 1 and os.environ.get(DEFAULT_KEY_ENV):
        listed = " and ".join(f"{name} at {host}" for host, name in hosts.items())
        raise InputError(
            f"${DEFAULT_KEY_ENV} would go to {listed}, so one would get another's key. Give each "
            "server a variable of its own, as in server={url:ADDRESS,key_env:MY_KEY}, or unset "
            "that one if they need no key."
        )


def _secrets_in_environment() -> list[str]:
    return [
        value
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST_KEY and _is_secret_field(name, value)
    ]


def _holds_secret(text: str, known_secrets: list[str]) -> bool:
    """Whether a text holds one of these secrets, or anything that looks like a secret."""
    if _SECRET_TEXT.search(text):
        return True
    return any(secret in text for secret in known_secrets)


def _leaves(value: Any, path: list[str]) -> Iterator[tuple[list[str], Any]]:
    """Each plain value in nested mappings and lists, with the keys that lead to it."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _leaves(inner, [*path, str(name)])
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _leaves(inner, path)
    else:
        yield path, value


def _is_secret_field(name: str, value: str) -> bool:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()
    if _SECRET_NAME.search(snake_case):
        return True
    return bool(_DOUBTFUL_NAME.search(snake_case) and re.search(_RANDOM, value))


def _names_a_variable(text: str) -> bool:
    """One that is unset must be in capitals, since many keys would be valid names."""
    in_capitals = re.fullmatch(r"[A-Z_][A-Z0-9_]*", text) and not re.search(_RANDOM, text)
    return text in os.environ or bool(in_capitals)


def _refusal(key: str) -> InputError:
    return InputError(
        f"{key} holds a credential, which would reach the logs. Put it in the environment: a "
        f"server's key in ${DEFAULT_KEY_ENV} or the variable that its key_env names, a hub's in "
        "$HF_TOKEN, and a tracking address in $MLFLOW_TRACKING_URI."
    )
