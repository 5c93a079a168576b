"""Content digests. Stored work is found by them, so they must not change between releases."""

import hashlib
import json
import sys
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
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


def digest_source(kind: type) -> str:
    """A digest of the files outside this package that define a class; empty if there are none."""
    modules = {base.__module__ for base in kind.__mro__}
    foreign = {name for name in modules if name.partition(".")[0] not in _OURS}
    paths = {getattr(sys.modules[name], "__file__", None) for name in foreign} - {None}
    return digest_files(Path(str(path)) for path in paths) if paths else ""


@cache
def _digest_file(path: Path, size: int, modified: int) -> str:
    import xxhash  # Here, so that bench/gpu_check.py runs without it.

    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
