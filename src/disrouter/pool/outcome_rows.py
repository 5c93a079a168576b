"""The end of a run's model work: its members' results as one table of outcomes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from disrouter.config import Settings
from disrouter.hashing import digest
from disrouter.outcomes import columns
from disrouter.outcomes.assemble import Division
from disrouter.pool.inference import MemberResults
from disrouter.routers import Signal
from disrouter.routers.factory import Needs
from disrouter.tasks.prompts import routed_text
from disrouter.tasks.splits import Splits, stem, topic
from disrouter.types import Query


def outcome_rows(
    members: Mapping[str, MemberResults], splits: Splits, needs: Needs, settings: Settings
) -> tuple[pd.DataFrame, Division]:
    """A row for each member and each query that all have answered, and those queries' splits."""
    places = _answered_by_all(members, splits)
    queries = {split: [getattr(splits, split)[i] for i in places[split]] for split in places}
    of_queries = {split: _query_columns(queries[split], split) for split in places}
    frames = []
    for name, member in members.items():
        for split in places:
            if queries[split]:
                own = _member_columns(member, split).loc[places[split]].reset_index(drop=True)
                frames.append(pd.concat([of_queries[split].assign(model=name), own], axis=1))
    table = pd.concat(frames, ignore_index=True).assign(reference_member=settings.reference)
    table = table.drop(columns=[n for n in table if n != "answer" and table[n].isna().all()])
    # In a pool of one, no member gives a confidence, but routers still look for them.
    wanted = [columns.of_confidence(name) for agent in needs.agents for name in agent.signals]
    table = table.assign(**{column: np.nan for column in wanted if column not in table})
    return table, _division(queries, needs_training_rows="train" in needs.splits)


def _answered_by_all(members: Mapping[str, MemberResults], splits: Splits) -> dict[str, list[int]]:
    """By split, the positions of those queries. Only a log can lack any, and only training rows."""
    places = {}
    for split in ("train", "calibration", "evaluation"):
        frames = [
            member.answers.get((split, "base"), pd.DataFrame()) for member in members.values()
        ]
        places[split] = sorted(set.intersection(*(set(frame.index) for frame in frames)))
    if not splits.trains_routers(len(places["train"])):
        places["train"] = []
    return places


def _division(queries: Mapping[str, Sequence[Query]], needs_training_rows: bool) -> Division:
    sizes = [len(own) for own in queries.values()]
    train, calibration, evaluation = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    groups = [pd.factorize(pd.Series(list(map(topic, own))))[0] for own in queries.values()]
    passages = pd.Series(list(map(_passage, queries["evaluation"])))
    if needs_training_rows and not len(train):
        train = calibration
    return Division(train, calibration, evaluation, np.concatenate(groups), passages)


def _query_columns(queries: Sequence[Query], split: str) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "query_id": [query.id for query in queries],
            "benchmark": [query.benchmark for query in queries],
            "split": "test" if split == "evaluation" else split,
            "question": list(map(routed_text, queries)),
            "passage": list(map(_passage, queries)),
        }
    )


def _member_columns(member: MemberResults, split: str) -> pd.DataFrame:
    """Its answers and confidences on one split, indexed by each query's position there."""
    table: dict[str, Any] = {}
    for (answered_split, source), frame in member.answers.items():
        if answered_split == split:
            for name in columns.OF_AN_ANSWER:
                kind = "str" if name in columns.TEXTS else "float"
                table[columns.of_answer(source, name)] = frame[name].astype(kind)
    if table["correct"].isin([0, 1]).all():  # A log may give partial credit.
        table["correct"] = table["correct"].astype(int)
    if split == "train" and member.labels is not None:
        table["soft_label"] = member.labels
    for (read_split, name), signal in member.signals.items():
        if read_split == split:
            table |= _signal_columns(name, signal)
    return pd.DataFrame(table)


def _signal_columns(name: str, signal: Signal) -> dict[str, Any]:
    fields: dict[str, Any] = {"": signal.values, "compute": signal.compute, **signal.usage}
    for term in columns.TERMS:
        fields[term] = float(getattr(signal, term))
    return {columns.of_confidence(name, field): values for field, values in fields.items()}


def _passage(query: Query) -> str:
    return digest(stem(query))[:12] if query.context else query.id
