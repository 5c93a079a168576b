"""`reference=MEMBER`: one member's answers stand in for the golds that a log of questions lacks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from disrouter.engines.executor import PLACEHOLDER, is_placeholder
from disrouter.errors import InputError
from disrouter.grading import extract_answer, grade
from disrouter.memo import memoised
from disrouter.pool.executor import Executor
from disrouter.progress import log
from disrouter.stages.context import JobContext
from disrouter.stages.load import Pool, load_reference
from disrouter.tasks.scoring_checks import sentences_among
from disrouter.tasks.splits import Splits
from disrouter.types import Query, Reply

Replies = Callable[[Sequence[Query]], list[Reply]]
_SPLITS = ("train", "calibration", "evaluation")
# Each benchmark's first rows are tried first, so that a reference that cannot serve fails early.
_TRIAL_ROWS = 16


def take_golds_from_reference(job: JobContext, pool: Pool, dry_run: Executor | None = None) -> None:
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
    reference = load_reference(job, name, unlabelled, dry_run)
    seat = reference.seat

    def replies(queries: Sequence[Query]) -> list[Reply]:
        return reference.model.generate("reference answers", list(map(seat.request, queries)))

    def labelled() -> Splits:
        with job.using(reference), job.stats.stage("reference"):
            return _labelled(name, unlabelled, replies)

    asking = reference.model.keys.current, seat.style, seat.max_new_tokens, seat.follow_up
    inputs = ["golds", asking, unlabelled.fingerprints]
    pool.use(labelled() if dry_run else memoised(inputs, labelled))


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
    return [own[:_TRIAL_ROWS] for own in rows.values()]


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
    if (answer := extract_answer(reply.text, query.kind, query.choices)) is None:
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
    if not asked[0].grader and (found := sentences_among(answered)):
        raise InputError(
            f"{name} answers {benchmark} in sentences, such as {found[0].golds[0][:50]!r}, and no "
            "paraphrase would match. Have a model compare them, with +task.NAME.kind=judge and "
            "judge.model=ID."
        )
