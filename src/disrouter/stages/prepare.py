"""The first stage: loads the pool, then settles the members' order and any `reference` golds."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from disrouter.config import Settings
from disrouter.engines.executor import PLACEHOLDER, is_placeholder
from disrouter.errors import InputError
from disrouter.grading import extract_answer, grade, grade_all
from disrouter.metrics.scopes import scored_weights
from disrouter.routers.costs import MEASURES, usage_of
from disrouter.stages.infer import MemberResults
from disrouter.stages.job import Job
from disrouter.stages.load import Pool, load_pool, load_reference
from disrouter.stages.member import PoolMember
from disrouter.stages.recorded import recorded_results
from disrouter.support.memo import memoised
from disrouter.support.progress import log
from disrouter.tasks.scoring_checks import sentences_among
from disrouter.tasks.splits import Splits
from disrouter.types import Query, Reply, tokens_of

Replies = Callable[[Sequence[Query]], list[Reply]]
_SPLITS = ("train", "calibration", "evaluation")
# Each benchmark's first rows are tried first, so that a reference that cannot serve fails early.
_TRIAL_ROWS = 16


def prepare_pool(job: Job) -> Pool:
    """The pool, with golds on its rows and its members in order of what they really cost."""
    pool = load_pool(job)
    if not job.executor.dry_run:
        job.connection.experiment(job.tracker.experiment)  # Fails before any model works.
    cheapest_first = _ordered_by_real_cost(job, pool)
    if cheapest_first:
        job.settings = cheapest_first
        pool = load_pool(job)
    take_golds_from_reference(job, pool)
    return pool


def read_logs(job: Job, pool: Pool) -> dict[str, MemberResults]:
    """The results of the recorded members that the run routes to."""
    grader = job.judge or grade_all
    results = {}
    for name, logged in pool.recorded.items():
        if name in pool.names:
            results[name] = recorded_results(logged, pool.splits, pool.needs.splits, grader)
    return results


def _ordered_by_real_cost(job: Job, pool: Pool) -> Settings | None:
    """Settings whose `cost`s put the members in order of their real costs; None if they are so.

    It comes before any training, since the last member needs none. The replies that it measures
    are ones that the run needs anyway.
    """
    settings = job.settings
    measure = MEASURES.get(settings.cost_by)
    if measure is None or len(pool.names) == 1:
        return None
    rows = pool.splits.calibration
    amounts = {member.name: _amounts(job, member, measure) for member in pool.members}
    amounts |= {name: logged.usage(rows)[measure] for name, logged in pool.recorded.items()}
    # The rows are weighted as routers will weigh them.
    benchmarks = pd.Series([query.benchmark for query in rows])
    weights = scored_weights(benchmarks, sorted(set(benchmarks) - set(pool.splits.scored_split)))
    means = np.array([weights @ amounts[name] for name in pool.names])
    if np.isnan(means).any() or (np.diff(means) >= 0).all():
        return None
    members = dict(settings.pool.members)
    for name, mean in zip(pool.names, means / means.max(), strict=True):
        members[name] = members[name].model_copy(update={"cost": float(mean)})
    ordered = settings.pool.model_copy(update={"members": members})
    log.info(
        "By %s, members are asked in the order %s.", settings.cost_by, ", ".join(ordered.chosen)
    )
    return settings.model_copy(update={"pool": ordered})


def _amounts(job: Job, member: PoolMember, measure: str) -> np.ndarray:
    """What each of its base answers to the calibration rows came to."""
    model = member.model
    requests = [member.seat.request(query) for query in member.splits.calibration]

    def count_tokens() -> np.ndarray:
        with job.loaded(member), job.stats.stage("replies"):
            replies = model.generate("base answers on calibration rows", requests)
        # A plan takes a reply that is not yet written to be as long as any member's.
        guess = (len(requests[0].prompt.text) / 4, requests[0].max_new_tokens / 2)
        counts = [guess if is_placeholder(reply) else tokens_of(reply) for reply in replies]
        return np.array(counts, float).T

    inputs = ["tokens", model.keys.current, requests, job.executor.dry_run]
    read, written = memoised(inputs, count_tokens)
    usage = usage_of(read, written, model.engine.parameters, model.member.price)
    return np.asarray(usage[measure])


def take_golds_from_reference(job: Job, pool: Pool) -> None:
    """Gives the pool its rows again, each with the reference's greedy answer as its gold."""
    name = job.settings.reference
    if name is None:
        return
    unlabelled = pool.splits
    if not (pool.needs.agents or "train" in pool.needs.splits):  # Nothing learns from them.
        unlabelled = replace(unlabelled, train=[])
    if name in pool.recorded:
        logged = pool.recorded[name]
        if unlabelled.train and not logged.among(unlabelled.train):
            raise InputError(
                f"{logged.path} has none of the training questions, so they have no golds. Run on "
                "the log's own questions with data.file."
            )
        unlabelled = replace(unlabelled, train=logged.among(unlabelled.train))
        pool.use(_labelled(name, unlabelled, logged.replies))
        return
    reference = load_reference(job, name, unlabelled)
    seat = reference.seat

    def replies(queries: Sequence[Query]) -> list[Reply]:
        return reference.model.generate("reference answers", list(map(seat.request, queries)))

    def labelled() -> Splits:
        with job.loaded(reference), job.stats.stage("reference"):
            return _labelled(name, unlabelled, replies)

    if job.executor.dry_run:  # Each plan counts the calls for itself.
        pool.use(labelled())
        return
    asking = [reference.model.keys.current, seat.style, seat.max_new_tokens, seat.follow_up]
    pool.use(memoised(["golds", asking, unlabelled.fingerprints], labelled))


