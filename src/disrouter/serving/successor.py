"""The next `disrouter serve` of a distributed cascade."""

import math
import time
from dataclasses import astuple, fields

import openai
from pydantic import BaseModel, FiniteFloat, ValidationError

from disrouter.config import Server, describe_problems
from disrouter.engines.client import connect, reason
from disrouter.errors import DisrouterError, InputError, ServerError
from disrouter.metrics.utility import Weights
from disrouter.progress import log
from disrouter.serving.answer import Answer
from disrouter.serving.member import Caller
from disrouter.serving.request import RouteRequest, wiring_problem

_TIMEOUT = openai.Timeout(300, connect=3)
# How long a relay goes by the number that it last heard.
_FRESH_SECONDS = 5.0
_MOST_REMEMBERED = 64


class _Promise(BaseModel):
    """A relay's reply to the one before it."""

    utility: FiniteFloat


class Successor:
    """A client of the next member's process, which must serve the same cascade.

    `member` is the one that it must hold. A relay may have any.
    """

    def __init__(self, url: str, fingerprint: str, member: str | None = None) -> None:
        self.member = member
        try:
            self.server = Server(url=url)
            self.url, self.client, self.fingerprint = url, connect(self.server), fingerprint
        except ValidationError as error:
            raise InputError(describe_problems(error, "successor")) from None
        self._heard: dict[Weights, tuple[float, float]] = {}

    def promise(self, weights: Weights, hops: int) -> float:
        """A relay's V. While the successor is away the last one stands, so answers here go on."""
        when, value = self._heard.get(weights, (-math.inf, math.nan))
        if time.monotonic() - when < _FRESH_SECONDS:
            return value
        asked = {"cascade": self.fingerprint, "weights": astuple(weights), "count": hops}
        try:
            said = self.client.post("/promise", cast_to=object, body=asked, options={"timeout": 10})
            value = _Promise.model_validate(said).utility
        except (openai.APIError, ValidationError) as error:
            if math.isnan(value):
                raise self._failure(error) from None
        if len(self._heard) >= _MOST_REMEMBERED:
            self._heard.clear()
        self._heard[weights] = time.monotonic(), value
        return value

    def check(self) -> None:
        """One that is not up yet is checked with each query."""
        try:
            cards = list(self.client.models.list(timeout=3))
        except (openai.APIError, AttributeError, ValueError):
            log.warning("The successor at %s does not answer yet.", self.url)
            return
        for card in cards:
            self._must_match(getattr(card, "cascade", None))
            if problem := wiring_problem(self.member, getattr(card, "members", None)):
                raise ServerError(f"The successor at {self.url} is the wrong one. {problem}.")

    def ask(self, request: RouteRequest, caller: Caller) -> Answer:
        """Passes the request on, as a stream: closing it says that the caller has left."""
        query, text, routed = request.query, "", None
        hop: dict[str, object] = {"cascade": self.fingerprint, "weights": astuple(request.weights)}
        hop |= {"member": self.member, "route_only": request.route_only}
        extra = {
            "alpha": min(request.alpha, 1),
            "task": request.task,
            "context": query.context,
            "kind": "chat" if request.chat else query.kind,
            "choices": query.choices or None,
            "hop": hop
            | {"alpha": request.alpha, "heard": request.confidences, "count": request.hops},
            "messages": [
                {"role": role, "content": content}
                for role, content in (*request.turns, ("user", query.question))
            ],
        }
        try:
            with self.client.chat.completions.create(
                model="disrouter",
                messages=[],
                max_tokens=request.max_new_tokens,
                stop=list(caller.stop),
                stream=True,
                extra_body=extra,
                timeout=_TIMEOUT,
            ) as chunks:
                for chunk in chunks:
                    caller.raise_if_gone()
                    self._must_match(chunk.system_fingerprint)
                    routed = getattr(chunk, "disrouter", routed)
                    more = "".join(choice.delta.content or "" for choice in chunk.choices)
                    if more and caller.on_text:
                        caller.on_text(text := text + more)
        except openai.APIError as error:
            raise self._failure(error) from None
        if not isinstance(routed, dict):
            raise self._failure(None)
        return Answer(**{f.name: routed[f.name] for f in fields(Answer) if f.name in routed})

    def _failure(self, error: Exception | None) -> DisrouterError:
        if not isinstance(error, openai.APIError):
            return ServerError(
                f"The successor at {self.url} is not a `disrouter serve`. Check its address."
            )
        passed_on = error.body.get("message") if isinstance(error.body, dict) else None
        why = reason(Exception(passed_on) if passed_on else error, self.client)
        if error.type == "invalid_request_error":
            return InputError(f"The successor at {self.url} refused the query: {why}.")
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
