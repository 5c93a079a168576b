"""Recorded members: their logs are joined to the run's rows, in place of any model work."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from disrouter.config import Settings
from disrouter.errors import InputError
from disrouter.grading import Grader
from disrouter.outcomes.recorded_member import RecordedMember
from disrouter.routers.costs import MEASURES
from disrouter.routers.factory import Needs
from disrouter.stages.infer import MemberResults
from disrouter.support.memo import memoised
from disrouter.tasks.splits import Splits

_AMOUNTS_NEEDED = {
    "dollars": "a cost_usd column, or tokens_in and tokens_out with the member's `price`",
    "compute": "tokens_in and tokens_out columns, and the member's `parameters`",
}


def join_logs(
    settings: Settings, splits: Splits, names: Sequence[str]
) -> dict[str, RecordedMember]:
    """By name, those that are recorded among these members and the job's reference."""
    filters = settings.lm_eval_filter or []
    # A log's grades are against golds, and say nothing of agreement with a reference.
    use_logged_grades = settings.reference is None
    joined = {}
    for name, config in settings.pool.members.items():
        is_used = name in names or name == settings.reference
        if not (config.recorded and is_used):
            continue
        read = partial(RecordedMember, name, config, splits, use_logged_grades, filters)
        path = Path(config.recorded).expanduser()
        if path.is_file():
            version = [str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns]
            given = [name, config.model_dump(), use_logged_grades, filters]
            joined[name] = memoised(["log", given, version, splits.fingerprints], read)
        else:
            joined[name] = read()
    return joined


def covered_by(
    member: RecordedMember, splits: Splits, needs: Needs, is_reference: bool
) -> tuple[Splits, list[str]]:
    """The splits without the held-out rows that the log lacks, and sentences that count those."""
    calibration = member.among(splits.calibration)
    evaluation = member.among(splits.evaluation)
    if not evaluation:
        raise InputError(
            f"{member.path} has none of the {len(splits.evaluation):,} evaluation questions, such "
            f"as {splits.evaluation[0].question[:80]!r}. Give it their ids or their text, or run "
            "on the log's own questions with data.file."
        )
    if splits.calibration and not calibration and "calibration" in needs.splits:
        raise InputError(
            f"{member.path} has none of the {len(splits.calibration):,} calibration questions, "
            "which routers are fitted on. Run on the log's own questions with data.file, and some "
            "are set aside for that."
        )
    scored = {query.benchmark for query in evaluation}
    covered = replace(
        splits,
        calibration=calibration,
        evaluation=evaluation,
        scored_split={name: split for name, split in splits.scored_split.items() if name in scored},
        out_of_domain=scored - {query.benchmark for query in splits.train + calibration},
    )
    notes = []
    lacked_calibration = len(splits.calibration) - len(calibration)
    lacked_evaluation = len(splits.evaluation) - len(evaluation)
    if lacked_calibration or lacked_evaluation:
        notes.append(
            f"{member.name}'s log lacks {lacked_calibration:,} of {len(splits.calibration):,} "
            f"calibration rows and {lacked_evaluation:,} of {len(splits.evaluation):,} evaluation "
            "rows, which are left out for every member."
        )
    logged = len(member.among(splits.train))
    if is_reference and logged < len(splits.train):
        notes.append(
            f"{member.name}'s log has {logged:,} of {len(splits.train):,} training rows. The "
            "others have no gold, and are left out."
        )
    elif "train" in needs.splits and logged < len(splits.train):
        instead = "those" if covered.trains_routers(logged) else "the calibration rows"
        notes.append(
            f"{member.name}'s log has {logged:,} of {len(splits.train):,} training rows. Agents "
            f"train on them all, and other routers on {instead}."
        )
    return covered, notes


def check_has_amounts(member: RecordedMember, splits: Splits, settings: Settings) -> None:
    """Refuses a log that lacks the amounts which `cost_by` goes by."""
    if settings.cost_by == "fixed":
        return
    queries = member.among(splits.train + splits.calibration + splits.evaluation)
    unknown = np.isnan(member.usage(queries)[MEASURES[settings.cost_by]])
    if unknown.any():
        raise InputError(
            f"cost_by={settings.cost_by} cannot price {unknown.sum():,} of {member.name}'s "
            f"replies. Give {member.path} {_AMOUNTS_NEEDED[settings.cost_by]}."
        )


def recorded_results(
    member: RecordedMember, splits: Splits, wanted: Sequence[str], grade: Grader
) -> MemberResults:
    """Its answers on the evaluation rows and the `wanted` splits, as far as the log has them."""
    results = MemberResults()
    for split in (*wanted, "evaluation"):
        places = {query.id: place for place, query in enumerate(getattr(splits, split))}
        queries = member.among(getattr(splits, split))
        answers = member.answers(queries, grade)
        results.answers[split, "base"] = answers.set_axis([places[query.id] for query in queries])
    return results
