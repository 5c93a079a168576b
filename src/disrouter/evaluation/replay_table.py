"""Evidence from a recorded table: which rows fit, which score, and what routers may read."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from disrouter.errors import InputError
from disrouter.evaluation.evidence import Answers, Evidence, SelfAssessment
from disrouter.evaluation.outcome_table import OutcomeTable
from disrouter.hashing import digest_files
from disrouter.progress import log
from disrouter.routers import Outcomes, Router, Signal
from disrouter.tasks.splits import SPLIT_NAMES

FIT_SHARE = 0.3
_LACKING = {
    "questions": "a question column",
    "responses": "a response column",
    "confidence": "a confidence or logprob column",
    "self_check": "a logprob column, or each model's check of its own answer",
}


class ReplayTable(OutcomeTable):
    def offers(self) -> set[str]:
        columns = {
            "question": ["questions"],
            "response": ["responses"],
            "confidence": ["confidence"],
            "logprob": ["confidence", "self_check"],
        }
        return {"train", "calibration"}.union(*(columns.get(name, []) for name in self.table))

    def supported(self, routers: Mapping[str, Router], strict: bool) -> dict[str, Router]:
        """A router that the table cannot serve is refused or, unless `strict`, left out."""
        kept = dict(routers)
        for name, router in routers.items():
            if lacking := router.needs - self.offers():
                what = _LACKING.get(min(lacking), "the replies of trained agents")
                problem = f"{name} needs {what}, which {self.path.name} lacks."
                if strict or len(kept) == 1:
                    raise InputError(f"{problem} Leave it out of routers.")
                log.warning("%s It is left out.", problem)
                del kept[name]
        return kept

    def evidence(self, seed: int, needs: set[str]) -> Evidence:
        rows, how = self._split(seed)
        signals = self._signals() if needs & {"confidence", "self_check"} else {}
        if "confidence" in signals:
            # A run's export has confidences on its calibration and test rows only.
            values = signals["confidence"].values[:, :-1]
            used = np.concatenate([rows["calibration"], rows["test"]])
            name = "confidence" if "confidence" in self.table else "logprob"
            self._refuse(np.isnan(values[used]), self.at[used, :-1], name, "a number")
        train = self._outcomes(rows["train"], signals, needs)
        same = rows["train"] is rows["calibration"]
        calibration = train if same else self._outcomes(rows["calibration"], signals, needs)
        test = self._outcomes(rows["test"], signals, needs)
        frames = [
            pd.DataFrame(
                {"correct": test.correct[:, index]}
                | {
                    n: self._column(n, index, rows["test"])
                    for n in ("response", "answer", "gold")
                    if n in self.table
                }
            )
            for index in range(len(self.models))
        ]
        fitted_on = {*train.benchmarks.unique(), *calibration.benchmarks.unique()}
        contents = digest_files([self.path])[:12]
        return Evidence(
            pool=f"{self.path.stem}:{'+'.join(self.models)}",
            train=train,
            calibration=calibration,
            evaluation=test,
            query_ids=self.ids.iloc[rows["test"]].reset_index(drop=True),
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
            },
            assessments=[
                SelfAssessment(name, "recorded", values, test.correct[:, index])
                for index, name in enumerate(self.models)
                if "confidence" in signals
                and not np.isnan(values := test.signals["confidence"].values[:, index]).any()
            ],
        )

    def _split(self, seed: int) -> tuple[dict[str, np.ndarray], str]:
        kinds = ["train", "calibration", "test"]
        split = np.full(len(self.at), 2)
        if "split" in self.table:
            codes = {name: kinds.index(kind) for name, kind in SPLIT_NAMES.items()}
            each = self._coded("split", codes, "train, calibration or test")[self.at]
            self._refuse(
                each != each[:, :1], self.at, "split", "the same on all of the query's rows"
            )
            split = each[:, 0]
        how = "as recorded"
        if (split == split[0]).all():
            how = f"split by data.seed={seed}"
            log.warning(
                "%s has no separate rows to fit on, so it is %s: %.0f%% to fit, the rest to score",
                self.path.name,
                how,
                100 * FIT_SHARE,
            )
            order = np.random.default_rng(seed).permutation(self.ids.argsort().to_numpy())
            split = np.full(len(order), 2)
            split[order[: max(1, round(FIT_SHARE * len(order)))]] = 0
        train, calibration, test = (np.flatnonzero(split == index) for index in range(3))
        if not len(test):
            raise InputError(f"{self.path} has no rows to score. Give some the split 'test'.")
        train = train if len(train) else calibration
        return {
            "train": train,
            "calibration": calibration if len(calibration) else train,
            "test": test,
        }, how

    def _signals(self) -> dict[str, Signal]:
        """A logprob comes after the answer, so reading it is charged. A confidence comes before."""
        signals = {}
        if "logprob" in self.table:
            values = np.exp(self._numbers("logprob", -np.inf, 0))
            signals = dict.fromkeys(["confidence", "self_check"], Signal(values, charge=1.0))
        if "confidence" in self.table:
            signals["confidence"] = Signal(self._numbers("confidence", 0, 1))
        return signals

    def _outcomes(self, rows: np.ndarray, signals: dict[str, Signal], needs: set[str]) -> Outcomes:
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
        )
