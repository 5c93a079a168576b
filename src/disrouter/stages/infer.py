"""The infer stage: a member's base answers and confidences on every row, reached by a query or not.

A trained agent that writes answers does so only where it would answer, and on the *forced rows*: a
sample on which it is made to answer whatever its confidence, so that its accuracy is known.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from itertools import cycle, islice, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from disrouter.agents import Agent, Seat
from disrouter.agents.assessor import assessor_confidence
from disrouter.agents.base import is_reused
from disrouter.agents.calibrated import Control
from disrouter.engines.executor import PLACEHOLDER, is_placeholder
from disrouter.errors import InputError, UnreadableVerdictError
from disrouter.outcomes.answers import answer_frame
from disrouter.outcomes.evidence import SelfAssessment
from disrouter.routers import Signal
from disrouter.routers.costs import branch_usage, usage_of
from disrouter.routers.factory import Needs
from disrouter.stages.member import PoolMember, TrainedAdapter
from disrouter.stages.train import Learned
from disrouter.store.adapters import UNFORCED, read_table
from disrouter.store.store import Arrays
from disrouter.support.progress import log
from disrouter.tasks.prompts import routed_text
from disrouter.tasks.splits import topic
from disrouter.training.labels import LabelSummary
from disrouter.training.linear_probe import fit_probe
from disrouter.types import (
    Adapter,
    Call,
    Probe,
    Query,
    Request,
    Result,
    total_tokens,
)

# Gives the request for a query's answer, and the adapter that writes it.
Asking = Callable[[Query], tuple[Request, Adapter | None]]


class Case(NamedTuple):
    """A query for an agent in one seat, with the member's answer if the agent reads that."""

    seat: Seat
    query: Query
    response: str | None


class Reuse(IntEnum):
    """The part of the work for a confidence that the member's answer takes over."""

    NOTHING = 0
    ENCODER = 1  # A frozen encoder's pass over a probe's prompt.
    PROMPT = 2  # The prefill, but not the branch that was written from it.
    START = 3  # The prefill and the answer's first tokens.
    ANSWER = 4


@dataclass
class MemberResults:
    """All that one member gives to routing and to a live cascade."""

    # By split, and then by "base" or the signal of an agent that writes answers.
    answers: dict[tuple[str, str], pd.DataFrame] = field(default_factory=dict)
    # By split and name. Each has this one member's column.
    signals: dict[tuple[str, str], Signal] = field(default_factory=dict)
    # As in `Learned`.
    adapters: dict[str, TrainedAdapter] = field(default_factory=dict)
    assessors: dict[str, Arrays] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    label_summary: LabelSummary | None = None
    # The linear probe of each agent that fits one, by signal.
    linear_probes: dict[str, Arrays] = field(default_factory=dict)
    # On the scored rows; and on the calibration rows, by which each training is reviewed.
    assessments: list[SelfAssessment] = field(default_factory=list)
    held_out: list[SelfAssessment] = field(default_factory=list)
    # Each training row's share of right samples, if a router learns from those.
    labels: np.ndarray | None = None


def infer(member: PoolMember, learned: Learned, needs: Needs) -> MemberResults:
    """What the routers need of the member, and what its trainings are reviewed by."""
    with member.model.stats.stage("replies"):
        results = Inference(member, learned, needs).run()
        results.held_out = _assessments_for_review(member, learned, needs)
    return results


def _assessments_for_review(
    member: PoolMember, learned: Learned, needs: Needs
) -> list[SelfAssessment]:
    """A second, smaller pass: each trained agent and its control, on the calibration rows."""
    to_review = []
    for agent in member.lineage(needs.agents):
        trained = learned.adapters.get(agent.name)
        if trained and trained.manifest.method == agent.name and trained.manifest.is_reviewed:
            to_review.append(agent)
    if not (to_review and member.splits.calibration):
        return []
    wanted = Needs.for_assessing(to_review, member.settings)
    inference = Inference(member, learned, wanted, "calibration", every_scenario=False)
    return inference.run().assessments


def infer_held_out(member: PoolMember, learned: Learned, needs: Needs) -> MemberResults:
    """For `train`: the agents' confidences on the calibration rows, if they were trained."""
    summary = learned.labels.summary
    if learned.skipped and summary:
        raise InputError(f"{member.name}'s labels can teach it nothing: {summary.problem}")
    with member.model.stats.stage("replies"):
        results = Inference(member, learned, needs, scored="calibration").run()
    results.held_out = results.assessments
    return results