def _labelled(name: str, unlabelled: Splits, replies: Replies) -> Splits:
    for rows in _first_rows(unlabelled):
        _check_answers(name, rows, _answered(rows, replies))
    kept: dict[str, Any] = {}
    for split in _SPLITS:
        kept[split] = _answered(getattr(unlabelled, split), replies)
        dropped = len(getattr(unlabelled, split)) - len(kept[split])
        if dropped:
            log.warning(
                "%s gave no answer on %d %s rows, which are left out.", name, dropped, split
            )
        if dropped and not kept[split]:
            raise InputError(f"No {split} row is left. Add rows, or choose another reference.")
    return replace(unlabelled, **kept)


def _first_rows(splits: Splits) -> list[list[Query]]:
    rows: dict[str, list[Query]] = {}
    for query in splits.evaluation + splits.calibration + splits.train:
        rows.setdefault(query.benchmark, []).append(query)
    return [queries[:_TRIAL_ROWS] for queries in rows.values()]


def _answered(queries: Sequence[Query], replies: Replies) -> list[Query]:
    """The queries to which it gives a whole, readable answer, with that as their gold."""
    labelled = map(_with_gold, queries, replies(queries))
    return [query for query in labelled if query]


def _with_gold(query: Query, reply: Reply) -> Query | None:
    if is_placeholder(reply):
        return replace(query, golds=(PLACEHOLDER,))
    # Of a text that was cut off, the rest is unknown. A letter or a number is whole once read.
    if reply.cut and not reply.followed_up and query.kind in ("span", "judge"):
        return None
    answer = extract_answer(reply.text, query.kind, query.choices)
    if answer is None:
        return None
    # Any answer may turn out to have a sign, and "C" must not agree with "C++".
    rules = "signs" if query.normaliser == "squad" else query.normaliser
    labelled = replace(query, golds=(answer,), normaliser=rules)
    return labelled if grade(reply.text, labelled)[1] else None


def _check_answers(name: str, asked: Sequence[Query], answered: Sequence[Query]) -> None:
    benchmark = asked[0].benchmark
    if 2 * len(answered) < len(asked):
        raise InputError(
            f"{name} gave a whole, readable answer to only {len(answered)} of {benchmark}'s first "
            f"{len(asked)} questions. Raise the limit under `generation`, set +task.NAME.kind, or "
            "choose another reference."
        )
    if asked[0].grader:
        return
    found = sentences_among(answered)
    if found:
        raise InputError(
            f"{name} answers {benchmark} in sentences, such as {found[0].golds[0][:50]!r}, and no "
            "paraphrase would match. Have a model compare them, with +task.NAME.kind=judge and "
            "judge.model=ID."
        )
