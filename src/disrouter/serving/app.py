"""A cascade behind OpenAI's chat API."""

import logging
import secrets
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from disrouter.errors import AbandonedError, InputError, ServerError, first_line
from disrouter.metrics.utility import Weights
from disrouter.progress import log
from disrouter.serving.answer import Answer
from disrouter.serving.cascade import Cascade
from disrouter.serving.chat import Chat, Enquiry, FieldError
from disrouter.serving.exchange import (
    Exchange,
    completion,
    error_response,
    events,
    status_and_message,
)
from disrouter.serving.member import Caller
from disrouter.serving.metrics import Metrics
from disrouter.serving.records import Record, Recorder
from disrouter.serving.request import wiring_problem

Body = TypeVar("Body", bound=BaseModel)
MOST_BYTES = 1 << 20
# The previous process gets an empty chunk this often, so that it can notice its caller leaving.
_KEEPALIVE_SECONDS = 0.2
_CHAT, _ROUTE = "/v1/chat/completions", "/v1/route"
# A line for each request, with none of its text.
access_log = logging.getLogger("disrouter.requests")


class _Server:
    """The state and the endpoints of one `disrouter serve`."""

    def __init__(
        self, cascade: Cascade, api_key: str | None, queue: int, recorders: Sequence[Recorder]
    ) -> None:
        self.cascade, self.api_key, self.queue, self.recorders = cascade, api_key, queue, recorders
        self.threads, self.under_way = ThreadPoolExecutor(queue), set[Exchange]()
        self.started, self.counters = int(time.time()), Metrics(cascade.config.members)

    async def health(self) -> dict[str, str]:
        return {"status": "ok"}

    async def metrics(self, request: Request) -> Response:
        self._authorise(request)
        return Response(self.counters.text(), media_type=CONTENT_TYPE_LATEST)

    async def models(self, request: Request) -> dict[str, Any]:
        self._authorise(request)
        card: dict[str, Any] = {"id": "disrouter", "object": "model", "owned_by": "disrouter"}
        card |= {"created": self.started, "cascade": self.cascade.fingerprint}
        return {"object": "list", "data": [card | {"members": list(self.cascade.members)}]}

    async def promise(self, request: Request) -> dict[str, float]:
        self._authorise(request)
        self._must_match(asked := await _read(request, Enquiry))
        weights = Weights(*asked.weights)
        return {"utility": await run_in_threadpool(self.cascade.promise, weights, asked.count)}

    async def route(self, request: Request) -> dict[str, Any]:
        answer = await (await self._start(request, _ROUTE))[1].answer
        names = ("model", "path", "confidences", "cost", "alpha")
        found = {name: vars(answer)[name] for name in names}
        if member := self.cascade.config.members.get(answer.model):
            path = PurePath(member.model)
            found["model_id"] = path.name if path.is_absolute() else member.model
        return found

    async def complete(self, request: Request) -> Response:
        chat, exchange, name = await self._start(request, _CHAT)
        head: dict[str, Any] = {
            "id": name,
            "created": int(time.time()),
            "model": "disrouter",
            "system_fingerprint": self.cascade.fingerprint,
        } | ({"ignored": chat.ignored} if chat.ignored else {})
        # Wait for the first text, so that a failure before it still gets its status code.
        keepalive = _KEEPALIVE_SECONDS if chat.hop and chat.stream else None
        if (first := await exchange.next_text("", keepalive)) is None:
            await exchange.answer
        if chat.stream:
            stream = events(head, first, exchange, keepalive, chat.stream_options or {})
            return StreamingResponse(stream, media_type="text/event-stream")
        whole = {"object": "chat.completion"} | completion(exchange.answer.result())
        return JSONResponse(head | whole)

    async def _start(self, request: Request, endpoint: str) -> tuple[Chat, Exchange, str]:
        """Checks a request, and gives it a worker thread and an id."""
        started, name = time.time_ns(), f"chatcmpl-{uuid.uuid4().hex}"
        try:
            self._authorise(request)
            chat = await _read(request, Chat)
            self._must_match(chat.hop)
            meant = chat.hop.member if chat.hop else None
            if problem := wiring_problem(meant, list(self.cascade.members)):
                raise HTTPException(409, problem)
            if sum(not other.gone.is_set() for other in self.under_way) >= self.queue:
                raise HTTPException(
                    429, f"{self.queue} requests are already waiting. Try again shortly."
                )
        except Exception as error:
            self._count(endpoint, started, status_and_message(error)[0], None)
            raise
        exchange = Exchange(request)
        on_text = exchange.on_text if chat.stream else None
        caller = Caller(on_text, chat.stop, exchange.gone.is_set)
        exchange.start(self.threads, lambda: self._work(chat, caller, endpoint, name, started))
        self.under_way.add(exchange)
        exchange.answer.add_done_callback(lambda _: self.under_way.discard(exchange))
        return chat, exchange, name

    def _work(self, chat: Chat, caller: Caller, endpoint: str, name: str, started: int) -> Answer:
        asked, answer, status, problem = None, None, 200, None
        try:
            asked = chat.route_request(self.cascade, route_only=endpoint == _ROUTE)
            answer = self.cascade.run(asked, caller)
            # Queries that were passed on are unlike the calibration rows as a whole.
            expected = {} if asked.hops else self.cascade.settings.expected_shares(asked.weights)
            self.counters.answer(answer, expected)
            return answer
        except Exception as error:
            status, problem = status_and_message(error)
            raise
        finally:
            self._count(endpoint, started, status, answer)
            if asked:
                self._record(Record(name, started, time.time_ns(), asked, answer, problem))

    def _count(self, endpoint: str, started: int, status: int, answer: Answer | None) -> None:
        seconds = (time.time_ns() - started) / 1e9
        self.counters.request(endpoint, status, seconds)
        route = f" {' > '.join(answer.path)}, cost {answer.cost:.3g}" if answer else ""
        access_log.info("%s %d %.0f ms%s", endpoint, status, 1000 * seconds, route)

    def _record(self, record: Record) -> None:
        for recorder in self.recorders:
            try:
                recorder(record)
            except OSError as error:  # A full disk must not stop the answers.
                log.warning("Request %s was not recorded (%s).", record.id, first_line(error))

    def _authorise(self, request: Request) -> None:
        given = request.headers.get("authorization", "").encode()
        if self.api_key and not secrets.compare_digest(given, f"Bearer {self.api_key}".encode()):
            raise HTTPException(401, "The API key is missing or wrong. Send it as a bearer token.")

    def _must_match(self, asked: Enquiry | None) -> None:
        if asked and asked.cascade != self.cascade.fingerprint:
            raise HTTPException(409, "It serves another run or router")


def create_app(
    cascade: Cascade,
    api_key: str | None = None,
    queue: int = 64,
    recorders: Sequence[Recorder] = (),
) -> FastAPI:
    app, server = FastAPI(openapi_url=None), _Server(cascade, api_key, queue, recorders)
    gone = AbandonedError, ClientDisconnect
    for failure in (HTTPException, InputError, ServerError, *gone, Exception):
        app.add_exception_handler(failure, lambda _, error: error_response(error))
    app.get("/health")(server.health)
    app.get("/metrics")(server.metrics)
    app.get("/v1/models")(server.models)
    app.post("/v1/promise")(server.promise)
    app.post(_ROUTE)(server.route)
    app.post(_CHAT)(server.complete)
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
        raise FieldError(field, f"{problem['msg'].removeprefix('Value error, ')}.") from None
