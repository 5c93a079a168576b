"""Records one member's base answers and verdicts on every row, reached by a query or not.

A trained agent's answer is written only where it would answer, and on a sample of the rest.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from disrouter.agents import prompts
from disrouter.agents.agent import Agent
from disrouter.agents.prompts import ANSWERS_FROM, Scenario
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
                self._answer(split, "base", {"base": self._agent()})
            for method in methods:
                self._agent_of(method, "every_answer" in needs)
            if methods and self.settings.control:
                self._judge(self.scored, "control", {"control": prompts.asked_if_able})
                self._assess("control", "control", "base")
            if "self_check" in needs and not last:
                self._check_own_answers()
        self.record.calls = work.model_calls + work.stored_calls - before
        return self.record

    def _agent_of(self, method: Method, every_answer: bool) -> None:
        adapter, layers = None, None
        if self.trainer.offers(method):
            adapter, manifest = self.trainer.adapter(method)
            self.record.adapters[method], layers = adapter, manifest.layers
        # Only a frozen encoder's pass is kept from a verdict for its answer.
        shared = self.model.identity.encoder_decoder and layers == "decoder"
        if method == "calibrated":
            probe = self._agent(adapter).probe
            for split in dict.fromkeys(["calibration", self.scored]):
                self._judge(split, "confidence", {"confidence": probe}, adapter, shared)
            self._assess("calibrated", "confidence", "base")
            return
        # The scenarios go together, since their prompts differ only at the end.
        agents = {f"{method}/{s.slug}": self._agent(adapter, s) for s in prompts.SCENARIOS}
        probes = {source: agent.probe for source, agent in agents.items()}
        self._judge(self.scored, method, probes, adapter, shared)
        # An untrained agent's answers are the base model's, which are there already.
        checked = self._sample | (adapter is None)
        wanted = {
            source: (self.record.verdicts[self.scored, source].values >= ANSWERS_FROM)
            | (checked | every_answer)
            for source in agents
        }
        self._answer(self.scored, method, agents, wanted)
        for source in agents:
            self._assess(source, source, source, checked)

    @cached_property
    def _sample(self) -> np.ndarray:
        """The rows where an agent is made to answer. A benchmark's rows are in random order."""
        benchmarks = pd.Series([query.benchmark for query in self._rows(self.scored)])
        places = benchmarks.groupby(benchmarks).cumcount().to_numpy()
        return np.asarray(places < (self.settings.data.forced_size or len(places)))

    def _check_own_answers(self) -> None:
        for split in ("calibration", self.scored):
            answers = self.record.answers[split, "base"]["answer"].fillna("").tolist()
            given = dict(zip(self._rows(split), answers, strict=True))

            def probe(query: Query, given: Mapping[Query, str] = given) -> Probe:
                return prompts.self_check(query, given[query])

            self._judge(split, "self_check", {"self_check": probe}, reads=answers)

    def _agent(self, adapter: Adapter | None = None, scenario: Scenario | None = None) -> Agent:
        style = self.settings.prompt
        limit = self.settings.generation.limit(style)
        return Agent(style, limit, self.model.identity.encoder_decoder, adapter, scenario)

    def _rows(self, split: str) -> list[Query]:
        return list(getattr(self.trainer.splits, split))

    def _specimens(self, split: str, asking: Mapping[str, Callable[[Query], object]]) -> object:
        """Stands for all the calls on a split: its fingerprint, and the calls on a few rows."""
        rows = {query.benchmark: query for query in self._rows(split)}.values()
        calls = {name: list(map(ask, rows)) for name, ask in asking.items()}
        return self.trainer.splits.fingerprints[split], calls

    def _answer(
        self,
        split: str,
        stage: str,
        agents: Mapping[str, Agent],
        wanted: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """A row that is not wanted stays empty."""
        queries, adapter = self._rows(split), next(iter(agents.values())).answering_adapter
        places = {
            source: np.flatnonzero(wanted[source]) if wanted else np.arange(len(queries))
            for source in agents
        }

        def build() -> pd.DataFrame:
            pairs = [(agents[s], queries[i]) for s in agents for i in places[s].tolist()]
            requests = [agent.request(query) for agent, query in pairs]
            replies = self.model.generate(f"{stage} answers on {split} rows", requests, adapter)
            rows = [
                _graded(query, reply, self.model.parameters)
                for (_, query), reply in zip(pairs, replies, strict=True)
            ]
            return pd.DataFrame(rows, columns=list(_ANSWER_COLUMNS)).astype(_ANSWER_COLUMNS)

        calls = self._specimens(split, {source: agent.request for source, agent in agents.items()})
        rows = [own.tolist() for own in places.values()]
        table = self.model.graded(["answers", calls, adapter and adapter.digest, rows], build)
        start = 0
        for source, own in places.items():
            frame, start = table[start : start + len(own)].set_axis(own), start + len(own)
            self.record.answers[split, source] = frame.reindex(range(len(queries)))

    def _judge(
        self,
        split: str,
        stage: str,
        probes: Mapping[str, Callable[[Query], Probe]],
        adapter: Adapter | None = None,
        shared: bool = False,
        reads: object = None,
    ) -> None:
        """`reads` is whatever the probes depend on besides their queries."""

        def build() -> pd.DataFrame:
            calls = [probe(query) for query in self._rows(split) for probe in probes.values()]
            verdicts = self.model.judge(f"{stage} verdicts on {split} rows", calls, adapter)
            rows = [(verdict.probability, verdict.prompt_tokens + 1) for verdict in verdicts]
            return pd.DataFrame(rows, columns=["probability", "tokens"], dtype=float)

        parts = ["verdicts", self._specimens(split, probes), adapter and adapter.digest, reads]
        table = self.model.graded(parts, build)
        for place, signal in enumerate(probes):
            values, tokens = table[place :: len(probes)].to_numpy().T
            compute = tokens * self.model.parameters
            self.record.verdicts[split, signal] = Verdicts(values, compute, shared)

    def _assess(
        self, agent: str, signal: str, source: str, checked: np.ndarray | None = None
    ) -> None:
        own, base = (
            self.record.answers[self.scored, s]["correct"].eq(True).to_numpy()
            for s in (source, "base")
        )
        confidence = self.record.verdicts[self.scored, signal].values
        self.record.assessments.append(
            SelfAssessment(self.model.name, agent, confidence, own, base, checked)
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
