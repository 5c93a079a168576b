"""The table of model replies."""

import json
import shutil
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from disrouter.errors import StoreError
from disrouter.support.files import atomic

FORMAT_VERSION = 1
_KEYS_PER_QUERY = 900
_LAST_ROWID = 1 << 40
_INSERT = "INSERT OR IGNORE INTO replies VALUES (?, ?, ?)"
_SCHEMA = f"""
BEGIN;
CREATE TABLE replies (key TEXT PRIMARY KEY, model TEXT NOT NULL, value TEXT NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Replies:
    """The SQLite table of every model call's result, as JSON under the call's key.

    It uses the rollback journal, as write-ahead mode is unsafe on shared file systems.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._connect() as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version == 0:
                db.executescript(_SCHEMA)
        _refuse_newer(path, version)

    def get(self, keys: Sequence[str]) -> dict[str, dict[str, Any]]:
        with self._connect() as db:
            return {key: json.loads(value) for key, value in _select(db, "key, value", keys)}

    def held(self, keys: Sequence[str]) -> set[str]:
        """The subset of `keys` that is stored."""
        with self._connect() as db:
            return {key for (key,) in _select(db, "key", keys)}

    def put(self, model: str, values: Mapping[str, Mapping[str, Any]]) -> None:
        """Commits one batch. The first reply stored under a key stays."""
        rows = [(key, model, json.dumps(value)) for key, value in values.items()]
        with self._connect() as db, db:
            db.executemany(_INSERT, rows)

    def has(self, model: str) -> bool:
        with self._connect() as db:
            return bool(db.execute("SELECT 1 FROM replies WHERE model = ?", (model,)).fetchone())

    def checksums(self, model: str) -> list[int]:
        """At place n, a CRC of the model's first n replies. Adding more leaves it as it is."""
        query = "SELECT CAST(key || value AS BLOB) FROM replies WHERE model = ? ORDER BY rowid"
        checksums = [0]
        with self._connect() as db:
            for (reply,) in db.execute(query, (model,)):
                checksums.append(zlib.crc32(reply, checksums[-1]))
        return checksums

    def sizes(self) -> list[tuple[str, int, int]]:
        """Each model with its number of replies and their bytes."""
        query = "SELECT model, COUNT(*), SUM(LENGTH(key) + LENGTH(value)) FROM replies GROUP BY 1"
        with self._connect() as db:
            return db.execute(query).fetchall()

    def each(self, model: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Every key of the model's, with its result. The table is locked until the last."""
        with self._connect() as db:
            for key, value in db.execute("SELECT key, value FROM replies WHERE model = ?", [model]):
                yield key, json.loads(value)

    def forget(self, keys: Sequence[str]) -> None:
        with self._connect() as db, db:
            db.executemany("DELETE FROM replies WHERE key = ?", [(key,) for key in keys])

    def delete(self, model: str) -> None:
        with self._connect() as db:
            with db:
                db.execute("DELETE FROM replies WHERE model = ?", (model,))
            db.execute("VACUUM")

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            with FileLock(f"{self.path}.lock"), closing(sqlite3.connect(self.path)) as db:
                yield db
        except sqlite3.OperationalError as error:
            raise StoreError(
                f"Cannot use {self.path} ({error}). Free some disk space or check the folder's "
                "permissions, then run the same command again; finished work is kept."
            ) from error
        except (sqlite3.DatabaseError, json.JSONDecodeError) as error:
            raise StoreError(
                f"{self.path} is damaged ({error}). Run `disrouter store repair store.dir="
                f"{self.path.parent}` to keep what is readable; the rest is computed again."
            ) from error


def _select(db: sqlite3.Connection, columns: str, keys: Sequence[str]) -> Iterator[Any]:
    for start in range(0, len(keys), _KEYS_PER_QUERY):
        chunk = keys[start : start + _KEYS_PER_QUERY]
        marks = ",".join("?" * len(chunk))
        yield from db.execute(f"SELECT {columns} FROM replies WHERE key IN ({marks})", chunk)


def salvage(path: Path) -> tuple[int, Path]:
    """Rebuilds the table from the rows that can be read.

    Returns their number, and a copy of the old file, which never takes an earlier copy's place.
    """
    rows = []
    with FileLock(f"{path}.lock"), closing(sqlite3.connect(path)) as db:
        with suppress(sqlite3.DatabaseError):
            db.execute("PRAGMA writable_schema = ON")  # Lets SQLite open a truncated file.
            _refuse_newer(path, db.execute("PRAGMA user_version").fetchone()[0])
        for key, model, value in _readable_rows(db):
            with suppress(ValueError, TypeError):
                if isinstance(json.loads(value), dict):
                    rows.append((key, model, value))
        with atomic(path) as scratch, closing(sqlite3.connect(scratch)) as rebuilt:
            rebuilt.executescript(_SCHEMA)
            with rebuilt:
                rebuilt.executemany(_INSERT, rows)
            backup = _unused_backup_path(path)
            with atomic(backup) as copy:
                shutil.copy(path, copy)
    return len(rows), backup


def _unused_backup_path(path: Path) -> Path:
    """The first of replies.damaged, replies.damaged2 and so on that does not exist."""
    backup = path.with_suffix(".damaged")
    number = 1
    while backup.exists():
        number += 1
        backup = path.with_suffix(f".damaged{number}")
    return backup


def _readable_rows(db: sqlite3.Connection) -> Iterator[tuple[Any, Any, Any]]:
    """Yields the rows that survive damage. Seeks each by id, as a scan ends at a bad page."""
    query = "SELECT rowid, key, model, value FROM replies WHERE rowid >= ? ORDER BY rowid LIMIT 1"
    wanted = 1
    latest = 1
    while wanted < _LAST_ROWID:
        # The stride grows across damage and pruned ids, but never skips a row that a seek found.
        stride = 1 + (wanted - latest) // 1000
        with suppress(sqlite3.DatabaseError):
            row = db.execute(query, (wanted,)).fetchone()
            if row is None:
                return
            rowid, key, model, value = row
            if rowid == wanted:
                latest = rowid
                yield key, model, value
            stride = max(1, min(stride, rowid - wanted))
        wanted += stride


def _refuse_newer(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{path} has format {version}; this release reads up to {FORMAT_VERSION}. "
            "Upgrade disrouter, or choose another store.dir."
        )