class Inference:
    """One pass of asking a member for all that `needs` names, on its splits and on `scored`.

    `run` gets the base answers, and then each agent's confidences and any answers that it writes.
    Each step fills in a part of `found`.
    """

    def __init__(
        self,
        member: PoolMember,
        learned: Learned,
        needs: Needs,
        scored: str = "evaluation",
        every_scenario: bool = True,
    ) -> None:
        self.member = member
        self.model = member.model
        self.learned = learned
        self.needs = needs
        self.scored = scored
        self.every_scenario = every_scenario
        self.found = MemberResults(
            adapters=learned.adapters,
            assessors=learned.assessors,
            skipped=learned.skipped,
            label_summary=learned.labels.summary,
        )
        self._prefetched: set[str] = set()
        self._charges: dict[str, float] = {}

    def run(self) -> MemberResults:
        for split in dict.fromkeys([*self.needs.splits, self.scored]):
            self._write_answers(split, "base", {"base": self._base_request})
        for agent in self.needs.agents:
            try:
                self._run_agent(agent)
            except UnreadableVerdictError:
                if agent.name != Control.name:
                    raise
                log.warning("%s gives no verdict by prompt, so it has no control.", self.model.name)
        if self.needs.labels:
            self.found.labels = np.array([label.p for label in self.learned.labels.rows])
        return self.found

    def _run_agent(self, agent: Agent) -> None:
        """Most agents only give a confidence, and the base model answers for them.

        The paper's agents have `own_answers`, which they write after their confidence. One that
        `reads_answer` needs the answer first.
        """
        trained = self.learned.adapters.get(agent.name)
        # Scenarios go together, since their prompts differ only at the end.
        seats = self._seats(agent, trained.adapter if trained else None)
        if agent.fits_linear_probe:
            for name, seat in seats.items():
                self.found.linear_probes[name] = self._fit_linear_probe(agent, name, seat)
        asking = {name: partial(agent.answer, seat) for name, seat in seats.items()}
        for split in self._splits_of(agent):
            if agent.own_answers and agent.reads_answer:
                self._write_answers(split, agent.name, asking)
            self._read_confidences(split, agent, seats)
            if agent.own_answers and not agent.reads_answer:
                rows = self._rows_to_answer(agent, split, seats)
                self._write_answers(split, agent.name, asking, rows)
        if agent.in_self_assessment or self.scored == "calibration":
            for name in seats:
                self.found.assessments.append(self._self_assessment(agent, name))

    # Answers

    def _base_request(self, query: Query) -> tuple[Request, None]:
        return self.member.seat.request(query), None

    def _write_answers(
        self,
        split: str,
        stage: str,
        asking: Mapping[str, Asking],
        rows: Mapping[str, list[int]] | None = None,
    ) -> None:
        """Graded answers for each signal in `asking`, on its `rows` or else on all of them."""
        queries = self._queries(split)
        places = rows or {name: list(range(len(queries))) for name in asking}
        first_asking = next(iter(asking.values()))
        first_request, adapter = first_asking(queries[0])

        def build() -> pd.DataFrame:
            self._prefetch(split)
            asked = []
            requests = []
            for name, ask in asking.items():
                for place in places[name]:
                    request, _ = ask(queries[place])
                    asked.append(queries[place])
                    requests.append(request)
            replies = self.model.generate(f"{stage} answers on {split} rows", requests, adapter)
            grades = self.model.grade([reply.text for reply in replies], asked)
            return answer_frame(asked, replies, grades)

        key = ["answers", first_request, adapter and adapter.digest, places]
        table = self._cached_table(split, key, build)
        start = 0
        for name, answered in places.items():
            end = start + len(answered)
            frame = table[start:end].set_axis(answered)
            frame = frame.assign(**self._usage(frame["tokens_in"], frame["tokens_out"]))
            self.found.answers[split, name] = frame.reindex(range(len(queries)))
            start = end

    def _forced_rows(self, agent: Agent) -> np.ndarray | None:
        """A mask of the scored rows on which the agent is made to answer. None means all."""
        # An untrained agent's answers are the base model's, which are there already.
        if not self._writes_new_answers(agent) or agent.threshold is None:
            return None
        # A benchmark's rows are in random order, so its first ones are a sample.
        benchmarks = pd.Series([query.benchmark for query in self._queries(self.scored)])
        places = benchmarks.groupby(benchmarks).cumcount().to_numpy()
        return np.asarray(places < (self.member.settings.data.forced_size or len(places)))

    def _writes_new_answers(self, agent: Agent) -> bool:
        return bool(agent.own_answers) and agent.name in self.learned.adapters

    def _rows_to_answer(
        self, agent: Agent, split: str, names: Iterable[str]
    ) -> dict[str, list[int]] | None:
        """By signal, the rows on which the agent would answer, or is forced to. None means all."""
        forced = self._forced_rows(agent)
        if forced is None or agent.threshold is None or self.needs.every_answer:
            return None
        if split != self.scored:
            forced = np.zeros(len(self._queries(split)), dtype=bool)
        rows = {}
        for name in names:
            confidence = self.found.signals[split, name].values
            rejects = confidence < agent.threshold
            rows[name] = np.flatnonzero(~rejects | forced).tolist()
            # A plan takes an agent to answer wherever its confidence is not yet known.
            if np.isnan(confidence[~forced]).any():
                self.model.executor.is_upper_bound = True
        return rows

    def _prefetch(self, split: str) -> None:
        """Makes the base answers together with the agents' calls that begin as those do.

        A query's prompt is then read once for them all.
        """
        if split in self._prefetched:
            return
        self._prefetched.add(split)
        queries = self._queries(split)
        with_same_prompt: list[Any] = []
        for agent in self.needs.agents:
            if agent.trains or agent.starts_from or agent.reads_answer:
                continue
            is_fitted_here = agent.fits_linear_probe and agent.probe_split == split
            if not (is_fitted_here or split in self._splits_of(agent)):
                continue
            for seat, query in product(self._seats(agent, None).values(), queries):
                calls = agent.validated_calls(seat, query, None)
                is_start = agent.starts_answer(seat, query, calls)
                if is_start or agent.branches_from_answer(seat, query, calls):
                    with_same_prompt += calls
        if with_same_prompt:
            answers = [self.member.seat.request(query) for query in queries]
            self.model.prefetch(f"answers on {split} rows", with_same_prompt + answers)

    # Confidences

    def _read_confidences(self, split: str, agent: Agent, seats: Mapping[str, Seat]) -> None:
        assessor = self.learned.assessors.get(agent.name)
        if assessor:
            for name in seats:
                self.found.signals[split, name] = self._assessor_signal(assessor, split)
            return
        adapter = next(iter(seats.values())).adapter
        probe_rows = None
        if agent.fits_linear_probe:
            probe_rows = self.member.splits.fingerprints[agent.probe_split]
        key = ["confidences", list(seats), *_identity(agent, adapter), probe_rows]
        table = self._cached_table(split, key, lambda: self._confidence_table(split, agent, seats))
        for place, name in enumerate(seats):
            rows = table[place :: len(seats)]
            self.found.signals[split, name] = self._signal(agent, name, split, rows)

    def _confidence_table(
        self, split: str, agent: Agent, seats: Mapping[str, Seat]
    ) -> pd.DataFrame:
        """For each query and then each seat: the confidence, its tokens, and their `Reuse`."""
        self._prefetch(split)
        responses = {}
        if agent.reads_answer:
            for name in seats:
                responses[name] = self._answers_of(agent, split, name)["response"].tolist()
        cases = []
        for row, query in enumerate(self._queries(split)):
            for name, seat in seats.items():
                response = responses[name][row] if agent.reads_answer else None
                cases.append(Case(seat, query, response))
        every_calls, every_results = self._ask(f"{agent.name} on {split} rows", agent, cases)

        frozen_encoder = self._has_frozen_encoder(agent)
        rows = []
        for name, case, calls, results in zip(cycle(seats), cases, every_calls, every_results):
            confidence = np.nan
            if not any(map(is_placeholder, results)):
                linear_probe = self.found.linear_probes.get(name)
                confidence = agent.validated_confidence(case.query, results, linear_probe)
            read, written = total_tokens(results)
            reuse = _reuse(agent, case.seat, case.query, calls, results, frozen_encoder)
            rows.append((confidence, read, written, reuse))
        return pd.DataFrame(rows, columns=["confidence", "read", "written", "reuse"])

    def _has_frozen_encoder(self, agent: Agent) -> bool:
        trained = self.learned.adapters.get(agent.name)
        if trained is None:
            return False
        return self.member.seat.encoder_decoder and trained.manifest.layers == "decoder"

    def _ask(
        self, stage: str, agent: Agent, cases: Sequence[Case]
    ) -> tuple[list[list[Call]], list[list[Result]]]:
        """The agent's calls for each case, and their results."""
        by_case = [_calls(agent, case) for case in cases]
        flat = [call for calls in by_case for call in calls]
        results = iter(self.model.ask(stage, flat, cases[0].seat.adapter))
        return by_case, [list(islice(results, len(calls))) for calls in by_case]

    def _assessor_signal(self, assessor: Arrays, split: str) -> Signal:
        """An assessor's confidences, which take no model call."""
        queries = self._queries(split)
        nothing = np.zeros(len(queries))
        usage = self._usage(nothing, nothing)
        del usage["compute"]
        return Signal(
            assessor_confidence(assessor, queries),
            charge=0,
            compute=nothing,
            shared=False,
            includes_answer=False,
            usage=usage,
        )

    def _signal(self, agent: Agent, name: str, split: str, rows: pd.DataFrame) -> Signal:
        """The confidences in these rows of a confidence table, with what reading them costs."""
        written = rows["written"].to_numpy(float)
        usage = self._usage(rows["read"].to_numpy(float), written)
        reuse = set(rows["reuse"])
        if reuse == {Reuse.PROMPT}:
            usage |= branch_usage(written, self.model.engine.parameters, self.model.member.price)
        if agent.charge is not None:
            charge = agent.charge
        elif reuse == {Reuse.ANSWER}:
            charge = 1.0
        else:
            charge = self._measured_charge(agent, name, split, written)
        every_answer_reuses_it = Reuse.NOTHING not in reuse
        it_begins_every_answer = reuse <= {Reuse.START, Reuse.ANSWER}
        compute = usage.pop("compute")
        return Signal(
            rows["confidence"].to_numpy(float),
            charge=charge,
            compute=compute,
            shared=every_answer_reuses_it,
            includes_answer=agent.reads_answer,
            usage=usage,
            prepays=it_begins_every_answer,
        )

    def _measured_charge(self, agent: Agent, name: str, split: str, written: np.ndarray) -> float:
        """Its share of an answer's tokens, on the rows that its rule is fitted on."""
        if name not in self._charges:
            in_answers = self.found.answers[split, "base"]["tokens_out"].to_numpy()
            share = written.sum() / in_answers.sum()
            if np.isnan(share) and self.model.member.server:
                raise InputError(
                    f"{self.model.name}'s server reports no token counts, so the charge of "
                    f"agent.{agent.name} cannot be measured. Give it a number."
                )
            self._charges[name] = float(share)
        return self._charges[name]

    def _fit_linear_probe(self, agent: Agent, name: str, seat: Seat) -> Arrays:
        """The linear probe, fitted to whether this agent's answer to each row is right."""
        split = agent.probe_split
        stage = f"{agent.name} on {split} rows"

        def build() -> pd.DataFrame:
            self._prefetch(split)
            queries = self._queries(split)
            requests = [agent.answer(seat, query)[0] for query in queries]
            _, adapter = agent.answer(seat, queries[0])
            texts = [reply.text for reply in self.model.generate(stage, requests, adapter)]
            correct = np.array([right for _, right in self.model.grade(texts, queries)])
            cases = []
            for query, text in zip(queries, texts, strict=True):
                cases.append(Case(seat, query, text if agent.reads_answer else None))
            _, by_case = self._ask(stage, agent, cases)
            if any(is_placeholder(result) for results in by_case for result in results):
                fitted = {"bias": np.zeros(1)}  # No call depends on it, so a plan need not fit it.
            else:
                features = list(map(agent.validated_features, queries, by_case))
                fitted = fit_probe(features, correct, [topic(query) for query in queries])
            return pd.DataFrame({part: [array] for part, array in fitted.items()})

        table = self._cached_table(split, ["probe", name, *_identity(agent, seat.adapter)], build)
        return {part: np.asarray(table[part].iloc[0]) for part in table}

    def _self_assessment(self, agent: Agent, name: str) -> SelfAssessment:
        """One signal's confidences on the scored rows, beside whether its answers are right."""
        correct = self._answers_of(agent, self.scored, name)["correct"].eq(True).to_numpy()
        base_correct = None
        if self._writes_new_answers(agent):
            base_correct = self.found.answers[self.scored, "base"]["correct"].to_numpy()
        assessment = SelfAssessment(
            self.model.name,
            agent.shown_name(name),
            self.found.signals[self.scored, name].values,
            correct,
            base_correct,
            self._forced_rows(agent),
            np.array([len(routed_text(query)) for query in self._queries(self.scored)]),
        )
        trained = self.learned.adapters.get(agent.name)
        unforced = read_table(trained.adapter, UNFORCED) if trained else None
        if unforced is None:
            return assessment
        return replace(assessment, follows_format=float(unforced["follows_format"].mean()))

    # What answers and confidences both use

    def _queries(self, split: str) -> list[Query]:
        return list(getattr(self.member.splits, split))

    def _seats(self, agent: Agent, adapter: Adapter | None) -> dict[str, Seat]:
        """The agent's seat in each of its scenarios, by signal."""
        seat = replace(self.member.seat, adapter=adapter)
        names = agent.signals if self.every_scenario else [agent.middle_signal]
        return {name: replace(seat, scenario=agent.signals[name]) for name in names}

    def _splits_of(self, agent: Agent) -> list[str]:
        """Those on which its confidence is needed."""
        if "calibration" not in self.needs.splits or self.scored == "calibration":
            return [self.scored]
        # An adapter from format 1 or 2 is asked about calibration rows only for a target.
        trained = self.learned.adapters.get(agent.name)
        is_former = trained and not trained.manifest.is_reviewed
        if is_former and agent.threshold is not None and not self.needs.targets:
            return [self.scored]
        return ["calibration", self.scored]

    def _answers_of(self, agent: Agent, split: str, signal: str) -> pd.DataFrame:
        return self.found.answers[split, signal if agent.own_answers else "base"]

    def _usage(self, read: Any, written: Any) -> dict[str, Any]:
        return usage_of(read, written, self.model.engine.parameters, self.model.member.price)

    def _cached_table(
        self, split: str, key: Sequence[object], build: Callable[[], pd.DataFrame]
    ) -> pd.DataFrame:
        """What `build` makes, cached in the store unless a user's code has a part in it."""
        if any(agent.code_digest for agent in self.needs.agents):
            return build()
        fingerprint = self.member.splits.fingerprints[split]
        seat = self.member.seat  # Not its seed, since no kind in this package draws samples.
        asking = [seat.style, seat.max_new_tokens, seat.follow_up]
        return self.model.cached_table([fingerprint, asking, *key], build, self._queries(split))


