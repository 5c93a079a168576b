"""Collects one member's base answers and confidences on every row, reached by a query or not.

An agent's own answer is written only where it would answer, and on a sample of the rest.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from disrouter.agents import Agent, Seat
from disrouter.agents.assessor import assessed
from disrouter.agents.calibrated import Control
from disrouter.agents.trainer import Trainer
from disrouter.errors import UnreadableVerdictError
from disrouter.evaluation.evidence import SelfAssessment
from disrouter.grading import Grade
from disrouter.grading.mentions import mentions_gold
from disrouter.grading.spans import contains, same_span, token_f1
from disrouter.progress import log
from disrouter.routers import Signal
from disrouter.routers.build import Needs
from disrouter.types import Adapter, Finish, Probe, Query, Reply, Request, Result, tokens_of

Asking = Callable[[Query], tuple[Request, Adapter | None]]
_ANSWER_COLUMNS = {
    "response": "str", "answer": "str", "gold": "str", "correct": bool, "compute": float,
    "unreadable": bool, "cut": bool, "shortened": bool, "f1": float, "containment": float,
    "followed_up": bool, "gold_elsewhere": bool, "refused": bool,
    "tokens_in": float, "tokens_out": float,
}  # fmt: skip


@dataclass
class MemberEvidence:
    """`answers` and `signals` are by split and name. Each signal has this one member's column."""

    answers: dict[tuple[str, str], pd.DataFrame] = field(default_factory=dict)
    signals: dict[tuple[str, str], Signal] = field(default_factory=dict)
    adapters: dict[str, Adapter] = field(default_factory=dict)
    assessments: list[SelfAssessment] = field(default_factory=list)
    labels: np.ndarray | None = None
    calls: int = 0


