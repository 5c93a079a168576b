"""A cascade behind OpenAI's chat API."""

import asyncio
import json
import secrets
import threading
import time
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from disrouter.errors import AbandonedError, InputError, ServerError
from disrouter.metrics.utility import Weights
from disrouter.serving.answer import Answer
from disrouter.serving.cascade import Cascade
from disrouter.serving.chat import Chat, Enquiry, FieldError
from disrouter.serving.member import Caller

Body = TypeVar("Body", bound=BaseModel)
MOST_BYTES = 1 << 20
_ERROR_TYPES = {
    401: "authentication_error",
    409: "conflict_error",
    429: "rate_limit_error",
    500: "server_error",
    502: "server_error",
}
# The previous process gets an empty chunk this often, so that it can notice its caller leaving.
_KEEPALIVE_SECONDS = 0.2


class _Exchange:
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


def create_app(cascade: Cascade, api_key: str | None = None, queue: int = 64) -> FastAPI:
    app = FastAPI(openapi_url=None)
    threads = ThreadPoolExecutor(queue)
    under_way: set[_Exchange] = set()
    started = int(time.time())
    gone = AbandonedError, ClientDisconnect
    for failure in (HTTPException, InputError, ServerError, *gone, Exception):
        app.add_exception_handler(failure, lambda _, error: _error_response(error))

    def authorise(request: Request) -> None:
        given = request.headers.get("authorization", "").encode()
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise HTTPException(401, "The API key is missing or wrong. Send it as a bearer token.")

    @app.get("/v1/models")
    async def models(request: Request) -> dict[str, Any]:
        authorise(request)
        card = {"id": "disrouter", "object": "model", "created": started, "owned_by": "disrouter"}
        return {"object": "list", "data": [card | {"cascade": cascade.fingerprint}]}

    def must_match(asked: Enquiry | None) -> None:
        if asked and asked.cascade != cascade.fingerprint:
            raise HTTPException(409, "It serves another run or router")

    @app.post("/v1/promise")
    async def promise(request: Request) -> dict[str, float]:
        authorise(request)
        must_match(asked := await _read(request, Enquiry))
        weights = Weights(*asked.weights)
        return {"utility": await run_in_threadpool(cascade.promise, weights, asked.count)}

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        authorise(request)
        chat = await _read(request, Chat)
        must_match(chat.hop)
        if sum(not other.gone.is_set() for other in under_way) >= queue:
            raise HTTPException(429, f"{queue} requests are already waiting. Try again shortly.")
        exchange = _Exchange(request)
        caller = Caller(exchange.on_text if chat.stream else None, chat.stop, exchange.gone.is_set)
        exchange.start(threads, lambda: cascade.run(chat.route_request(cascade), caller))
        under_way.add(exchange)
        exchange.answer.add_done_callback(lambda _: under_way.discard(exchange))
        head: dict[str, Any] = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": "disrouter",
            "system_fingerprint": cascade.fingerprint,
        } | ({"ignored": chat.ignored} if chat.ignored else {})
        # Wait for the first text, so that a failure before it still gets its status code.
        keepalive = _KEEPALIVE_SECONDS if chat.hop and chat.stream else None
        if (first := await exchange.next_text("", keepalive)) is None:
            await exchange.answer
        if chat.stream:
            events = _events(head, first, exchange, keepalive, chat.stream_options or {})
            return StreamingResponse(events, media_type="text/event-stream")
        answer = exchange.answer.result()
        message = {"role": "assistant", "content": answer.text}
        return JSONResponse(head | {"object": "chat.completion"} | _ending(answer, message=message))

    return app


async def _read(request: Request, kind: type[Body]) -> Body:
    body = b""
    async for part in request.stream():
        body += part
        if len(body) > MOST_BYTES:
            raise HTTPException(413, f"The request is over {MOST_BYTES:,} bytes. Shorten it.")
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"])) or "body"
        raise FieldError(field, f"{problem['msg']}.") from None


async def _events(
    head: dict[str, Any],
    text: str | None,
    exchange: _Exchange,
    keepalive: float | None,
    options: dict[str, Any],
) -> AsyncIterator[str]:
    def event(fields: dict[str, Any]) -> str:
        return f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | fields)}\n\n"

    def delta(**fields: str) -> str:
        return event({"choices": [{"index": 0, "delta": fields, "finish_reason": None}]})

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
        yield f"data: {bytes(_error_response(error).body).decode()}\n\n"
        return
    answer = exchange.answer.result()
    yield event(ending := _ending(answer, delta={"content": answer.text[len(sent) :]}))
    if options.get("include_usage"):
        yield event(ending | {"choices": []})
    yield "data: [DONE]\n\n"


def _ending(answer: Answer, **content: dict[str, str]) -> dict[str, Any]:
    return {
        "choices": [{"index": 0, **content, "finish_reason": "length" if answer.cut else "stop"}],
        "usage": {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.new_tokens,
            "total_tokens": answer.prompt_tokens + answer.new_tokens,
        },
        "disrouter": asdict(answer),
    }


def _error_response(error: BaseException) -> JSONResponse:
    status, message = 500, "The server failed; see its log."
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, InputError | ServerError):
        status, message = 400 if isinstance(error, InputError) else 502, str(error)
    elif isinstance(error, AbandonedError | ClientDisconnect):
        status, message = 499, "The client has gone."
    param = error.field if isinstance(error, FieldError) else None
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return JSONResponse(
        {"error": {"message": message, "type": kind, "param": param, "code": None}}, status
    )
