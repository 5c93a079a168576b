"""MLflow stores absolute paths to artifacts. These follow the database when its folder moves."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

from disrouter.errors import InputError

_FORMER = "disrouter.former_folders"
_PATHS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "model_versions": ["source", "storage_location"],
    "logged_models": ["artifact_location"],
}
_SCHEMA = _PATHS | {"experiment_tags": ["key", "value", "experiment_id"]}
_OUR_RUNS = (
    "SELECT run_uuid FROM runs JOIN tags USING (run_uuid) "
    "WHERE experiment_id = ? AND key = 'kind' AND value IN ('job', 'training', 'training_job')"
)


def artifacts_beside(database: Path) -> Path:
    return database.parent / "artifacts"


def follow_move(database: Path) -> list[Path]:
    """Points runs at the artifacts beside `database`, if it has been moved or copied with them.

    Returns the folders where it has been before.
    """
    here = artifacts_beside(database)
    with closing(sqlite3.connect(database, timeout=30)) as db, db:
        listed = db.execute("SELECT experiment_id, artifact_location FROM experiments").fetchall()
        for experiment, uri in listed:
            there = Path(unquote(uri.removeprefix("file://")))
            if not uri.startswith("file://") or there.name != here.name or there == here:
                continue
            runs = [run for (run,) in db.execute(_OUR_RUNS, [experiment])]
            if any((here / run).exists() for run in runs) or (runs and not there.exists()):
                _repoint(db, uri, here.as_uri())
        former = db.execute("SELECT value FROM experiment_tags WHERE key LIKE ?", [f"{_FORMER}%"])
        return [Path(unquote(uri.removeprefix("file://"))).parent for (uri,) in former]


def _repoint(db: sqlite3.Connection, old: str, new: str) -> None:
    """Rewrites the paths in raw SQL, since MLflow's client cannot. It checks the schema first."""
    for table, wanted in _SCHEMA.items():
        columns = {row[1] for row in db.execute(f"PRAGMA table_info({table})")}
        if not set(wanted) <= columns:
            raise InputError(
                f"This MLflow database has moved, and its table {table} is not as disrouter knows "
                "it, so nothing was changed. Move the folder back, or upgrade disrouter."
            )
    db.execute(
        "INSERT INTO experiment_tags (key, value, experiment_id) "
        "SELECT ? || (SELECT count(*) FROM experiment_tags), ?, experiment_id FROM experiments "
        "WHERE artifact_location = ?",
        [f"{_FORMER}.", old, old],
    )
    for table, path_columns in _PATHS.items():
        for column in path_columns:
            db.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                {"old": old, "new": new},
            )


def moved_along(model: str, former: list[Path], here: Path) -> str:
    """A model's folder that is gone from its place, and lies as it did beside the database."""
    if not Path(model).is_absolute() or Path(model).exists():
        return model
    places = ((here / os.path.relpath(model, folder)).resolve() for folder in former)
    return next((str(place) for place in places if place.is_dir()), model)
