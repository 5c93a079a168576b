"""Turns a recorded table into evidence."""

import shlex
from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np
import pandas as pd

from disrouter.errors import InputError
from disrouter.hashing import digest, digest_files
from disrouter.member_names import join_members
from disrouter.metrics.scopes import scored_weights
from disrouter.pool.evidence import Answers, Evidence, SelfAssessment
from disrouter.progress import log
from disrouter.recorded.aligned import AlignedTable
from disrouter.recorded.split import (
    TEST,
    TRAIN,
    group_ids,
    held_out_of_domain,
    random_split,
    without_leaks,
)
from disrouter.routers import Outcomes, Router, Signal
from disrouter.routers.costs import MEASURES, USAGE
from disrouter.tables import as_text
from disrouter.tasks.splits import SPLIT_NAMES
from disrouter.types import CostBy

_LACKING = {
    "questions": "a question column",
    "responses": "a response column",
    "confidence": "a confidence or logprob column",
    "self_check": "a logprob column, or each model's check of its own answer",
}


class ReplayTable(AlignedTable):
    """A recorded table, split into rows to fit on and to score, with what routers may read."""

    def offers(self) -> set[str]:
        columns = {
            "question": ["questions"],
            "response": ["responses"],
            "confidence": ["confidence"],
            "logprob": ["confidence", "self_check"],
        }
        always = {"train", "calibration", "labels"}
        return always.union(*(columns.get(name, []) for name in self.table))

    def supported(self, routers: Mapping[str, Router], strict: bool) -> dict[str, Router]:
        """A router that the table cannot serve is refused or, unless `strict`, left out."""
        kept = dict(routers)
        for name, router in routers.items():
            if lacking := router.needs - router.optional - self.offers():
                what = _LACKING.get(min(lacking), "the replies of trained agents")
                problem = f"{name} needs {what}, which {self.path.name} lacks."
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
        rows, how = self._split(seed, out_of_domain)
        self._measure(cost_by, rows["calibration"], rows["test"])
        signals = self.signals() if needs & {"confidence", "self_check"} else {}
        if "confidence" in signals:
            # A run's export has confidences on its calibration and test rows only.
            values = signals["confidence"].values[:, :-1]
            used = np.concatenate([rows["calibration"], rows["test"]])
            name = "confidence" if "confidence" in self.table else "logprob"
            self._refuse(np.isnan(values[used]), self.at[used, :-1], name, "a number")
        train = self.outcomes(rows["train"], signals, needs)
        same = rows["train"] is rows["calibration"]
        calibration = train if same else self.outcomes(rows["calibration"], signals, needs)
        test = self.outcomes(rows["test"], signals, needs)
        frames = [
            pd.DataFrame(
                {"correct": test.correct[:, index]}
                | {
                    n: self._column(n, index, rows["test"])
                    for n in ("response", "answer", "gold")
                    if n in self.table
                }
                | {name: matrix[rows["test"], index] for name, matrix in self._usage.items()}
            )
            for index in range(len(self.models))
        ]
        fitted_on = {*train.benchmarks.unique(), *calibration.benchmarks.unique()}
        if unscored := sorted(fitted_on - set(test.benchmarks.unique())):
            log.warning(
                "%s has no test rows of %s, so no score covers it. It is only fitted on.",
                *(self.path.name, ", ".join(unscored)),
            )
        contents = digest_files(self.recording.files)[:12]
        # A label's first colon ends the pool's name.
        pool = (self.path.resolve().name if self.path.is_dir() else self.path.stem).replace(
            ":", "_"
        )
        return Evidence(
            pool=f"{pool}:{join_members(self.models)}",
            train=train,
            calibration=calibration,
            evaluation=test,
            query_ids=self.ids.iloc[rows["test"]].reset_index(drop=True),
            passages=self._cluster_names(rows["test"]),
            answers={"base": Answers(frames)},
            out_of_domain=set(test.benchmarks.unique()) - fitted_on,
            facts={
                "prompt": "recorded",
                "grader.version": "recorded",
                "synthetic": any(
                    name.startswith("synthetic_") for name in test.benchmarks.unique()
                ),
                "data.fingerprint": contents,
                "data.fingerprint.evaluation": f"{contents}, {how}",
                "data.split": how,
                "data.rows.train": len(train),
                "data.rows.calibration": len(calibration),
                "data.rows.evaluation": len(test),
            }
            | ({"notes": self.notes} if self.notes else {})
            | self._reference(),
            assessments=[
                SelfAssessment(name, "recorded", values, test.correct[:, index])
                for index, name in enumerate(self.models)
                if "confidence" in signals
                and not np.isnan(values := test.signals["confidence"].values[:, index]).any()
            ],
        )

    def _reference(self) -> dict[str, str]:
        """The `reference` of the run that exported this table, whose scores are then agreement."""
        names = as_text(self.table.get("reference_member", pd.Series())).unique()
        return {"reference": ", ".join(names)} if any(names) else {}

    def _measure(self, cost_by: CostBy, fitted: np.ndarray, scored: np.ndarray) -> None:
        """Reads what each answer used and, unless costs are fixed, orders the members by that."""
        wanted = {"dollars": ["cost_usd"], "compute": ["tokens_in", "tokens_out"]}.get(cost_by, [])
        for name in wanted:
            if name not in self.table and not self.has_costs:
                example = ",".join(f"{model}:COST" for model in self.models)
                raise InputError(
                    f"{self.path} has no {name} to take costs from. Give each member's, with about "
                    f"1 for the dearest: {shlex.quote(f'costs={{{example}}}')}."
                )
            if name not in self.table:
                raise InputError(f"cost_by={cost_by} needs a {name} column in {self.path.name}.")
            self._refuse(np.isnan(self._numbers(name, 0, np.inf)), self.at, name, "a number")
        if cost_by == "dollars" and not self.has_costs:
            log.info("Each answer costs the dollars that %s records for it.", self.path.name)
        self._measured = MEASURES.get(cost_by)
        self._usage = self._usage_of("")
        if self._measured:
            unscored = set(self.benchmarks.unique()) - set(self.benchmarks.iloc[scored].unique())
            weights = scored_weights(self.benchmarks.iloc[fitted], unscored)
            order = np.argsort(weights @ self._usage[self._measured][fitted], kind="stable")
            self.models, self.costs = tuple(self.models[i] for i in order), self.costs[order]
            self.at, self.correct = self.at[:, order], self.correct[:, order]
            self._usage = {name: matrix[:, order] for name, matrix in self._usage.items()}

    def _usage_of(self, prefix: str) -> dict[str, np.ndarray]:
        usage = {}
        for name in (name for name in USAGE if prefix + name in self.table):
            try:
                usage[name] = self._numbers(prefix + name, 0, np.inf)
            except InputError as error:
                if self._measured:
                    raise
                log.warning("%s Costs are fixed, so that column is left out.", error)
        if self._measured == "compute" and "tokens_in" in usage:
            usage["compute"] = self.costs * (usage["tokens_in"] + usage.get("tokens_out", 0))
        return usage

    @cached_property
    def _passages(self) -> pd.Series | None:
        return _brief(self._column("passage", 0), self.ids) if "passage" in self.table else None

    @cached_property
    def _groups(self) -> np.ndarray:
        return group_ids(self.ids, self.questions, self._passages)

    def _cluster_names(self, rows: np.ndarray) -> pd.Series:
        """Each query's passage or, where a question is repeated, the least of its ids."""
        names = (self.ids if self._passages is None else self._passages).iloc[rows]
        if len(np.unique(groups := self._groups[rows])) < len(rows):
            names = names.groupby(groups).transform("min")
        return names.reset_index(drop=True)

    def _split(
        self, seed: int, out_of_domain: Collection[str]
    ) -> tuple[dict[str, np.ndarray], str]:
        kinds = ["train", "calibration", "test"]
        split = np.full(len(self.at), TEST)
        if "split" in self.table:
            codes = {name: kinds.index(kind) for name, kind in SPLIT_NAMES.items()}
            each = self._coded("split", codes, "train, calibration or test")[self.at]
            self._refuse(
                each != each[:, :1], self.at, "split", "the same on all of the query's rows"
            )
            split = each[:, 0]
        how = "as recorded"
        if is_random := bool((split == split[0]).all()):
            how = f"split by data.seed={seed}"
            share = self.recording.fit_share
            split = random_split(self.ids, self.benchmarks, self._groups, share, seed)
            log.warning(
                "%s has no separate rows to fit on, so it is %s: %.0f%% to fit, the rest to score",
                *(self.path.name, how, 100 * (split == TRAIN).mean()),
            )
        if names := sorted(out_of_domain):
            how += f", with {', '.join(names)} out of domain"
            split = held_out_of_domain(self.path, split, self.benchmarks, names, is_random)
        train, calibration, test = without_leaks(self.path, split, self._groups)
        train = train if len(train) else calibration
        return {
            "train": train,
            "calibration": calibration if len(calibration) else train,
            "test": test,
        }, how

    def signals(self) -> dict[str, Signal]:
        """A logprob comes after the answer, so reading it is charged. A confidence comes before."""
        signals = {}
        if "logprob" in self.table:
            values = np.exp(self._numbers("logprob", -np.inf, 0))
            signals = dict.fromkeys(["confidence", "self_check"], Signal(values, charge=1.0))
        if "confidence" in self.table:
            usage = {n: np.nan_to_num(m) for n, m in self._usage_of("confidence_").items()}
            values, compute = self._numbers("confidence", 0, 1), usage.pop("compute", None)
            signals["confidence"] = Signal(values, compute=compute, usage=usage)
        return signals

    def outcomes(self, rows: np.ndarray, signals: dict[str, Signal], needs: set[str]) -> Outcomes:
        responses = None
        if "responses" in needs:
            responses = pd.DataFrame(
                {n: self._column("response", i, rows).fillna("") for i, n in enumerate(self.models)}
            )
        return Outcomes(
            models=self.models,
            costs=self.costs,
            benchmarks=self.benchmarks.iloc[rows].reset_index(drop=True),
            questions=None
            if self.questions is None
            else self.questions.iloc[rows].reset_index(drop=True),
            responses=responses,
            signals={name: signal.take(rows) for name, signal in signals.items()},
            correct=self.correct[rows],
            labels=self._numbers("soft_label", 0, 1)[rows] if "soft_label" in self.table else None,
            real_costs=self._usage[self._measured][rows] if self._measured else None,
            group_ids=self._groups[rows],
        )


def _brief(passages: pd.Series, ids: pd.Series) -> pd.Series:
    """A passage may be given as its whole text. A query with none stands alone."""
    named = as_text(passages)
    return named.where(named.str.len() <= 40, named.map(digest)).where(named != "", ids)
