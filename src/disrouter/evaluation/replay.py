"""Evidence from a recorded table with one row for each query and model."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from disrouter.benchmarks.splits import SPLIT_NAMES
from disrouter.errors import InputError
from disrouter.evaluation.evidence import Answers, Evidence, SelfAssessment
from disrouter.hashing import digest_files
from disrouter.progress import log
from disrouter.routers import Labelled, Router, Signal
from disrouter.tables import as_text, read_table
from disrouter.types import GROUPS, MOST_CHARACTERS

MOST_BYTES = 8 << 30
FIT_SHARE = 0.3
_REQUIRED = ["query_id", "model", "correct"]
_OPTIONAL = [
    "benchmark",
    "split",
    "question",
    "gold",
    "response",
    "answer",
    "logprob",
    "confidence",
]
_TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_LACKING = {
    "questions": "a question column",
    "responses": "a response column",
    "confidence": "a confidence or logprob column",
    "sft": "the replies of trained agents",
    "rl": "the replies of trained agents",
    "self_check": "a logprob column, or each model's check of its own answer",
}


class Recording:
    """`self.at[query, model]` is the position in `self.table` of that pair's row."""

    def __init__(
        self, path: Path, costs: Mapping[str, float], use: list[str] | None = None
    ) -> None:
        self.path = path
        self.table = read_table(path, _REQUIRED, _OPTIONAL, MOST_BYTES)
        self.models = tuple(sorted(use or costs, key=lambda name: costs.get(name, 0)))
        if unpriced := [name for name in self.models if name not in costs]:
            raise InputError(f"Model {unpriced[0]!r} has no cost. Add it to costs.")
        self.costs = np.array([costs[name] for name in self.models])
        self.at = self._align()
        self.ids = self._per_query("query_id")
        self.benchmarks = (
            self._per_query("benchmark")
            if "benchmark" in self.table
            else pd.Series("table", self.ids.index)
        )
        if reserved := set(GROUPS) & set(self.benchmarks.unique()):
            raise InputError(
                f"{path}: {min(reserved)!r} names a group of benchmarks. Rename that benchmark."
            )
        self.correct = self._coded("correct", _TRUTH, "1 or 0")[self.at].astype(bool)
        self.questions = None
        if "question" in self.table:
            self.questions = self._column("question", 0).fillna("")
            self._refuse(
                self.questions.str.len().to_numpy() > MOST_CHARACTERS,
                self.at[:, 0],
                "question",
                f"at most {MOST_CHARACTERS:,} characters",
            )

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
                problem = f"{name} needs {_LACKING[min(lacking)]}, which {self.path.name} lacks."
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
        train = self._labelled(rows["train"], signals, needs)
        same = rows["train"] is rows["calibration"]
        calibration = train if same else self._labelled(rows["calibration"], signals, needs)
        test = self._labelled(rows["test"], signals, needs)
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
                "synthetic": any(
                    name.startswith("synthetic_") for name in test.benchmarks.unique()
                ),
                "data.fingerprint": contents,
                "data.fingerprint.evaluation": f"{contents}, {how}",
                "data.split": how,
                **{
                    f"data.rows.{name}": len(split)
                    for name, split in (
                        ("train", train),
                        ("calibration", calibration),
                        ("evaluation", test),
                    )
                },
            },
            assessments=[
                SelfAssessment(
                    name, "recorded", values, test.correct[:, index], test.correct[:, index]
                )
                for index, name in enumerate(self.models)
                if "confidence" in signals
                and not np.isnan(values := test.signals["confidence"].values[:, index]).any()
            ],
        )

    def _align(self) -> np.ndarray:
        model, names = self._factorised("model")
        if absent := [name for name in self.models if name not in names]:
            raise InputError(
                f"{self.path} has no rows for {absent[0]!r}. Its models: {', '.join(names[:20])}."
            )
        if ignored := [name for name in names if name not in self.models]:
            log.info("Not in the pool: %s", ", ".join(ignored))
        column = np.array([self.models.index(n) if n in self.models else -1 for n in names])[model]
        query, _ = pd.factorize(as_text(self.table["query_id"]))
        positions = np.flatnonzero(column >= 0)
        query = pd.factorize(query[positions])[0]
        at = np.full((query.max() + 1, len(self.models)), -1)
        at[query, column[positions]] = positions
        if len(twice := positions[at[query, column[positions]] != positions]):
            row = self.table.iloc[twice[0]]
            raise InputError(
                f"{self.path}, row {row.name}: "
                f"query {str(row['query_id'])!r} has two rows for model "
                f"{str(row['model'])!r}. Remove one, or make the ids unique across benchmarks."
            )
        for query_index, model_index in np.argwhere(at < 0)[:1]:
            query_id = self.table["query_id"].iloc[at[query_index].max()]
            raise InputError(
                f"{self.path}: query {str(query_id)!r} has no row for model "
                f"{self.models[model_index]!r}. "
                "Add the row, or drop the query."
            )
        return at

    def _factorised(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Codes and trimmed values, for a column with few values."""
        codes, raw = pd.factorize(self.table[name], use_na_sentinel=False)
        merged, values = pd.factorize(as_text(pd.Series(raw)))
        self._refuse((values == "")[merged[codes]], np.arange(len(codes)), name, "a value")
        return merged[codes], list(values)

    def _coded(self, name: str, meanings: Mapping[str, object], expected: str) -> np.ndarray:
        codes, values = self._factorised(name)
        known = np.array([value.lower() in meanings for value in values])
        self._refuse(~known[codes], np.arange(len(codes)), name, expected)
        return np.asarray(np.array([meanings[value.lower()] for value in values])[codes])

    def _column(self, name: str, model: int, rows: np.ndarray | slice = slice(None)) -> pd.Series:
        return self.table[name].iloc[self.at[rows, model]].astype("str").reset_index(drop=True)

    def _per_query(self, name: str) -> pd.Series:
        values = as_text(self._column(name, 0))
        self._refuse((values == "").to_numpy(), self.at[:, 0], name, "a value")
        for model in range(1, len(self.models) if name != "query_id" else 0):
            differs = (as_text(self._column(name, model)) != values).to_numpy()
            self._refuse(differs, self.at[:, model], name, "the same on all of the query's rows")
        return values

    def _refuse(self, bad: np.ndarray, positions: np.ndarray, name: str, expected: str) -> None:
        if bad.any():
            row = self.table.iloc[positions[bad][0]]
            raise InputError(
                f"{self.path}, row {row.name}: {name} is {str(row[name])[:40]!r}. "
                f"It must be {expected}."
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

    def _numbers(self, name: str, low: float, high: float) -> np.ndarray:
        column = self.table[name]
        values = pd.to_numeric(column, errors="coerce").to_numpy(dtype=float, na_value=np.nan)[
            self.at
        ]
        # Recorded log-probabilities can exceed 0 by rounding.
        bad = (values < low) | (values > high + 1e-4)
        if not pd.api.types.is_numeric_dtype(column):
            bad |= np.isnan(values) & (as_text(column) != "").to_numpy()[self.at]
        self._refuse(bad, self.at, name, f"a number from {low} to {high}, with a decimal point")
        return np.asarray(np.minimum(values, high))

    def _labelled(self, rows: np.ndarray, signals: dict[str, Signal], needs: set[str]) -> Labelled:
        responses = None
        if "responses" in needs:
            responses = pd.DataFrame(
                {n: self._column("response", i, rows).fillna("") for i, n in enumerate(self.models)}
            )
        return Labelled(
            models=self.models,
            costs=self.costs,
            benchmarks=self.benchmarks.iloc[rows].reset_index(drop=True),
            questions=None
            if self.questions is None
            else self.questions.iloc[rows].reset_index(drop=True),
            responses=responses,
            signals={name: Signal(s.values[rows], s.charge) for name, s in signals.items()},
            correct=self.correct[rows],
        )
