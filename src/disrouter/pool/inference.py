"""The infer stage: a member's base answers and confidences on every row, reached by a query or not.

An agent's own answer is written only where it would answer, and on a sample of the rest.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property, partial
from itertools import cycle, islice, product, repeat
from typing import Any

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
from disrouter.pool.member import PoolMember, TrainedAdapter
from disrouter.progress import log
from disrouter.routers import Signal
from disrouter.routers.costs import branch_usage, usage_of
from disrouter.routers.factory import Needs
from disrouter.store.adapters import UNFORCED, read_table
from disrouter.store.store import Arrays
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

Asking = Callable[[Query], tuple[Request, Adapter | None]]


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

    # By split, and then by "base" or the signal of an agent that writes its own answers.
    answers: dict[tuple[str, str], pd.DataFrame] = field(default_factory=dict)
    # By split and name. Each has this one member's column.
    signals: dict[tuple[str, str], Signal] = field(default_factory=dict)
    # As in `PoolMember`.
    adapters: dict[str, TrainedAdapter] = field(default_factory=dict)
    assessors: dict[str, Arrays] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    label_summary: LabelSummary | None = None
    # The linear probe of each agent that fits one, by signal.
    linear_probes: dict[str, Arrays] = field(default_factory=dict)
    # On the scored rows; and on the calibration rows, by which each training is judged.
    assessments: list[SelfAssessment] = field(default_factory=list)
    held_out: list[SelfAssessment] = field(default_factory=list)
    labels: np.ndarray | None = None


def infer_for_routing(member: PoolMember, needs: Needs) -> MemberResults:
    """What the routers need of the member, and what its trainings are judged by."""
    outcomes = Inference(member, needs).run()
    trained = [
        agent
        for agent in member.lineage(needs.agents)
        if (own := member.adapters.get(agent.name))
        and own.manifest.method == agent.name
        and own.manifest.is_reviewed
    ]
    if trained and member.splits.calibration:
        held_out = Needs.for_assessing(trained, member.settings)
        inference = Inference(member, held_out, "calibration", every_scenario=False)
        outcomes.held_out = inference.run().assessments
    return outcomes


def infer_held_out(member: PoolMember, needs: Needs) -> MemberResults:
    """For `train`: the agents' confidences on the calibration rows, if they were trained."""
    if member.skipped and (labels := member.label_summary):
        raise InputError(f"{member.name}'s labels can teach it nothing: {labels.problem}")
    results = Inference(member, needs, scored="calibration").run()
    return replace(results, held_out=results.assessments)


