"""Sends a request that needs tools, a response format or the like to a served member, as it is."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from disrouter.artifacts.cascade_file import CascadeConfig
from disrouter.engines.remote.client import Response
from disrouter.engines.remote.engine import ServerEngine
from disrouter.engines.remote.live_client import RefusedError
from disrouter.errors import BusyError, InputError, MemberError
from disrouter.routers.costs import usage_of
from disrouter.serving.bill import Bill, Pacer
from disrouter.serving.member import Queues
from disrouter.serving.request import Answer, Caller
from disrouter.types import Finish


@dataclass(frozen=True, kw_only=True)
class ForwardedAnswer(Answer):
    """A served member's reply to a request that was passed through, as that server gave it."""

    message: dict[str, Any]
    finish_reason: str
    # The caller's fields that its server refused, or that its `extra` overrides.
    dropped: list[str]
    # Why each member that was asked before it did not take the request.
    refused: dict[str, str]


class PassThrough:
    """The served members of a cascade, as takers of requests that are passed through."""

    def __init__(
        self, config: CascadeConfig, servers: Mapping[str, ServerEngine], queues: Queues
    ) -> None:
        self.config = config
        self.servers = servers
        self.queues = queues

    def ask(
        self,
        routed: Answer,
        body: Mapping[str, Any],
        caller: Caller,
        bill: Bill,
        pacer: Pacer | None,
    ) -> ForwardedAnswer:
        """The answer of the first candidate that takes it. `routed` has the router's choice."""
        refused: dict[str, str] = {}
        for name in self._candidates(routed.model):
            usual_cost = self.config.usual_cost(name)
            is_more_expensive = usual_cost > self.config.usual_cost(routed.model)
            if pacer and is_more_expensive and not pacer.reserve(bill, usual_cost):
                raise BusyError(
                    f"budget={pacer.budget:g} is overspent, and {routed.model} does not take this "
                    "request. Give it a higher budget, or try again after some cheaper queries."
                )
            bill.pending = usual_cost
            try:
                response = self._forward(name, body, caller, bill)
            except RefusedError as error:
                refused[name] = str(error)
                continue
            caller.raise_if_gone()
            return _answer(routed, name, response, bill, _dropped(body, response.sent), refused)
        raise InputError(f"No served member takes this request. {' '.join(refused.values())}")

    def _candidates(self, chosen: str) -> list[str]:
        """The served members from the router's choice up; with none, the nearest below it."""
        names = list(self.config.members)
        if chosen not in names:
            raise InputError(
                f"The router chose {chosen}, which is from another run, so this request cannot be "
                "passed to it. Send the request to that member's server."
            )
        from_chosen = [name for name in names[names.index(chosen) :] if name in self.servers]
        return from_chosen or list(self.servers)[-1:]

    def _forward(self, name: str, body: Mapping[str, Any], caller: Caller, bill: Bill) -> Response:
        """Makes the call, and bills it."""
        server = self.servers[name]
        try:
            with self.queues.place_at(name):
                response = server.forward(body, caller.gone)
        except MemberError as error:
            if error.was_worked_on:
                self._add_to_bill(bill, name, 0, 0)
            raise
        choice = response.choices[0]
        self._add_to_bill(bill, name, choice.prompt_tokens, choice.new_tokens)
        return response

    def _add_to_bill(self, bill: Bill, name: str, read: int, written: int) -> None:
        """A call that read no tokens is one whose counts are unknown."""
        server = self.servers[name]
        used = usage_of(read or math.nan, written, server.parameters, server.member.price)
        bill.add_usage(self.config, used, self.config.usual_cost(name))


def _dropped(body: Mapping[str, Any], sent: Mapping[str, Any]) -> list[str]:
    """The fields that were not sent as the caller gave them. A token limit may be lowered."""
    return [name for name in body if name != "max_tokens" and sent.get(name) != body[name]]


def _answer(
    routed: Answer,
    name: str,
    response: Response,
    bill: Bill,
    dropped: list[str],
    refused: dict[str, str],
) -> ForwardedAnswer:
    choice = response.choices[0]
    path = [member for member in routed.path if member in routed.confidences]
    if path[-1:] != [name]:
        path.append(name)
    answer = replace(
        routed,
        text=choice.text,
        model=name,
        path=path,
        cost=bill.cost,
        cost_usd=bill.cost_usd,
        prompt_tokens=choice.prompt_tokens,
        new_tokens=choice.new_tokens,
        cut=choice.finish == Finish.LENGTH,
    )
    # A reply that spent all its tokens on reasoning may come as an error, with no choices.
    received = response.received.get("choices", [{"finish_reason": "length"}])[0]
    return ForwardedAnswer(
        **asdict(answer),
        message=received.get("message") or {"role": "assistant", "content": choice.text},
        finish_reason=received.get("finish_reason") or "stop",
        dropped=dropped,
        refused=refused,
    )