class Collector:
    def __init__(self, trainer: Trainer, needs: Needs, scored: str = "evaluation") -> None:
        self.trainer, self.needs, self.scored = trainer, needs, scored
        self.model, self.found = trainer.model, MemberEvidence()

    def run(self, last: bool) -> MemberEvidence:
        """The last member always answers, so it needs no training and gives no confidence."""
        work, base = self.model.work, self.trainer.seat
        before = work.calls
        with work.stage("replies"):
            for split in dict.fromkeys([*self.needs.splits, self.scored]):
                self._answer(split, "base", {"base": lambda query: (base.request(query), None)})
            # All training comes first, as an engine may have to restart after it.
            for agent in (agents := [] if last else self.needs.agents):
                self.trainer.adapter(agent)
            for agent in agents:
                try:
                    self._play(agent)
                except UnreadableVerdictError:
                    if agent.name != Control.name:
                        raise
                    log.warning(
                        "%s gives no verdict by prompt, so it has no control.", self.model.name
                    )
        if self.needs.labels and not last:
            self.found.labels = np.array([label.p for label in self.trainer.labels])
        self.found.calls = work.calls - before
        return self.found

    def _play(self, agent: Agent) -> None:
        adapter, frozen_encoder = None, False
        if trained := self.trainer.adapter(agent):
            adapter = self.found.adapters[agent.name] = trained[0]
            frozen_encoder = self.trainer.seat.encoder_decoder and trained[1].layers == "decoder"
        # Scenarios go together, since their prompts differ only at the end.
        seats = {
            name: replace(self.trainer.seat, adapter=adapter, scenario=scenario)
            for name, scenario in agent.signals.items()
        }
        own = {name: partial(agent.answer, s) for name, s in seats.items() if agent.own_answers}
        # An untrained agent's answers are the base model's, which are there already.
        checked = self._sample if own and adapter and agent.threshold is not None else None
        fitted = agent.threshold is None and "calibration" in self.needs.splits
        for split in dict.fromkeys([*["calibration"] * fitted, self.scored]):
            if own and agent.reads_answer:
                self._answer(split, agent.name, own)
            self._listen(split, agent, seats, frozen_encoder)
            if own and not agent.reads_answer:
                self._answer(split, agent.name, own, self._wanted(agent, checked))
        if agent.assessed or self.scored == "calibration":
            for name in seats:
                self._assess(agent, name, checked, changed=bool(own and adapter))

    @cached_property
    def _sample(self) -> np.ndarray:
        """The rows where an agent is made to answer. A benchmark's rows are in random order."""
        benchmarks = pd.Series([query.benchmark for query in self._rows(self.scored)])
        places = benchmarks.groupby(benchmarks).cumcount().to_numpy()
        return np.asarray(places < (self.trainer.settings.data.forced_size or len(places)))

    def _wanted(self, agent: Agent, checked: np.ndarray | None) -> dict[str, np.ndarray] | None:
        if checked is None or agent.threshold is None or self.needs.every_answer:
            return None
        said = {name: self.found.signals[self.scored, name].values for name in agent.signals}
        return {name: (values >= agent.threshold) | checked for name, values in said.items()}

    def _rows(self, split: str) -> list[Query]:
        return list(getattr(self.trainer.splits, split))

    def _table(
        self, split: str, parts: Sequence[object], build: Callable[[], pd.DataFrame]
    ) -> pd.DataFrame:
        """Kept for later launches, unless a user's code, which may change, has a part in it."""
        if self._runs_users_code:
            return build()
        fingerprint = self.trainer.splits.fingerprints[split]
        seat = self.trainer.seat  # Not its seed, since no kind in this package draws samples.
        asking = seat.style, seat.max_new_tokens, seat.follow_up
        return self.model.graded([fingerprint, asking, *parts], build, self._rows(split))

    @cached_property
    def _runs_users_code(self) -> bool:
        return any(agent.source for agent in self.needs.agents)

    def _answer(
        self,
        split: str,
        stage: str,
        asking: Mapping[str, Asking],
        wanted: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """A row that is not wanted stays empty."""
        queries, size = self._rows(split), self.model.engine.parameters
        adapter = next(iter(asking.values()))(queries[0])[1]
        places = {
            name: np.flatnonzero(wanted[name]).tolist() if wanted else list(range(len(queries)))
            for name in asking
        }

        def build() -> pd.DataFrame:
            pairs = [(ask, queries[i]) for name, ask in asking.items() for i in places[name]]
            requests = [ask(query)[0] for ask, query in pairs]
            replies = self.model.generate(f"{stage} answers on {split} rows", requests, adapter)
            asked = [query for _, query in pairs]
            grades = self.model.grade([reply.text for reply in replies], asked)
            rows = [_row(*case, size) for case in zip(asked, replies, grades, strict=True)]
            return pd.DataFrame(rows, columns=list(_ANSWER_COLUMNS)).astype(_ANSWER_COLUMNS)

        table = self._table(split, ["answers", adapter and adapter.digest, places], build)
        start = 0
        for name, own in places.items():
            frame, start = table[start : start + len(own)].set_axis(own), start + len(own)
            frame = frame.assign(**self._usage(frame["tokens_in"], frame["tokens_out"]))
            self.found.answers[split, name] = frame.reindex(range(len(queries)))

    def _listen(
        self, split: str, agent: Agent, seats: Mapping[str, Seat], frozen_encoder: bool
    ) -> None:
        queries, adapter = self._rows(split), next(iter(seats.values())).adapter
        if self.trainer.has_assessor(agent):
            values, nothing = assessed(self.trainer.assessor, queries), np.zeros(len(queries))
            usage = self._usage(nothing, nothing)
            self.found.signals[split, agent.signal] = Signal(
                values, 0, nothing, False, False, usage
            )
            return
        responses = {
            name: self._answers_of(agent, split, name)["response"].tolist()
            for name in seats
            if agent.reads_answer
        }

        def build() -> pd.DataFrame:
            asked = [
                (seat, query, responses[name][row] if responses else None)
                for row, query in enumerate(queries)
                for name, seat in seats.items()
            ]
            calls = [agent.checked_calls(*case) for case in asked]
            stage, flat = f"{agent.name} on {split} rows", [call for own in calls for call in own]
            results, rows = iter(self.model.ask(stage, flat, adapter)), []
            for (seat, query, _), own in zip(asked, calls, strict=True):
                got = list(islice(results, len(own)))
                # Only a frozen encoder's pass is kept, from a verdict for an answer to its text.
                shared = frozen_encoder and len(own) == 1 and isinstance(own[0], Probe)
                shared = shared and own[0].prompt.text == agent.answer(seat, query)[0].prompt.text
                counts = map(sum, zip((0, 0), *map(tokens_of, got), strict=True))
                rows.append((self._confidence(agent, query, got), *counts, shared))
            return pd.DataFrame(rows, columns=["confidence", "in", "out", "shared"], dtype=float)

        table = self._table(
            split, ["signals", type(agent).__name__, adapter and adapter.digest], build
        )
        for place, name in enumerate(seats):
            values, read, written, shared = table[place :: len(seats)].to_numpy().T
            compute = (read + written) * self.model.engine.parameters
            usage = self._usage(read, written)
            self.found.signals[split, name] = Signal(
                values, agent.charge, compute, bool(shared.all()), agent.reads_answer, usage
            )

    def _usage(self, read: Any, written: Any) -> dict[str, Any]:
        price = self.model.member.price
        dollars = price.of(read, written) if price else read * np.nan
        return {"tokens_in": read, "tokens_out": written, "cost_usd": dollars}

    def _confidence(self, agent: Agent, query: Query, results: Sequence[Result]) -> float:
        return agent.checked_confidence(query, results)

    def _answers_of(self, agent: Agent, split: str, signal: str) -> pd.DataFrame:
        return self.found.answers[split, signal if agent.own_answers else "base"]

    def _assess(self, agent: Agent, name: str, checked: np.ndarray | None, changed: bool) -> None:
        correct = self._answers_of(agent, self.scored, name)["correct"].eq(True).to_numpy()
        base = self.found.answers[self.scored, "base"]["correct"].to_numpy() if changed else None
        shown = agent.name + name.removeprefix(agent.signal)
        confidence = self.found.signals[self.scored, name].values
        self.found.assessments.append(
            SelfAssessment(self.model.name, shown, confidence, correct, base, checked)
        )


def _row(query: Query, reply: Reply, grade: Grade, parameters: float) -> dict[str, object]:
    (answer, correct), (read, written) = grade, tokens_of(reply)
    row: dict[str, object] = {
        "response": reply.text,
        "answer": answer,
        "gold": query.golds[0],
        "correct": correct,
        "compute": parameters * (read + written),
        "tokens_in": read,
        "tokens_out": written,
        "unreadable": answer is None and not correct,
        "cut": reply.cut,
        "refused": reply.finish == Finish.REFUSED,
        "shortened": reply.shortened,
        "followed_up": reply.followed_up,
        "gold_elsewhere": not correct and mentions_gold(reply.text, query),
    }
    if query.kind != "span":
        return row
    given, golds, rules = answer or "", query.golds, query.normaliser
    return row | {
        "gold": next((gold for gold in golds if same_span(given, gold, rules)), golds[0]),
        "f1": 1.0 if correct else max(token_f1(given, gold, rules) for gold in golds),
        "containment": float(correct or any(contains(reply.text, gold, rules) for gold in golds)),
    }
