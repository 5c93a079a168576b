"""Turns a table of outcomes into `Evidence`, for a run and for a replay alike."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from disrouter.outcomes import columns
from disrouter.outcomes.evidence import Answers, Evidence
from disrouter.outcomes.table import OutcomeTable
from disrouter.routers import Outcomes, Signal
from disrouter.routers.costs import ON_A_BRANCH


@dataclass(frozen=True)
class Division:
    """The positions of a table's queries in each split. Either fitting split may be the other."""

    train: np.ndarray
    calibration: np.ndarray
    evaluation: np.ndarray
    # A number for each query. Those with one number share a passage or a question.
    groups: np.ndarray
    # For the evaluation rows: a name that is equal for those whose outcomes are not independent.
    passages: pd.Series


def assemble(
    table: OutcomeTable,
    division: Division,
    needs: Iterable[str],
    measure: str | None,
    pool: str,
    facts: Mapping[str, Any],
) -> Evidence:
    """`needs` are the routers'. `measure` is the column that costs come from, unless fixed."""
    needs = list(needs)
    signals = read_signals(table, needs)
    # The signals whose agents write answers with their adapter on.
    writers = [name for name in signals if columns.of_answer(name, "correct") in table]
    if len(table.models) == 1:  # With no agent, every source is the base model.
        writers = list(signals)

    def outcomes(rows: np.ndarray) -> Outcomes:
        given = _given_on(signals, rows)
        agent_correct = {}
        for name in writers:
            if name in given:
                agent_correct[name] = _agent_correct(table, name)[rows]
        questions = None
        if table.questions is not None:
            questions = table.questions.iloc[rows].reset_index(drop=True)
        labels = None
        if "soft_label" in table:
            labels = table.numbers("soft_label", 0, 1)[rows]
        responses = None
        if "responses" in needs:
            responses = _responses(table, rows)
        correct = table.correct[rows]
        real_costs = None
        if measure:
            real_costs = table.numbers(measure)[rows]
        return Outcomes(
            models=table.models,
            costs=table.costs,
            benchmarks=table.benchmarks.iloc[rows].reset_index(drop=True),
            questions=questions,
            responses=responses,
            signals=given,
            correct=correct,
            own_correct=agent_correct,
            labels=labels,
            real_costs=real_costs,
            group_ids=division.groups[rows],
        )

    calibration = outcomes(division.calibration)
    train = calibration
    if division.train is not division.calibration:
        train = outcomes(division.train)
    scored = division.evaluation
    evaluation = outcomes(scored)
    answers = {"base": _answers(table, "base", scored)}
    for name in writers:
        answers[name] = _answers(table, name, scored)
    fitted_on = set(train.benchmarks.unique()) | set(calibration.benchmarks.unique())
    return Evidence(
        pool=pool,
        train=train,
        calibration=calibration,
        evaluation=evaluation,
        query_ids=table.ids.iloc[scored].reset_index(drop=True),
        passages=division.passages,
        answers=answers,
        out_of_domain=set(evaluation.benchmarks.unique()) - fitted_on,
        facts=dict(facts),
    )


def read_signals(table: OutcomeTable, needs: Iterable[str]) -> dict[str, Signal]:
    """The signals of the agents among `needs`, on all of the table's queries."""
    signals = {}
    for agent in needs:
        for name in columns.signals_among(table.columns, agent):
            signals[name] = _signal(table, name)
        if agent in ("confidence", "self_check") and agent not in signals and "logprob" in table:
            # A logprob comes after the answer, so reading it is charged as one.
            logprobs = table.numbers("logprob", -np.inf, 0)
            signals[agent] = Signal(np.exp(logprobs), charge=1.0)
    return signals


def _signal(table: OutcomeTable, name: str) -> Signal:
    def term(field: str) -> np.ndarray:
        """One of `columns.TERMS`, for each member; 0 where the table has none."""
        column = columns.of_confidence(name, field)
        if column not in table:
            return np.zeros(len(table.models))
        return np.asarray(np.nan_to_num(table.numbers(column)).max(axis=0))

    values = table.numbers(columns.of_confidence(name), 0, 1)
    usage = _usage_of_asking(table, name, values)
    compute = usage.pop("compute", None)
    charges = term("charge")
    # The last member gives no confidence, so its charge does not count.
    charges_differ = len(set(charges[:-1])) > 1
    return Signal(
        values,
        charge=charges if charges_differ else float(charges[0]),
        compute=compute,
        shared=term("shared") > 0,
        includes_answer=bool(term("includes_answer").any()),
        usage=usage,
        prepays=term("prepays") > 0,
    )


def _usage_of_asking(
    table: OutcomeTable, signal: str, confidences: np.ndarray
) -> dict[str, np.ndarray]:
    """What the confidences used, of each measure that the table has, and on any branch."""
    usage = {}
    for measure in columns.AMOUNTS:
        column = columns.of_confidence(signal, measure)
        if column in table:
            used = table.numbers(column)
            # A blank means that nothing was used, unless the member's answers lack that count too.
            is_unknown = np.isnan(table.numbers(measure)) & ~np.isnan(confidences)
            usage[measure] = np.where(np.isnan(used) & ~is_unknown, 0.0, used)
    for part in ON_A_BRANCH.values():
        column = columns.of_confidence(signal, part)
        if column in table:
            usage[part] = np.nan_to_num(table.numbers(column))
    return usage


def _given_on(signals: Mapping[str, Signal], rows: np.ndarray) -> dict[str, Signal]:
    """The signals that every member except the last gave on these rows."""
    given = {}
    for name, signal in signals.items():
        on_rows = signal.take(rows)
        gave_none = np.isnan(on_rows.values[:, :-1]).all(axis=0)
        if not gave_none.any():
            given[name] = on_rows
    return given


def _agent_correct(table: OutcomeTable, signal: str) -> np.ndarray:
    """Whether the agents' answers were right, and the last member's base answer.

    An answer that was not written counts as wrong. No router takes it.
    """
    correct = table.numbers(columns.of_answer(signal, "correct"), 0, 1) == 1
    return np.column_stack([correct[:, :-1], table.correct[:, -1]])


def _responses(table: OutcomeTable, rows: np.ndarray) -> pd.DataFrame:
    responses = {}
    for member, name in enumerate(table.models):
        responses[name] = table.text("response", member, rows).fillna("")
    return pd.DataFrame(responses)


def _answers(table: OutcomeTable, source: str, rows: np.ndarray) -> Answers:
    """The last member gives its base answers, whatever the source."""
    names = [name for name in columns.OF_AN_ANSWER if name in table]
    frames = []
    for member in range(len(table.models)):
        member_source = "base" if member == len(table.models) - 1 else source
        frame: dict[str, Any] = {}
        for name in names:
            column = columns.of_answer(member_source, name)
            if column == "correct":
                frame[name] = table.correct[rows, member]
            elif name in columns.TEXTS:
                frame[name] = table.text(column, member, rows)
            else:
                frame[name] = table.numbers(column)[rows, member]
        frames.append(pd.DataFrame(frame))
    return Answers(frames)
