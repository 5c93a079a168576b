"""What `replay` adds to a table of outcomes: checks of a user's columns, and a split."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from disrouter.errors import InputError
from disrouter.hashing import digest, digest_files
from disrouter.member_names import join_members
from disrouter.metrics.scopes import scored_weights
from disrouter.outcomes import columns
from disrouter.outcomes.assemble import Division, assemble, read_signals
from disrouter.outcomes.evidence import Evidence, SelfAssessment
from disrouter.outcomes.questions import without_shared_start
from disrouter.outcomes.readers.layouts import read_recording
from disrouter.outcomes.split import (
    TEST,
    TRAIN,
    group_ids,
    held_out_of_domain,
    random_split,
    without_leaks,
)
from disrouter.outcomes.table import OutcomeTable
from disrouter.progress import log
from disrouter.routers import Outcomes, Router
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.costs import MEASURES, USAGE
from disrouter.routers.factory import keeps_to_verdicts
from disrouter.tables import as_text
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
            # A run's own table, which has its grader's remarks, holds what its routers read.
            if "unreadable" not in self:
                self.questions = without_shared_start(self.questions, self._subjects)

    def supported(self, routers: Mapping[str, Router], strict: bool) -> dict[str, Router]:
        """A router that the table cannot serve is refused or, unless `strict`, left out."""
        kept = dict(routers)
        for name, router in routers.items():
            if lacking := self._lacking_for(router):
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
        division, how = self._split(seed, out_of_domain)
        self._read_amounts(cost_by, division)
        if needs & {"confidence", "self_check"}:
            needs = needs | {"confidence"}  # For the self-assessment.
        self._check_confidences(needs, division)
        contents = digest_files(self.recording.files)[:12]
        scored = set(self.benchmarks.iloc[division.evaluation].unique())
        facts = {
            "prompt": "recorded",
            "grader.version": "recorded",
            "synthetic": any(name.startswith("synthetic_") for name in scored),
            "data.fingerprint": contents,
            "data.fingerprint.evaluation": f"{contents}, {how}",
            "data.split": how,
            "data.rows.train": len(division.train),
            "data.rows.calibration": len(division.calibration),
            "data.rows.evaluation": len(division.evaluation),
            **({"notes": self.notes} if self.notes else {}),
            **self._reference(),
        }
        file = self.path.resolve().name if self.path.is_dir() else self.path.stem
        # A label's first colon ends the pool's name.
        pool = f"{file.replace(':', '_')}:{join_members(self.models)}"
        evidence = assemble(self, division, sorted(needs), MEASURES.get(cost_by), pool, facts)
        fitted_on = {*evidence.train.benchmarks.unique(), *evidence.calibration.benchmarks.unique()}
        if fitted_on - scored:
            log.warning(
                "%s has no test rows of %s, so no score covers it. It is only fitted on.",
                self.path.name,
                ", ".join(sorted(fitted_on - scored)),
            )
        evidence.assessments = _assessments(evidence.evaluation)
        return evidence

    def _lacking_for(self, router: Router) -> str | None:
        offered = {"train", "calibration", "labels"}
        for column, needs in _NEEDS_BY_COLUMN.items():
            offered.update(needs if column in self else [])
        for need in sorted(router.needs - router.optional - offered):
            signals = columns.signals_among(self.columns, need)
            if not signals:
                return _LACKING.get(need, "the replies of trained agents")
            agent = router.agent if isinstance(router, AgentRouter) else None
            if agent and need == agent.signal and set(signals) != set(agent.signals):
                return f"the scenarios in agent.{agent.name}.scenarios"
            if any(map(self._lacks_answers, signals)) and not keeps_to_verdicts(router):
                return "the answers that an agent would reject"
        return None

    def _lacks_answers(self, signal: str) -> bool:
        """Whether an agent that writes its own answers gave a confidence somewhere, and none."""
        column = columns.of_answer(signal, "correct")
        confidences = self.numbers(columns.of_confidence(signal), 0, 1)
        return column in self and bool(np.isnan(self.numbers(column))[confidences >= 0].any())

    def _check_confidences(self, needs: set[str], division: Division) -> None:
        """A run's table has confidences on its calibration and test rows only."""
        used = np.concatenate([division.calibration, division.evaluation])
        for name, signal in read_signals(self, sorted(needs)).items():
            column = columns.of_confidence(name)
            blank = np.isnan(signal.values[used, :-1])
            shown = column if column in self else "logprob"
            self.refuse(blank, self.at[used, :-1], shown, "a number")

    def _reference(self) -> dict[str, str]:
        """The `reference` of the run that exported this table, whose scores are then agreement."""
        names = as_text(self.rows.get("reference_member", pd.Series())).unique()
        return {"reference": ", ".join(names)} if any(names) else {}

    def _read_amounts(self, cost_by: CostBy, division: Division) -> None:
        """Checks what each call used and, unless costs are fixed, orders the members by that."""
        self._require_amounts(cost_by)
        measure = MEASURES.get(cost_by)
        numeric = (*columns.AMOUNTS, *columns.REMARKS)
        for column in self.columns:
            if column.rpartition(".")[2].removeprefix("confidence_") in numeric:
                try:
                    self.numbers(column)
                except InputError as error:
                    if measure and column.endswith(USAGE):
                        raise
                    log.warning("%s Costs do not need that column, so it is left out.", error)
                    self.rows = self.rows.drop(columns=column)
        if measure == "compute":  # The costs stand for the models' sizes.
            for column in self.columns:
                if column.endswith("tokens_in"):
                    prefix = column.removesuffix("tokens_in")
                    written = np.nan_to_num(self.numbers(f"{prefix}tokens_out"))
                    tokens = self.numbers(column) + written
                    self.put_numbers(f"{prefix}compute", self.costs * tokens)
        if measure:
            fitted, scored = division.calibration, self.benchmarks.iloc[division.evaluation]
            unscored = set(self.benchmarks.unique()) - set(scored.unique())
            weights = scored_weights(self.benchmarks.iloc[fitted], unscored)
            self.reorder(np.argsort(weights @ self.numbers(measure)[fitted], kind="stable"))

    def _require_amounts(self, cost_by: CostBy) -> None:
        wanted = {"dollars": ["cost_usd"], "compute": ["tokens_in", "tokens_out"]}.get(cost_by, [])
        for name in wanted:
            if name not in self and not self.has_costs:
                example = ",".join(f"{model}:COST" for model in self.models)
                raise InputError(
                    f"{self.path} has no {name} to take costs from. Give each member's, with about "
                    f"1 for the dearest: {shlex.quote(f'costs={{{example}}}')}."
                )
            if name not in self:
                raise InputError(f"cost_by={cost_by} needs a {name} column in {self.path.name}.")
            self.refuse(np.isnan(self.numbers(name)), self.at, name, "a number")
        if cost_by == "dollars" and not self.has_costs:
            log.info("Each answer costs the dollars that %s records for it.", self.path.name)

    @cached_property
    def _passages(self) -> pd.Series | None:
        return _brief(self.text("passage", 0), self.ids) if "passage" in self.rows else None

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
        names = (self.ids if self._passages is None else self._passages).iloc[rows]
        if len(np.unique(groups := self.groups[rows])) < len(rows):
            names = names.groupby(groups).transform("min")
        return names.reset_index(drop=True)

    def _split(self, seed: int, out_of_domain: Collection[str]) -> tuple[Division, str]:
        kinds = ["train", "calibration", "test"]
        split = np.full(len(self.at), TEST)
        if "split" in self.rows:
            codes = {name: kinds.index(kind) for name, kind in SPLIT_NAMES.items()}
            each = self.coded("split", codes, "train, calibration or test")[self.at]
            self.refuse(
                each != each[:, :1], self.at, "split", "the same on all of the query's rows"
            )
            split = each[:, 0]
        how = "as recorded"
        if is_random := bool((split == split[0]).all()):
            how = f"split by data.seed={seed}"
            share = self.recording.fit_share
            split = random_split(self.ids, self.benchmarks, self.groups, share, seed)
            log.warning(
                "%s has no separate rows to fit on, so it is %s: %.0f%% to fit, the rest to score",
                *(self.path.name, how, 100 * (split == TRAIN).mean()),
            )
        if names := sorted(out_of_domain):
            how += f", with {', '.join(names)} out of domain"
            split = held_out_of_domain(self.path, split, self.benchmarks, names, is_random)
        train, calibration, test = without_leaks(self.path, split, self.groups)
        train = train if len(train) else calibration
        calibration = calibration if len(calibration) else train
        return Division(train, calibration, test, self.groups, self._cluster_names(test)), how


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
    if "confidence" not in rows.signals:
        return []
    confidences = rows.signals["confidence"].values.T
    return [
        SelfAssessment(name, "recorded", confidence, correct)
        for name, confidence, correct in zip(rows.models, confidences, rows.correct.T, strict=True)
        if not np.isnan(confidence).any()
    ]


def _brief(passages: pd.Series, ids: pd.Series) -> pd.Series:
    """A passage may be given as its whole text. A query with none stands alone."""
    named = as_text(passages)
    return named.where(named.str.len() <= 40, named.map(digest)).where(named != "", ids)
