"""The next `disrouter serve` of a distributed cascade."""

from dataclasses import fields

import openai
from pydantic import ValidationError

from disrouter.config import Server, describe_problems
from disrouter.engines.server import connect, reason
from disrouter.errors import InputError, ServerError
from disrouter.live.answer import Answer
from disrouter.types import Query

_TIMEOUT = openai.Timeout(300, connect=3)


class Successor:
    def __init__(self, url: str) -> None:
        try:
            self.url, self.client = url, connect(Server(url=url))
        except ValidationError as error:
            raise InputError(describe_problems(error, "successor")) from None

    def ask(
        self, query: Query, alpha: float, max_new_tokens: int, task: str | None = None
    ) -> Answer:
        extra = {
            "alpha": alpha,
            "task": task,
            "context": query.context,
            "kind": query.kind,
            "choices": query.choices or None,
        }
        try:
            response = self.client.chat.completions.create(
                model="disrouter",
                messages=[{"role": "user", "content": query.question}],
                max_tokens=max_new_tokens,
                extra_body=extra,
                timeout=_TIMEOUT,
            )
        except openai.APIError as error:
            passed_on = error.body.get("message") if isinstance(error.body, dict) else None
            why = reason(Exception(passed_on) if passed_on else error, self.client)
            raise ServerError(
                f"The successor at {self.url} failed ({why}). "
                "Start it, or check its address and $DISROUTER_SERVER_KEY."
            ) from None
        routed = getattr(response, "disrouter", None)
        if not isinstance(routed, dict):
            raise ServerError(
                f"The successor at {self.url} is not a `disrouter serve`. Check its address."
            )
        return Answer(**{field.name: routed[field.name] for field in fields(Answer)})
