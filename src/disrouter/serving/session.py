"""Routes one live request among the members of this process, and counts its cost."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from disrouter.agents import Seat
from disrouter.agents.assessor import assessor_confidence
from disrouter.errors import InputError
from disrouter.grading import extract_answer
from disrouter.routers import Signal, Weights
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.chain import Step
from disrouter.routers.costs import MEASURES, ON_A_BRANCH, USAGE, branch_usage, usage_of
from disrouter.serving.answer import Answer
from disrouter.serving.config import CascadeConfig
from disrouter.serving.member import Caller, LiveMember
from disrouter.serving.request import RouteRequest
from disrouter.tasks.prompts import routed_text
from disrouter.types import Finish, Reply, Request, Result, Session, total_tokens


class RouteSession:
    """The state of one request: its path, the confidences so far, and any replies started."""

    def __init__(
        self,
        config: CascadeConfig,
        router: AgentRouter,
        members: Mapping[str, LiveMember],
        asked: RouteRequest,
        caller: Caller,
    ) -> None:
        self.config, self.router, self.members = config, router, members
        self.asked, self.caller, self.agent = asked, caller, router.agent
        self.names = router.calibration.models
        self.signal_name = self.agent.signal_at(asked.weights.cost)
        self.confidences = dict(asked.confidences)
        self._limit = config.max_new_tokens
        self.path: list[str] = []
        # By member: its answer, the results that gave its confidence, and its paused reply.
        self.written: dict[str, Reply] = {}
        self.results: dict[str, list[Result]] = {}
        self.sessions: dict[str, Session] = {}
        # The members whose confidence came from a branch.
        self.branched: set[str] = set()
        # Whether the answer's prompt is the one that agents judge.
        self.is_plain_question = not (asked.turns or asked.chat)

    def run(self, step: Callable[[str, Mapping[int, float], Weights], Step]) -> Answer | None:
        """Asks members as `step` says, until one answers. None if the next is elsewhere."""
        asked, text = self.asked, routed_text(self.asked.query_for_confidence)
        while True:
            confidences = {
                i: self.confidences[name]
                for i, name in enumerate(self.names)
                if name in self.confidences
            }
            if asked.is_rationed and not asked.hops:
                index, answers = self.names.index(next(iter(self.members))), True
            else:
                index, answers = step(text, confidences, asked.weights)
            if (name := self.names[index]) not in self.members:
                return None
            if self.path[-1:] != [name]:
                self.path.append(name)
            if answers:
                return self._choice(name) if asked.route_only else self._answer(name)
            self._ask_confidence(name)

    def prepend_to(self, rest: Answer) -> Answer:
        """The successor's answer, with this process's path and cost put before its own."""
        cost, dollars = self._costs(None)
        total = None if dollars is None or rest.cost_usd is None else dollars + rest.cost_usd
        return replace(
            rest,
            path=[*self.path, *rest.path],
            cost=cost + rest.cost,
            confidences=self.confidences | rest.confidences,
            cost_usd=total,
        )

    def _seat(self, member: LiveMember) -> Seat:
        return Seat(
            style=self.config.prompt,
            max_new_tokens=self.config.max_new_tokens,
            encoder_decoder=member.model.identity.encoder_decoder,
            adapter=member.adapter,
            scenario=self.agent.signals[self.signal_name],
            seed=self.config.seed,
            follow_up=self.config.follow_up,
            is_served=bool(member.model.member.server),
        )

    def _answering_seat(self, member: LiveMember) -> Seat:
        seat = self._seat(member)
        limit = self.asked.max_new_tokens or seat.max_new_tokens
        # A follow-up would overrun a caller's own limit or stop.
        if limit != seat.max_new_tokens or self.caller.stop:
            return replace(seat, max_new_tokens=limit, follow_up=0)
        return seat

    def _ask_confidence(self, name: str) -> None:
        member, agent, query = self.members[name], self.agent, self.asked.query_for_confidence
        if member.assessor:
            self.confidences[name] = float(assessor_confidence(member.assessor, [query])[0])
            return
        response = None
        if agent.reads_answer:
            response = self._write(name, replace(self.caller, on_text=None)).text
        seat = self._seat(member)
        calls = agent.validated_calls(seat, query, response)
        if self.is_plain_question and not response and agent.starts_answer(seat, query, calls):
            results: list[Result] = [self._start_answer(name)]
        elif self.is_plain_question and agent.branches_from_answer(seat, query, calls):
            self.sessions[name] = Session()
            branch = replace(cast(Request, calls[0]), session=self.sessions[name])
            results = member.ask([branch], self.caller)
            self.branched.add(name)
        else:
            results = member.ask(calls, self.caller)
        probe = member.linear_probes.get(self.signal_name)
        self.confidences[name] = agent.validated_confidence(query, results, probe)
        self.results[name] = results

    def _start_answer(self, name: str) -> Reply:
        """Makes the agent's one call, so that the answer can take over its work."""
        member, session = self.members[name], Session()
        calls = self.agent.validated_calls(self._answering_seat(member), self.asked.query, None)
        request = self._fitting(member, replace(cast(Request, calls[0]), session=session))
        reply = cast(Reply, member.ask([request], self.caller)[0])
        if request.stop_after is None:
            self.written[name] = self.caller.stopped(reply)
        else:
            self.sessions[name] = session
        return reply

    def _write(self, name: str, caller: Caller) -> Reply:
        member, asked = self.members[name], self.asked
        seat = self._answering_seat(member)
        request, adapter = seat.request(asked.query), None
        if name != self.names[-1]:
            request, adapter = self.agent.answer(seat, asked.query)
        if asked.chat:
            request, adapter = asked.conversation(seat.max_new_tokens), None
        else:
            request = replace(asked.after_turns(request), session=self.sessions.get(name))
        self.written[name] = member.reply(self._fitting(member, request), adapter, caller)
        is_spoilt = self.written[name].shortened or self.written[name].finish == Finish.REFUSED
        if is_spoilt and member.model.member.server and request.max_new_tokens > self._limit:
            # A server does not say how much room there is, so the run's limit is tried.
            self.written[name] = member.reply(
                replace(request, max_new_tokens=self._limit), adapter, caller
            )
        return self.written[name]

    def _fitting(self, member: LiveMember, request: Request) -> Request:
        """The request with a large limit lowered, so that it takes no room from the passage."""
        if request.max_new_tokens <= self._limit or not member.engine.in_process:
            return request
        member.load()
        least = 1 if request.free else self._limit
        room = member.engine.loaded().codec.room(request.prompt, least) or request.max_new_tokens
        return replace(request, max_new_tokens=min(request.max_new_tokens, max(room, least)))

    def _choice(self, name: str) -> Answer:
        """The member that should answer, with its usual cost added to that of the confidences."""
        cost, dollars = self._costs(None)
        cost += float(self.router.calibration.costs[self.names.index(name)])
        found = self.path, cost, self.confidences, self.asked.alpha
        return Answer("", None, name, *found, 0, 0, False, dollars)

    def _answer(self, name: str) -> Answer:
        reply, query = self.written.get(name) or self._write(name, self.caller), self.asked.query
        if reply.finish == Finish.REFUSED:
            raise InputError(
                f"{name}'s server refused this query: it was filtered, or is too long. Reword it."
            )
        cost, dollars = self._costs(name)
        return Answer(
            text=reply.text,
            answer=extract_answer(reply.text, query.kind, query.choices),
            model=name,
            path=self.path,
            cost=cost,
            confidences=self.confidences,
            alpha=self.asked.alpha,
            prompt_tokens=reply.prompt_tokens,
            new_tokens=reply.new_tokens,
            cut=reply.cut,
            cost_usd=dollars,
            shortened=reply.shortened,
        )

    def _costs(self, answering: str | None) -> tuple[float, float | None]:
        """This process's part of the query's cost, and of its dollars, by the run's own cost model.

        With no member `answering`, the answer comes later. Earlier processes have billed the
        confidences that the request arrived with.
        """
        signal, index = self._signal(), self.names.index(answering) if answering else -1
        routes = signal.routes(np.array([index]), self._mask(self.confidences), "base")
        answers = self._usage({name: [reply] for name, reply in self.written.items()})
        if measure := MEASURES.get(self.config.cost_by):
            cost = routes.used(measure, answers[measure])
        else:
            earlier = signal.routes(np.array([-1]), self._mask(self.asked.confidences), "base")
            costs = self.router.calibration.costs
            cost = routes.cost(costs) - earlier.cost(costs)
        dollars = float(routes.used("cost_usd", answers["cost_usd"])[0])
        return float(cost[0]) / self.config.cost_unit, None if math.isnan(dollars) else dollars

    def _signal(self) -> Signal:
        """The run's terms for a confidence, with what this query's really used."""
        agent, name, nothing = self.agent, self.signal_name, np.zeros((1, len(self.names)))
        terms = Signal(nothing, agent.charge or 0.0, includes_answer=agent.reads_answer)
        if name in self.config.signals:
            terms = self.router.signal(self.router.calibration, name)
        sharing = self._mask(self.config.shares_its_pass.get(agent.name, []))[0]
        usage = self._usage(self.results)
        for part in ON_A_BRANCH.values():
            usage[part] = np.zeros_like(nothing)
        for member in self.branched:
            model = self.members[member].model
            _, written = total_tokens(self.results[member])
            used = branch_usage(written, model.engine.parameters, model.member.price)
            for part, amount in used.items():
                usage[part][0, self.names.index(member)] = amount
        return replace(
            terms,
            values=nothing,
            compute=usage.pop("compute"),
            usage=usage,
            shared=sharing & self.is_plain_question,
            prepays=terms.prepays * self.is_plain_question,
        )

    def _usage(self, results: Mapping[str, Sequence[Result]]) -> dict[str, np.ndarray]:
        """What these members' results used, by measure, as one row across the pool."""
        rows = {measure: np.zeros((1, len(self.names))) for measure in (*USAGE, "compute")}
        for name, own in results.items():
            model, (read, written) = self.members[name].model, total_tokens(own)
            used = usage_of(read, written, model.engine.parameters, model.member.price)
            for measure, amount in used.items():
                rows[measure][0, self.names.index(name)] = amount
        return rows

    def _mask(self, names: Iterable[str]) -> np.ndarray:
        return np.isin([self.names], list(names))
