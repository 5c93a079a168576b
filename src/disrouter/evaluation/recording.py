"""Records one member's answers and verdicts on every row, whether or not a query would reach it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from disrouter.agents import prompts
from disrouter.agents.agent import Agent
from disrouter.agents.prompts import Scenario
from disrouter.evaluation.evidence import SelfAssessment
from disrouter.grading import grade
from disrouter.grading.spans import contains, same_span, token_f1
from disrouter.training.trainer import Trainer
from disrouter.types import Adapter, Method, Probe, Query, Reply

METHOD_FOR_NEED: dict[str, Method] = {"confidence": "calibrated", "sft": "sft", "rl": "rl"}
_ANSWER_COLUMNS = {
    "response": "str", "answer": "str", "gold": "str", "correct": bool, "compute": float,
    "unreadable": bool, "cut": bool, "shortened": bool, "f1": float, "containment": float,
}  # fmt: skip


@dataclass(frozen=True)
class Verdicts:
    values: np.ndarray
    compute: np.ndarray
    shared: bool


@dataclass
class Record:
    """`answers` and `verdicts` are by split, then by source or signal."""

    answers: dict[tuple[str, str], pd.DataFrame] = field(default_factory=dict)
    verdicts: dict[tuple[str, str], Verdicts] = field(default_factory=dict)
    adapters: dict[Method, Adapter] = field(default_factory=dict)
    assessments: list[SelfAssessment] = field(default_factory=list)
    calls: int = 0


class Recorder:
    def __init__(self, trainer: Trainer, scored: str = "evaluation") -> None:
        self.trainer, self.scored = trainer, scored
        self.model, self.settings = trainer.model, trainer.settings
        self.record = Record()

    def run(self, needs: Collection[str], last: bool) -> Record:
        """The last member always answers, so it needs no training and gives no verdict."""
        work = self.model.work
        before = work.model_calls + work.stored_calls
        methods = [] if last else [m for need, m in METHOD_FOR_NEED.items() if need in needs]
        with work.stage("replies"):
            for split in dict.fromkeys(
                [*sorted({"train", "calibration"} & set(needs)), self.scored]
            ):
                self._answer(split, "base", self._agent())
            for method in methods:
                self._agent_of(method)
            if methods and self.settings.control:
                self._judge(
                    self.scored,
                    "control",
                    [prompts.asked_if_able(q) for q in self._rows(self.scored)],
                )
                self._assess("control", "control", "base")
            if "self_check" in needs and not last:
                self._check_own_answers()
        self.record.calls = work.model_calls + work.stored_calls - before
        return self.record

    def _agent_of(self, method: Method) -> None:
        adapter, layers = None, None
        if self.trainer.offers(method):
            adapter, manifest = self.trainer.adapter(method)
            self.record.adapters[method], layers = adapter, manifest.layers
        if method == "calibrated":
            agent = self._agent(adapter)
            shared = agent.encoder_decoder and layers == "decoder"
            for split in dict.fromkeys(["calibration", self.scored]):
                self._judge(
                    split, "confidence", list(map(agent.probe, self._rows(split))), adapter, shared
                )
            self._assess("calibrated", "confidence", "base")
            return
        for scenario in prompts.SCENARIOS:
            agent, source = self._agent(adapter, scenario), f"{method}/{scenario.slug}"
            # The verdict is the first token of the reply, so an answer includes it.
            probes = list(map(agent.probe, self._rows(self.scored)))
            self._judge(self.scored, source, probes, adapter, shared=adapter is not None)
            self._answer(self.scored, source, agent)
            self._assess(source, source, source)

    def _check_own_answers(self) -> None:
        for split in ("calibration", self.scored):
            answers = self.record.answers[split, "base"]["answer"].fillna("")
            self._judge(
                split, "self_check", list(map(prompts.self_check, self._rows(split), answers))
            )

    def _agent(self, adapter: Adapter | None = None, scenario: Scenario | None = None) -> Agent:
        style = self.settings.prompt
        limit = self.settings.generation.limit(style)
        return Agent(style, limit, self.model.identity.encoder_decoder, adapter, scenario)

    def _rows(self, split: str) -> list[Query]:
        return list(getattr(self.trainer.splits, split))

    def _answer(self, split: str, source: str, agent: Agent) -> None:
        queries = self._rows(split)
        replies = self.model.generate(
            f"{source} answers on {split} rows",
            list(map(agent.request, queries)),
            agent.answering_adapter,
        )
        rows = [_graded(q, r, self.model.parameters) for q, r in zip(queries, replies, strict=True)]
        frame = pd.DataFrame(rows, columns=list(_ANSWER_COLUMNS))
        self.record.answers[split, source] = frame.astype(_ANSWER_COLUMNS)

    def _judge(
        self,
        split: str,
        signal: str,
        probes: Sequence[Probe],
        adapter: Adapter | None = None,
        shared: bool = False,
    ) -> None:
        verdicts = self.model.judge(f"{signal} verdicts on {split} rows", probes, adapter)
        self.record.verdicts[split, signal] = Verdicts(
            np.array([verdict.probability for verdict in verdicts]),
            np.array([verdict.prompt_tokens + 1.0 for verdict in verdicts]) * self.model.parameters,
            shared,
        )

    def _assess(self, agent: str, signal: str, source: str) -> None:
        own, base = (
            self.record.answers[self.scored, s]["correct"].to_numpy() for s in (source, "base")
        )
        confidence = self.record.verdicts[self.scored, signal].values
        self.record.assessments.append(
            SelfAssessment(self.model.name, agent, confidence, own, base)
        )


def _graded(query: Query, reply: Reply, parameters: float) -> dict[str, object]:
    answer, correct = grade(reply.text, query)
    row: dict[str, object] = {
        "response": reply.text,
        "answer": answer,
        "gold": query.golds[0],
        "correct": correct,
        # A server that reports no token counts leaves the spend unknown.
        "compute": parameters * ((reply.prompt_tokens + reply.new_tokens) or np.nan),
        "unreadable": answer is None,
        "cut": reply.cut,
        "shortened": reply.shortened,
    }
    if query.kind != "span":
        return row
    given, golds, rules = answer or "", query.golds, query.normaliser
    return row | {
        "gold": next((gold for gold in golds if same_span(given, gold, rules)), golds[0]),
        "f1": 1.0 if correct else max(token_f1(given, gold, rules) for gold in golds),
        "containment": float(correct or any(contains(reply.text, gold, rules) for gold in golds)),
    }
