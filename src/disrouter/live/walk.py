"""Takes an errand from member to member, among this process's own, and counts its cost."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from disrouter.agents import Seat
from disrouter.agents.assessor import assessed
from disrouter.evaluation.blueprint import Blueprint
from disrouter.grading import extract_answer
from disrouter.live.answer import Answer
from disrouter.live.errand import Errand
from disrouter.live.member import Caller, LiveMember
from disrouter.routers.of_agents import AgentRouter
from disrouter.tasks.prompts import routed_text
from disrouter.types import Reply, Result, tokens_of


class Walk:
    def __init__(
        self,
        blueprint: Blueprint,
        rule: AgentRouter,
        members: Mapping[str, LiveMember],
        errand: Errand,
        caller: Caller,
    ) -> None:
        self.blueprint, self.rule, self.members = blueprint, rule, members
        self.errand, self.caller, self.agent = errand, caller, rule.agent
        self.names = rule.calibration.models
        name = self.agent.signal_at(errand.weights.cost)
        self.scenario = self.agent.signals[name]
        self.signal = rule.signal(rule.calibration, name) if name in blueprint.signals else None
        self.heard = dict(errand.heard)
        self.path: list[str] = []
        # By member: the multiple of its cost that is due, its answer, and all its calls' results.
        self.charged: dict[str, float] = {}
        self.written: dict[str, Reply] = {}
        self.results: dict[str, list[Result]] = {name: [] for name in members}

    def run(self) -> Answer | None:
        """None if the next step is another process's."""
        errand, text = self.errand, routed_text(self.errand.assessed)
        while True:
            heard = {i: self.heard[name] for i, name in enumerate(self.names) if name in self.heard}
            index, answers = self.rule.step(text, heard, errand.weights)
            if (name := self.names[index]) not in self.members:
                return None
            self.path += [name] * (self.path[-1:] != [name])
            if answers:
                return self._answer(name)
            self._listen(name)

    def before(self, rest: Answer) -> Answer:
        """The successor's answer, with this process's part of the way."""
        cost, dollars = self._costs()
        total = None if dollars is None or rest.cost_usd is None else dollars + rest.cost_usd
        return replace(
            rest,
            path=[*self.path, *rest.path],
            cost=cost + rest.cost,
            confidences=self.heard | rest.confidences,
            cost_usd=total,
        )

    def _seat(self, member: LiveMember) -> Seat:
        plan, seq2seq = self.blueprint, member.model.identity.encoder_decoder
        style, longest = plan.prompt, plan.max_new_tokens
        return Seat(
            style, longest, seq2seq, member.adapter, self.scenario, plan.seed, plan.follow_up
        )

    def _listen(self, name: str) -> None:
        member, agent, query = self.members[name], self.agent, self.errand.assessed
        self.charged[name] = self.signal.charge if self.signal else agent.charge
        if member.assessor:
            self.heard[name] = float(assessed(member.assessor, [query])[0])
            return
        reply = (
            self._write(name, replace(self.caller, on_text=None)) if agent.reads_answer else None
        )
        calls = agent.checked_calls(self._seat(member), query, reply.text if reply else None)
        results = member.ask(calls, self.caller)
        self.heard[name] = agent.checked_confidence(query, results)
        self.results[name] += results

    def _write(self, name: str, caller: Caller) -> Reply:
        member, errand = self.members[name], self.errand
        seat = self._seat(member)
        limit = errand.max_new_tokens or seat.max_new_tokens
        # A follow-up would overrun a caller's own limit or stop.
        if limit != seat.max_new_tokens or caller.stop:
            seat = replace(seat, max_new_tokens=limit, follow_up=0)
        request, adapter = seat.request(errand.query), None
        if name != self.names[-1]:
            request, adapter = self.agent.answer(seat, errand.query)
        if errand.chat:
            self.written[name] = member.reply(errand.conversation(limit), None, caller)
        else:
            self.written[name] = member.reply(errand.after_turns(request), adapter, caller)
        return self.written[name]

    def _answer(self, name: str) -> Answer:
        reply, query = self.written.get(name) or self._write(name, self.caller), self.errand.query
        prepaid = self.signal.prepaid if self.signal else float(self.agent.reads_answer)
        self.charged[name] = self.charged.get(name, 0) + (1 - prepaid * (name in self.heard))
        if (
            name in self.blueprint.shares_its_pass.get(self.agent.name, [])
            and not self.errand.turns
        ):
            self.results[name] = []
        cost, dollars = self._costs()
        return Answer(
            text=reply.text,
            answer=extract_answer(reply.text, query.kind, query.choices),
            model=name,
            path=self.path,
            cost=cost,
            confidences=self.heard,
            alpha=self.errand.alpha,
            prompt_tokens=reply.prompt_tokens,
            new_tokens=reply.new_tokens,
            cut=reply.cut,
            cost_usd=dollars,
        )

    def _costs(self) -> tuple[float, float | None]:
        fixed = compute = dollars = 0.0
        for name, times in self.charged.items():
            model = self.members[name].model
            calls = [*self.results[name], *([self.written[name]] if name in self.written else [])]
            read, written = _tokens(calls)
            fixed += times * model.member.cost
            compute += model.engine.parameters * (read + written)
            dollars += model.member.price.of(read, written) if model.member.price else math.nan
        by = {"fixed": fixed, "compute": compute, "dollars": dollars}[self.blueprint.cost_by]
        return by / self.blueprint.cost_unit, None if math.isnan(dollars) else dollars


def _tokens(results: Sequence[Result]) -> tuple[float, float]:
    counts = list(map(tokens_of, results))
    return sum(read for read, _ in counts), sum(written for _, written in counts)
