"""One HTTP request under way, and its reply in OpenAI's form, whole or as a stream."""

import asyncio
import json
import threading
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from disrouter.errors import AbandonedError, BusyError, InputError, MemberError, ServerError
from disrouter.serving.bill import Bill
from disrouter.serving.chat import Chat, FieldError
from disrouter.serving.passthrough import ForwardedAnswer
from disrouter.serving.request import Answer, Caller

# The previous process gets an empty chunk this often, so that it can notice its caller leaving.
_KEEPALIVE_SECONDS = 0.2
_ERROR_TYPES = {
    401: "authentication_error",
    409: "conflict_error",
    429: "rate_limit_error",
    500: "server_error",
    502: "server_error",
}


class Exchange:
    """One request under way. A worker thread answers it, and the event loop sends the reply."""

    def __init__(self, request: Request, chat: Chat, endpoint: str, started: int) -> None:
        self.id = f"chatcmpl-{uuid.uuid4().hex}"
        self.chat = chat
        self.endpoint = endpoint
        self.started = started  # In nanoseconds.
        self.bill = Bill()
        on_text = self._on_text if chat.stream else None
        self.caller = Caller(on_text, chat.stop, threading.Event())
        # The reply so far, each time that it grows, and then None.
        self._texts: asyncio.Queue[str | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._listener = asyncio.create_task(self._listen_for_hang_up(request))

    def start(self, threads: ThreadPoolExecutor, work: Callable[["Exchange"], Answer]) -> None:
        self.answer = self._loop.run_in_executor(threads, work, self)
        self.answer.add_done_callback(self._finish)

    async def next_text(self, so_far: str) -> str | None:
        """The reply once it has grown; None once the answer is whole, or has failed."""
        timeout = _KEEPALIVE_SECONDS if self.chat.hop and self.chat.stream else None
        try:
            return await asyncio.wait_for(self._texts.get(), timeout)
        except TimeoutError:
            return so_far

    async def events(self, head: dict[str, Any], text: str | None) -> AsyncIterator[str]:
        """The reply as server-sent events, from its first `text` on. Each starts with `head`."""
        head = head | {"object": "chat.completion.chunk"}
        sent = ""
        try:
            yield _event(head | _delta(role="assistant", content=""))
            while text is not None:
                # A character that spans tokens shows as U+FFFD until it is whole.
                if text.startswith(sent) and not text.endswith("\ufffd"):
                    yield _event(head | _delta(content=text[len(sent) :]))
                    sent = text
                text = await self.next_text(sent)
        finally:
            self.caller.gone.set()  # Stops the worker if the client has left. Else it has ended.
        error = self.answer.exception()
        if error:
            yield _event(_error_body(error, self.bill))
            return
        ending = head | _last_chunk(self.answer.result(), sent)
        if (self.chat.stream_options or {}).get("include_usage"):
            # Clients add up a stream's usage, so only the last chunk has it.
            yield _event(ending | {"usage": None})
            yield _event(ending | {"choices": []})
        else:
            yield _event(ending)
        yield "data: [DONE]\n\n"

    def _on_text(self, text: str) -> None:
        self._loop.call_soon_threadsafe(self._texts.put_nowait, text)

    async def _listen_for_hang_up(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.caller.gone.set()

    def _finish(self, answer: "asyncio.Future[Answer]") -> None:
        if not answer.cancelled():
            answer.exception()  # Otherwise asyncio logs one that no client is left to read.
        self._listener.cancel()
        self._texts.put_nowait(None)


def completion(answer: Answer) -> dict[str, Any]:
    """The choices and the usage of a chat completion, with the route under `disrouter`."""
    route = {field.name: getattr(answer, field.name) for field in fields(Answer)}
    message: dict[str, Any] = {"role": "assistant", "content": answer.text}
    finish_reason = "length" if answer.cut else "stop"
    if isinstance(answer, ForwardedAnswer):
        message = answer.message
        finish_reason = answer.finish_reason
        route["refused"] = answer.refused
    return {
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.new_tokens,
            "total_tokens": answer.prompt_tokens + answer.new_tokens,
        },
        "disrouter": route,
    }


def status_and_message(error: BaseException) -> tuple[int, str]:
    """What a client is told of an error."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, InputError):
        return 400, str(error)
    if isinstance(error, BusyError):
        return 429, str(error)
    if isinstance(error, AbandonedError | ClientDisconnect):
        return 499, "The client has gone."
    if isinstance(error, MemberError):
        return 502, f"{error.member}'s server failed. The cascade's log says why."
    if isinstance(error, ServerError):
        return 502, str(error)
    return 500, "The server failed; see its log."


def error_response(error: BaseException, bill: Bill | None = None) -> JSONResponse:
    status, _ = status_and_message(error)
    headers = {}
    if isinstance(error, BusyError) and error.retry_after:
        headers["retry-after"] = error.retry_after
    return JSONResponse(_error_body(error, bill), status, headers)


def _error_body(error: BaseException, bill: Bill | None) -> dict[str, Any]:
    status, message = status_and_message(error)
    details: dict[str, Any] = {
        "message": message,
        "type": _ERROR_TYPES.get(status, "invalid_request_error"),
        "param": None,
        "code": None,
    }
    if isinstance(error, FieldError):
        details["param"] = error.field
    if isinstance(error, BusyError):  # A stream that has begun can take no more headers.
        details["retry_after"] = error.retry_after
    if bill:
        details["disrouter"] = {"cost": bill.cost, "cost_usd": bill.cost_usd}
    return {"error": details}


def _last_chunk(answer: Answer, sent: str) -> dict[str, Any]:
    """The completion, with what has not been `sent` of its message as a delta."""
    chunk = completion(answer)
    (choice,) = chunk["choices"]
    delta = dict(choice.pop("message"))
    delta.pop("role", None)
    delta["content"] = answer.text[len(sent) :]
    if delta.get("tool_calls"):
        numbered = enumerate(delta["tool_calls"])
        delta["tool_calls"] = [{"index": index} | call for index, call in numbered]
    choice["delta"] = delta
    return chunk


def _delta(**delta: str) -> dict[str, Any]:
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
