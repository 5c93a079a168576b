"""Content digests. Stored work is found by them, so they must not change between releases."""

import hashlib
import json
import sys
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

_BUILT_IN_PACKAGES = sys.stdlib_module_names | {"disrouter"}


def _fields(value: Any) -> dict[str, Any]:
    """A dataclass's fields, as they go into a digest."""
    if not is_dataclass(value):
        raise TypeError(f"cannot digest a {type(value).__name__}")
    # A field that a later release added leaves the digests of stored work as they were.
    added_later = getattr(value, "DIGESTED_IF_SET", ())
    digested = dict(vars(value))
    for field in fields(value):
        if field.name in added_later and digested[field.name] == field.default:
            del digested[field.name]
    return digested


def digest(*parts: Any) -> str:
    """A digest of JSON values and dataclasses."""
    text = json.dumps(parts, sort_keys=True, default=_fields)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def derive_seed(*parts: Any) -> int:
    return int(digest(*parts)[:15], 16)


def digest_files(paths: Iterable[Path]) -> str:
    """A digest of the files' names and contents."""
    files = []
    for path in sorted(paths):
        stat = path.stat()
        contents = _digest_file(path, stat.st_size, stat.st_mtime_ns)
        files.append((path.name, contents))
    return digest(files)


def users_classes(kind: type) -> list[type]:
    """The class and its bases, except those of this package and of Python."""
    classes = []
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        if package not in _BUILT_IN_PACKAGES:
            classes.append(base)
    return classes


@cache  # A class keeps its code when its file is edited, until it is imported again.
def digest_code(kind: type) -> str:
    """A digest of the code outside this package that defines a class; empty if there is none."""
    paths = set()
    bodies = []
    for base in users_classes(kind):
        file = getattr(sys.modules[base.__module__], "__file__", None)
        if file:
            paths.add(Path(file))
        else:  # A class from a notebook has no file.
            bodies.append(_digest_body(base))
    if bodies:
        return digest(digest_files(paths), bodies)
    if paths:
        return digest_files(paths)
    return ""


def _digest_body(kind: type) -> str:
    """A digest of a class's methods and constants, from memory."""
    return digest({name: _as_json(value) for name, value in vars(kind).items()})


def _as_json(value: Any) -> Any:
    """A method's code or a constant, as JSON values. Anything else is None."""
    # A property keeps its function in `fget`, and a class or static method in `__func__`.
    value = getattr(value, "fget", getattr(value, "__func__", value))
    if isinstance(value, FunctionType):
        return [_as_json(value.__code__), repr(value.__defaults__)]
    if isinstance(value, CodeType):
        constants = [_as_json(constant) for constant in value.co_consts]
        return [value.co_code.hex(), value.co_names, constants]
    if isinstance(value, str | float | int | tuple | list | dict):
        return repr(value)
    return None


@cache
def _digest_file(path: Path, size: int, modified: int) -> str:
    """A digest of a file's bytes. `size` and `modified` tell a changed file to the cache."""
    import xxhash  # Here, so that bench/gpu_check.py runs without it.

    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
