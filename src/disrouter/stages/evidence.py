"""The end of a run's model work: its members' results as a table of outcomes, and as `Evidence`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from disrouter.config import Settings
from disrouter.outcomes import columns
from disrouter.outcomes.assemble import Division, assemble
from disrouter.outcomes.evidence import Evidence
from disrouter.outcomes.readers.recording import Recording
from disrouter.outcomes.table import OutcomeTable
from disrouter.routers import Signal
from disrouter.routers.costs import MEASURES
from disrouter.routers.factory import Needs
from disrouter.stages.infer import MemberResults
from disrouter.stages.job import Job
from disrouter.stages.load import Pool
from disrouter.stages.register import Registration
from disrouter.support.hashing import digest
from disrouter.support.progress import log
from disrouter.tasks.prompts import routed_text
from disrouter.tasks.splits import Splits, stem, topic
from disrouter.types import Query

# What makes a reply's grade deserve a second look.
_DOUBTS = ["unreadable", "cut", "gold_elsewhere"]
_WIDE_GAP = 0.10
# Fewer replies than this are no evidence of a gap.
_LEAST_REPLIES = 5


def gather_evidence(
    job: Job,
    pool: Pool,
    results: Mapping[str, MemberResults],
    registered: Mapping[str, Registration],
    facts: Mapping[str, Any],
    folder: Path,
) -> Evidence:
    """Writes the table of outcomes, which `replay` can read, and makes the evidence from it."""
    settings = job.settings
    if job.judge:
        job.judge.model.engine.unload()
    results = {name: results[name] for name in pool.names}
    for name, member in results.items():
        shortened = member.answers["evaluation", "base"]["shortened"].sum()
        if shortened:
            log.info("%s: %d evaluation passages were shortened to fit", name, shortened)

    rows, division = _outcome_rows(results, pool.splits, pool.needs, settings)
    path = folder / "outcomes.parquet"
    rows.to_parquet(path)
    costs = {name: config.cost for name, config in settings.pool.chosen.items()}
    table = OutcomeTable(path, Recording(rows, [path]), costs)
    needs = ["responses"] + [agent.signal for agent in pool.needs.agents]
    measure = MEASURES.get(settings.cost_by)
    evidence = assemble(table, division, needs, measure, settings.pool.label, facts)
    # The table has no fitting rows where no router needs them.
    evidence.out_of_domain = pool.splits.out_of_domain
    evidence.tables = _audit_tables(results, pool.splits.evaluation)

    assessments = []
    notes = list(pool.notes)
    addresses: list[str] = []
    for done in registered.values():
        assessments += done.assessments
        notes += done.notes
        addresses += done.addresses.values()
    evidence.assessments = assessments
    if notes:
        evidence.facts["notes"] = notes
    if addresses:
        evidence.facts["adapters"] = list(dict.fromkeys(addresses))
    return evidence


def _outcome_rows(
    members: Mapping[str, MemberResults], splits: Splits, needs: Needs, settings: Settings
) -> tuple[pd.DataFrame, Division]:
    """A row for each member and each query that all have answered, and those queries' splits."""
    places = _answered_by_all(members, splits)
    queries = {}
    of_queries = {}
    for split in places:
        queries[split] = [getattr(splits, split)[place] for place in places[split]]
        of_queries[split] = _query_columns(queries[split], split)
    frames = []
    for name, member in members.items():
        for split in places:
            if not queries[split]:
                continue
            of_member = _member_columns(member, split).loc[places[split]].reset_index(drop=True)
            frames.append(pd.concat([of_queries[split].assign(model=name), of_member], axis=1))
    table = pd.concat(frames, ignore_index=True).assign(reference_member=settings.reference)
    empty = [column for column in table if column != "answer" and table[column].isna().all()]
    table = table.drop(columns=empty)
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
    sizes = []
    groups = []
    for of_split in queries.values():
        sizes.append(len(of_split))
        codes, _ = pd.factorize(pd.Series([topic(query) for query in of_split]))
        groups.append(codes)
    train, calibration, evaluation = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    passages = pd.Series([_passage(query) for query in queries["evaluation"]])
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


def _audit_tables(
    members: Mapping[str, MemberResults], queries: Sequence[Query]
) -> dict[str, pd.DataFrame]:
    """`audit` lists the doubtful replies to evaluation rows, and `grading` gives their shares."""
    rows = pd.DataFrame([(q.benchmark, q.id) for q in queries], columns=["benchmark", "query_id"])
    frames = []
    for name, member in members.items():
        for (split, source), answers in member.answers.items():
            if split == "evaluation":
                joined = rows.assign(model=name, source=source).join(answers)
                frames.append(joined[answers["response"].notna()])
    flags = [*_DOUBTS, "refused", "followed_up"]
    written = pd.concat(frames).astype(dict.fromkeys([*flags, "correct"], bool))
    written["doubtful"] = written[_DOUBTS].any(axis="columns")
    by_source = written.groupby(["model", "source"], sort=False)
    shares = by_source[[*flags, "doubtful"]].mean().assign(n=by_source.size()).reset_index()
    _warn_if_uneven(shares[shares["source"] == "base"].set_index("model"))
    shown = ["model", "source", "benchmark", "query_id", *flags]
    shown += ["correct", "answer", "gold", "response"]
    return {"audit": written.loc[written["doubtful"], shown], "grading": shares}


def _warn_if_uneven(shares: pd.DataFrame) -> None:
    doubtful = shares["doubtful"]
    gap = doubtful.max() - doubtful.min()
    if gap > _WIDE_GAP and round(gap * shares["n"].min()) >= _LEAST_REPLIES:
        log.warning(
            "%.0f%% of %s's replies are unreadable, cut, or hold the gold outside their answer, "
            "against %.0f%% of %s's. That biases the routing. Read audit.csv; a higher token limit "
            "or another instruction may help.",
            100 * doubtful.max(),
            doubtful.idxmax(),
            100 * doubtful.min(),
            doubtful.idxmin(),
        )
