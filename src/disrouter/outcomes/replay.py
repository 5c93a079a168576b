"""What `replay` adds to a table of outcomes: checks of a user's columns, and a split."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from disrouter.errors import InputError
from disrouter.metrics.scopes import scored_weights
from disrouter.outcomes import columns
from disrouter.outcomes.assemble import Division, assemble, read_signals
from disrouter.outcomes.evidence import Evidence, SelfAssessment
from disrouter.outcomes.readers.layouts import read_recording
from disrouter.outcomes.split import (
    CALIBRATION,
    TEST,
    TRAIN,
    group_ids,
    held_out_of_domain,
    random_split,
    without_leaks,
)
from disrouter.outcomes.table import OutcomeTable
from disrouter.routers import Outcomes, Router
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.costs import MEASURES, USAGE
from disrouter.routers.factory import keeps_to_verdicts
from disrouter.support.hashing import digest, digest_files
from disrouter.support.member_names import join_members
from disrouter.support.progress import log
from disrouter.support.tables import as_text
from disrouter.tasks.splits import SPLIT_NAMES
from disrouter.types import MOST_CHARACTERS, CostBy

_LACKING = {
    "questions": "a question column",
    "responses": "a response column",
    "confidence": "a confidence or logprob column",
    "self_check": "a logprob column, or each model's check of its own answer",
}
_NEEDS_BY_COLUMN = {
    "question": ["questions"],
    "response": ["responses"],
    "logprob": ["confidence", "self_check"],
}
_COLUMNS_BY_COST = {"dollars": ["cost_usd"], "compute": ["tokens_in", "tokens_out"]}
_SPLIT_CODES = {"train": TRAIN, "calibration": CALIBRATION, "test": TEST}
# Up to this many shared characters of a line stay in a prompt, since questions often open alike.
_MOST_SHARED_KEPT = 40
# A longer passage is named by its digest.
_LONGEST_PASSAGE_NAME = 40


class ReplayTable(OutcomeTable):
    """A user's table of outcomes, to be split into rows to fit on and rows to score."""

    def __init__(
        self,
        path: Path,
        costs: Mapping[str, float] | None,
        use: list[str] | None = None,
        filters: Sequence[str] = (),
    ) -> None:
        recording = read_recording(path, filters)
        _refuse_one_model(path, recording.table["model"])
        super().__init__(path, recording, costs, use)
        self.has_costs = bool(costs)
        self._subjects = self.benchmarks
        if "subject" in self:
            self._subjects = as_text(self.text("subject", 0))
        if self.questions is not None:
            too_long = self.questions.str.len().to_numpy() > MOST_CHARACTERS
            self.refuse(
                too_long, self.at[:, 0], "question", f"at most {MOST_CHARACTERS:,} characters"
            )
            # A table that a run wrote has its grader's remarks, and holds what its routers read.
            if "unreadable" not in self:
                self.questions = _without_shared_start(self.questions, self._subjects)

    def supported(self, routers: Mapping[str, Router], strict: bool) -> dict[str, Router]:
        """A router that the table cannot serve is refused or, unless `strict`, left out."""
        kept = dict(routers)
        for name, router in routers.items():
            lacking = self._lacking_for(router)
            if lacking:
                problem = f"{name} needs {lacking}, which {self.path.name} lacks."
                if strict or len(kept) == 1:
                    raise InputError(f"{problem} Leave it out of routers.")
                log.warning("%s It is left out.", problem)
                del kept[name]
        return kept

    def evidence(
        self,
        seed: int,
        needs: set[str],
        cost_by: CostBy = "fixed",
        out_of_domain: Collection[str] = (),
    ) -> Evidence:
        """Splits and checks the table, and assembles what routers with these `needs` read."""
        division, how_split = self._split(seed, out_of_domain)
        self._read_amounts(cost_by, division)
        if needs & {"confidence", "self_check"}:
            needs = needs | {"confidence"}  # For the self-assessment.
        self._check_confidences(needs, division)
        facts = self._facts(division, how_split)
        measure = MEASURES.get(cost_by)
        evidence = assemble(self, division, sorted(needs), measure, self._pool_label(), facts)
        self._warn_of_unscored(evidence)
        evidence.assessments = _assessments(evidence.evaluation)
        return evidence

    def _facts(self, division: Division, how_split: str) -> dict[str, Any]:
        """What the job records about its data."""
        fingerprint = digest_files(self.recording.files)[:12]
        scored = self.benchmarks.iloc[division.evaluation].unique()
        facts: dict[str, Any] = {
            "prompt": "recorded",
            "grader.version": "recorded",
            "synthetic": any(name.startswith("synthetic_") for name in scored),
            "data.fingerprint": fingerprint,
            "data.fingerprint.evaluation": f"{fingerprint}, {how_split}",
            "data.split": how_split,
            "data.rows.train": len(division.train),
            "data.rows.calibration": len(division.calibration),
            "data.rows.evaluation": len(division.evaluation),
        }
        if self.notes:
            facts["notes"] = self.notes
        # If the run that exported this table had a `reference`, its scores are agreement.
        references = as_text(self.rows.get("reference_member", pd.Series())).unique()
        if any(references):
            facts["reference"] = ", ".join(references)
        return facts

    def _pool_label(self) -> str:
        name = self.path.stem
        if self.path.is_dir():
            name = self.path.resolve().name
        name = name.replace(":", "_")  # A label's first colon ends the pool's name.
        return f"{name}:{join_members(self.models)}"

    def _warn_of_unscored(self, evidence: Evidence) -> None:
        fitted_on = set(evidence.train.benchmarks.unique())
        fitted_on.update(evidence.calibration.benchmarks.unique())
        unscored = fitted_on - set(evidence.evaluation.benchmarks.unique())
        if unscored:
            log.warning(
                "%s has no test rows of %s, so no score covers it. It is only fitted on.",
                self.path.name,
                ", ".join(sorted(unscored)),
            )

    def _lacking_for(self, router: Router) -> str | None:
        """The first thing that the router needs and the table lacks, in words."""
        offered = {"train", "calibration", "labels"}
        for column, needs in _NEEDS_BY_COLUMN.items():
            if column in self:
                offered.update(needs)
        for need in sorted(router.needs - router.optional - offered):
            signals = columns.signals_among(self.columns, need)
            if not signals:
                return _LACKING.get(need, "the replies of trained agents")
            if isinstance(router, AgentRouter):
                agent = router.agent
                if need == agent.signal and set(signals) != set(agent.signals):
                    return f"the scenarios in agent.{agent.name}.scenarios"
            if any(map(self._lacks_answers, signals)) and not keeps_to_verdicts(router):
                return "the answers that an agent would reject"
        return None

    def _lacks_answers(self, signal: str) -> bool:
        """Whether an agent that writes answers has a row with a confidence and no answer."""
        has_confidence = self.numbers(columns.of_confidence(signal), 0, 1) >= 0
        column = columns.of_answer(signal, "correct")
        if column not in self:
            return False
        lacks_answer = np.isnan(self.numbers(column))
        return bool(lacks_answer[has_confidence].any())

    def _check_confidences(self, needs: set[str], division: Division) -> None:
        """A run's table has confidences on its calibration and test rows only."""
        used = np.concatenate([division.calibration, division.evaluation])
        for name, signal in read_signals(self, sorted(needs)).items():
            column = columns.of_confidence(name)
            if column not in self:
                column = "logprob"
            is_blank = np.isnan(signal.values[used, :-1])
            self.refuse(is_blank, self.at[used, :-1], column, "a number")

    def _read_amounts(self, cost_by: CostBy, division: Division) -> None:
        """Checks what each call used and, unless costs are fixed, orders the members by that."""
        self._require_amounts(cost_by)
        measure = MEASURES.get(cost_by)
        self._drop_unreadable_columns(measure)
        if measure == "compute":
            self._add_compute()
        if measure:
            self._order_members_by(measure, division)

    def _drop_unreadable_columns(self, measure: str | None) -> None:
        """Leaves out each column of numbers that has a bad cell, unless costs depend on it."""
        for column in self.columns:
            name = column.rpartition(".")[2].removeprefix("confidence_")
            if name not in columns.AMOUNTS and name not in columns.REMARKS:
                continue
            try:
                self.numbers(column)
            except InputError as error:
                if measure and column.endswith(USAGE):
                    raise
                log.warning("%s Costs do not need that column, so it is left out.", error)
                self.rows = self.rows.drop(columns=column)

    def _add_compute(self) -> None:
        """Works out compute wherever tokens are counted. The costs stand for the models' sizes."""
        for column in self.columns:
            if column.endswith("tokens_in"):
                prefix = column.removesuffix("tokens_in")
                written = np.nan_to_num(self.numbers(f"{prefix}tokens_out"))
                tokens = self.numbers(column) + written
                self.put_numbers(f"{prefix}compute", self.costs * tokens)

    def _order_members_by(self, measure: str, division: Division) -> None:
        """Cheapest first, by their means on the calibration rows."""
        scored = self.benchmarks.iloc[division.evaluation]
        unscored = set(self.benchmarks.unique()) - set(scored.unique())
        weights = scored_weights(self.benchmarks.iloc[division.calibration], unscored)
        means = weights @ self.numbers(measure)[division.calibration]
        self.reorder(np.argsort(means, kind="stable"))

    def _require_amounts(self, cost_by: CostBy) -> None:
        for name in _COLUMNS_BY_COST.get(cost_by, []):
            if name not in self and not self.has_costs:
                example = ",".join(f"{model}:COST" for model in self.models)
                raise InputError(
                    f"{self.path} has no {name} to take costs from. Give each member's, with about "
                    f"1 for the most expensive: {shlex.quote(f'costs={{{example}}}')}."
                )
            if name not in self:
                raise InputError(f"cost_by={cost_by} needs a {name} column in {self.path.name}.")
            self.refuse(np.isnan(self.numbers(name)), self.at, name, "a number")
        if cost_by == "dollars" and not self.has_costs:
            log.info("Each answer costs the dollars that %s records for it.", self.path.name)

    @cached_property
    def _passages(self) -> pd.Series | None:
        """A short name for each query's passage. A query with none has its id."""
        if "passage" not in self:
            return None
        passages = as_text(self.text("passage", 0))
        is_short = passages.str.len() <= _LONGEST_PASSAGE_NAME
        names = passages.where(is_short, passages.map(digest))
        return names.where(passages != "", self.ids)

    @cached_property
    def groups(self) -> np.ndarray:
        return group_ids(self.ids, self._subjects, self._whole_questions(), self._passages)

    def _whole_questions(self) -> pd.Series | None:
        """Each query's text, after whatever else tells it from another with that text."""
        if self.questions is None:
            return None
        if "variant" in self:
            return self.text("variant", 0) + self.questions
        if "choices" in self:
            options = self.text("choices", 0).fillna("").map(_in_any_order)
            return options + self.questions
        return self.questions

    def _cluster_names(self, rows: np.ndarray) -> pd.Series:
        """Each query's passage or, where a question is repeated, the least of its ids."""
        names = self.ids if self._passages is None else self._passages
        names = names.iloc[rows]
        groups = self.groups[rows]
        if len(np.unique(groups)) < len(rows):
            names = names.groupby(groups).transform("min")
        return names.reset_index(drop=True)

    def _split(self, seed: int, out_of_domain: Collection[str]) -> tuple[Division, str]:
        """The queries' splits, and in words how they were made."""
        split = self._recorded_split()
        how = "as recorded"
        is_random = bool((split == split[0]).all())
        if is_random:
            how = f"split by data.seed={seed}"
            fit_share = self.recording.fit_share
            split = random_split(self.ids, self.benchmarks, self.groups, fit_share, seed)
            log.warning(
                "%s has no separate rows to fit on, so it is %s: %.0f%% to fit, the rest to score",
                self.path.name,
                how,
                100 * (split == TRAIN).mean(),
            )
        if out_of_domain:
            names = sorted(out_of_domain)
            how += f", with {', '.join(names)} out of domain"
            split = held_out_of_domain(self.path, split, self.benchmarks, names, is_random)
        train, calibration, test = without_leaks(self.path, split, self.groups)
        if not len(train):
            train = calibration
        if not len(calibration):
            calibration = train
        return Division(train, calibration, test, self.groups, self._cluster_names(test)), how

    def _recorded_split(self) -> np.ndarray:
        """Each query's split as the table has it; TEST for all if it has no such column."""
        if "split" not in self:
            return np.full(len(self.at), TEST)
        codes = {name: _SPLIT_CODES[kind] for name, kind in SPLIT_NAMES.items()}
        by_model = self.coded("split", codes, "train, calibration or test")[self.at]
        differs = by_model != by_model[:, :1]
        self.refuse(differs, self.at, "split", "the same on all of the query's rows")
        return np.asarray(by_model[:, 0])


