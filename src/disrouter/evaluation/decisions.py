"""One row for each query, router and α, from which every score can be recomputed."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from disrouter.evaluation.contest import Decisions
from disrouter.evaluation.evidence import Evidence

_ROWS_PER_GROUP = 200_000
_EXAMPLES = 200


def write_decisions(decided: Sequence[Decisions], evidence: Evidence, path: Path) -> None:
    count = len(evidence.evaluation)
    groups = np.array_split(np.arange(count), -(-count // _ROWS_PER_GROUP))
    schema = _decisions(decided[0], evidence, groups[0][:1]).schema
    with pq.ParquetWriter(path, schema) as writer:
        for item in decided:
            for rows in groups:
                writer.write_table(_decisions(item, evidence, rows))


def write_examples(decided: Sequence[Decisions], evidence: Evidence, path: Path) -> None:
    """An even sample of the decisions, with their questions, for the report."""
    count, questions = len(evidence.evaluation), evidence.evaluation.questions
    rows = np.linspace(0, count - 1, min(count, _EXAMPLES)).astype(int)
    text = pa.array([""] * len(rows) if questions is None else questions.iloc[rows].tolist())
    tables = [_decisions(item, evidence, rows).append_column("question", text) for item in decided]
    pq.write_table(pa.concat_tables(tables), path)


def _decisions(decided: Decisions, evidence: Evidence, rows: np.ndarray) -> pa.Table:
    routes, answers = decided.routes, evidence.answers[decided.routes.source]
    names, asked = pa.array(evidence.evaluation.models), routes.asked[rows]
    offsets = np.concatenate([[0], asked.sum(1).cumsum()])
    return pa.table(
        {
            "router": pa.repeat(decided.router, len(rows)),
            "alpha": np.full(len(rows), decided.alpha, dtype=float),
            "benchmark": pa.array(evidence.evaluation.benchmarks.iloc[rows]),
            "query_id": pa.array(evidence.query_ids.iloc[rows]),
            "model": names.take(routes.model[rows]),
            "path": pa.ListArray.from_arrays(offsets, names.take(asked.nonzero()[1])),
            **{
                n: answers.chosen_text(n, routes.model, rows)
                for n in ("response", "answer", "gold")
            },
            "correct": decided.correct[rows].astype(bool),
            "cost": decided.cost[rows],
        }
    )
