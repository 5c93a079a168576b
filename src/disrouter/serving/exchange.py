"""One HTTP request under way, and its reply in OpenAI's form, whole or as a stream."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from disrouter.errors import AbandonedError, InputError, ServerError
from disrouter.serving.answer import Answer, ForwardedAnswer
from disrouter.serving.chat import FieldError

_ERROR_TYPES = {
    401: "authentication_error",
    409: "conflict_error",
    429: "rate_limit_error",
    500: "server_error",
    502: "server_error",
}


class Exchange:
    """One request under way on a worker thread. `texts` ends with None."""

    def __init__(self, request: Request) -> None:
        self.gone = threading.Event()
        self.texts: asyncio.Queue[str | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._listener = asyncio.create_task(self._listen(request))

    def start(self, threads: ThreadPoolExecutor, work: Callable[[], Answer]) -> None:
        self.answer = self._loop.run_in_executor(threads, work)
        self.answer.add_done_callback(self._finish)

    def on_text(self, text: str) -> None:
        self._loop.call_soon_threadsafe(self.texts.put_nowait, text)

    async def next_text(self, so_far: str, keepalive: float | None) -> str | None:
        with suppress(TimeoutError):
            return await asyncio.wait_for(self.texts.get(), keepalive)
        return so_far

    async def _listen(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.gone.set()

    def _finish(self, answer: "asyncio.Future[Answer]") -> None:
        if not answer.cancelled():
            answer.exception()  # Otherwise asyncio logs one that no client is left to read.
        self._listener.cancel()
        self.texts.put_nowait(None)


async def events(
    head: dict[str, Any],
    text: str | None,
    exchange: Exchange,
    keepalive: float | None,
    options: dict[str, Any],
) -> AsyncIterator[str]:
    def event(more: dict[str, Any]) -> str:
        return f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | more)}\n\n"

    def delta(**said: str) -> str:
        return event({"choices": [{"index": 0, "delta": said, "finish_reason": None}]})

    sent = ""
    try:
        yield delta(role="assistant", content="")
        while text is not None:
            # A character that spans tokens shows as U+FFFD until it is whole.
            if text.startswith(sent) and not text.endswith("\ufffd"):
                yield delta(content=text[len(sent) :])
                sent = text
            text = await exchange.next_text(sent, keepalive)
    finally:
        exchange.gone.set()
    if error := exchange.answer.exception():
        yield f"data: {bytes(error_response(error).body).decode()}\n\n"
        return
    answer = exchange.answer.result()
    ending = completion(answer)
    last = ending["choices"][0]
    said = last.pop("message")
    last["delta"] = {name: value for name, value in said.items() if name != "role"}
    last["delta"]["content"] = answer.text[len(sent) :]
    if calls := said.get("tool_calls"):
        last["delta"]["tool_calls"] = [{"index": n} | call for n, call in enumerate(calls)]
    if options.get("include_usage"):
        yield event(ending | {"usage": None})
    # Clients add up a stream's usage, so only the last chunk has it.
    yield event(ending | {"choices": []} if options.get("include_usage") else ending)
    yield "data: [DONE]\n\n"


def completion(answer: Answer) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": answer.text}
    finish = "length" if answer.cut else "stop"
    if isinstance(answer, ForwardedAnswer):
        message, finish = answer.message, answer.finish_reason
    return {
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.new_tokens,
            "total_tokens": answer.prompt_tokens + answer.new_tokens,
        },
        "disrouter": {own.name: vars(answer)[own.name] for own in fields(Answer)},
    }


def status_and_message(error: BaseException) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, InputError | ServerError):
        return 400 if isinstance(error, InputError) else 502, str(error)
    if isinstance(error, AbandonedError | ClientDisconnect):
        return 499, "The client has gone."
    return 500, "The server failed; see its log."


def error_response(error: BaseException) -> JSONResponse:
    status, message = status_and_message(error)
    param = error.field if isinstance(error, FieldError) else None
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return JSONResponse(
        {"error": {"message": message, "type": kind, "param": param, "code": None}}, status
    )
