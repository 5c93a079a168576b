"""Gathers a pool's records into evidence, with one model in memory at a time."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from disrouter.agents.prompts import SCENARIOS, question_text
from disrouter.benchmarks.splits import Splits
from disrouter.config import Settings
from disrouter.errors import InputError
from disrouter.evaluation.evidence import Answers, Evidence
from disrouter.evaluation.recording import Record, Recorder, Verdicts
from disrouter.hashing import digest
from disrouter.progress import log
from disrouter.routers import Labelled, Signal
from disrouter.training.trainer import Trainer
from disrouter.types import Query

# AutoMix pays for the answer and for the check.
_CHARGES = {"self_check": 2.0}
# A record does not depend on these, so the jobs of one launch can share it.
_ROUTING_ONLY = {"alpha", "utility", "pool", "routers", "router", "rule", "scorer"}
_recent: dict[str, Record] = {}
_MOST_RECENT = 16


def check_rows(splits: Splits, needs: Collection[str]) -> None:
    trains = {"train", "confidence", "sft", "rl"} & set(needs)
    if (trains and not splits.train) or ("calibration" in needs and not splits.calibration):
        raise InputError(
            f"There are {len(splits.train)} training and {len(splits.calibration)} "
            "calibration rows, "
            "and the routers need some to fit on. Add an in-domain benchmark or more rows, or use "
            "'routers=[oracle,smallest,largest,random]'."
        )


def record_pool(trainers: Sequence[Trainer], needs: Collection[str]) -> list[Record]:
    records = []
    fingerprints = trainers[0].splits.fingerprints
    for trainer in trainers:
        model, last = trainer.model, trainer is trainers[-1]
        settings = trainer.settings.model_dump(mode="json", exclude=_ROUTING_ONLY)
        key = digest(
            model.name,
            model.key,
            model.member.model_dump(),
            settings,
            fingerprints,
            sorted(needs),
            last,
        )
        if key in _recent:
            model.work.stored_calls += _recent[key].calls
        else:
            if len(_recent) >= _MOST_RECENT:
                del _recent[next(iter(_recent))]
            try:
                _recent[key] = Recorder(trainer).run(needs, last)
            finally:
                model.unload()
        records.append(_recent[key])
        if shortened := _recent[key].answers["evaluation", "base"]["shortened"].sum():
            log.info("%s: %d evaluation passages were shortened to fit", model.name, shortened)
    return records


def assemble(records: Sequence[Record], splits: Splits, settings: Settings) -> Evidence:
    sources = {
        source for record in records for split, source in record.answers if split == "evaluation"
    }
    if len(records) == 1:
        sources |= set(_paper_sources())
    answers = {
        source: Answers(
            [
                r.answers.get(("evaluation", source), r.answers["evaluation", "base"])
                for r in records
            ]
        )
        for source in sources
    }
    return Evidence(
        pool=settings.pool.label,
        train=_labelled(records, "train", splits.train, settings),
        calibration=_labelled(records, "calibration", splits.calibration, settings),
        evaluation=_labelled(records, "evaluation", splits.evaluation, settings),
        query_ids=pd.Series([query.id for query in splits.evaluation]),
        answers=answers,
        out_of_domain=splits.out_of_domain,
        facts=describe_data(splits, settings),
        assessments=[assessment for record in records for assessment in record.assessments],
    )


def describe_data(splits: Splits, settings: Settings) -> dict[str, object]:
    return {
        "prompt": settings.prompt,
        "synthetic": splits.synthetic,
        "data.fingerprint": digest(splits.fingerprints)[:12],
        **{f"data.fingerprint.{name}": value for name, value in splits.fingerprints.items()},
        **{f"data.rows.{name}": len(getattr(splits, name)) for name in splits.fingerprints},
        **{f"scored_split.{name}": split for name, split in splits.scored_split.items()},
    }


def outcomes(records: Sequence[Record], splits: Splits, settings: Settings) -> pd.DataFrame:
    """The base models' outcomes, in the format that `disrouter replay` reads."""
    frames = []
    for name, record in zip(settings.pool.chosen, records, strict=True):
        for split in ("train", "calibration", "evaluation"):
            answers, queries = record.answers.get((split, "base")), getattr(splits, split)
            if answers is None:
                continue
            verdicts = record.verdicts.get((split, "confidence"))
            frames.append(
                pd.DataFrame(
                    {
                        "query_id": [query.id for query in queries],
                        "benchmark": [query.benchmark for query in queries],
                        "split": "test" if split == "evaluation" else split,
                        "question": list(map(_text, queries)),
                        "gold": answers["gold"],
                        "model": name,
                        "response": answers["response"],
                        "answer": answers["answer"],
                        "correct": answers["correct"].astype(int),
                    }
                    | ({"confidence": verdicts.values} if verdicts else {})
                )
            )
    return pd.concat(frames, ignore_index=True)


def _text(query: Query) -> str:
    # The passage comes last, since the baselines' encoders keep only the start of a long text.
    return f"{question_text(query)}\n\n{query.context}".strip()


def _paper_sources() -> list[str]:
    return [f"{method}/{scenario.slug}" for method in ("sft", "rl") for scenario in SCENARIOS]


def _labelled(
    records: Sequence[Record], split: str, queries: Sequence[Query], settings: Settings
) -> Labelled:
    members = settings.pool.chosen
    if (split, "base") not in records[0].answers:
        queries = []
    frames = [r.answers.get((split, "base"), r.answers["evaluation", "base"][:0]) for r in records]
    silent = Verdicts(np.full(len(queries), np.nan), np.zeros(len(queries)), False)
    signals = {}
    for name in ("confidence", "self_check", *_paper_sources()):
        verdicts = [record.verdicts.get((split, name), silent) for record in records]
        if all(verdict is not silent for verdict in verdicts[:-1]):
            signals[name] = Signal(
                np.stack([verdict.values for verdict in verdicts], axis=1),
                _CHARGES.get(name, 0.0),
                np.stack([verdict.compute for verdict in verdicts], axis=1),
                np.array([verdict.shared for verdict in verdicts]),
            )
    return Labelled(
        models=tuple(members),
        costs=np.array([member.cost for member in members.values()]),
        benchmarks=pd.Series([query.benchmark for query in queries], dtype="str"),
        questions=pd.Series(list(map(_text, queries)), dtype="str"),
        responses=pd.DataFrame(
            {name: f["response"] for name, f in zip(members, frames, strict=True)}
        ),
        signals=signals,
        correct=np.stack([frame["correct"].to_numpy() for frame in frames], axis=1),
    )
