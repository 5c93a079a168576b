"""Routes one live request among the members of this process."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

from disrouter.agents import Seat
from disrouter.agents.assessor import assessor_confidence
from disrouter.artifacts.cascade_file import CascadeConfig
from disrouter.errors import InputError
from disrouter.grading import extract_answer
from disrouter.routers import Weights
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.chain import Step
from disrouter.serving.bill import Bill
from disrouter.serving.member import LiveMember, Queues
from disrouter.serving.meter import Meter
from disrouter.serving.request import Answer, Caller, RouteRequest
from disrouter.tasks.prompts import routed_text
from disrouter.types import Finish, PausedReply, Reply, Request, Result

# A router's `step`: the next move, given the question, the confidences so far and the weights.
NextStep = Callable[[str, Mapping[int, float], Weights], Step]
_NO_REPLY = Reply("", Finish.END, prompt_tokens=0, new_tokens=0)


class RouteSession:
    """The state of one request in this process: its path, its confidences and any replies."""

    def __init__(
        self,
        config: CascadeConfig,
        router: AgentRouter,
        members: Mapping[str, LiveMember],
        queues: Queues,
        request: RouteRequest,
        caller: Caller,
        bill: Bill,
    ) -> None:
        self.config = config
        self.router = router
        self.agent = router.agent
        self.members = members
        self.queues = queues
        self.request = request
        self.caller = caller
        self.bill = bill
        self.meter = Meter(config, router, members, request)
        self.names = router.calibration.models
        self.signal_name = self.agent.signal_at(request.weights.cost)
        self.path: list[str] = []
        self.confidences = dict(request.confidences)
        # By member: its answer, and the KV cache of one that it has only started.
        self._replies: dict[str, Reply] = {}
        self._started: dict[str, PausedReply] = {}

    def run(self, next_step: NextStep) -> Answer | None:
        """The answer; None if the next member is in another process.

        The calls that were made are added to the bill, even if one fails or the caller leaves.
        """
        reply = _NO_REPLY
        try:
            name = self._choose_member(next_step)
            if name in self.members and not self.request.route_only:
                reply = self._final_reply(name)
        finally:
            self.meter.add_to(self.bill, self.confidences)
        if name in self.members:
            return self._build_answer(name, reply)
        if not self.request.route_only:
            self.bill.pending = self.config.usual_cost(name)
        return None

    def _choose_member(self, next_step: NextStep) -> str:
        """Asks members for their confidences, until one should answer or is in another process."""
        text = routed_text(self.request.query_for_confidence)
        while True:
            if self.request.is_rationed:
                cheapest = next(iter(self.members))
                step = Step(self.names.index(cheapest), answers=True)
            else:
                step = next_step(text, self._confidences_by_index(), self.request.weights)
            name = self.names[step.member]
            if name not in self.members:
                return name
            if self.path[-1:] != [name]:
                self.path.append(name)
            if step.answers:
                return name
            self.confidences[name] = self._confidence_of(name)

    def _confidences_by_index(self) -> dict[int, float]:
        return {
            index: self.confidences[name]
            for index, name in enumerate(self.names)
            if name in self.confidences
        }

    def _confidence_of(self, name: str) -> float:
        member = self.members[name]
        query = self.request.query_for_confidence
        if member.assessor:
            return float(assessor_confidence(member.assessor, [query])[0])
        with self.queues.place_at(name):
            results = self._make_agents_calls(name)
        self.meter.end_confidence(name, results)
        linear_probe = member.linear_probes.get(self.signal_name)
        return self.agent.validated_confidence(query, results, linear_probe)

    def _make_agents_calls(self, name: str) -> list[Result]:
        member = self.members[name]
        query = self.request.query_for_confidence
        response = None
        if self.agent.reads_answer:
            response = self._write(name, replace(self.caller, on_text=None)).text
        seat = self._seat(member)
        calls = self.agent.validated_calls(seat, query, response)
        caller = replace(self.caller, on_results=self.meter.begin_confidence(name))
        if self.request.is_plain_question:
            if not response and self.agent.starts_answer(seat, query, calls):
                return [self._start_answer(name, caller)]
            if self.agent.branches_from_answer(seat, query, calls):
                self._started[name] = PausedReply()
                self.meter.branched.add(name)
                calls = [replace(cast(Request, calls[0]), session=self._started[name])]
        return member.ask(calls, caller)

    def _start_answer(self, name: str, caller: Caller) -> Reply:
        """Makes the agent's one call, so that the answer can take over its work."""
        member = self.members[name]
        (call,) = self.agent.validated_calls(self._answering_seat(member), self.request.query, None)
        started = PausedReply()
        call = self._fitting(member, replace(cast(Request, call), session=started))
        reply = cast(Reply, member.ask([call], caller)[0])
        if call.stop_after is None:
            self._replies[name] = caller.stopped(reply)
            self.meter.end_answer(name, reply)
        else:
            self._started[name] = started
        return reply

    def _final_reply(self, name: str) -> Reply:
        if name not in self._replies:
            with self.queues.place_at(name):
                self.bill.pending = self.config.usual_cost(name)
                self._write(name, self.caller)
        self.meter.deliver(name)
        if self._replies[name].finish == Finish.REFUSED:
            raise InputError(
                f"{name}'s server refused this query: it was filtered, or is too long. Reword it."
            )
        return self._replies[name]

    def _write(self, name: str, caller: Caller) -> Reply:
        """Has a member write its answer."""
        member = self.members[name]
        seat = self._answering_seat(member)
        adapter = None
        if self.request.is_chat:
            call = self.request.conversation(seat.max_new_tokens)
        else:
            # The last member, or one picked outright to meet a target, answers with no adapter.
            if name in (self.names[-1], self.request.weights.only_member):
                call = seat.request(self.request.query)
            else:
                call, adapter = self.agent.answer(seat, self.request.query)
            call = replace(self.request.after_turns(call), session=self._started.get(name))
        caller = replace(caller, on_results=self.meter.begin_answer(name))
        reply = member.reply(self._fitting(member, call), adapter, caller)
        self.meter.end_answer(name, reply)
        self._replies[name] = reply
        return reply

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
        limit = self.request.max_new_tokens or seat.max_new_tokens
        # A follow-up would overrun a caller's own limit or stop.
        if limit != seat.max_new_tokens or self.caller.stop:
            return replace(seat, max_new_tokens=limit, follow_up=0)
        return seat

    def _fitting(self, member: LiveMember, call: Request) -> Request:
        """The call with a large limit lowered, so that it takes no room from the passage."""
        runs_limit = self.config.max_new_tokens
        if call.max_new_tokens <= runs_limit or not member.engine.in_process:
            return call
        member.load()
        least = 1 if call.free else runs_limit
        room = member.engine.loaded().codec.room(call.prompt, least) or call.max_new_tokens
        return replace(call, max_new_tokens=min(call.max_new_tokens, max(room, least)))

    def _build_answer(self, name: str, reply: Reply) -> Answer:
        query = self.request.query
        return Answer(
            text=reply.text,
            answer=extract_answer(reply.text, query.kind, query.choices),
            model=name,
            path=self.path,
            cost=self.bill.cost,
            confidences=self.confidences,
            alpha=self.request.alpha,
            prompt_tokens=reply.prompt_tokens,
            new_tokens=reply.new_tokens,
            cut=reply.cut,
            cost_usd=self.bill.cost_usd,
            shortened=reply.shortened,
        )
