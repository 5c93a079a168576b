"""Routes one live request among the members of this process, and bills the calls that they make."""

from collections import defaultdict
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
from disrouter.serving.bill import Bill
from disrouter.serving.config import CascadeConfig
from disrouter.serving.member import LiveMember, Queues
from disrouter.serving.request import Answer, Caller, RouteRequest
from disrouter.tasks.prompts import routed_text
from disrouter.types import Finish, Reply, Request, Result, Session, total_tokens

# A router's `step`: the next move, given the question, the confidences so far and the weights.
NextStep = Callable[[str, Mapping[int, float], Weights], Step]
# In place of a member's index, where none answers here.
_NO_MEMBER = -1
_NO_REPLY = Reply("", Finish.END, prompt_tokens=0, new_tokens=0)


class RouteSession:
    """The state of one request in this process: its path, its confidences and its calls."""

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
        self.names = router.calibration.models
        self.signal_name = self.agent.signal_at(request.weights.cost)
        self.path: list[str] = []
        self.confidences = dict(request.confidences)
        # By member: its answer, and the KV cache of one that it has only started.
        self._replies: dict[str, Reply] = {}
        self._started: dict[str, Session] = {}
        # By member: the results of the calls that have ended, for its confidence and its answer.
        self._confidence_results: dict[str, list[Result]] = defaultdict(list)
        self._answer_results: dict[str, list[Result]] = defaultdict(list)
        # The members whose confidence came from a branch.
        self._branched: set[str] = set()
        # The member whose answer is billed as one, and not as a part of its confidence.
        self._answerer: str | None = None

    def run(self, next_step: NextStep) -> Answer | None:
        """The answer; None if the next member is in another process.

        The calls that were made are added to the bill, even if one fails or the caller leaves.
        """
        reply = _NO_REPLY
        try:
            name = self._route(next_step)
            if name in self.members and not self.request.route_only:
                reply = self._final_reply(name)
        finally:
            self._add_to_bill()
        if name in self.members:
            return self._answer(name, reply)
        if not self.request.route_only:
            self.bill.pending = self.config.usual_cost(name)
        return None

    def _route(self, next_step: NextStep) -> str:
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
            self._answerer = None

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
        self._confidence_results[name] = results  # Now each is joined to its follow-up.
        probe = member.linear_probes.get(self.signal_name)
        return self.agent.validated_confidence(query, results, probe)

    def _make_agents_calls(self, name: str) -> list[Result]:
        member = self.members[name]
        query = self.request.query_for_confidence
        response = None
        if self.agent.reads_answer:
            response = self._write(name, replace(self.caller, on_text=None)).text
        seat = self._seat(member)
        calls = self.agent.validated_calls(seat, query, response)
        caller = replace(self.caller, on_results=self._confidence_results[name].extend)
        if self.request.is_plain_question:
            if not response and self.agent.starts_answer(seat, query, calls):
                return [self._start_answer(name, caller)]
            if self.agent.branches_from_answer(seat, query, calls):
                self._started[name] = Session()
                self._branched.add(name)
                calls = [replace(cast(Request, calls[0]), session=self._started[name])]
        return member.ask(calls, caller)

    def _start_answer(self, name: str, caller: Caller) -> Reply:
        """Makes the agent's one call, so that the answer can take over its work."""
        member = self.members[name]
        (call,) = self.agent.validated_calls(self._answering_seat(member), self.request.query, None)
        started = Session()
        call = self._fitting(member, replace(cast(Request, call), session=started))
        reply = cast(Reply, member.ask([call], caller)[0])
        if call.stop_after is None:
            self._replies[name] = caller.stopped(reply)
            self._answer_results[name] = [reply]
        else:
            self._started[name] = started
        return reply

    def _final_reply(self, name: str) -> Reply:
        if name not in self._replies:
            with self.queues.place_at(name):
                self.bill.pending = self.config.usual_cost(name)
                self._write(name, self.caller)
        self._answerer = name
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
            if name == self.names[-1]:  # The last member has no agent.
                call = seat.request(self.request.query)
            else:
                call, adapter = self.agent.answer(seat, self.request.query)
            call = replace(self.request.after_turns(call), session=self._started.get(name))
        self._answerer = name
        caller = replace(caller, on_results=self._answer_results[name].extend)
        reply = member.reply(self._fitting(member, call), adapter, caller)
        was_turned_away = reply.finish == Finish.REFUSED and not reply.prompt_tokens
        self._answer_results[name] = [] if was_turned_away else [reply]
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

    def _answer(self, name: str, reply: Reply) -> Answer:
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

    def _add_to_bill(self) -> None:
        """Bills the calls that have ended here, by the cost model that scored the run."""
        answerer = _NO_MEMBER
        if self._answerer and self._answer_results[self._answerer]:
            answerer = self.names.index(self._answerer)
        called = [name for name, results in self._confidence_results.items() if results]
        asked = self._mask([*self.confidences, *called])
        signal = self._signal()
        routes = signal.routes(np.array([answerer]), asked, "base")
        answers = self._usage(self._answer_results)

        # Earlier processes have billed the confidences that the request arrived with.
        arrived = self._mask(self.request.confidences)
        billed = signal.routes(np.array([_NO_MEMBER]), arrived, "base")
        usual_costs = self.router.calibration.costs
        usual = routes.cost(usual_costs)[0] - billed.cost(usual_costs)[0]

        measures = MEASURES.values()
        used = {measure: routes.used(measure, answers[measure])[0] for measure in measures}
        self.bill.add_usage(self.config, used, usual)

    def _signal(self) -> Signal:
        """The run's terms for a confidence, with what this query's really used."""
        nothing = np.zeros((1, len(self.names)))
        if self.signal_name in self.config.signals:
            terms = self.router.signal(self.router.calibration, self.signal_name)
        else:
            charge = self.agent.charge or 0.0
            terms = Signal(nothing, charge, includes_answer=self.agent.reads_answer)
        usage = self._usage(self._confidence_results)
        for part in ON_A_BRANCH.values():
            usage[part] = np.zeros_like(nothing)
        for name in self._branched:
            model = self.members[name].model
            _, written = total_tokens(self._confidence_results[name])
            used = branch_usage(written, model.engine.parameters, model.member.price)
            for part, amount in used.items():
                usage[part][0, self.names.index(name)] = amount
        sharing = self._mask(self.config.shares_its_pass.get(self.agent.name, []))[0]
        return replace(
            terms,
            values=nothing,
            compute=usage.pop("compute"),
            usage=usage,
            shared=sharing & self.request.is_plain_question,
            prepays=terms.prepays * self.request.is_plain_question,
        )

    def _usage(self, results: Mapping[str, Sequence[Result]]) -> dict[str, np.ndarray]:
        """What these members' results used, by measure, as one row across the pool."""
        rows = {measure: np.zeros((1, len(self.names))) for measure in (*USAGE, "compute")}
        for name in filter(results.get, results):
            model = self.members[name].model
            read, written = total_tokens(results[name])
            used = usage_of(read, written, model.engine.parameters, model.member.price)
            for measure, amount in used.items():
                rows[measure][0, self.names.index(name)] = amount
        return rows

    def _mask(self, names: Iterable[str]) -> np.ndarray:
        """Whether each member is among `names`, as one row across the pool."""
        return np.isin([self.names], list(names))
