"""Sends a request that needs tools, a response format or the like to a served member, as it is."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np
import openai

from disrouter.config import Server
from disrouter.engines import dialect
from disrouter.engines.client import connect, reason
from disrouter.errors import InputError, ServerError
from disrouter.routers.costs import MEASURES, usage_of
from disrouter.serving.answer import Answer, ForwardedAnswer
from disrouter.serving.config import CascadeConfig

# A server that gives one of these does not take the request, and another may.
_NOT_TAKEN = (400, 422, 501)


def pass_through(config: CascadeConfig, routed: Answer, body: Mapping[str, Any]) -> ForwardedAnswer:
    """Asks the router's choice if it is served, then the dearer members, and then the cheaper.

    `routed` has the cost of the confidences alone.
    """
    names, refusals = list(config.members), []
    chosen = names.index(routed.model)
    for name in [*names[chosen:], *reversed(names[:chosen])]:
        if (server := config.members[name].server) is None:
            continue
        client = _client(server.model_dump_json())
        try:
            reply: Any = client.post(
                "/chat/completions", body=_body(config, name, body), cast_to=object
            )
            return _answer(config, name, routed, reply)
        except (openai.APIError, ValueError, LookupError, TypeError, AttributeError) as error:
            if getattr(error, "status_code", None) not in _NOT_TAKEN:
                raise ServerError(f"{name}'s server failed ({reason(error, client)}).") from None
            refusals.append(f"{name}: {reason(error, client)}")
    raise InputError(f"No served member takes this request ({'; '.join(refusals)}).")


@cache
def _client(settings: str) -> openai.OpenAI:
    server = Server.model_validate_json(settings)
    return connect(server).with_options(max_retries=server.retries)


def _body(config: CascadeConfig, name: str, body: Mapping[str, Any]) -> dict[str, Any]:
    member = config.members[name]
    template = {
        key: value for key, value in member.chat_template_kwargs.items() if value is not None
    }
    extra = member.server.extra if member.server else {}
    # The caller's settings win, but for those that the member's `extra` says to leave out.
    fields = extra | dict(body) | {key: None for key, value in extra.items() if value is None}
    if "max_tokens" in body and fields["max_tokens"] is None:
        fields["max_completion_tokens"] = body["max_tokens"]
    fields |= {"model": member.model, "chat_template_kwargs": template or None}
    return {key: value for key, value in fields.items() if value is not None}


def _answer(config: CascadeConfig, name: str, routed: Answer, reply: Any) -> ForwardedAnswer:
    (choice, *_), member = dialect.choices_in(reply), config.members[name]
    counts = choice.prompt_tokens, choice.new_tokens
    used = usage_of(*counts, member.parameters or np.nan, member.price)
    measure = MEASURES.get(config.cost_by)
    cost = used[measure] / config.cost_unit if measure else member.cost
    dollars = (
        None if routed.cost_usd is None or not member.price else routed.cost_usd + used["cost_usd"]
    )
    asked = [own for own in routed.path if own in routed.confidences]
    fields: dict[str, Any] = {
        "text": choice.text,
        "model": name,
        "cost": routed.cost + cost,
        "cost_usd": dollars,
    }
    fields |= {
        "prompt_tokens": counts[0],
        "new_tokens": counts[1],
        "cut": choice.finish == "length",
    }
    fields["path"] = asked if asked[-1:] == [name] else [*asked, name]
    given = reply["choices"][0]
    return ForwardedAnswer(
        **asdict(routed) | fields,
        message=given["message"],
        finish_reason=given.get("finish_reason") or "stop",
    )