class Inference:
    """One pass of asking a member for all that `needs` names, on its splits and on `scored`."""

    def __init__(
        self,
        member: PoolMember,
        needs: Needs,
        scored: str = "evaluation",
        every_scenario: bool = True,
    ) -> None:
        self.member, self.model, self.needs = member, member.model, needs
        self.scored, self.every_scenario = scored, every_scenario
        self.found = MemberResults(
            adapters=member.adapters,
            assessors=member.assessors,
            skipped=member.skipped,
            label_summary=member.label_summary,
        )
        self._prefetched: set[str] = set()
        self._charges: dict[str, float] = {}

    def run(self) -> MemberResults:
        base = self.member.seat
        for split in dict.fromkeys([*self.needs.splits, self.scored]):
            self._answer(split, "base", {"base": lambda query: (base.request(query), None)})
        for agent in self.needs.agents:
            try:
                self._run_agent(agent)
            except UnreadableVerdictError:
                if agent.name != Control.name:
                    raise
                log.warning("%s gives no verdict by prompt, so it has no control.", self.model.name)
        if self.needs.labels:
            self.found.labels = np.array([label.p for label in self.member.labels])
        return self.found

    def _run_agent(self, agent: Agent) -> None:
        adapter, frozen_encoder = None, False
        if trained := self.member.adapters.get(agent.name):
            adapter = trained.adapter
            frozen_encoder = (
                self.member.seat.encoder_decoder and trained.manifest.layers == "decoder"
            )
        # Scenarios go together, since their prompts differ only at the end.
        seats = self._seats(agent, adapter)
        if agent.fits_a_probe:
            self.found.linear_probes |= {
                name: self._fit_linear_probe(agent, name, s) for name, s in seats.items()
            }
        own = {name: partial(agent.answer, s) for name, s in seats.items() if agent.own_answers}
        # An untrained agent's answers are the base model's, which are there already.
        forced = self._forced_rows if own and adapter and agent.threshold is not None else None
        for split in self._splits_of(agent):
            if own and agent.reads_answer:
                self._answer(split, agent.name, own)
            self._read_confidences(split, agent, seats, frozen_encoder)
            if own and not agent.reads_answer:
                self._answer(split, agent.name, own, self._wanted(agent, split, seats, forced))
        if agent.in_self_assessment or self.scored == "calibration":
            for name in seats:
                self._assess(agent, name, forced, changed=bool(own and adapter))

    def _seats(self, agent: Agent, adapter: Adapter | None) -> dict[str, Seat]:
        """The agent's seat in each of its scenarios, by signal."""
        seat = replace(self.member.seat, adapter=adapter)
        names = agent.signals if self.every_scenario else [agent.middle_signal]
        return {name: replace(seat, scenario=agent.signals[name]) for name in names}

    def _prefetch(self, split: str) -> None:
        """Makes the base answers together with the agents' calls that start them.

        A query's prompt is then read once for them all.
        """
        if split in self._prefetched:
            return
        self._prefetched.add(split)
        queries, starts = self._rows(split), list[Any]()
        for agent in self.needs.agents:
            is_fitted_here = agent.fits_a_probe and agent.probe_split == split
            needed = is_fitted_here or split in self._splits_of(agent)
            if needed and not (agent.trains or agent.starts_from or agent.reads_answer):
                for seat, query in product(self._seats(agent, None).values(), queries):
                    calls = agent.validated_calls(seat, query, None)
                    is_start = agent.starts_answer(seat, query, calls)
                    if is_start or agent.branches_from_answer(seat, query, calls):
                        starts += calls
        if starts:
            answers = map(self.member.seat.request, queries)
            self.model.prefetch(f"answers on {split} rows", [*starts, *answers])

    def _splits_of(self, agent: Agent) -> list[str]:
        """Those on which its confidence is needed."""
        trained = self.member.adapters.get(agent.name)
        # An adapter from format 1 or 2 is asked about calibration rows only for a target.
        is_former = trained and not trained.manifest.is_reviewed and not self.needs.targets
        if "calibration" not in self.needs.splits or (agent.threshold is not None and is_former):
            return [self.scored]
        return list(dict.fromkeys(["calibration", self.scored]))

    def _fit_linear_probe(self, agent: Agent, name: str, seat: Seat) -> Arrays:
        """The linear probe, fitted to whether this agent's answer to each row is right."""
        split = agent.probe_split

        def build() -> pd.DataFrame:
            self._prefetch(split)
            queries, stage = self._rows(split), f"{agent.name} on {split} rows"
            requests, adapters = zip(*(agent.answer(seat, query) for query in queries), strict=True)
            texts = [reply.text for reply in self.model.generate(stage, requests, adapters[0])]
            correct = np.array([right for _, right in self.model.grade(texts, queries)])
            read = texts if agent.reads_answer else [None] * len(texts)
            _, results = self._ask(stage, agent, list(zip(repeat(seat), queries, read)))
            fitted = {"bias": np.zeros(1)}  # No call depends on it, so a dry run need not fit it.
            if not any(is_placeholder(result) for own in results for result in own):
                features = list(map(agent.validated_features, queries, results))
                fitted = fit_probe(features, correct, list(map(topic, queries)))
            return pd.DataFrame({part: [array] for part, array in fitted.items()})

        table = self._cached_table(split, ["probe", name, *_identity(agent, seat.adapter)], build)
        return {part: np.asarray(table[part].iloc[0]) for part in table}

    def _ask(
        self, stage: str, agent: Agent, cases: Sequence[tuple[Seat, Query, str | None]]
    ) -> tuple[list[list[Call]], list[list[Result]]]:
        """The agent's calls for each case, and their results."""
        calls = [_calls(agent, *case) for case in cases]
        flat = [call for own in calls for call in own]
        results = iter(self.model.ask(stage, flat, cases[0][0].adapter))
        return calls, [list(islice(results, len(own))) for own in calls]

    @cached_property
    def _forced_rows(self) -> np.ndarray:
        """The rows where an agent is made to answer. A benchmark's rows are in random order."""
        benchmarks = pd.Series([query.benchmark for query in self._rows(self.scored)])
        places = benchmarks.groupby(benchmarks).cumcount().to_numpy()
        return np.asarray(places < (self.member.settings.data.forced_size or len(places)))

    def _wanted(
        self, agent: Agent, split: str, names: Iterable[str], forced: np.ndarray | None
    ) -> dict[str, np.ndarray] | None:
        """By signal, the rows on which the agent's own answer is needed. None means all."""
        if forced is None or agent.threshold is None or self.needs.every_answer:
            return None
        said = {name: self.found.signals[split, name].values for name in names}
        if split != self.scored:
            forced = np.zeros(len(self._rows(split)), dtype=bool)
        # A dry run takes an agent to answer wherever its confidence is unknown.
        if any(np.isnan(values[~forced]).any() for values in said.values()):
            self.model.executor.is_upper_bound = True
        return {name: ~(values < agent.threshold) | forced for name, values in said.items()}

    def _rows(self, split: str) -> list[Query]:
        return list(getattr(self.member.splits, split))

    def _cached_table(
        self, split: str, parts: Sequence[object], build: Callable[[], pd.DataFrame]
    ) -> pd.DataFrame:
        """What `build` makes, cached in the store unless a user's code has a part in it."""
        if self._runs_users_code:
            return build()
        fingerprint = self.member.splits.fingerprints[split]
        seat = self.member.seat  # Not its seed, since no kind in this package draws samples.
        asking = seat.style, seat.max_new_tokens, seat.follow_up
        return self.model.cached_table([fingerprint, asking, *parts], build, self._rows(split))

    @cached_property
    def _runs_users_code(self) -> bool:
        return any(agent.code_digest for agent in self.needs.agents)

    def _answer(
        self,
        split: str,
        stage: str,
        asking: Mapping[str, Asking],
        wanted: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """A row that is not wanted stays empty."""
        queries = self._rows(split)
        first, adapter = next(iter(asking.values()))(queries[0])
        places = {
            name: np.flatnonzero(wanted[name]).tolist() if wanted else list(range(len(queries)))
            for name in asking
        }

        def build() -> pd.DataFrame:
            self._prefetch(split)
            pairs = [(ask, queries[i]) for name, ask in asking.items() for i in places[name]]
            requests = [ask(query)[0] for ask, query in pairs]
            replies = self.model.generate(f"{stage} answers on {split} rows", requests, adapter)
            asked = [query for _, query in pairs]
            grades = self.model.grade([reply.text for reply in replies], asked)
            return answer_frame(asked, replies, grades)

        table = self._cached_table(
            split, ["answers", first, adapter and adapter.digest, places], build
        )
        start = 0
        for name, own in places.items():
            frame, start = table[start : start + len(own)].set_axis(own), start + len(own)
            frame = frame.assign(**self._usage(frame["tokens_in"], frame["tokens_out"]))
            self.found.answers[split, name] = frame.reindex(range(len(queries)))

    def _read_confidences(
        self, split: str, agent: Agent, seats: Mapping[str, Seat], frozen_encoder: bool
    ) -> None:
        queries, adapter = self._rows(split), next(iter(seats.values())).adapter
        if assessor := self.member.assessors.get(agent.name):
            values, nothing = assessor_confidence(assessor, queries), np.zeros(len(queries))
            usage = self._usage(nothing, nothing)
            del usage["compute"]
            for name in seats:
                self.found.signals[split, name] = Signal(values, 0, nothing, False, False, usage)
            return
        responses = {
            name: self._answers_of(agent, split, name)["response"].tolist()
            for name in seats
            if agent.reads_answer
        }

        def build() -> pd.DataFrame:
            self._prefetch(split)
            cases = [
                (seat, query, responses[name][row] if responses else None)
                for row, query in enumerate(queries)
                for name, seat in seats.items()
            ]
            calls, results = self._ask(f"{agent.name} on {split} rows", agent, cases)
            rows = []
            for name, (seat, query, _), own, got in zip(cycle(seats), cases, calls, results):
                confidence = np.nan
                if not any(map(is_placeholder, got)):
                    confidence = agent.validated_confidence(
                        query, got, self.found.linear_probes.get(name)
                    )
                reuse = _reuse(agent, seat, query, own, got, frozen_encoder)
                rows.append((confidence, *total_tokens(got), reuse))
            return pd.DataFrame(rows, columns=["confidence", "read", "written", "reuse"])

        fitted = self.member.splits.fingerprints[agent.probe_split] if agent.fits_a_probe else None
        table = self._cached_table(
            split, ["confidences", list(seats), *_identity(agent, adapter), fitted], build
        )
        for place, name in enumerate(seats):
            rows = table[place :: len(seats)]
            self.found.signals[split, name] = self._signal(agent, name, split, rows)

    def _signal(self, agent: Agent, name: str, split: str, rows: pd.DataFrame) -> Signal:
        written = rows["written"].to_numpy(float)
        usage = self._usage(rows["read"].to_numpy(float), written)
        reuse = set(rows["reuse"])
        if reuse == {Reuse.PROMPT}:
            usage |= branch_usage(written, self.model.engine.parameters, self.model.member.price)
        charge = agent.charge
        if charge is None and reuse == {Reuse.ANSWER}:
            charge = 1.0
        elif charge is None:
            charge = self._measured_charge(agent, name, split, written)
        return Signal(
            rows["confidence"].to_numpy(float),
            charge=charge,
            compute=usage.pop("compute"),
            shared=Reuse.NOTHING not in reuse,
            includes_answer=agent.reads_answer,
            usage=usage,
            prepays=reuse <= {Reuse.START, Reuse.ANSWER},
        )

    def _measured_charge(self, agent: Agent, name: str, split: str, written: np.ndarray) -> float:
        """Its share of an answer's tokens, on the rows that its rule is fitted on."""
        if name not in self._charges:
            share = written.sum() / self.found.answers[split, "base"]["tokens_out"].to_numpy().sum()
            if np.isnan(share) and self.model.member.server:
                raise InputError(
                    f"{self.model.name}'s server reports no token counts, so the charge of "
                    f"agent.{agent.name} cannot be measured. Give it a number."
                )
            self._charges[name] = float(share)
        return self._charges[name]

    def _usage(self, read: Any, written: Any) -> dict[str, Any]:
        return usage_of(read, written, self.model.engine.parameters, self.model.member.price)

    def _answers_of(self, agent: Agent, split: str, signal: str) -> pd.DataFrame:
        return self.found.answers[split, signal if agent.own_answers else "base"]

    def _assess(self, agent: Agent, name: str, forced: np.ndarray | None, changed: bool) -> None:
        correct = self._answers_of(agent, self.scored, name)["correct"].eq(True).to_numpy()
        base = self.found.answers[self.scored, "base"]["correct"].to_numpy() if changed else None
        shown = agent.shown_name(name)
        confidence = self.found.signals[self.scored, name].values
        lengths = np.array([len(routed_text(query)) for query in self._rows(self.scored)])
        assessment = SelfAssessment(
            self.model.name, shown, confidence, correct, base, forced, lengths
        )
        trained = self.member.adapters.get(agent.name)
        unforced = read_table(trained.adapter, UNFORCED) if trained else None
        if unforced is not None:
            assessment = replace(
                assessment, follows_format=float(unforced["follows_format"].mean())
            )
        self.found.assessments.append(assessment)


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


def _calls(agent: Agent, seat: Seat, query: Query, response: str | None) -> list[Call]:
    """The agent's calls. Those about a dry run's placeholder are marked, as they are guesses."""
    calls = agent.validated_calls(seat, query, response)
    if response and PLACEHOLDER in response:
        return [
            replace(c, prompt=replace(c.prompt, body=c.prompt.body + PLACEHOLDER)) for c in calls
        ]
    return calls


def _identity(agent: Agent, adapter: Adapter | None) -> list[object]:
    """What tells one agent's tables from another's."""
    return [type(agent).__name__, dict(agent.options), adapter and adapter.digest]
