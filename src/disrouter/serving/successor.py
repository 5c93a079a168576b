"""The next `disrouter serve` of a distributed cascade."""

from contextlib import suppress
from dataclasses import astuple, fields

import openai
from pydantic import ValidationError

from disrouter.config import Server, describe_problems
from disrouter.engines.client import connect, reason
from disrouter.errors import InputError, ServerError
from disrouter.serving.answer import Answer
from disrouter.serving.member import Caller
from disrouter.serving.request import RouteRequest

_TIMEOUT = openai.Timeout(300, connect=3)


class Successor:
    """A client of the next member's process, which must serve the same cascade."""

    def __init__(self, url: str, fingerprint: str) -> None:
        try:
            self.url, self.client, self.fingerprint = url, connect(Server(url=url)), fingerprint
        except ValidationError as error:
            raise InputError(describe_problems(error, "successor")) from None

    def check(self) -> None:
        """One that is not up yet is checked with each query."""
        with suppress(openai.APIError, AttributeError, ValueError):
            for card in self.client.models.list(timeout=3):
                self._must_match(getattr(card, "cascade", None))

    def ask(self, request: RouteRequest, caller: Caller) -> Answer:
        """Passes the request on, as a stream: closing it says that the caller has left."""
        query, text, routed = request.query, "", None
        hop = {"cascade": self.fingerprint, "weights": astuple(request.weights)}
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
            passed_on = error.body.get("message") if isinstance(error.body, dict) else None
            why = reason(Exception(passed_on) if passed_on else error, self.client)
            if error.type == "invalid_request_error":
                raise InputError(f"The successor at {self.url} refused the query: {why}.") from None
            raise ServerError(
                f"The successor at {self.url} failed ({why}). "
                "Start it, or check its address and $DISROUTER_SERVER_KEY."
            ) from None
        if not isinstance(routed, dict):
            raise ServerError(
                f"The successor at {self.url} is not a `disrouter serve`. Check its address."
            )
        return Answer(**{f.name: routed[f.name] for f in fields(Answer) if f.name in routed})

    def _must_match(self, fingerprint: str | None) -> None:
        if fingerprint not in (None, self.fingerprint):
            raise ServerError(
                f"The successor at {self.url} serves another run or router. Start both with the "
                "same run= or folder=, and the same router=."
            )
