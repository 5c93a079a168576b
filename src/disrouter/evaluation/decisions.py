"""One row for each query, router and α, from which every score can be recomputed."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from disrouter.evaluation.fitted_routers import Decisions, FittedRouters
from disrouter.evaluation.losses import losses
from disrouter.outcomes.evidence import Evidence
from disrouter.routers import Routes
from disrouter.routers.costs import USAGE
from disrouter.types import CAUSES, LOSSES

_ROWS_PER_GROUP = 200_000
_EXAMPLES = 200


def write_decisions(decisions: Sequence[Decisions], fitted: FittedRouters, folder: Path) -> None:
    """All of them, and an even sample for the report."""
    count = len(fitted.evidence.evaluation)
    sample = np.linspace(0, count - 1, min(count, _EXAMPLES)).astype(int)
    tables = (_table(decided, fitted) for decided in decisions)
    first = next(tables)
    examples = []
    with pq.ParquetWriter(folder / "decisions.parquet", first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table, _ROWS_PER_GROUP)
            examples.append(table.take(sample))
    pq.write_table(pa.concat_tables(examples), folder / "examples.parquet")


def write_confidences(evidence: Evidence, folder: Path) -> None:
    """Every agent's confidence on every evaluation query, whether or not a router read it."""
    ids = pa.array(evidence.query_ids)
    names = pa.array(evidence.evaluation.models)
    tables = []
    for agent, signal in evidence.evaluation.signals.items():
        queries, members = np.nonzero(~np.isnan(signal.values))
        columns = {
            "query_id": ids.take(queries),
            "model": names.take(members),
            "agent": pa.repeat(agent, len(queries)),
            "confidence": signal.values[queries, members],
        }
        tables.append(pa.table(columns))
    if tables:
        pq.write_table(pa.concat_tables(tables), folder / "confidences.parquet")


def _table(decided: Decisions, fitted: FittedRouters) -> pa.Table:
    evidence = fitted.evidence
    rows = evidence.evaluation
    routes = decided.routes
    count = len(rows)
    names = pa.array(rows.models)
    ids = pa.array(evidence.query_ids)
    loss = losses(decided, evidence, fitted.formula)
    columns = {
        "router": pa.repeat(decided.router, count),
        "alpha": np.full(count, decided.alpha, dtype=float),
        "benchmark": pa.array(rows.benchmarks),
        "query_id": ids,
        "model": names.take(routes.model),
        "path": _lists(routes.path_lengths, names.take(routes.paths)),
    }
    for name in ("response", "answer", "gold"):
        columns[name] = evidence.answers[routes.source].chosen_text(name, routes.model)
    columns["correct"] = decided.correct.astype(rows.correct.dtype)
    columns["cost"] = decided.cost
    columns["question"] = (
        pa.repeat("", count) if rows.questions is None else pa.array(rows.questions)
    )
    columns["passage"] = ids if evidence.passages is None else pa.array(evidence.passages)
    _, right_members = loss.right.nonzero()
    columns["right_models"] = _lists(loss.right.sum(1), names.take(right_members))
    columns["confidences"] = _lists(routes.path_lengths, _confidences_read(routes))
    columns["loss"] = pa.array(["none", *LOSSES]).take(loss.kind + 1)
    columns["lost"] = loss.lost
    for name in USAGE:
        columns[name] = pa.array(evidence.used(routes, name), from_pandas=True)
    columns["cause"] = pa.array(["", *CAUSES]).take(loss.cause + 1)
    return pa.table(columns)


def _confidences_read(routes: Routes) -> pa.Array:
    """One for each stop of each query's path. It is null where the router read none."""
    confidences = np.full(len(routes.paths), np.nan)
    if routes.signal and routes.read is not None:
        queries = np.repeat(np.arange(len(routes.model)), routes.path_lengths)
        stops = queries, routes.paths
        confidences = np.where(routes.read[stops], routes.signal.values[stops], np.nan)
    return pa.array(confidences, from_pandas=True)


def _lists(lengths: np.ndarray, values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), values)
