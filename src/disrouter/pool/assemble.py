"""Puts the members' outcomes side by side, as the evidence for fitting and scoring routers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from disrouter.config import Settings
from disrouter.grading import GRADER_VERSION
from disrouter.hashing import digest
from disrouter.pool.audit import audit_tables
from disrouter.pool.evidence import Answers, Evidence
from disrouter.pool.inference import MemberResults
from disrouter.routers import Outcomes, Signal
from disrouter.routers.costs import MEASURES, USAGE
from disrouter.routers.factory import Needs
from disrouter.tasks.prompts import routed_text
from disrouter.tasks.splits import Splits, stem, topic
from disrouter.types import Query


def assemble(
    members: Sequence[MemberResults],
    needs: Needs,
    splits: Splits,
    settings: Settings,
    facts: Mapping[str, object],
) -> Evidence:
    sources = ["base", *_own_sources(needs)]
    return Evidence(
        pool=settings.pool.label,
        train=_outcomes(members, needs, "train", splits.train, settings),
        calibration=_outcomes(members, needs, "calibration", splits.calibration, settings),
        evaluation=_outcomes(members, needs, "evaluation", splits.evaluation, settings),
        query_ids=pd.Series([query.id for query in splits.evaluation]),
        passages=pd.Series(list(map(_passage, splits.evaluation))),
        answers={name: Answers(_answers(members, "evaluation", name)) for name in sources},
        out_of_domain=splits.out_of_domain,
        facts=dict(facts),
        tables=audit_tables(
            dict(zip(settings.pool.chosen, members, strict=True)), splits.evaluation
        ),
    )


def describe_data(splits: Splits, settings: Settings) -> dict[str, object]:
    return {
        **({"reference": settings.reference} if settings.reference else {}),
        "prompt": settings.prompt,
        "grader.version": GRADER_VERSION,
        "synthetic": splits.synthetic,
        "data.fingerprint": digest(splits.fingerprints)[:12],
        **{f"data.fingerprint.{name}": value for name, value in splits.fingerprints.items()},
        **{f"data.rows.{name}": len(getattr(splits, name)) for name in splits.fingerprints},
        **{f"scored_split.{name}": split for name, split in splits.scored_split.items()},
    }


def outcome_rows(
    members: Sequence[MemberResults], splits: Splits, settings: Settings
) -> pd.DataFrame:
    """The base models' outcomes, in the format that `disrouter replay` reads."""
    frames = []
    for name, member in zip(settings.pool.chosen, members, strict=True):
        for split in ("train", "calibration", "evaluation"):
            answers, queries = member.answers.get((split, "base")), getattr(splits, split)
            if answers is None:
                continue
            said = member.signals.get((split, "confidence"))
            frames.append(
                pd.DataFrame(
                    {
                        "query_id": [query.id for query in queries],
                        "benchmark": [query.benchmark for query in queries],
                        "split": "test" if split == "evaluation" else split,
                        "question": list(map(routed_text, queries)),
                        "gold": answers["gold"],
                        "passage": list(map(_passage, queries)),
                        "model": name,
                        "response": answers["response"],
                        "answer": answers["answer"],
                        "correct": answers["correct"].astype(int),
                    }
                    | {column: answers[column] for column in USAGE}
                    | ({"soft_label": member.labels} if split == "train" else {})
                    | (_confidence_columns(said) if said and not said.charge else {})
                )
            )
    table = pd.concat(frames, ignore_index=True).assign(reference_member=settings.reference)
    return table.drop(columns=[n for n in table if n != "answer" and table[n].isna().all()])


def _confidence_columns(said: Signal) -> dict[str, np.ndarray]:
    return {"confidence": said.values} | {f"confidence_{n}": own for n, own in said.usage.items()}


def _passage(query: Query) -> str:
    return digest(stem(query))[:12] if query.context else query.id


def _own_sources(needs: Needs) -> list[str]:
    return [name for agent in needs.agents if agent.own_answers for name in agent.signals]


def _answers(members: Sequence[MemberResults], split: str, source: str) -> list[pd.DataFrame]:
    """The last member gives its base answers. A split that was not collected has no rows."""
    none = members[0].answers["evaluation", "base"][:0]
    return [m.answers.get((split, source), m.answers.get((split, "base"), none)) for m in members]


def _side_by_side(each: Sequence[Signal]) -> Signal:
    """Members' signals as the pool's. The last member gives none."""
    charges = np.array([own.charge for own in each])
    return replace(
        each[0],
        values=np.stack([own.values for own in each], axis=1),
        charge=charges if len(set(charges[:-1])) > 1 else each[0].charge,
        compute=np.array([own.compute for own in each]).T,
        shared=np.array([own.shared for own in each]),
        usage={n: np.array([own.usage[n] for own in each]).T for n in USAGE},
        prepays=np.array([own.prepays for own in each]),
    )


def _outcomes(
    members: Sequence[MemberResults],
    needs: Needs,
    split: str,
    queries: Sequence[Query],
    settings: Settings,
) -> Outcomes:
    def correct(source: str) -> np.ndarray:
        """An answer that was not written counts as wrong. No router takes it."""
        return np.stack([f["correct"].eq(True) for f in _answers(members, split, source)], axis=1)

    pool, frames = settings.pool.chosen, _answers(members, split, "base")
    queries = queries[: len(frames[0])]
    unknown, nothing = np.full(len(queries), np.nan), np.zeros(len(queries))
    silent = Signal(unknown, compute=nothing, usage=dict.fromkeys(USAGE, nothing))
    signals = {}
    for name in (name for agent in needs.agents for name in agent.signals):
        each = [member.signals.get((split, name), silent) for member in members]
        if all(own is not silent for own in each[:-1]):
            signals[name] = _side_by_side(each)
    labels = [unknown if m.labels is None or split != "train" else m.labels for m in members]
    measure = MEASURES.get(settings.cost_by)
    return Outcomes(
        models=tuple(pool),
        costs=np.array([member.cost for member in pool.values()]),
        benchmarks=pd.Series([query.benchmark for query in queries], dtype="str"),
        questions=pd.Series(list(map(routed_text, queries)), dtype="str"),
        responses=pd.DataFrame({n: f["response"] for n, f in zip(pool, frames, strict=True)}),
        signals=signals,
        correct=correct("base"),
        labels=np.stack(labels, axis=1),
        real_costs=Answers(frames).matrix(measure) if measure else None,
        own_correct={name: correct(name) for name in _own_sources(needs) if name in signals},
        group_ids=pd.factorize(pd.Series(list(map(topic, queries))))[0],
    )