def _refuse_one_model(path: Path, models: pd.Series) -> None:
    names = set(as_text(models.drop_duplicates()))
    if len(names) == 1 and all(names):
        raise InputError(
            f"{path} has outcomes of only one model, {names.pop()!r}, so there is nothing to "
            "route. Give a table or folder with two or more models on the same queries."
        )


def _in_any_order(options: str) -> str:
    """A text that is the same however a cell's options are shuffled."""
    return " ".join(sorted(re.findall(r"\w+|\S", options.lower())))


def _assessments(rows: Outcomes) -> list[SelfAssessment]:
    """One for each member that has a confidence on all of these rows."""
    if "confidence" not in rows.signals:
        return []
    assessments = []
    for member, name in enumerate(rows.models):
        confidence = rows.signals["confidence"].values[:, member]
        if not np.isnan(confidence).any():
            correct = rows.correct[:, member]
            assessments.append(SelfAssessment(name, "recorded", confidence, correct))
    return assessments


def _without_shared_start(prompts: pd.Series, subjects: pd.Series) -> pd.Series:
    """Each prompt from where it differs from the others of its subject.

    Routers read only a text's start, so examples there would make all questions look the same.
    """
    questions = prompts.copy()
    is_given = prompts != ""
    for _, texts in prompts[is_given].groupby(subjects[is_given]):
        shared = _shared_length(texts)
        if shared:
            questions.loc[texts.index] = texts.str.slice(shared)
    return questions


def _shared_length(texts: pd.Series) -> int:
    """How many characters to cut from the start of every text."""
    first = texts.min()
    last = texts.max()
    if first == last:
        return 0
    shared = commonprefix([first, last])  # noqa: RUF071
    last_line = shared.rpartition("\n")[2]
    if len(last_line) <= _MOST_SHARED_KEPT:
        return len(shared) - len(last_line)
    return len(shared)
