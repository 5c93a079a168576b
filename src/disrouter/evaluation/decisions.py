"""One row for each query, router and α, from which every score can be recomputed."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from disrouter.evaluation.fitted_routers import Decisions, FittedRouters
from disrouter.evaluation.losses import losses
from disrouter.outcomes.evidence import Evidence
from disrouter.routers.costs import USAGE
from disrouter.types import CAUSES, LOSSES

_ROWS_PER_GROUP = 200_000
_EXAMPLES = 200


def write_decisions(decided: Sequence[Decisions], fitted: FittedRouters, folder: Path) -> None:
    """All of them, and an even sample for the report."""
    count = len(fitted.evidence.evaluation)
    sample = np.linspace(0, count - 1, min(count, _EXAMPLES)).astype(int)
    examples, tables = [], _tables(decided, fitted)
    first = next(tables)
    with pq.ParquetWriter(folder / "decisions.parquet", first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table, _ROWS_PER_GROUP)
            examples.append(table.take(sample))
    pq.write_table(pa.concat_tables(examples), folder / "examples.parquet")


def write_confidences(evidence: Evidence, folder: Path) -> None:
    """Every agent's confidence on every evaluation query, whether or not a router read it."""
    rows, ids, tables = evidence.evaluation, pa.array(evidence.query_ids), []
    for agent, signal in rows.signals.items():
        queries, members = np.nonzero(~np.isnan(signal.values))
        columns = {"query_id": ids.take(queries), "model": pa.array(rows.models).take(members)}
        columns["agent"] = pa.repeat(agent, len(queries))
        tables.append(pa.table(columns | {"confidence": signal.values[queries, members]}))
    if tables:
        pq.write_table(pa.concat_tables(tables), folder / "confidences.parquet")


def _tables(every: Sequence[Decisions], fitted: FittedRouters) -> Iterator[pa.Table]:
    evidence, rows = fitted.evidence, fitted.evidence.evaluation
    count, names = len(rows), pa.array(rows.models)
    ids, benchmarks = pa.array(evidence.query_ids), pa.array(rows.benchmarks)
    of_the_query = {
        "question": pa.repeat("", count) if rows.questions is None else pa.array(rows.questions),
        "passage": ids if evidence.passages is None else pa.array(evidence.passages),
    }
    for decided in every:
        routes, answers = decided.routes, evidence.answers[decided.routes.source]
        lengths, stops = routes.path_lengths, routes.paths
        said = np.full(len(stops), np.nan)
        if routes.signal and routes.read is not None:
            at = np.repeat(np.arange(count), lengths), stops
            said = np.where(routes.read[at], routes.signal.values[at], np.nan)
        lost, kind, cause, right = losses(decided, evidence, fitted.formula)
        yield pa.table(
            {
                "router": pa.repeat(decided.router, count),
                "alpha": np.full(count, decided.alpha, dtype=float),
                "benchmark": benchmarks,
                "query_id": ids,
                "model": names.take(routes.model),
                "path": _lists(lengths, names.take(stops)),
                **{n: answers.chosen_text(n, routes.model) for n in ("response", "answer", "gold")},
                "correct": decided.correct.astype(rows.correct.dtype),
                "cost": decided.cost,
                **of_the_query,
                "right_models": _lists(right.sum(1), names.take(right.nonzero()[1])),
                "confidences": _lists(lengths, pa.array(said, from_pandas=True)),
                "loss": pa.array(["none", *LOSSES]).take(kind + 1),
                "lost": lost,
                **{n: pa.array(evidence.used(routes, n), from_pandas=True) for n in USAGE},
                "cause": pa.array(["", *CAUSES]).take(cause + 1),
            }
        )


def _lists(lengths: np.ndarray, values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), values)
