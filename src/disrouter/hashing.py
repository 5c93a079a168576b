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

_OURS = {"disrouter", *sys.stdlib_module_names}


def _fields(value: Any) -> dict[str, Any]:
    if not is_dataclass(value):
        raise TypeError(f"cannot digest a {type(value).__name__}")
    # A field that a later release added leaves the digests of stored work as they were.
    added = getattr(value, "DIGESTED_IF_SET", ())
    unset = {f.name for f in fields(value) if f.name in added and vars(value)[f.name] == f.default}
    return {name: held for name, held in vars(value).items() if name not in unset}


def digest(*parts: Any) -> str:
    """A digest of JSON values and dataclasses."""
    text = json.dumps(parts, sort_keys=True, default=_fields)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def derive_seed(*parts: Any) -> int:
    return int(digest(*parts)[:15], 16)


def digest_files(paths: Iterable[Path]) -> str:
    stats = [(path, path.stat()) for path in sorted(paths)]
    return digest([(p.name, _digest_file(p, s.st_size, s.st_mtime_ns)) for p, s in stats])


def users_classes(kind: type) -> list[type]:
    """The class and its bases, but for those of this package and of Python."""
    return [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in _OURS]


@cache  # A class keeps its code when its file is edited, until it is imported again.
def digest_source(kind: type) -> str:
    """A digest of the code outside this package that defines a class; empty if there is none."""
    files = {
        base: getattr(sys.modules[base.__module__], "__file__", None)
        for base in users_classes(kind)
    }
    paths = {Path(file) for file in files.values() if file}
    # A class from a notebook has no file.
    if unfiled := [_digest_body(base) for base, file in files.items() if not file]:
        return digest(digest_files(paths), unfiled)
    return digest_files(paths) if paths else ""


def _digest_body(kind: type) -> str:
    def described(value: Any) -> Any:
        value = getattr(value, "fget", getattr(value, "__func__", value))
        if isinstance(value, FunctionType):
            return [described(value.__code__), repr(value.__defaults__)]
        if isinstance(value, CodeType):
            return [value.co_code.hex(), value.co_names, list(map(described, value.co_consts))]
        return repr(value) if isinstance(value, str | float | int | tuple | list | dict) else None

    return digest({name: described(value) for name, value in vars(kind).items()})


@cache
def _digest_file(path: Path, size: int, modified: int) -> str:
    import xxhash  # Here, so that bench/gpu_check.py runs without it.

    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
