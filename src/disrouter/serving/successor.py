"""The next `disrouter serve` of a cascade that has one process for each member."""

import time
from collections.abc import Sequence
from dataclasses import astuple, fields
from typing import Any, NamedTuple

import openai
from pydantic import BaseModel, FiniteFloat, ValidationError

from disrouter.config import Server, describe_problems
from disrouter.engines.remote.client import connect, reason
from disrouter.errors import AbandonedError, BusyError, DisrouterError, InputError, ServerError
from disrouter.metrics.utility import Weights
from disrouter.serving.bill import Bill
from disrouter.serving.request import Answer, Caller, RouteRequest
from disrouter.support.progress import log

_ANSWER_TIMEOUT = openai.Timeout(300, connect=3)
_SHORT_TIMEOUT_SECONDS = 3
# How long a relay goes by its successor's expected utility before it asks again.
_FRESH_SECONDS = 5.0
_MOST_REMEMBERED = 64


class _UtilityReply(BaseModel):
    """A relay's reply to the one before it."""

    utility: FiniteFloat


class _Remembered(NamedTuple):
    """The successor's last expected utility, if it has given one, and when it was last asked."""

    utility: float | None
    asked_at: float


class Successor:
    """A client of the next member's process, which must serve the same cascade.

    `member` is the one that it must hold. A relay may have any.
    """

    def __init__(self, url: str, fingerprint: str, member: str | None = None) -> None:
        try:
            self.server = Server(url=url)
        except ValidationError as error:
            raise InputError(describe_problems(error, "successor")) from None
        self.url = url
        self.fingerprint = fingerprint
        self.member = member
        self.client = connect(self.server)
        self._remembered: dict[Weights, _Remembered] = {}

    def check(self) -> None:
        """Refuses the wrong process. One that is not up yet is checked with each query."""
        try:
            cards = list(self.client.models.list(timeout=_SHORT_TIMEOUT_SECONDS))
        except (openai.APIError, AttributeError, ValueError):
            log.warning("The successor at %s does not answer yet.", self.url)
            return
        for card in cards:
            self._must_match(getattr(card, "cascade", None))
            problem = wiring_problem(self.member, getattr(card, "members", None))
            if problem:
                raise ServerError(f"The successor at {self.url} is the wrong one. {problem}.")

    def ask(self, request: RouteRequest, caller: Caller, bill: Bill) -> Answer:
        """Passes the request on, and adds what it cost there to the bill, even if it fails."""
        try:
            route = self._stream(request, caller)
        except openai.APIError as error:
            spent = _error_fields(error).get("disrouter")
            if spent:
                bill.add(spent["cost"], spent["cost_usd"])
            caller.raise_if_gone()
            raise self._failure(error) from None
        if not isinstance(route, dict):
            raise self._failure(None)
        known = {field.name for field in fields(Answer)}
        answer = Answer(**{name: value for name, value in route.items() if name in known})
        bill.add(answer.cost, answer.cost_usd)
        caller.raise_if_gone()
        return answer

    def expected_utility(self, weights: Weights, hops: int) -> float | None:
        """For a relay: the mean utility that the chain earns from the successor on.

        While the successor is down, it is the last that it gave; None if it has given none.
        """
        last = self._remembered.get(weights)
        if last and time.monotonic() - last.asked_at < _FRESH_SECONDS:
            return last.utility
        utility = None
        if last:  # Other requests go by this meanwhile, so that a stalled successor delays one.
            utility = last.utility
            self._remembered[weights] = _Remembered(utility, time.monotonic())
        body = {"cascade": self.fingerprint, "weights": astuple(weights), "count": hops}
        try:
            utility = _UtilityReply.model_validate(self._post("/promise", body)).utility
        except (openai.APIError, ValidationError) as error:
            if utility is None and not _is_down(error):
                self._remembered.pop(weights, None)
                raise self._failure(error) from None
        if len(self._remembered) >= _MOST_REMEMBERED:
            self._remembered.clear()
        self._remembered[weights] = _Remembered(utility, time.monotonic())
        return utility

    def _stream(self, request: RouteRequest, caller: Caller) -> Any:
        """Streams the reply to the caller, and returns the route that ends it."""
        text = ""
        route = None
        is_cancelled = False
        with self.client.chat.completions.create(
            model="disrouter",
            messages=[],
            max_tokens=request.max_new_tokens,
            stop=list(caller.stop),
            stream=True,
            extra_body=self._body(request),
            timeout=_ANSWER_TIMEOUT,
        ) as chunks:
            for chunk in chunks:
                self._must_match(chunk.system_fingerprint)
                # Closing the stream would cancel it too, but then its cost would never come.
                if caller.gone.is_set() and not is_cancelled:
                    self._cancel(chunk.id)
                    is_cancelled = True
                route = getattr(chunk, "disrouter", route)
                more = "".join(choice.delta.content or "" for choice in chunk.choices)
                text += more
                if more and caller.on_text:
                    caller.on_text(text)
        return route

    def _body(self, request: RouteRequest) -> dict[str, Any]:
        """The fields of a `Chat` that carry the request."""
        query = request.query
        turns = [*request.turns, ("user", query.question)]
        return {
            "messages": [{"role": role, "content": content} for role, content in turns],
            "alpha": min(request.alpha, 1),
            "task": request.task,
            "context": query.context,
            "kind": "chat" if request.is_chat else query.kind,
            "choices": query.choices or None,
            "hop": {
                "cascade": self.fingerprint,
                "weights": astuple(request.weights),
                "count": request.hops,
                "alpha": request.alpha,
                "heard": request.confidences,
                "member": self.member,
                "route_only": request.route_only,
            },
        }

    def _cancel(self, request_id: str) -> None:
        try:
            self._post("/cancel", {"id": request_id})
        except openai.APIError:
            raise AbandonedError from None

    def _post(self, path: str, body: dict[str, Any]) -> object:
        return self.client.post(
            path, cast_to=object, body=body, options={"timeout": _SHORT_TIMEOUT_SECONDS}
        )

    def _failure(self, error: Exception | None) -> DisrouterError:
        if not isinstance(error, openai.APIError):
            return ServerError(
                f"The successor at {self.url} is not a `disrouter serve`. Check its address."
            )
        details = _error_fields(error)
        message = details.get("message")
        why = reason(Exception(message) if message else error, self.client)
        if error.type == "invalid_request_error":
            return InputError(f"The successor refused the query: {why}.")
        if error.type == "rate_limit_error":
            return BusyError(f"{why}.", details.get("retry_after"))
        return ServerError(
            f"The successor at {self.url} failed ({why}). "
            "Start it, or check its address and $DISROUTER_SERVER_KEY."
        )

    def _must_match(self, fingerprint: str | None) -> None:
        if fingerprint not in (None, self.fingerprint):
            raise ServerError(
                f"The successor at {self.url} serves another run or router. Start both with the "
                "same run= or folder=, and the same router=."
            )


def wiring_problem(expected: str | None, held: Sequence[str] | None) -> str | None:
    """What is wrong, if a process does not hold the member that its predecessor takes it for."""
    if expected is None or held is None or list(held) == [expected]:
        return None
    return f"It holds {', '.join(held)}, and the run's next member is {expected}"


def _error_fields(error: openai.APIError) -> dict[str, Any]:
    return error.body if isinstance(error.body, dict) else {}


def _is_down(error: Exception) -> bool:
    """Whether the successor is out of service, and not the wrong process."""
    if isinstance(error, openai.APIStatusError):
        return error.status_code >= 500
    return isinstance(error, openai.APIConnectionError)
