"""Saves rows as a user's file of questions, and reads every one back without Hydra."""

import json

import pandas as pd

from disrouter.config import Data, TaskSettings
from disrouter.tasks.load import load_splits

EVERY_ROW = Data(
    root=None, file=None, seed=0, train_size=None, calibration_size=None, eval_size=None
)
FORMS = ["jsonl", "parquet", "json.csv", "python.csv", "numpy.csv"]


def saved(folder, rows, form="jsonl"):
    """`rows` is the file's text, or dicts. A CSV's `form` says what printed its lists."""
    if isinstance(rows, str):
        (path := folder / "q.csv").write_text(rows)
        return path
    path, table = folder / f"q.{form}", pd.DataFrame(rows)
    if form == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif form == "json.csv":
        table.map(lambda v: v if isinstance(v, str) else json.dumps(v)).to_csv(path, index=False)
    elif form == "python.csv":
        table.to_csv(path, index=False)
    else:
        table.to_parquet(path)
        if form == "numpy.csv":
            pd.read_parquet(path).to_csv(path, index=False)
    return path


def read_all(path, golds=True, **settings):
    """The file's queries, in its order."""
    task = TaskSettings(file=str(path), domain="out", **settings)
    rows = load_splits(None, EVERY_ROW, {"q": task}, golds=golds).evaluation
    return sorted(rows, key=lambda query: int(query.id.removeprefix("q/")))