def _reuse(
    agent: Agent,
    seat: Seat,
    query: Query,
    calls: Sequence[Any],
    results: Sequence[Result],
    frozen_encoder: bool,
) -> Reuse:
    """What the member's answer to this query takes over from the agent's calls."""
    if agent.starts_answer(seat, query, calls) and is_reused(calls[0], results[0]):
        return Reuse.ANSWER if calls[0].stop_after is None else Reuse.START
    if agent.branches_from_answer(seat, query, calls) and is_reused(calls[0], results[0]):
        return Reuse.PROMPT
    if frozen_encoder and len(calls) == 1 and isinstance(calls[0], Probe):
        answer, _ = agent.answer(seat, query)
        if calls[0].prompt.text == answer.prompt.text:
            return Reuse.ENCODER
    return Reuse.NOTHING


def _calls(agent: Agent, case: Case) -> list[Call]:
    """The agent's calls. Those about a plan's placeholder are marked, as they are guesses."""
    calls = agent.validated_calls(case.seat, case.query, case.response)
    if not (case.response and PLACEHOLDER in case.response):
        return calls
    marked = []
    for call in calls:
        prompt = replace(call.prompt, body=call.prompt.body + PLACEHOLDER)
        marked.append(replace(call, prompt=prompt))
    return marked


def _identity(agent: Agent, adapter: Adapter | None) -> list[object]:
    """What tells one agent's tables from another's."""
    return [type(agent).__name__, dict(agent.options), adapter and adapter.digest]
